"""Reader of timm's VisionTransformer, DeiT and Eva checkpoints."""

import itertools
import math
import re
from dataclasses import replace
from typing import Any

from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.claims import QKV, Claims, Names
from vitcli.checkpoints.configs import Config, ConfigFile
from vitcli.checkpoints.imagenet import imagenet_classes
from vitcli.checkpoints.pretrained import (
    Tower,
    as_size,
    centred_rotary,
    grid_of,
    pretrained_checkpoint,
)
from vitcli.checkpoints.settings import IMAGENET_MEAN, IMAGENET_STD, require_preprocessing_flags
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.timm_architectures import (
    ACTIVATIONS,
    POOLINGS,
    Arguments,
    is_natively_quick_gelu,
    supported_arguments,
)
from vitcli.errors import WeightsError
from vitcli.spec import (
    Architecture,
    Encoder,
    Overrides,
    Pooling,
    Preprocessing,
    Resample,
    Resize,
    Rotary,
    Size,
)

BLOCK: Names = {
    "norm1": ("norm1",),
    "norm2": ("norm2",),
    "out": ("attn.proj",),
    "gate": ("mlp.fc1_g",),
    "up": ("mlp.fc1", "mlp.fc1_x"),
    "down": ("mlp.fc2",),
    "attended_norm": ("attn.norm",),
    "hidden_norm": ("mlp.norm",),
}
FUSED: Names = {"qkv": ("attn.qkv",)}
SEPARATE: Names = {"query": ("attn.q_proj",), "key": ("attn.k_proj",), "value": ("attn.v_proj",)}
EVA_BIASES: Names = {"query.bias": ("attn.q_bias",), "value.bias": ("attn.v_bias",)}
LAYER_SCALE: Names = {"scale1": ("ls1.gamma",), "scale2": ("ls2.gamma",)}
EVA_LAYER_SCALE: Names = {"scale1": ("gamma_1",), "scale2": ("gamma_2",)}
ROTARY_BASE, DINOV3_ROTARY_BASE = 10000.0, 100.0
CROP_MODES = {"center": Resize.CROP, "squash": Resize.STRETCH}
# Without a fine-tuning tag, a CLIP architecture's `head` is its projection into the text space.
CLIP_PROJECTION_WIDTHS = (512, 640, 768, 1024, 1280)


def read_timm(
    name: str, files: TensorFiles, config: ConfigFile, overrides: Overrides
) -> Checkpoint:
    values, claims = config.values, Claims(files)
    arguments, architecture = supported_arguments(config.path, values), values["architecture"]
    origins = {"channels": "shape of the patch kernel", "num_heads": f"architecture {architecture}"}
    projects = _head_is_projection(config, claims)
    # A classifier that was trained under the plain name learnt with the plain GELU.
    is_pretrained = projects or not claims.has("head.weight")
    states_activation = "act_layer" in (values.get("model_args") or {})
    if (
        is_pretrained
        and not states_activation
        and is_natively_quick_gelu(architecture, _tag(values))
    ):
        arguments["act_layer"] = "quick_gelu"
        origins["activation"] = f"the tag {_tag(values)}"
    stated_size = _stated_size(values)
    tower = _claim(claims, arguments, stated_size, projects)
    patch, grid = tower.architecture.patch, tower.stored_grid
    if not stated_size or (
        config.is_borrowed and grid != _built_grid(arguments, stated_size, patch)
    ):
        stated_size = grid[0] * patch, grid[1] * patch
        origins["size"] = "the position table"
    labels, origins["labels"] = _labels(config, tower.num_classes)
    preprocessing, stated = _preprocessing(config, stated_size, overrides)
    scoring, origins = config.scoring(tower.num_classes), stated | origins
    checkpoint = pretrained_checkpoint(
        name, "timm", claims, tower, preprocessing, labels, scoring, overrides, origins
    )
    is_plain = scoring == replace(config, describes_head=False).scoring(tower.num_classes)
    return checkpoint if is_plain else replace(checkpoint, choices=(scoring,))


def _pretrained(values: Config) -> Config:
    """An older config is flat."""
    return dict(values.get("pretrained_cfg", values))


def _stated_size(values: Config) -> Size | None:
    """A model of fixed size takes what it was built for, whatever its `input_size` still says."""
    pretrained, arguments = _pretrained(values), values.get("model_args") or {}
    is_fixed = pretrained.get("fixed_input_size", True) and not arguments.get("dynamic_img_size")
    listed, built = (pretrained.get("input_size") or [])[1:], arguments.get("img_size")
    size = (built or listed) if is_fixed else (listed or built)
    return as_size(size) if size else None


def _built_grid(
    arguments: Arguments, size: Size | None, patch: int, rows: int | None = None
) -> Size:
    return grid_of(as_size(arguments.get("img_size") or size or 224), patch, rows)


def _architecture(claims: Claims, arguments: Arguments) -> Architecture:
    depth = arguments.get("depth") or next(
        index for index in itertools.count(1) if not claims.has(f"blocks.{index}.norm1.weight")
    )
    if arguments["num_heads"] < 1:
        raise ValueError(f"num_heads is {arguments['num_heads']}")
    encoder = Encoder(
        arguments["embed_dim"],
        depth,
        arguments["num_heads"],
        arguments["eps"],
        ACTIVATIONS[arguments["act_layer"]],
        norms_attended=arguments.get("scale_attn_inner", False),
        norms_hidden=arguments.get("scale_mlp", False),
    )
    _, channels, patch, _ = claims.shape("patch_embed.proj.weight")
    prefix = arguments["class_token"] + arguments["distilled"] + arguments["reg_tokens"]
    pooling = Pooling.TWO_TOKENS if arguments["distilled"] else POOLINGS[arguments["global_pool"]]
    pool_heads = 0
    if pooling == Pooling.ATTENTION and arguments["eva"]:
        pooling, pool_heads = Pooling.ATTENTION_OVER_ALL, arguments["attn_pool_num_heads"] or 0
    rotary = None
    if arguments.get("rope_type") == "dinov3":
        rotary = centred_rotary(DINOV3_ROTARY_BASE)
    elif arguments.get("rope_type"):
        rows, columns = map(float, as_size(arguments["ref_feat_shape"]))
        rotary = Rotary(ROTARY_BASE, (rows, columns), float(arguments["rope_grid_offset"]))
    return Architecture(encoder, patch, channels, prefix, pooling, rotary, pool_heads)


