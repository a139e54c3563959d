"""Tensor batches, (N, C, H, W), which go to the model as they are."""

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vitcli.errors import ImageError
from vitcli.images.sources import describe

Shape = tuple[int, ...]


def batch_length(path: str) -> int:
    shape, _ = _read(path, None)
    return shape[0]


def read_row(path: str, row: int, expected: Shape) -> NDArray[np.floating]:
    shape, values = _read(path, row)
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
            return shape, np.empty(0) if row is None else np.array(batch[row])
        with safe_open(path, framework="numpy") as file:
            if len(names := file.keys()) != 1:
                raise ImageError(f"holds {len(names)} tensors. Save one, shaped (N, C, H, W).")
            view = file.get_slice(names[0])
            shape = _checked(tuple(view.get_shape()))
            if view.get_dtype() == "BF16":
                raise ImageError("is bfloat16, which numpy cannot read. Save it as float32.")
            return shape, np.empty(0) if row is None else view[row : row + 1][0]
    except (OSError, ValueError, IndexError, TypeError, EOFError, SafetensorError) as error:
        raise ImageError(
            f"is not a readable tensor batch: {describe(error)}. Save it again."
        ) from error


def _checked(shape: Shape) -> Shape:
    if len(shape) != 4 or 0 in shape:
        raise ImageError(f"has shape {shape}. Save a batch shaped (N, C, H, W).")
    return shape
