"""The timm architectures that are accepted, and what their configs leave unsaid."""

import re
from pathlib import Path
from typing import Any

from vitcli.checkpoints.configs import Config
from vitcli.errors import WeightsError
from vitcli.spec import Activation, Pooling

Arguments = dict[str, Any]

# Size word -> width, heads. Width / 64 is wrong for several.
SIZES = {
    "tiny": (192, 3),
    "xsmall": (256, 4),
    "wee": (256, 4),
    "little": (320, 5),
    "small": (384, 6),
    "medium": (512, 8),
    "mediumd": (512, 8),
    "betwixt": (640, 10),
    "base": (768, 12),
    "so150m2": (832, 13),
    "so150m": (896, 14),
    "intern300m": (1024, 16),
    "large": (1024, 16),
    "so400m": (1152, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "giantopt": (1536, 16),
    "gigantic": (1664, 16),
    "7b": (4096, 32),
}
DEFAULTS: Arguments = {
    "global_pool": "token",
    "class_token": True,
    "reg_tokens": 0,
    "no_embed_class": False,
    "qkv_bias": True,
    "init_values": None,
    "pre_norm": False,
    "final_norm": True,
    "fc_norm": None,
    "act_layer": "gelu",
    "eps": 1e-6,
    "distilled": False,
    "eva": False,
}
# Of timm's other class, Eva.
EVA: Arguments = {
    "eva": True,
    "global_pool": "avg",
    "attn_type": "eva",
    "qkv_fused": True,
    "scale_mlp": False,
    "scale_attn_inner": False,
    "use_abs_pos_emb": True,
    "attn_pool_num_heads": None,
    "rope_type": None,
    "rope_grid_offset": 0,
    "rope_grid_indexing": "ij",
    "ref_feat_shape": None,
}
SCALED: Arguments = {"init_values": 1}
CLIP: Arguments = {"pre_norm": True, "eps": 1e-5}
GAP: Arguments = {"class_token": False, "global_pool": "avg"}
SIGLIP: Arguments = {"class_token": False, "global_pool": "map"}
SIGLIP_GAP = GAP | {"fc_norm": False}
TANH: Arguments = {"act_layer": "gelu_tanh"}
REGISTERS: Arguments = {"no_embed_class": True, "reg_tokens": 4}
PLUS: Arguments = {"embed_dim": 896, "num_heads": 14}
WIDE_GIANT: Arguments = {"embed_dim": 1536, "num_heads": 24}
SWIGLU: Arguments = {"act_layer": "swiglu"}
TOKEN: Arguments = {"global_pool": "token"}
GIANT_DINOV2 = SCALED | WIDE_GIANT | SWIGLU
TIPS = SCALED | REGISTERS | {"reg_tokens": 1}
RADIO = REGISTERS | {"reg_tokens": 7, "final_norm": False}
ROTARY = EVA | {"rope_type": "cat", "ref_feat_shape": (16, 16)}
EVA02 = ROTARY | SWIGLU
LARGER_EVA02 = EVA02 | {"qkv_fused": False, "scale_mlp": True}
ROTARY_GAP = ROTARY | SCALED | {"class_token": False, "use_abs_pos_emb": False, "reg_tokens": 1}
DINOV3 = EVA | SCALED | {"rope_type": "dinov3", "use_abs_pos_emb": False, "reg_tokens": 4}
DINOV3 |= {"fc_norm": False, "eps": 1e-5}
UNBIASED: Arguments = {"qkv_bias": False}
PE = ROTARY | CLIP | {"attn_type": "rope", "rope_grid_offset": 1, "rope_grid_indexing": "xy"}
PE |= {"ref_feat_shape": (32, 32)}
PE_CORE = PE | {"global_pool": "map", "attn_pool_num_heads": 8}
PE_DENSE = PE | {"final_norm": False, "fc_norm": False}
PE_GIGANTIC: Arguments = {"embed_dim": 1536, "class_token": False, "rope_grid_offset": 0}
TANH_SIGLIPS = (
    "base_patch32_{0}_256|giantopt_patch16_{0}_...|large_patch16_{0}_512|so400m_patch16_{0}_..."
)

# The first pattern that matches a whole name gives its arguments.
ACCEPTED: dict[str, Arguments] = {
    r"vit_(tiny|small|base|large|huge|giant|gigantic)_patch\d+_(224|384)": {},
    r"vit_base_patch16_224_miil": {"qkv_bias": False},
    r"deit_(tiny|small|base)_patch16_(224|384)": {},
    r"deit_(tiny|small|base)_distilled_patch16_(224|384)": {"distilled": True},
    r"deit3_[a-z]+_patch\d+_(224|384)": SCALED | {"no_embed_class": True},
    r"eva_large_patch14_(196|336)": {"global_pool": "avg"},
    r"vit_giant_patch14_dinov2": GIANT_DINOV2,
    r"vit_giant_patch14_reg4_dinov2": GIANT_DINOV2 | REGISTERS,
    r"vit_(small|base|large)_patch14_dinov2": SCALED,
    r"vit_(small|base|large)_patch14_reg4_dinov2": SCALED | REGISTERS,
    r"vit_[a-z]+_patch\d+_clip_\d+": CLIP,
    r"vit_[a-z]+_patch\d+_clip_quickgelu_\d+": CLIP | {"act_layer": "quick_gelu"},
    f"vit_({TANH_SIGLIPS.format('siglip')})": SIGLIP | TANH,
    f"vit_({TANH_SIGLIPS.format('siglip_gap')})": SIGLIP_GAP | TANH,
    r"vit_((base|large)_patch16|so400m_patch14)_siglip_\d+": SIGLIP,
    r"vit_((base|large)_patch16|so400m_patch14)_siglip_gap_\d+": SIGLIP_GAP,
    r"vit_(wee|little|medium|betwixt)_patch16_reg1_gap_\d+": (
        GAP | SCALED | REGISTERS | {"reg_tokens": 1}
    ),
    r"vit_(little|mediumd?|betwixt)_patch16_reg4_gap_\d+": GAP | SCALED | REGISTERS,
    r"vit_(medium|betwixt)_patch16_gap_\d+": SIGLIP_GAP | SCALED | UNBIASED,
    r"vit_base_patch16_gap_224": SIGLIP_GAP | {"num_heads": 16},
    r"vit_(huge|giant)_patch\d+_gap_\d+": SIGLIP_GAP,
    r"vit_base_patch16_reg4_gap_256": GAP | REGISTERS,
    r"vit_base_patch\d+_plus_\d+": PLUS | SCALED,
    r"vit_base_patch16_plus_clip_240": PLUS | CLIP,
    r"vit_small_patch16_36x1_224": SCALED,
    r"vit_so150m_patch16_reg4_map_256": SIGLIP | {"reg_tokens": 4},
    r"vit_so150m_patch16_reg4_gap_\d+": SIGLIP_GAP | {"reg_tokens": 4},
    r"vit_so150m2_patch16_reg1_gap_\d+": GAP | SCALED | UNBIASED | {"reg_tokens": 1},
    r"vit_intern300m_patch14_448": SCALED | {"final_norm": False},
    r"vit_giant_patch14_reg1_tipsv2": GIANT_DINOV2 | TIPS,
    r"vit_(base|large|so400m)_patch14_reg1_tipsv2": TIPS,
    r"vit_(base|large)_patch16_radio_v3": RADIO | SCALED,
    r"vit_huge_patch16_radio_v3": RADIO,
    r"vit_giant_patch16_radio_v3": RADIO | WIDE_GIANT,
    r"vit_(so400m|huge)_patch16_radio_v4": RADIO | {"reg_tokens": 9},
    r"flexivit_(small|base|large)": {"no_embed_class": True},
    r"eva_giant_patch14_\d+": EVA,
    r"eva_giant_patch14_clip_224": EVA | TOKEN,
    r"eva02_(tiny|small)_patch14_\d+": EVA02,
    r"eva02_(base|large)_patch14_\d+": LARGER_EVA02,
    r"eva02_(base|large)_patch\d+_clip_\d+": LARGER_EVA02 | TOKEN | {"scale_attn_inner": True},
    r"vit_(medium|base)_patch16_rope_reg1_gap_256": ROTARY_GAP,
    r"vit_mediumd_patch16_rope_reg1_gap_256": ROTARY_GAP | UNBIASED,
    r"vit_betwixt_patch16_rope_reg4_gap_256": ROTARY_GAP | {"reg_tokens": 4},
    r"vit_(small|base|large)_patch16_dinov3": DINOV3 | UNBIASED,
    r"vit_(tiny|small|base|large)_patch16_dinov3_qkvb": DINOV3,
    r"vit_(small_plus|7b)_patch16_dinov3": DINOV3 | SWIGLU | UNBIASED,
    r"vit_small_plus_patch16_dinov3_qkvb": DINOV3 | SWIGLU,
    r"vit_huge_plus_patch16_dinov3": DINOV3 | SWIGLU | UNBIASED | {"num_heads": 20},
    r"vit_huge_plus_patch16_dinov3_qkvb": DINOV3 | SWIGLU | {"num_heads": 20},
    r"vit_pe_core_base_patch16_224": PE_CORE | {"ref_feat_shape": (14, 14)},
    r"vit_pe_core_(tiny|small|large)_patch\d+_\d+": PE_CORE | {"ref_feat_shape": (24, 24)},
    r"vit_pe_core_gigantic_patch14_448": PE_CORE | PE_GIGANTIC,
    r"vit_pe_(lang|spatial)_gigantic_patch14_448": PE_DENSE | PE_GIGANTIC | SCALED,
    r"vit_pe_lang_large_patch14_448": PE_DENSE | SCALED,
    r"vit_pe_spatial_(tiny|small|base|large)_patch\d+_\d+": PE_DENSE,
}
# timm lists these weights under names with the plain GELU, and notes that they are QuickGELU's.
NATIVELY_QUICK_GELU = re.compile(
    r"vit_\w+_clip_\d+\.(openai|metaclip_2pt5b|metaclip_400m|dfn5b)"
    r"|vit_base_patch32_clip_224\.laion400m_e32|vit_large_patch14_clip_224\.dfn2b"
    r"|vit_huge_patch14_clip_224\.metaclip2_worldwide"
)
ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_tanh": Activation.TANH_GELU,
    "quick_gelu": Activation.QUICK_GELU,
    "swiglu": Activation.SWIGLU,
}
POOLINGS = {"token": Pooling.CLASS_TOKEN, "avg": Pooling.MEAN, "map": Pooling.ATTENTION}
# The tensors show these, or they matter only in training.
HARMLESS_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|num_classes|depth|mlp_ratio|dynamic_img_size|\w*drop\w*_rate"
)
# What `model_args` may set in each class, and its name here where that differs.
SHARED = (
    "embed_dim",
    "num_heads",
    "global_pool",
    "class_token",
    "no_embed_class",
    "qkv_bias",
    "init_values",
)
VIT_SETTABLE = {
    k: k for k in (*SHARED, "reg_tokens", "pre_norm", "final_norm", "fc_norm", "act_layer")
}
EVA_SETTABLE = {k: k for k in (*SHARED, "attn_pool_num_heads", "ref_feat_shape")} | {
    "num_reg_tokens": "reg_tokens",
    "use_fc_norm": "fc_norm",
}


