"""Readers of transformers checkpoints: ViT, DeiT, DINOv2, CLIP and SigLIP."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.claims import Claims, Names
from vitcli.checkpoints.huggingface_processor import read_processor
from vitcli.checkpoints.pretrained import Tower, as_size, pretrained_checkpoint
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.tokenizer import read_tokenizer
from vitcli.errors import WeightsError
from vitcli.spec import Activation, Architecture, Encoder, Overrides, Pooling, Scoring, TextTower
from vitcli.vectors import Tensors

Config = dict[str, Any]

# What transformers assumes for keys that config.json leaves out.
BASE: Config = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "hidden_act": "gelu",
    "qkv_bias": True,
}
CLIP = BASE | {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}
SIGLIP = BASE | {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
DEFAULTS: dict[str, Config] = {
    "vit": BASE | {"layer_norm_eps": 1e-12},
    "deit": BASE | {"layer_norm_eps": 1e-12},
    "dinov2": BASE | {"layer_norm_eps": 1e-6, "patch_size": 14},
    "dinov2_with_registers": BASE | {"layer_norm_eps": 1e-6, "num_register_tokens": 4},
    "clip": CLIP | {"patch_size": 32},
    "siglip": SIGLIP,
}
TEXT_DEFAULTS: dict[str, Config] = {
    "clip": CLIP | {"hidden_size": 512, "num_attention_heads": 8, "max_position_embeddings": 77},
    "siglip": SIGLIP | {"max_position_embeddings": 64},
}
ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_new": Activation.TANH_GELU,
    "gelu_fast": Activation.TANH_GELU,
    "gelu_pytorch_tanh": Activation.TANH_GELU,
    "quick_gelu": Activation.QUICK_GELU,
}

# Second names are those of transformers 5 in memory, which a raw state_dict() keeps.
ATTENTION: Names = {
    "query": ("attention.attention.query", "attention.q_proj"),
    "key": ("attention.attention.key", "attention.k_proj"),
    "value": ("attention.attention.value", "attention.v_proj"),
    "out": ("attention.output.dense", "attention.o_proj"),
}
VIT_BLOCK: Names = {
    **ATTENTION,
    "norm1": ("layernorm_before",),
    "norm2": ("layernorm_after",),
    "up": ("intermediate.dense", "mlp.fc1"),
    "down": ("output.dense", "mlp.fc2"),
}
DINOV2_BLOCK: Names = {
    **ATTENTION,
    "norm1": ("norm1",),
    "norm2": ("norm2",),
    "gate": ("mlp.gate_proj",),
    "up": ("mlp.fc1", "mlp.weights_in", "mlp.up_proj"),
    "down": ("mlp.fc2", "mlp.weights_out", "mlp.down_proj"),
    "scale1": ("layer_scale1.lambda1",),
    "scale2": ("layer_scale2.lambda1",),
}
CLIP_BLOCK: Names = {
    "norm1": ("layer_norm1",),
    "norm2": ("layer_norm2",),
    "query": ("self_attn.q_proj",),
    "key": ("self_attn.k_proj",),
    "value": ("self_attn.v_proj",),
    "out": ("self_attn.out_proj",),
    "up": ("mlp.fc1",),
    "down": ("mlp.fc2",),
}


@dataclass(frozen=True)
class _Source:
    family: str
    path: Path
    config: Config
    vision: Config
    claims: Claims

    def encoder(self, section: Config, causal: bool = False) -> Encoder:
        activation = _activation(self.path, self.family, section)
        sizes = section["hidden_size"], section["num_hidden_layers"], section["num_attention_heads"]
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"width, layers and heads are {sizes}")
        return Encoder(*sizes, float(section["layer_norm_eps"]), activation, causal)

    def architecture(self, prefix_tokens: int, pooling: Pooling) -> Architecture:
        patch, channels = as_size(self.vision["patch_size"])[0], self.vision["num_channels"]
        return Architecture(self.encoder(self.vision), patch, channels, prefix_tokens, pooling)

    def grid(self, patch: int) -> tuple[int, int]:
        height, width = as_size(self.vision["image_size"])
        return height // patch, width // patch


def _activation(path: Path, family: str, section: Config) -> Activation:
    if section.get("use_swiglu_ffn") and family.startswith("dinov2"):
        return Activation.SWIGLU
    if section["hidden_act"] not in ACTIVATIONS:
        raise WeightsError(
            f"{path}: hidden_act {section['hidden_act']!r} is not supported. "
            f"Supported: {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[section["hidden_act"]]


def supported_family(path: Path, config: Config) -> tuple[str, Config]:
    """The family and its image tower's settings. Refuses what the config alone rules out."""
    model_type = str(config["model_type"])
    family = model_type.removesuffix("_vision_model")
    if family not in DEFAULTS:
        raise WeightsError(
            f"{path}: model_type {model_type!r} is not supported. Supported: {', '.join(DEFAULTS)}."
        )
    if "auto_map" in config or config.get("quantization_config") or config.get("pruned_heads"):
        option = next(k for k in ("auto_map", "quantization_config", "pruned_heads") if k in config)
        raise WeightsError(
            f"{path}: {option} is not supported, and a checkpoint's own code is never run. "
            "Use a checkpoint of the stock architecture."
        )
    stated = _section(config, "vision_config") if model_type in TEXT_DEFAULTS else config
    vision = DEFAULTS[family] | stated
    _activation(path, family, vision)
    return family, vision


