"""Readers of transformers checkpoints: ViT, DeiT, DINOv2, DINOv3, CLIP and SigLIP."""

import math
from dataclasses import dataclass, replace

from vitcli.checkpoints.checkpoint import Checkpoint, TextSource
from vitcli.checkpoints.claims import QKV, Claims, Names
from vitcli.checkpoints.configs import Config, ConfigFile
from vitcli.checkpoints.huggingface_config import (
    TEXT_DEFAULTS,
    activation_of,
    section_of,
    supported_family,
)
from vitcli.checkpoints.huggingface_processor import read_processor
from vitcli.checkpoints.pretrained import (
    Tower,
    as_size,
    centred_rotary,
    grid_of,
    pretrained_checkpoint,
    text_source,
)
from vitcli.checkpoints.tensor_files import TensorFiles
from vitcli.checkpoints.tokenizer import read_tokenizer
from vitcli.errors import WeightsError
from vitcli.spec import Architecture, Encoder, Overrides, Pooling, Scoring, Size, TextTower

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
DINOV3_BIASES = {
    "query": "query_bias",
    "key": "key_bias",
    "value": "value_bias",
    "out": "proj_bias",
    **dict.fromkeys(("gate", "up", "down"), "mlp_bias"),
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
    config: ConfigFile
    vision: Config
    claims: Claims

    def encoder(self, section: Config, causal: bool = False) -> Encoder:
        activation = activation_of(self.config.path, self.family, section)
        sizes = section["hidden_size"], section["num_hidden_layers"], section["num_attention_heads"]
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"width, layers and heads are {sizes}")
        return Encoder(*sizes, float(section["layer_norm_eps"]), activation, causal)

    def architecture(self, prefix_tokens: int, pooling: Pooling) -> Architecture:
        patch, channels = as_size(self.vision["patch_size"])[0], self.vision["num_channels"]
        return Architecture(self.encoder(self.vision), patch, channels, prefix_tokens, pooling)

    def grid(self, patch: int, positions: str, prefix_rows: int) -> Size:
        stored = self.claims.shape(positions)[-2] - prefix_rows if self.config.is_borrowed else None
        return grid_of(as_size(self.vision["image_size"]), patch, stored)


def read_huggingface(
    name: str, files: TensorFiles, config: ConfigFile, overrides: Overrides
) -> Checkpoint:
    path = config.path
    family, vision = supported_family(path, config.values)
    source = _Source(family, config, vision, Claims(files))
    claim = _claim_dinov3 if family == "dinov3_vit" else _claim_vit
    tower = _claim_dual_encoder(source) if family in TEXT_DEFAULTS else claim(source)
    labels: tuple[str, ...] = ()
    if tower.num_classes and config.describes_head and (names := config.values.get("id2label")):
        if sorted(map(int, names)) != list(range(tower.num_classes)):
            raise WeightsError(
                f"{path}: id2label has {len(names)} entries for a head of {tower.num_classes} "
                "classes, or has gaps. Correct it."
            )
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
    folder = config.folder_with("*processor_config.json")
    preprocessing, origins = read_processor(folder, family, tower, overrides)
    origins |= dict.fromkeys(("num_heads", "channels", "labels"), path.name)
    scoring = config.scoring(tower.num_classes)
    return pretrained_checkpoint(
        name, family, source.claims, tower, preprocessing, labels, scoring, overrides, origins
    )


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
    encoder, embeddings = architecture.encoder, f"{root}embeddings"
    positions = f"{embeddings}.position_embeddings"
    width, grid = encoder.width, source.grid(architecture.patch, positions, 1 + is_deit)

    claims.patch_kernel(f"{embeddings}.patch_embeddings.projection", architecture)
    claims.take("class_token", f"{embeddings}.cls_token", 1, 1, width)
    if is_deit:
        claims.take("second_token", f"{embeddings}.distillation_token", 1, 1, width)
    if family == "dinov2_with_registers":
        claims.take("registers", f"{embeddings}.register_tokens", 1, registers, width)
    rows = 1 + is_deit + math.prod(grid)
    claims.take("positions", positions, 1, rows, width)
    stack = "layers" if claims.has(f"{root}layers.0.mlp.fc1.weight") else "encoder.layer"
    names = DINOV2_BLOCK if is_dinov2 else VIT_BLOCK
    claims.blocks("blocks", root + stack, names, encoder, () if source.vision["qkv_bias"] else QKV)
    claims.layer("final_norm", f"{root}layernorm", width)

    embedding_width = 2 * width if is_dinov2 or distilled else width
    if distilled:
        classes = claims.head("cls_classifier", width)
        claims.layer("second_head", "distillation_classifier", classes, width)
    else:
        classes = claims.head("classifier", embedding_width)
    claims.finish(("*embeddings.mask_token", f"{root}pooler.*", "pooler.*"))
    antialias = family == "dinov2_with_registers"
    return Tower(architecture, grid, antialias, embedding_width, classes, always_resizes=is_dinov2)


