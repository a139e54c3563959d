"""Reader of open_clip checkpoints whose towers are its own plain transformers."""

import math
from pathlib import Path

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.claims import Claims, Names
from vitcli.checkpoints.configs import Config, ConfigFile
from vitcli.checkpoints.pretrained import (
    Tower,
    as_size,
    grid_of,
    pretrained_checkpoint,
    text_source,
)
from vitcli.checkpoints.settings import CLIP_MEAN, CLIP_STD
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.tokenizer import read_tokenizer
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
    TextTower,
)

EPS = 1e-5
# The options that are read, with open_clip's defaults.
MODEL: Config = {"quick_gelu": False, "embed_dim": None, "vision_cfg": None, "text_cfg": None}
VISION: Config = {
    "layers": 12,
    "width": 768,
    "head_width": 64,
    "patch_size": 16,
    "image_size": 224,
    "no_ln_pre": False,
    "final_ln_after_pool": False,
    "pool_type": "tok",
}
TEXT: Config = {"layers": 12, "width": 512, "heads": 8, "context_length": 77}
# The tensors show these, or they matter only in training or to another kind of tower.
HARMLESS = {
    *("custom_text", "init_logit_scale", "init_logit_bias", "nonscalar_logit_scale", "mlp_ratio"),
    *("ls_init_value", "patch_dropout", "output_tokens", "vocab_size", "proj_bias"),
    *("pos_embed_type", "attn_pooler_queries", "attn_pooler_heads", "timm_pool", "timm_proj"),
    *("hf_model_pretrained", "hf_proj_type", "hf_pooler_type"),
}
# Any other option has to be unset, or to have this value.
PLAIN: Config = {"pool_type": "argmax", "proj_type": "linear", "text_arch": "clip"}
POOLINGS = {"tok": Pooling.CLASS_TOKEN, "avg": Pooling.MEAN}
RESIZE_MODES = {"shortest": Resize.CROP, "squash": Resize.STRETCH}
BLOCK: Names = {
    "norm1": ("ln_1",),
    "norm2": ("ln_2",),
    "qkv": ("attn.in_proj",),
    "out": ("attn.out_proj",),
    "up": ("mlp.c_fc",),
    "down": ("mlp.c_proj",),
}
LAYER_SCALE: Names = {"scale1": ("ls_1.gamma",), "scale2": ("ls_2.gamma",)}


def supported_towers(path: Path, config: Config) -> tuple[Config, Config, Config]:
    """The settings of the model, of its image tower and of its text tower."""

    def refuse(option: str, value: object) -> WeightsError:
        return WeightsError(
            f"{path}: {option} {value!r} is not supported. Use a model with plain ViT and text "
            "towers, or this one's timm or transformers form."
        )

    def completed(stated: Config, defaults: Config) -> Config:
        for option, value in stated.items():
            if value and option not in HARMLESS | defaults.keys() and value != PLAIN.get(option):
                raise refuse(option, value)
        return defaults | stated

    model = completed(config["model_cfg"], MODEL)
    vision, text = completed(model["vision_cfg"], VISION), completed(model["text_cfg"], TEXT)
    if not isinstance(vision["layers"], int):
        raise refuse("a ResNet, with layers", vision["layers"])
    if vision["pool_type"] not in POOLINGS:
        raise refuse("pool_type", vision["pool_type"])
    return model, vision, text