def _claim(claims: Claims, arguments: Arguments, size: Size | None, projects: bool) -> Tower:
    architecture, distilled = _architecture(claims, arguments), arguments["distilled"]
    width, pooling = architecture.encoder.width, architecture.pooling
    claims.patch_kernel("patch_embed.proj", architecture, bias=not arguments["pre_norm"])
    for role, tensor, count in (
        ("class_token", "cls_token", int(arguments["class_token"])),
        ("second_token", "dist_token", int(distilled)),
        ("registers", "reg_token", arguments["reg_tokens"]),
    ):
        if count:
            claims.take(role, tensor, 1, count, width)
    grid = _built_grid(arguments, size, architecture.patch)
    if arguments.get("use_abs_pos_emb", True):
        positioned = 0 if arguments["no_embed_class"] else architecture.prefix_tokens
        patches = claims.shape("pos_embed")[1] - positioned
        grid = _built_grid(arguments, size, architecture.patch, patches)
        claims.take("positions", "pos_embed", 1, positioned + math.prod(grid), width)
    if arguments["pre_norm"]:
        claims.layer("early_norm", "norm_pre", width)
    _claim_blocks(claims, arguments, architecture.encoder)

    fc_norm = pooling == Pooling.MEAN if arguments["fc_norm"] is None else arguments["fc_norm"]
    if arguments["final_norm"] and not fc_norm:
        claims.layer("final_norm", "norm", width)
    if fc_norm and (arguments["final_norm"] or arguments["eva"]):
        claims.layer("pooled_norm", "fc_norm", width)
    if arguments["global_pool"] == "map":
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
    return Tower(
        architecture,
        grid,
        True,
        embedding_width,
        classes,
        turns_neighbours=arguments.get("rope_type") == "cat",
        turns_columns_first=arguments.get("rope_grid_indexing") == "xy",
    )


def _claim_blocks(claims: Claims, arguments: Arguments, encoder: Encoder) -> None:
    is_fused, has_bias = arguments.get("qkv_fused", True), arguments["qkv_bias"]
    names = {**BLOCK, **(FUSED if is_fused else SEPARATE)}
    unbiased: tuple[str, ...] = () if has_bias else QKV
    if has_bias and arguments.get("attn_type") == "eva":  # its keys have no bias
        unbiased = ("qkv", "key")
        names |= EVA_BIASES if is_fused else {}
    scales = EVA_LAYER_SCALE if arguments["eva"] else LAYER_SCALE
    if arguments["init_values"] or claims.has(f"blocks.0.{scales['scale1'][0]}"):
        names |= scales
    claims.blocks("blocks", "blocks", names, encoder, unbiased)


def _tag(values: Config) -> str:
    return str(_pretrained(values).get("tag") or "")


def _stated(values: Config, key: str) -> Any:
    return values.get(key) or _pretrained(values).get(key)


def _head_is_projection(config: ConfigFile, claims: Claims) -> bool:
    values = config.values
    return (
        re.search("_clip_|_pe_core_", values["architecture"]) is not None
        and "_ft_" not in _tag(values)
        and not _stated(values, "label_names")
        and claims.has("head.weight")
        and claims.rows("head") in CLIP_PROJECTION_WIDTHS
        and (config.describes_head or claims.rows("head") == _stated(values, "num_classes"))
    )


def _labels(config: ConfigFile, num_classes: int) -> tuple[tuple[str, ...], str]:
    path, values = config.path, config.values
    if not config.describes_head:
        return (), "none, since the head is new"
    names = _stated(values, "label_names") or values.get("labels")
    if not names or not num_classes:
        # A thousand classes alone do not make a head ImageNet's; its tag has to say so.
        if num_classes == 1000 and re.search(r"in1k(_\d+)?$", _tag(values)):
            return tuple(imagenet_classes().values()), f"ImageNet-1k, by the tag {_tag(values)}"
        return (), path.name
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(num_classes)]
    if len(names) != num_classes and (num_classes, len(names)) != (1, 2):
        if not values.get("label_names") and not values.get("labels"):
            return (), "none, since those in pretrained_cfg are an earlier head's"
        raise WeightsError(
            f"{path}: has {len(names)} labels for {num_classes} classes. Correct it."
        )
    descriptions = _stated(values, "label_descriptions") or {}
    return tuple(str(descriptions.get(name, name)) for name in names), path.name


def _preprocessing(
    config: ConfigFile, size: Size, overrides: Overrides
) -> tuple[Preprocessing, dict[str, str]]:
    path, pretrained = config.path, _pretrained(config.values)
    if not pretrained.get("input_size") and not pretrained.get("mean"):
        mean, std = require_preprocessing_flags(f"{path}: has no pretrained_cfg", overrides)
        pretrained |= {"mean": mean, "std": std, "crop_pct": pretrained.get("crop_pct") or 1}
    crop_mode = pretrained.get("crop_mode") or "center"
    if crop_mode not in CROP_MODES and not overrides.resize:
        raise WeightsError(f"{path}: crop_mode {crop_mode!r} is not supported. Pass --resize.")
    size = overrides.size or size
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
