"""Tensor batches, (N, C, H, W), which go to the model as they are."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vitcli.errors import ImageError
from vitcli.images.sources import Source, describe
from vitcli.storage.identity import Identity, stamp_of

Shape = tuple[int, ...]


class NotABatchError(ImageError):
    """A sound file that holds something else, such as a model's weights."""


def rows_of(path: str) -> Iterator[Source]:
    identity, (shape, _) = Identity(_stamp(path)), _read(path, None)
    return (Source(path, row, identity=identity) for row in range(shape[0]))


def read_row(source: Source, expected: Shape) -> NDArray[np.floating]:
    if source.values is not None:
        return _usable(source.values, (1, *source.values.shape), expected)
    try:
        shape, values = _read(source.path, source.row)
    finally:
        if _stamp(source.path) != source.identity.stamp:
            raise ImageError("has changed since the run opened it. Run again once it is whole.")
    return _usable(values, shape, expected)


def _usable(values: NDArray[np.floating], shape: Shape, expected: Shape) -> NDArray[np.floating]:
    if shape[1:] != expected:
        raise ImageError(
            f"has shape {shape}, but the model takes (N, {', '.join(map(str, expected))}). "
            "Tensors are not resized: save them in that shape."
        )
    if values.dtype.kind != "f":
        raise ImageError(
            f"has dtype {values.dtype}, whose range is ambiguous. Tensors are not scaled: "
            "save the floating-point values that the model takes."
        )
    return values


def _read(path: str, row: int | None) -> tuple[Shape, NDArray[np.floating]]:
    try:
        if path.lower().endswith(".npy"):
            batch = np.lib.format.open_memmap(path, mode="r")
            shape = _checked(batch.shape)
            return shape, np.empty(0) if row is None else _npy_row(path, batch, row)
        with safe_open(path, framework="numpy", backend="pread") as file:
            if len(names := file.keys()) != 1:
                raise NotABatchError(f"holds {len(names)} tensors. Save one, shaped (N, C, H, W).")
            view = file.get_slice(names[0])
            shape = _checked(tuple(view.get_shape()))
            if view.get_dtype() == "BF16":
                raise ImageError("is bfloat16, which numpy cannot read. Save it as float32.")
            return shape, np.empty(0) if row is None else view[row : row + 1][0]
    except (OSError, ValueError, IndexError, TypeError, EOFError, SafetensorError) as error:
        raise (NotABatchError if "Python objects" in str(error) else ImageError)(
            f"is not a readable tensor batch: {describe(error)}. Save it again."
        ) from error


def _npy_row(
    path: str, batch: np.memmap[Shape, np.dtype[np.floating]], row: int
) -> NDArray[np.floating]:
    """Read, not taken from the mapping, whose pages may vanish with the file."""
    if not batch.flags.c_contiguous:
        return np.array(_whole(path, _stamp(path))[row])
    count = math.prod(batch.shape[1:])
    values = np.fromfile(
        path, batch.dtype, count, offset=batch.offset + row * count * batch.itemsize
    )
    return values.reshape(batch.shape[1:])


@lru_cache(maxsize=1)
def _whole(path: str, stamp: str) -> NDArray[np.floating]:
    """A Fortran-order file scatters each row over all its length."""
    return np.asarray(np.load(path))


def _stamp(path: str) -> str:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return ""


def _checked(shape: Shape) -> Shape:
    if len(shape) != 4 or 0 in shape:
        raise NotABatchError(f"has shape {shape}. Save a batch shaped (N, C, H, W).")
    return shape