def read_huggingface(
    name: str, files: TensorFiles, path: Path, config: Config, overrides: Overrides
) -> Checkpoint:
    family, vision = supported_family(path, config)
    source = _Source(family, path, config, vision, Claims(files))
    tower = _claim_dual_encoder(source) if family in TEXT_DEFAULTS else _claim_vit(source)
    labels: tuple[str, ...] = ()
    if tower.num_classes and (names := config.get("id2label")):
        if sorted(map(int, names)) != list(range(tower.num_classes)):
            raise WeightsError(
                f"{path}: id2label has {len(names)} entries for a head of {tower.num_classes} "
                "classes, or has gaps. Correct it."
            )
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
    preprocessing, origins = read_processor(path.parent, family, tower, overrides)
    origins |= dict.fromkeys(("num_heads", "channels", "labels"), path.name)
    scoring = _scoring(config, tower.num_classes)
    return pretrained_checkpoint(
        name, family, source.claims, tower, preprocessing, labels, scoring, overrides, origins
    )


def _section(config: Config, key: str) -> Config:
    # A legacy `_dict` section replaces the plain one whole, defaults included.
    legacy = config.get(f"{key}_dict")
    return dict(legacy if legacy is not None else config.get(key) or {})


def _scoring(config: Config, num_classes: int) -> Scoring:
    problem = config.get("problem_type")
    if problem == "multi_label_classification" or (num_classes == 1 and problem != "regression"):
        return Scoring.SIGMOID
    return Scoring.RAW if problem == "regression" else Scoring.SOFTMAX


def _claim_vit(source: _Source) -> Tower:
    family, claims = source.family, source.claims
    is_dinov2, is_deit = family.startswith("dinov2"), family == "deit"
    root = f"{family}." if claims.has(f"{family}.embeddings.cls_token") else ""
    registers = source.vision["num_register_tokens"] if family == "dinov2_with_registers" else 0
    distilled = claims.has("distillation_classifier.weight")
    pooling = Pooling.TWO_TOKENS if distilled else Pooling.CLASS_TOKEN
    architecture = source.architecture(
        1 + is_deit + registers, Pooling.CLASS_TOKEN_AND_MEAN if is_dinov2 else pooling
    )
    encoder, patch = architecture.encoder, architecture.patch
    width, grid = encoder.width, source.grid(patch)

    embeddings = f"{root}embeddings"
    kernel = width, architecture.channels, patch, patch
    claims.layer("patch", f"{embeddings}.patch_embeddings.projection", *kernel)
    claims.take("class_token", f"{embeddings}.cls_token", 1, 1, width)
    if is_deit:
        claims.take("second_token", f"{embeddings}.distillation_token", 1, 1, width)
    if family == "dinov2_with_registers":
        claims.take("registers", f"{embeddings}.register_tokens", 1, registers, width)
    rows = 1 + is_deit + math.prod(grid)
    claims.take("positions", f"{embeddings}.position_embeddings", 1, rows, width)
    stack = "layers" if claims.has(f"{root}layers.0.mlp.fc1.weight") else "encoder.layer"
    names = DINOV2_BLOCK if is_dinov2 else VIT_BLOCK
    claims.blocks("blocks", root + stack, names, encoder, source.vision["qkv_bias"])
    claims.layer("final_norm", f"{root}layernorm", width)

    embedding_width = 2 * width if is_dinov2 or distilled else width
    if distilled:
        classes = claims.head("cls_classifier", width)
        claims.layer("second_head", "distillation_classifier", classes, width)
    else:
        classes = claims.head("classifier", embedding_width)
    claims.finish((f"{embeddings}.mask_token", f"{root}pooler.*"))
    antialias = family == "dinov2_with_registers"
    return Tower(architecture, grid, antialias, embedding_width, classes, always_resizes=is_dinov2)


