"""Reader of timm's plain VisionTransformer and DeiT checkpoints."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.claims import Claims, Names
from vitcli.checkpoints.imagenet import imagenet_classes
from vitcli.checkpoints.pretrained import Tower, as_size, pretrained_checkpoint
from vitcli.checkpoints.settings import IMAGENET_MEAN, IMAGENET_STD
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.timm_architectures import DEFAULTS, Arguments, constructor_arguments
from vitcli.errors import WeightsError
from vitcli.spec import (
    Activation,
    Architecture,
    Encoder,
    Overrides,
    Pooling,
    Preprocessing,
    Resample,
    Resize,
    Scoring,
)

Config = dict[str, Any]

BLOCK: Names = {
    "norm1": ("norm1",),
    "norm2": ("norm2",),
    "qkv": ("attn.qkv",),
    "out": ("attn.proj",),
    "up": ("mlp.fc1",),
    "down": ("mlp.fc2",),
}
LAYER_SCALE: Names = {"scale1": ("ls1.gamma",), "scale2": ("ls2.gamma",)}
ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_tanh": Activation.TANH_GELU,
    "quick_gelu": Activation.QUICK_GELU,
    "swiglu": Activation.SWIGLU,
}
POOLINGS = {"token": Pooling.CLASS_TOKEN, "avg": Pooling.MEAN, "map": Pooling.ATTENTION}
CROP_MODES = {"center": Resize.CROP, "squash": Resize.STRETCH}
# The tensors show these, or they matter only in training.
HARMLESS_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|num_classes|depth|mlp_ratio|dynamic_img_size|\w*drop\w*_rate"
)
SETTABLE_ARGUMENTS = (DEFAULTS.keys() - {"eps", "distilled"}) | {"embed_dim", "num_heads"}
# Without a fine-tuning tag, a CLIP architecture's `head` is its projection into the text space.
CLIP_PROJECTION_WIDTHS = (512, 640, 768, 1024, 1280)


def read_timm(
    name: str, files: TensorFiles, path: Path, config: Config, overrides: Overrides
) -> Checkpoint:
    pretrained = config.get("pretrained_cfg", config)
    arguments = supported_arguments(path, config)
    claims = Claims(files)
    tower = _claim(claims, arguments, pretrained, _head_is_projection(config, claims))
    labels, labels_origin = _labels(path, config, tower.num_classes)
    preprocessing, origins = _preprocessing(path, pretrained, overrides)
    origins |= {"labels": labels_origin, "channels": "shape of the patch kernel"}
    origins["num_heads"] = f"architecture {config['architecture']}"
    return pretrained_checkpoint(
        name, "timm", claims, tower, preprocessing, labels, Scoring.SOFTMAX, overrides, origins
    )


def supported_arguments(path: Path, config: Config) -> Arguments:
    def refuse(what: str) -> WeightsError:
        return WeightsError(f"{path}: {what} is not supported. docs/checkpoints.md lists what is.")

    arguments = constructor_arguments(config["architecture"])
    if arguments is None:
        raise refuse(f"architecture {config['architecture']!r}")
    for key, value in (config.get("model_args") or {}).items():
        settable = key in SETTABLE_ARGUMENTS and (key, arguments[key]) != ("act_layer", "swiglu")
        if not settable and not HARMLESS_ARGUMENTS.fullmatch(key):
            raise refuse(f"model_args option {key!r}")
        arguments[key] = value
    for key, known in (("global_pool", POOLINGS), ("act_layer", ACTIVATIONS)):
        if arguments[key] not in known:
            raise refuse(f"{key} {arguments[key]!r}")
    # timm records the pooling that the model had, and does not read it back when loading.
    if config.get("global_pool") not in (None, "", arguments["global_pool"]):
        raise WeightsError(
            f"{path}: global_pool is {config['global_pool']!r}, but the architecture pools by "
            f"{arguments['global_pool']!r}. State the right one in model_args."
        )
    return arguments


def _claim(claims: Claims, arguments: Arguments, pretrained: Config, projects: bool) -> Tower:
    width, distilled = arguments["embed_dim"], arguments["distilled"]
    depth = arguments.get("depth") or next(
        index for index in itertools.count(1) if not claims.has(f"blocks.{index}.norm1.weight")
    )
    if arguments["num_heads"] < 1:
        raise ValueError(f"num_heads is {arguments['num_heads']}")
    activation = ACTIVATIONS[arguments["act_layer"]]
    encoder = Encoder(width, depth, arguments["num_heads"], arguments["eps"], activation)
    _, channels, patch, _ = claims.shape("patch_embed.proj.weight")
    kernel = width, channels, patch, patch
    claims.layer("patch", "patch_embed.proj", *kernel, bias=not arguments["pre_norm"])
    prefix = 0
    for role, tensor, count in (
        ("class_token", "cls_token", int(arguments["class_token"])),
        ("second_token", "dist_token", int(distilled)),
        ("registers", "reg_token", arguments["reg_tokens"]),
    ):
        if count:
            claims.take(role, tensor, 1, count, width)
            prefix += count
    positioned = 0 if arguments["no_embed_class"] else prefix
    size = as_size(arguments.get("img_size") or pretrained["input_size"][1:])
    grid = size[0] // patch, size[1] // patch
    if (patches := claims.shape("pos_embed")[1] - positioned) != math.prod(grid):
        grid = math.isqrt(patches), math.isqrt(patches)
    claims.take("positions", "pos_embed", 1, positioned + math.prod(grid), width)
    if arguments["pre_norm"]:
        claims.layer("early_norm", "norm_pre", width)
    names = {**BLOCK, **LAYER_SCALE} if arguments["init_values"] else BLOCK
    claims.blocks("blocks", "blocks", names, encoder, arguments["qkv_bias"])

    pooling = Pooling.TWO_TOKENS if distilled else POOLINGS[arguments["global_pool"]]
    fc_norm = pooling == Pooling.MEAN if arguments["fc_norm"] is None else arguments["fc_norm"]
    if arguments["final_norm"]:
        role, tensor = ("pooled_norm", "fc_norm") if fc_norm else ("final_norm", "norm")
        claims.layer(role, tensor, width)
    if pooling == Pooling.ATTENTION:
        claims.take("probe", "attn_pool.latent", 1, 1, width)
        claims.layer("pool.query", "attn_pool.q", width, width)
        claims.layer("pool.kv", "attn_pool.kv", 2 * width, width)
        claims.pool_tail("attn_pool.proj", "attn_pool.norm", "attn_pool.mlp", width)
    embedding_width, classes = width * (1 + distilled), 0
    if projects:
        embedding_width = claims.rows("head")
        claims.layer("projection", "head", embedding_width, width)
    elif (classes := claims.head("head", width)) and distilled:
        claims.layer("second_head", "head_dist", classes, width)
    claims.finish()
    architecture = Architecture(encoder, patch, channels, prefix, pooling)
    return Tower(architecture, grid, True, embedding_width, classes)


def _tag(config: Config) -> str:
    return str(config.get("pretrained_cfg", config).get("tag") or "")


def _head_is_projection(config: Config, claims: Claims) -> bool:
    return (
        "_clip_" in config["architecture"]
        and "_ft_" not in _tag(config)
        and not config.get("label_names")
        and claims.has("head.weight")
        and claims.rows("head") in CLIP_PROJECTION_WIDTHS
    )


def _labels(path: Path, config: Config, num_classes: int) -> tuple[tuple[str, ...], str]:
    names = config.get("label_names") or config.get("labels")
    if not names or not num_classes:
        # A thousand classes alone do not make a head ImageNet's; its tag has to say so.
        if num_classes == 1000 and re.search(r"in1k(_\d+)?$", _tag(config)):
            return tuple(imagenet_classes().values()), f"ImageNet-1k, by the tag {_tag(config)}"
        return (), path.name
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(num_classes)]
    if len(names) != num_classes:
        raise WeightsError(
            f"{path}: has {len(names)} labels for {num_classes} classes. Correct it."
        )
    descriptions = config.get("label_descriptions") or {}
    return tuple(str(descriptions.get(name, name)) for name in names), path.name


def _preprocessing(
    path: Path, pretrained: Config, overrides: Overrides
) -> tuple[Preprocessing, dict[str, str]]:
    crop_mode = pretrained.get("crop_mode") or "center"
    if crop_mode not in CROP_MODES and not overrides.resize:
        raise WeightsError(f"{path}: crop_mode {crop_mode!r} is not supported. Pass --resize.")
    size = overrides.size or as_size(pretrained["input_size"][1:])
    crop_share = pretrained.get("crop_pct") or 0.875
    preprocessing = Preprocessing(
        size=size,
        resize_to=(math.floor(size[0] / crop_share), math.floor(size[1] / crop_share)),
        mean=tuple(pretrained.get("mean") or IMAGENET_MEAN),
        std=tuple(pretrained.get("std") or IMAGENET_STD),
        resize=CROP_MODES.get(crop_mode, Resize.CROP),
        resample=Resample(pretrained.get("interpolation") or "bicubic"),
        round_crop=True,
    )
    keys = {"size": "input_size", "resize": "crop_pct", "resample": "interpolation"}
    return preprocessing, {
        setting: path.name if pretrained.get(keys.get(setting, setting)) else "timm's default"
        for setting in ("size", "resize", "resample", "mean", "std")
    }
