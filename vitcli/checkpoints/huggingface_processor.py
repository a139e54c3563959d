"""The preprocessing that a transformers image processor would apply."""

from pathlib import Path
from typing import Any

from vitcli.checkpoints.configs import Config
from vitcli.checkpoints.pretrained import Tower, as_size
from vitcli.checkpoints.settings import (
    CLIP_MEAN,
    CLIP_STD,
    HALF,
    IMAGENET_MEAN,
    IMAGENET_STD,
    require_preprocessing_flags,
)
from vitcli.checkpoints.tensor_files import read_json
from vitcli.errors import WeightsError
from vitcli.spec import Overrides, Preprocessing, Resample, Resize, Size

# Defaults follow the processor's class, not the model's family.
VIT: Config = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": HALF,
    "image_std": HALF,
}
CROPPING = VIT | {"resample": 3, "do_center_crop": True, "crop_size": 224}
CLIP = CROPPING | {"default_to_square": False, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}
PROCESSORS: dict[str, Config] = {
    "vit": VIT,
    "deit": CROPPING | {"size": 256},
    "bit": CLIP,
    "dinov3vit": VIT | {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD},
    "clip": CLIP,
    "siglip": VIT | {"size": (224, 224), "default_to_square": False, "resample": 3},
}
SETTING_KEYS = {
    "size": ("size", "crop_size"),
    "resize": ("size",),
    "resample": ("resample",),
    "mean": ("image_mean", "do_normalize"),
    "std": ("image_std", "do_normalize"),
}


def read_processor(
    folder: Path, family: str, tower: Tower, overrides: Overrides
) -> tuple[Preprocessing, dict[str, str]]:
    patch = tower.architecture.patch
    trained_size = tower.stored_grid[0] * patch, tower.stored_grid[1] * patch
    path, stated = _find(folder)
    if stated is None:
        return _from_flags(path, overrides, trained_size), {"size": "config.json"}
    stated = {key: value for key, value in stated.items() if value is not None}
    class_name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    kind = "bit" if family.startswith("dinov2") else family.replace("_", "")
    if class_name:
        kind = class_name.replace("FeatureExtractor", "ImageProcessor").split("ImageProcessor")[0]
    if kind.lower() not in PROCESSORS:
        raise WeightsError(
            f"{path}: processor {class_name!r} is not supported. "
            "Supported: those of ViT, DeiT, Bit, DINOv3, CLIP and SigLIP."
        )
    for option in ("do_pad", "use_square_size", "do_flip_channel_order"):
        if stated.get(option):
            raise WeightsError(f"{path}: {option} is not supported. See docs/checkpoints.md.")
    config = PROCESSORS[kind.lower()] | stated

    resize, resize_to = _resizing(path, config)
    if config["do_center_crop"]:
        size = _height_and_width(config["crop_size"])
    elif resize == Resize.STRETCH or overrides.resize:
        size = resize_to if config["do_resize"] else trained_size
    else:
        raise WeightsError(
            f"{path}: resizes the short side without a crop, so pictures would differ in size. "
            "Pass --resize crop or --resize stretch."
        )
    if overrides.size:
        resize_to = _scaled(resize_to, size, overrides.size)
        size = overrides.size
    elif not tower.always_resizes and (size[0] // patch, size[1] // patch) != tower.stored_grid:
        raise WeightsError(
            f"{path}: makes pictures of {size[0]}x{size[1]}, but the model was built for "
            f"{trained_size[0]}x{trained_size[1]}. Pass --size to choose."
        )
    if not config["do_resize"]:
        resize = Resize.CROP if config["do_center_crop"] else Resize.STRETCH
    preprocessing = Preprocessing(
        size=size,
        resize_to=resize_to if config["do_resize"] else None,
        mean=_numbers(config["image_mean"]) if config["do_normalize"] else (0.0,),
        std=_numbers(config["image_std"]) if config["do_normalize"] else (1.0,),
        resize=resize,
        resample=dict(enumerate(Resample))[config["resample"]],
        rescale=float(config["rescale_factor"]) if config["do_rescale"] else 1.0,
    )
    origins = {
        setting: path.name if stated.keys() & keys else f"default of transformers' {kind} processor"
        for setting, keys in SETTING_KEYS.items()
    }
    return preprocessing, origins


def _find(folder: Path) -> tuple[Path, Config | None]:
    joint, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if joint.exists() and (section := read_json(joint).get("image_processor")):
        return joint, section
    return own, read_json(own) if own.exists() else None


def _from_flags(path: Path, overrides: Overrides, trained_size: Size) -> Preprocessing:
    mean, std = require_preprocessing_flags(f"{path}: is missing", overrides)
    size = overrides.size or trained_size
    return Preprocessing(size, size, mean, std)


def _resizing(path: Path, config: Config) -> tuple[Resize, Size]:
    size = config["size"]
    if isinstance(size, int) and not config["default_to_square"]:
        return Resize.CROP, as_size(size)
    if isinstance(size, dict):
        keys = {key for key, value in size.items() if value is not None}
        if keys == {"shortest_edge"}:
            return Resize.CROP, as_size(size["shortest_edge"])
        if keys != {"height", "width"}:
            raise WeightsError(
                f"{path}: size {size} is not supported. Use shortest_edge, or height and width."
            )
    return Resize.STRETCH, _height_and_width(size)


def _height_and_width(size: Any) -> Size:
    return as_size((size["height"], size["width"]) if isinstance(size, dict) else size)


def _scaled(resize_to: Size, size: Size, new_size: Size) -> Size:
    """Keep the share of the picture that the crop cuts away."""
    height, width = (round(r * n / s) for r, s, n in zip(resize_to, size, new_size, strict=True))
    return height, width


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(float, value)) if isinstance(value, list | tuple) else (float(value),)
