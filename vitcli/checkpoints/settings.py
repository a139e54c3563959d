"""Choosing each preprocessing value from the flags or the checkpoint, and saying which."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vitcli.errors import UsageError, WeightsError
from vitcli.spec import (
    Architecture,
    Overrides,
    Preprocessing,
    Resample,
    Resize,
    Scoring,
    Size,
    WhiteLevel,
)

MAX_SIDE = 8192
MAX_PATCHES = 16384
HALF = (0.5, 0.5, 0.5)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def flag_for(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def parse_size(text: str) -> Size:
    """`224`, or `HxW` such as `224x320`."""
    sides = text.strip("[]() ").lower().replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() and int(side) > 0 for side in sides):
        raise ValueError(f"{text!r} is not a size such as 224 or 224x320 (height x width)")
    return int(sides[0]), int(sides[-1])


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.strip("[]() ").split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not one number, or one per channel with commas") from None


def parse_white_level(text: str) -> WhiteLevel:
    if text == "max":
        return "max"
    with suppress(ValueError):
        if 1e-30 < (level := float(text)) < math.inf:  # a smaller one overflows the scaling
            return level
    raise ValueError(f"{text!r} is not a number above zero, such as 4095, or `max`")


def parse_overrides(**given: object) -> Overrides:
    """Overrides from flags' text or from Python values, such as `size=(224, 320)`."""
    parsers: dict[str, Callable[[str], Any]] = {
        "num_heads": int,
        "channels": int,
        "size": parse_size,
        "mean": parse_numbers,
        "std": parse_numbers,
        "resize": Resize,
        "resample": Resample,
        "white_level": parse_white_level,
        "scoring": Scoring,
        "base": str,
    }
    parsed = {}
    for setting, value in given.items():
        if setting not in parsers:
            raise TypeError(f"unexpected keyword argument {setting!r}")
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        try:
            parsed[setting] = None if value is None else parsers[setting](text)
        except ValueError as error:
            raise UsageError(f"{flag_for(setting)}: {error}.") from error
    return Overrides(**parsed)


def apply_overrides(
    stored: Preprocessing, architecture: Architecture, overrides: Overrides, origins: dict[str, str]
) -> Preprocessing:
    """The preprocessing after the flags that change it, checked."""
    given = {
        setting: value
        for setting in ("mean", "std", "resize", "resample", "white_level")
        if (value := getattr(overrides, setting)) is not None
    }
    origins |= {setting: flag_for(setting) for setting in given}
    if overrides.size is not None:
        origins["size"] = "--size"
    chosen = replace(stored, **given)
    if overrides.resize is not None and (chosen.resize != stored.resize or not stored.resize_to):
        chosen = replace(chosen, resize_to=chosen.size)
    mean, std = (_per_channel(name, chosen, architecture, origins) for name in ("mean", "std"))
    if min(std) <= 0:
        raise UsageError(f"std {std} (from {origins['std']}) must be above zero.")
    _check_size(chosen.size, architecture.patch, origins["size"])
    return replace(chosen, mean=mean, std=std, resize=Resize(chosen.resize))


def require_preprocessing_flags(
    problem: str, overrides: Overrides
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std for a checkpoint that does not state its preprocessing."""
    if not (overrides.mean and overrides.std and overrides.resize and overrides.resample):
        raise WeightsError(
            f"{problem}, so the preprocessing is unknown. Name the model that this one was trained "
            "from with --base, or pass --mean, --std, --resize and --resample."
        )
    return overrides.mean, overrides.std


def refuse_other_architecture(name: str, architecture: Architecture, overrides: Overrides) -> None:
    stated = {"num_heads": architecture.encoder.num_heads, "channels": architecture.channels}
    for setting, value in stated.items():
        if getattr(overrides, setting) not in (None, value):
            raise UsageError(f"{name}: has {setting} = {value}. Leave out {flag_for(setting)}.")


def _per_channel(
    setting: str, preprocessing: Preprocessing, architecture: Architecture, origins: dict[str, str]
) -> tuple[float, ...]:
    values, channels = tuple(getattr(preprocessing, setting)), architecture.channels
    if len(set(values)) == 1:
        values = values[:1] * channels
    if len(values) != channels or not all(map(math.isfinite, values)):
        raise UsageError(
            f"{setting} {values} (from {origins[setting]}) does not fit {channels} channel(s). "
            f"Give {flag_for(setting)} one finite number, or one for each channel."
        )
    return tuple(map(float, values))


def _check_size(size: Size, patch: int, origin: str) -> None:
    patches = (size[0] // patch) * (size[1] // patch)
    if min(size) < patch or max(size) > MAX_SIDE or patches > MAX_PATCHES:
        raise UsageError(
            f"size {size[0]}x{size[1]} (from {origin}) is out of range. Give --size sides from "
            f"{patch} to {MAX_SIDE} that make at most {MAX_PATCHES} patches."
        )
