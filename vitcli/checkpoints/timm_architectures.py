"""The timm architectures that are accepted, and what their configs leave unsaid."""

import re
from typing import Any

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
    "large": (1024, 16),
    "so400m": (1152, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "giantopt": (1536, 16),
    "gigantic": (1664, 16),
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
}
SCALED: Arguments = {"init_values": 1}
CLIP: Arguments = {"pre_norm": True, "eps": 1e-5}
GAP: Arguments = {"class_token": False, "global_pool": "avg"}
SIGLIP: Arguments = {"class_token": False, "global_pool": "map"}
SIGLIP_GAP = GAP | {"fc_norm": False}
TANH: Arguments = {"act_layer": "gelu_tanh"}
GIANT_DINOV2 = SCALED | {"embed_dim": 1536, "num_heads": 24, "act_layer": "swiglu"}
REGISTERS: Arguments = {"no_embed_class": True, "reg_tokens": 4}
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
}


def constructor_arguments(architecture: str) -> Arguments | None:
    """What timm's constructor of that name passes to VisionTransformer; None if not accepted."""
    for pattern, arguments in ACCEPTED.items():
        if re.fullmatch(pattern, architecture) and (size := SIZES.get(architecture.split("_")[1])):
            return DEFAULTS | {"embed_dim": size[0], "num_heads": size[1]} | arguments
    return None
