"""Camera raw files, through LibRaw: the camera's own preview if it is large enough."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, BinaryIO

from PIL import Image

from vitcli.errors import ImageError
from vitcli.images.depth import Depth
from vitcli.vectors import Array

# From LibRaw's `flip` to the EXIF orientation.
ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)
# Previews of another shape have black bars, or show only a part.
MAX_SHAPE_DIFFERENCE = 0.05


def read_raw(
    stream: BinaryIO, side: int, allow: Callable[[int, int], AbstractContextManager[None]]
) -> tuple[Depth, int]:
    """A picture with no side under `side` if the file has one, and its EXIF orientation.

    `allow` gets the width and height before the sensor's data is unpacked.
    """
    try:
        import rawpy
    except ImportError as error:
        raise ImageError("is a camera raw file. Install vitcli with its `raw` extra.") from error
    stream.seek(0)
    try:
        with rawpy.RawPy() as raw:
            raw.open_buffer(stream)
            sizes, preview = raw.sizes, _preview(rawpy, raw)
            if preview is None or not _is_enough(preview.image, sizes.width / sizes.height, side):
                with allow(sizes.width, sizes.height):
                    is_large = min(sizes.width, sizes.height) >= 2 * side
                    developed = raw.postprocess(use_camera_wb=True, half_size=is_large, user_flip=0)
                preview = _from_array(developed)
            return preview, ORIENTATIONS[sizes.flip & 7]
    except rawpy.LibRawError as error:
        cause = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ImageError(
            f"is damaged, or a raw format that LibRaw does not know ({cause}). Upgrade rawpy, or "
            "export it as JPEG."
        ) from error


def _preview(rawpy: Any, raw: Any) -> Depth | None:
    with suppress(rawpy.LibRawError, OSError):
        found = raw.extract_thumb()
        if found.format == rawpy.ThumbFormat.JPEG:
            jpeg = io.BytesIO(found.data)
            return Depth(Image.open(jpeg, formats=["JPEG"]), jpeg)
        return _from_array(found.data)
    return None


def _from_array(pixels: Array) -> Depth:
    return Depth(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _is_enough(preview: Image.Image, shape: float, side: int) -> bool:
    difference = abs(preview.width / preview.height / shape - 1)
    return min(preview.size) >= side and difference <= MAX_SHAPE_DIFFERENCE