def _claim_dinov3(source: _Source) -> Tower:
    claims, vision = source.claims, source.vision
    registers = vision["num_register_tokens"]
    architecture = replace(
        source.architecture(1 + registers, Pooling.CLASS_TOKEN),
        rotary=centred_rotary(vision["rope_theta"]),
    )
    width = architecture.encoder.width
    claims.patch_kernel("embeddings.patch_embeddings", architecture)
    claims.take("class_token", "embeddings.cls_token", 1, 1, width)
    claims.take("registers", "embeddings.register_tokens", 1, registers, width)
    stack = "layer" if claims.has("layer.0.norm1.weight") else "model.layer"
    unbiased = [part for part, key in DINOV3_BIASES.items() if not vision.get(key, True)]
    claims.blocks("blocks", stack, DINOV2_BLOCK, architecture.encoder, unbiased)
    claims.layer("final_norm", "norm", width)
    claims.finish(("embeddings.mask_token",))
    grid = grid_of(as_size(vision["image_size"]), architecture.patch)
    return Tower(architecture, grid, False, width, 0, always_resizes=True)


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
    positions = f"{root}embeddings.position_embedding.weight"
    grid = source.grid(architecture.patch, positions, is_clip)

    claims.patch_kernel(f"{root}embeddings.patch_embedding", architecture, bias=not is_clip)
    claims.take("positions", positions, is_clip + math.prod(grid), width)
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
        claims.layer("pool.qkv", f"{head}.attention.in_proj", 3 * width, width)
        claims.pool_tail(f"{head}.attention.out_proj", f"{head}.layernorm", f"{head}.mlp", width)
    if is_clip and not classes and claims.has("visual_projection.weight"):
        embedding_width = claims.rows("visual_projection")
        claims.layer("projection", "visual_projection", embedding_width, width, bias=False)
    text = (
        _claim_text(source, embedding_width) if claims.has("logit_scale") and not classes else None
    )
    claims.finish(tuple(ignored))
    return Tower(architecture, grid, False, embedding_width, classes, text=text)


def _claim_text(source: _Source, embedding_width: int) -> tuple[TextTower, TextSource]:
    claims, is_clip = source.claims, source.family == "clip"
    section = TEXT_DEFAULTS[source.family] | section_of(source.config.values, "text_config")
    encoder, length = source.encoder(section, causal=is_clip), section["max_position_embeddings"]
    width, embeddings = encoder.width, "text_model.embeddings"
    vocabulary = claims.rows(f"{embeddings}.token_embedding")
    claims.take("text.vocabulary", f"{embeddings}.token_embedding.weight", vocabulary, width)
    claims.take("text.positions", f"{embeddings}.position_embedding.weight", length, width)
    claims.blocks("text.blocks", "text_model.encoder.layers", CLIP_BLOCK, encoder)
    claims.layer("text.final_norm", "text_model.final_layer_norm", width)
    projection = "text_projection" if is_clip else "text_model.head"
    claims.layer("text.projection", projection, embedding_width, width, bias=not is_clip)
    claims.logit_scalars(has_bias=not is_clip)
    folder = source.config.folder_with("tokenizer.json")
    return (
        TextTower(encoder, length, Scoring.SOFTMAX if is_clip else Scoring.SIGMOID),
        text_source(claims, encoder.depth, lambda: read_tokenizer(folder, length, is_clip)),
    )