def read_open_clip(
    name: str, files: TensorFiles, config: ConfigFile, overrides: Overrides
) -> Checkpoint:
    model, vision, text = supported_towers(config.path, config.values)
    activation = Activation.QUICK_GELU if model["quick_gelu"] else Activation.GELU
    claims, width, embedding_width = Claims(files), vision["width"], model["embed_dim"]
    encoder = Encoder(width, vision["layers"], width // vision["head_width"], EPS, activation)
    patch = as_size(vision["patch_size"])[0]
    architecture = Architecture(encoder, patch, 3, pooling=POOLINGS[vision["pool_type"]])
    size, positions = as_size(vision["image_size"]), "visual.positional_embedding"
    grid = grid_of(size, patch, claims.shape(positions)[0] - 1)
    if config.is_borrowed and grid != grid_of(size, patch):
        size = grid[0] * patch, grid[1] * patch

    claims.patch_kernel("visual.conv1", architecture, bias=False)
    claims.take("class_token", "visual.class_embedding", width)
    claims.take("positions", positions, 1 + math.prod(grid), width)
    if not vision["no_ln_pre"]:
        claims.layer("early_norm", "visual.ln_pre", width)
    _claim_blocks(claims, "blocks", "visual.", encoder)
    norm = "pooled_norm" if vision["final_ln_after_pool"] else "final_norm"
    claims.layer(norm, "visual.ln_post", width)
    claims.take("projection.transposed", "visual.proj", width, embedding_width)
    words = Encoder(text["width"], text["layers"], text["heads"], EPS, activation, causal=True)
    text_half = _claim_text(claims, config, words, text["context_length"], embedding_width)
    claims.finish()

    tower = Tower(architecture, grid, True, embedding_width, 0, text=text_half)
    preprocessing, origins = _preprocessing(config, overrides.size or size, overrides)
    return pretrained_checkpoint(
        name, "open_clip", claims, tower, preprocessing, (), Scoring.SOFTMAX, overrides, origins
    )


def _claim_blocks(claims: Claims, role: str, root: str, encoder: Encoder) -> None:
    start = f"{root}transformer.resblocks"
    names = {**BLOCK, **LAYER_SCALE} if claims.has(f"{start}.0.ls_1.gamma") else BLOCK
    claims.blocks(role, start, names, encoder)


def _claim_text(
    claims: Claims, config: ConfigFile, encoder: Encoder, length: int, embedding_width: int
) -> tuple[TextTower, TextSource]:
    root, width = "text." if claims.has("text.positional_embedding") else "", encoder.width
    vocabulary = f"{root}token_embedding"
    claims.take("text.vocabulary", f"{vocabulary}.weight", claims.rows(vocabulary), width)
    claims.take("text.positions", f"{root}positional_embedding", length, width)
    _claim_blocks(claims, "text.blocks", root, encoder)
    claims.layer("text.final_norm", f"{root}ln_final", width)
    if claims.has(projection := f"{root}text_projection"):
        claims.take("text.projection.transposed", projection, width, embedding_width)
    else:
        claims.layer("text.projection", projection, embedding_width, width)
    has_bias = claims.has("logit_bias")  # it was trained with SigLIP's loss
    claims.logit_scalars(has_bias)
    folder = config.folder_with("tokenizer.json")
    return (
        TextTower(encoder, length, Scoring.SIGMOID if has_bias else Scoring.SOFTMAX),
        text_source(claims, encoder.depth, lambda: read_tokenizer(folder, length, True, True)),
    )


def _preprocessing(
    config: ConfigFile, size: tuple[int, int], overrides: Overrides
) -> tuple[Preprocessing, dict[str, str]]:
    stated = config.values.get("preprocess_cfg") or {}
    mode = stated.get("resize_mode") or "shortest"
    if mode not in RESIZE_MODES and not overrides.resize:
        raise WeightsError(f"{config.path}: resize_mode {mode!r} is not supported. Pass --resize.")
    preprocessing = Preprocessing(
        size=size,
        resize_to=size,
        mean=tuple(stated.get("mean") or CLIP_MEAN),
        std=tuple(stated.get("std") or CLIP_STD),
        resize=RESIZE_MODES.get(mode, Resize.CROP),
        resample=Resample.BILINEAR
        if stated.get("interpolation") == "bilinear"
        else Resample.BICUBIC,
        round_crop=True,
    )
    keys = {"mean": "mean", "std": "std", "resize": "resize_mode", "resample": "interpolation"}
    name = config.path.name
    origins = {k: name if stated.get(key) else "open_clip's default" for k, key in keys.items()}
    return preprocessing, origins | dict.fromkeys(("size", "num_heads"), name)
