"""Reader of five-tensor files: the arguments of `vit_classify` in one safetensors file."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from vitcli.checkpoints.checkpoint import Checkpoint
from vitcli.checkpoints.settings import (
    apply_overrides,
    flag_for,
    parse_numbers,
    parse_size,
    parse_white_level,
)
from vitcli.checkpoints.tensor_files import FLOAT_DTYPES, TensorFiles
from vitcli.errors import WeightsError
from vitcli.model.shapes import FIVE_TENSORS, check_weight_shapes
from vitcli.spec import (
    Architecture,
    Encoder,
    KnownRegion,
    ModelSpec,
    Overrides,
    Precision,
    Preprocessing,
    Resample,
    Resize,
    Scoring,
    Size,
)
from vitcli.vectors import Tensors

FAMILY = "five-tensor"


class _Settings:
    """Each value from its flag, else the metadata, else a fallback."""

    def __init__(self, files: TensorFiles, overrides: Overrides) -> None:
        self.files, self.overrides = files, overrides
        self.origins: dict[str, str] = {}

    def stored[T](self, key: str, parse: Callable[[str], T]) -> T | None:
        # transformers' spellings, such as image_size, must not be passed over in silence.
        key = key if key in self.files.metadata else f"image_{key}"
        if key not in self.files.metadata:
            return None
        try:
            return parse(self.files.metadata[key])
        except (ValueError, TypeError) as error:
            raise WeightsError(
                f"{self.files.path}: metadata {key} is not understood: {error}. "
                "docs/weights.md gives its form."
            ) from error

    def choose[T](
        self,
        key: str,
        parse: Callable[[str], T],
        fallback: Callable[[], T],
        origin: str = "default",
    ) -> T:
        value: T | None = getattr(self.overrides, key)
        if value is not None:
            origin = flag_for(key)
        elif (value := self.stored(key, parse)) is not None:
            origin = "metadata"
        self.origins[key] = origin
        return fallback() if value is None else value


def read_five_tensor(name: str, files: TensorFiles, overrides: Overrides) -> Checkpoint:
    shapes = _checked_shapes(files)
    (patch_values, width), depth = shapes["w_proj"], shapes["blocks_weights"][0]
    patches, num_classes = shapes["pos_embed"][0] - 1, shapes["w_head"][1]
    settings = _Settings(files, overrides)

    def refuse(problem: str) -> WeightsError:
        return WeightsError(f"{files.path}: {problem}")

    def unstated_heads() -> int:
        if depth:
            raise refuse(
                "does not say how many attention heads it has, and its shapes cannot tell. "
                "Pass --num-heads, or save num_heads in its metadata."
            )
        return 1

    def channels_from_shape() -> int:
        for count in (1, 3):
            if _patch_side(patch_values, count):
                return count
        raise refuse(f"w_proj's {patch_values} rows fit neither 1 nor 3 channels. Pass --channels.")

    def square_size() -> Size:
        side = math.isqrt(patches)
        if side * side != patches:
            raise refuse(f"its {patches} patches are not a square grid. Pass --size HxW.")
        return side * patch, side * patch

    num_heads = settings.choose("num_heads", int, unstated_heads, "not needed without blocks")
    if num_heads < 1 or width % num_heads:
        raise refuse(
            f"num_heads {num_heads} (from {settings.origins['num_heads']}) does not divide the "
            f"width {width}. Pass the right --num-heads."
        )
    channels = settings.choose("channels", int, channels_from_shape, "shape of w_proj")
    if not (patch := _patch_side(patch_values, channels)):
        raise refuse(
            f"w_proj's {patch_values} rows are not {channels} channels of a square patch. "
            "Pass the right --channels."
        )
    size = settings.choose("size", parse_size, square_size, "square patch grid")
    if size[0] % patch or size[1] % patch or size[0] * size[1] != patches * patch**2:
        raise refuse(
            f"size {size[0]}x{size[1]} (from {settings.origins['size']}) does not make its "
            f"{patches} patches of side {patch}. Pass the right --size HxW."
        )
    architecture = Architecture(Encoder(width, depth, num_heads), patch, channels)
    preprocessing = Preprocessing(
        size=size,
        resize_to=size,
        mean=settings.choose("mean", parse_numbers, lambda: (0.0,)),
        std=settings.choose("std", parse_numbers, lambda: (1.0,)),
        resize=settings.choose("resize", Resize, lambda: Resize.STRETCH),
        resample=settings.choose("resample", Resample, lambda: Resample.BILINEAR),
        white_level=settings.choose("white_level", parse_white_level, lambda: None),
    )
    labels = settings.stored("labels", lambda text: msgspec.json.decode(text, type=tuple[str, ...]))
    if labels and len(labels) != num_classes:
        raise refuse(f"metadata has {len(labels)} labels for {num_classes} classes. Correct it.")
    thresholds = settings.stored("thresholds", parse_numbers) or ()
    if thresholds and len(thresholds) != num_classes:
        raise refuse(
            f"metadata has {len(thresholds)} thresholds for {num_classes} classes. Correct it."
        )
    is_double = files.infos["w_proj"].dtype == "F64"
    spec = ModelSpec(
        family=FAMILY,
        architecture=architecture,
        preprocessing=apply_overrides(preprocessing, architecture, overrides, settings.origins),
        embedding_width=width,
        num_classes=num_classes,
        labels=labels or (),
        scoring=settings.stored("scoring", Scoring) or Scoring.SOFTMAX,
        thresholds=thresholds,
        trained_on=settings.stored("vitcli_trained_on", bytes.fromhex) or b"",
        precision=Precision.FLOAT64 if is_double else Precision.FLOAT32,
        known=settings.stored("vitcli_known", partial(msgspec.json.decode, type=KnownRegion)),
        history=settings.stored("vitcli_history", _parse_history) or {},
    )

    def read_tensors() -> Tensors:
        tensors = files.read(FIVE_TENSORS)
        return {key: tensors[key] if is_double else tensors[key].float() for key in FIVE_TENSORS}

    return Checkpoint(
        name,
        spec,
        tuple(files.pinned),
        read_tensors,
        parameters=sum(map(math.prod, shapes.values())),
        origins=settings.origins | {"labels": "metadata"},
    )


def five_tensor_metadata(spec: ModelSpec) -> dict[str, str]:
    preprocessing = spec.preprocessing
    metadata = {
        "num_heads": str(spec.architecture.encoder.num_heads),
        "channels": str(spec.architecture.channels),
        "size": "{}x{}".format(*preprocessing.size),
        "mean": ",".join(map(repr, preprocessing.mean)),
        "std": ",".join(map(repr, preprocessing.std)),
        "resize": preprocessing.resize.value,
        "resample": preprocessing.resample.value,
        "labels": json.dumps(spec.labels),
        "vitcli_history": json.dumps(spec.history),
    }
    if preprocessing.white_level:
        metadata["white_level"] = str(preprocessing.white_level)
    if spec.scoring != Scoring.SOFTMAX:
        metadata["scoring"] = spec.scoring.value
    if spec.thresholds:
        metadata["thresholds"] = ",".join(map(repr, spec.thresholds))
    if spec.trained_on:
        metadata["vitcli_trained_on"] = spec.trained_on.hex()
    if spec.known:
        metadata["vitcli_known"] = msgspec.json.encode(spec.known).decode()
    return metadata


def _parse_history(text: str) -> dict[str, dict[str, Any]]:
    return msgspec.json.decode(text, type=dict[str, dict[str, Any]])


def _patch_side(patch_values: int, channels: int) -> int:
    """The side of a square patch with that many values, or 0 if there is none."""
    side = math.isqrt(patch_values // channels) if channels > 0 else 0
    return side if channels * side * side == patch_values else 0


def _checked_shapes(files: TensorFiles) -> dict[str, tuple[int, ...]]:
    needed = ", ".join(FIVE_TENSORS)
    if missing := [key for key in FIVE_TENSORS if key not in files.infos]:
        raise WeightsError(f"{files.path}: tensor {missing[0]} is missing. It needs {needed}.")
    if extra := sorted(files.infos.keys() - set(FIVE_TENSORS)):
        raise WeightsError(
            f"{files.path}: tensor {extra[0]} would be left unused. Save exactly {needed}."
        )
    dtypes = {key: files.infos[key].dtype for key in FIVE_TENSORS}
    if len(set(dtypes.values())) > 1 or dtypes["w_proj"] not in FLOAT_DTYPES:
        found = ", ".join(f"{key} {dtype}" for key, dtype in dtypes.items())
        raise WeightsError(f"{files.path}: dtypes are {found}. Save all in one floating dtype.")
    shapes = {key: files.infos[key].shape for key in FIVE_TENSORS}
    try:
        check_weight_shapes(shapes)
    except ValueError as error:
        raise WeightsError(f"{files.path}: {error} See docs/weights.md.") from error
    return shapes
