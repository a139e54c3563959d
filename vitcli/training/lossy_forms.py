"""Faster forms of a frozen backbone, and whether their features serve as well as exact ones."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from vitcli.engines import LoadedModel
from vitcli.engines.choosing import uses_openvino
from vitcli.engines.network import packed
from vitcli.errors import ImageError
from vitcli.optimize.calibration import quick_int8
from vitcli.optimize.trials import has_bfloat16
from vitcli.spec import Form, ModelSpec, Precision, Stage
from vitcli.training.examples import Example
from vitcli.vectors import Array, Tensors

# Exact features are dear, so a few pictures show the error, and more of them the spread.
CHECKED_PICTURES, SPREAD_PICTURES, CALIBRATION_PICTURES = 3, 12, 4
# Fewer pictures do not repay calibrating.
INT8_FROM_PICTURES = 200
MERGED_FROM_PATCHES = 500
# The share of the patches that the later half of the blocks keeps. Earlier merging ruins DINOv2's
# features, and a second merge costs what it saves.
KEPT_LATE = 0.6
# Of the spread between the pictures compared, feature by feature.
MAX_FEATURE_ERROR = 0.25

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    compared: list[Example]
    calibrating: list[Example]

    @classmethod
    def of(cls, model: LoadedModel, examples: list[Example]) -> "Sample":
        """Readable pictures, chosen by content, so that names and labels change no feature."""

        def readable() -> Iterator[Example]:
            for example in sorted(examples, key=lambda example: example.digest):
                with suppress(ImageError):  # reported with the features
                    model.loader.load(example.source)
                    yield example

        found = readable()
        compared, more = list(islice(found, SPREAD_PICTURES)), len(examples) >= INT8_FROM_PICTURES
        return cls(compared, list(islice(found, CALIBRATION_PICTURES * more)))


def lossy_forms(model: LoadedModel, device: str, calibrating: list[Example]) -> list[LoadedModel]:
    """The fastest first. Without bfloat16 arithmetic, the last one only decodes faster."""
    options = model.options
    is_plain = not model.spec.stages and options.precision == Precision.FLOAT32
    if not (is_plain and uses_openvino(options, device)):
        return []
    model = replace(model, loader=replace(model.loader, fast_decode=True))
    precision = Precision.BFLOAT16 if has_bfloat16(model) else Precision.FLOAT32
    floating = replace(model, options=replace(options, precision=precision))
    return [_in_int8(model, calibrating), floating] if calibrating else [floating]


def is_faithful(lossy: dict[str, Array], exact: dict[str, Array]) -> bool:
    """Rounding is harmless unless the pictures differ by little more than it."""
    if not exact or exact.keys() - lossy.keys():
        return False
    errors = np.stack([lossy[digest] - truth for digest, truth in exact.items()])
    error = np.sqrt((errors**2).mean(0)) / np.stack(list(lossy.values())).std(0).clip(1e-12)
    log.debug("Lossy features are off by %.3f of their spread.", np.median(error))
    return bool(np.median(error) < MAX_FEATURE_ERROR)


def _in_int8(model: LoadedModel, calibrating: list[Example]) -> LoadedModel:
    checkpoint, bfloat16 = model.checkpoint, has_bfloat16(model)

    def read_tensors() -> Tensors:
        floats = {name: t.float() for name, t in packed(checkpoint.read_tensors()).items()}
        pixels = np.stack([model.loader.load(example.source) for example in calibrating])
        return floats | quick_int8(floats, pixels, model.spec, bfloat16)

    stage = Stage(_late_merging(model.spec), form=Form(bfloat16=bfloat16))
    calibrated = replace(
        checkpoint,
        spec=replace(model.spec, stages=(stage,)),
        read_tensors=read_tensors,
        choices=(*checkpoint.choices, *(example.digest for example in calibrating)),
    )
    return replace(model, checkpoint=calibrated)


def _late_merging(spec: ModelSpec) -> tuple[int, ...]:
    depth, patches = spec.architecture.encoder.depth, spec.num_patches
    shares = (KEPT_LATE if 2 * block >= depth else 1 for block in range(depth))
    return tuple(round(share * patches) for share in shares) * (patches >= MERGED_FROM_PATCHES)
