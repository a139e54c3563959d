"""Pictures that a Python program holds in memory. Each is copied, since its turn comes later."""

import io
import os
from collections.abc import Iterator
from typing import IO, Any, Protocol, TypeGuard

import numpy as np
from PIL import Image

from vitcli.images.sources import Source, describe


class _ArrayLike(Protocol):
    @property
    def shape(self) -> Any: ...


InMemory = Image.Image | bytes | bytearray | memoryview | IO[bytes] | _ArrayLike


def is_in_memory(given: object) -> TypeGuard[InMemory]:
    """As opposed to a collection of inputs, such as a text file or an array of paths."""
    if hasattr(given, "read"):
        return not isinstance(given, io.TextIOBase)
    if hasattr(given, "detach") or isinstance(given, Image.Image | bytes | bytearray | memoryview):
        return True
    return isinstance(given, np.ndarray) and given.dtype.kind not in "OU"


def sources_in_memory(given: Any, index: int) -> Iterator[Source]:
    if not is_in_memory(given):
        raise TypeError(f"input {index} is a {type(given).__name__}, not a path or a picture")
    named = getattr(given, "filename", None) or getattr(given, "name", None)
    name = os.fsdecode(named) if isinstance(named, str | bytes) else f"<image {index}>"
    try:
        yield from _sources(given, name)
    except (OSError, ValueError) as error:
        yield Source(name, error=f"cannot be decoded: {describe(error)}.")


def _sources(given: Any, name: str) -> list[Source]:
    if isinstance(given, Image.Image):
        return [Source(name, image=given.copy())]
    if hasattr(given, "read"):
        if given.seekable():  # one that was just written stands at its end
            given.seek(0)
        given = given.read()
    if isinstance(given, bytes | bytearray | memoryview):
        return [Source(name, content=bytes(given))]
    if hasattr(given, "detach"):  # numpy has no bfloat16
        is_narrow = given.is_floating_point() and given.element_size() < 4
        given = (given.float() if is_narrow else given).numpy(force=True)
    if given.ndim == 4:
        return [_from_array(values, name, row) for row, values in enumerate(given)]
    return [_from_array(given, name, None)]


def _from_array(values: Any, name: str, row: int | None) -> Source:
    if values.dtype.kind == "f":
        return Source(name, row, values=np.array(values))
    if values.dtype != np.uint8:
        raise ValueError(f"the range of {values.dtype} is ambiguous. Give uint8, or floats")
    if values.ndim != 2 and (values.ndim != 3 or values.shape[2] > 4):
        raise ValueError(f"its shape is {values.shape}. Give 8-bit pixels as (H, W) or (H, W, C)")
    pixels = values[..., 0] if values.shape[2:] == (1,) else values
    return Source(name, row, image=Image.fromarray(pixels.copy()))