def _claim_dual_encoder(source: _Source) -> Tower:
    claims, is_clip = source.claims, source.family == "clip"
    root = "" if claims.has("embeddings.patch_embedding.weight") else "vision_model."
    width = source.vision["hidden_size"]
    classes = claims.head("classifier", width)
    # Fine-tuned classifiers average the patches, and leave the pretraining pooling unused.
    pretrained_pooling = Pooling.CLASS_TOKEN if is_clip else Pooling.ATTENTION
    averages = classes or not source.vision.get("vision_use_head", True)
    architecture = source.architecture(
        int(is_clip), Pooling.MEAN if averages else pretrained_pooling
    )
    patch, grid = architecture.patch, source.grid(architecture.patch)

    kernel = width, architecture.channels, patch, patch
    claims.layer("patch", f"{root}embeddings.patch_embedding", *kernel, bias=not is_clip)
    rows = is_clip + math.prod(grid)
    claims.take("positions", f"{root}embeddings.position_embedding.weight", rows, width)
    claims.blocks("blocks", f"{root}encoder.layers", CLIP_BLOCK, architecture.encoder)
    ignored, embedding_width = ["*.position_ids"], width
    if is_clip:
        claims.take("class_token", f"{root}embeddings.class_embedding", width)
        claims.layer("early_norm", f"{root}pre_layrnorm", width)
    if classes:
        ignored.append(f"{root}post_layernorm.*" if is_clip else f"{root}head.*")
    if not (classes and is_clip):
        claims.layer("final_norm", f"{root}post_layernorm", width)
    if architecture.pooling == Pooling.ATTENTION:
        head = f"{root}head"
        claims.take("probe", f"{head}.probe", 1, 1, width)
        claims.take("pool.qkv.weight", f"{head}.attention.in_proj_weight", 3 * width, width)
        claims.take("pool.qkv.bias", f"{head}.attention.in_proj_bias", 3 * width)
        claims.pool_tail(f"{head}.attention.out_proj", f"{head}.layernorm", f"{head}.mlp", width)
    if is_clip and not classes and claims.has("visual_projection.weight"):
        embedding_width = claims.rows("visual_projection")
        claims.layer("projection", "visual_projection", embedding_width, width, bias=False)
    text = _claim_text(source, embedding_width) if claims.has("logit_scale") else None
    claims.finish(tuple(ignored))
    return Tower(architecture, grid, False, embedding_width, classes, text=text)


def _claim_text(source: _Source, embedding_width: int) -> tuple[TextTower, TextSource]:
    claims, is_clip = source.claims, source.family == "clip"
    section = TEXT_DEFAULTS[source.family] | _section(source.config, "text_config")
    encoder, length = source.encoder(section, causal=is_clip), section["max_position_embeddings"]
    width, embeddings = encoder.width, "text_model.embeddings"
    vocabulary = claims.rows(f"{embeddings}.token_embedding")
    claims.take("text.vocabulary", f"{embeddings}.token_embedding.weight", vocabulary, width)
    claims.take("text.positions", f"{embeddings}.position_embedding.weight", length, width)
    claims.blocks("text.blocks", "text_model.encoder.layers", CLIP_BLOCK, encoder)
    claims.layer("text.final_norm", "text_model.final_layer_norm", width)
    projection = "text_projection" if is_clip else "text_model.head"
    claims.layer("text.projection", projection, embedding_width, width, bias=not is_clip)
    for scalar in ("logit_scale",) if is_clip else ("logit_scale", "logit_bias"):
        claims.take(f"text.{scalar}", scalar, *(1,) * len(claims.shape(scalar)))

    def read_tensors() -> Tensors:
        from vitcli.checkpoints.folding import fold_text_tower

        return fold_text_tower(claims.read(text=True), encoder.depth)

    folder = source.path.parent
    return (
        TextTower(encoder, length, Scoring.SOFTMAX if is_clip else Scoring.SIGMOID),
        TextSource(read_tensors, lambda: read_tokenizer(folder, length, is_clip)),
    )