def constructor_arguments(architecture: str) -> Arguments | None:
    """What timm's constructor of that name passes to its class; None if not accepted."""
    size = next((SIZES[word] for word in architecture.split("_") if word in SIZES), None)
    for pattern, arguments in ACCEPTED.items():
        if size and re.fullmatch(pattern, architecture):
            return DEFAULTS | {"embed_dim": size[0], "num_heads": size[1]} | arguments
    return None


def is_natively_quick_gelu(architecture: str, tag: str) -> bool:
    return NATIVELY_QUICK_GELU.fullmatch(f"{architecture}.{tag}") is not None


def supported_arguments(path: Path, config: Config) -> Arguments:
    def refuse(what: str) -> WeightsError:
        return WeightsError(f"{path}: {what} is not supported. docs/checkpoints.md lists what is.")

    arguments = constructor_arguments(config["architecture"])
    if arguments is None:
        raise refuse(f"architecture {config['architecture']!r}")
    settable = EVA_SETTABLE if arguments["eva"] else VIT_SETTABLE
    is_gated = arguments["act_layer"] == "swiglu"
    for key, value in (config.get("model_args") or {}).items():
        is_known = key in settable or HARMLESS_ARGUMENTS.fullmatch(key)
        if not is_known or (key == "act_layer" and is_gated):
            raise refuse(f"model_args option {key!r}")
        arguments[settable.get(key, key)] = value
    for key, known in (("global_pool", POOLINGS), ("act_layer", ACTIVATIONS)):
        if arguments[key] not in known:
            raise refuse(f"{key} {arguments[key]!r}")
    if is_gated and arguments["global_pool"] == "map":  # the pool's own MLP is not gated
        raise refuse("global_pool 'map' after gated blocks")
    # timm records the pooling that the model had, and does not read it back when loading.
    if config.get("global_pool") not in (None, "", arguments["global_pool"]):
        raise WeightsError(
            f"{path}: global_pool is {config['global_pool']!r}, but the architecture pools by "
            f"{arguments['global_pool']!r}. State the right one in model_args."
        )
    return arguments
