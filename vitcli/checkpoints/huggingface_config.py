"""What a transformers config.json says, and what it leaves to defaults."""

from pathlib import Path

from vitcli.checkpoints.configs import Config
from vitcli.errors import WeightsError
from vitcli.spec import Activation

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
DINOV3 = BASE | {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "num_register_tokens": 0,
    "key_bias": False,
}
DEFAULTS: dict[str, Config] = {
    "vit": BASE | {"layer_norm_eps": 1e-12},
    "deit": BASE | {"layer_norm_eps": 1e-12},
    "dinov2": BASE | {"layer_norm_eps": 1e-6, "patch_size": 14},
    "dinov2_with_registers": BASE | {"layer_norm_eps": 1e-6, "num_register_tokens": 4},
    "dinov3_vit": DINOV3,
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


def activation_of(path: Path, family: str, section: Config) -> Activation:
    if section.get("use_swiglu_ffn") and family.startswith("dinov2"):
        return Activation.SWIGLU
    if section.get("use_gated_mlp") and family == "dinov3_vit":
        if section["hidden_act"] in ("silu", "swish"):
            return Activation.SWIGLU
        raise WeightsError(
            f"{path}: use_gated_mlp with hidden_act {section['hidden_act']!r} is not supported. "
            "Supported: silu."
        )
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
    stated = section_of(config, "vision_config") if model_type in TEXT_DEFAULTS else config
    vision = DEFAULTS[family] | stated
    activation_of(path, family, vision)
    return family, vision


def section_of(config: Config, key: str) -> Config:
    # A legacy `_dict` section replaces the plain one whole, defaults included.
    legacy = config.get(f"{key}_dict")
    return dict(legacy if legacy is not None else config.get(key) or {})
