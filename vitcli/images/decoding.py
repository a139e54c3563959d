"""The one picture decoder: bytes in, what a viewer shows out."""

import importlib
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile

from vitcli.errors import ImageError, VitcliError
from vitcli.images.colour import to_srgb
from vitcli.images.formats import SIGNATURE_BYTES, format_of
from vitcli.images.sources import Source, describe
from vitcli.spec import DEFAULT_MAX_PIXELS

PIXELS_AT_ONCE = 250_000_000
SUBFILE_TYPE = 254
PLUGINS = {"WEBP": "WebP", "JPEG2000": "Jpeg2K"}
UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PixelBudget:
    """Makes huge pictures wait for each other, so that memory stays bounded."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._total)
        with self._changed:
            while self._free < pixels:
                self._changed.wait()
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify_all()


_budget = PixelBudget(PIXELS_AT_ONCE)


class Picture:
    """Upright 8-bit sRGB colours, with alpha apart."""

    def __init__(self, image: Image.Image, reduced_from: tuple[int, int] | None) -> None:
        self.colours, self.alpha = to_srgb(image)
        # The size in the file decides the crop, also where fewer pixels were decoded.
        self.width, self.height = reduced_from or image.size
        orientation = _orientation(image)
        if (turn := UPRIGHTING.get(orientation)) is not None:
            self.colours = self.colours.transpose(turn)
            self.alpha = self.alpha and self.alpha.transpose(turn)
            if orientation >= 5:
                self.width, self.height = self.height, self.width

    def close(self) -> None:
        del self.colours, self.alpha


@contextmanager
def decode(
    source: Source, max_pixels: int = DEFAULT_MAX_PIXELS, at_least: int | None = None
) -> Iterator[Picture]:
    """Decode the first frame. With `at_least`, a large JPEG is reduced to no shorter a side."""
    if source.error is not None:
        raise ImageError(source.error)
    # Pillow's own limit is below real cameras; ours is checked before any pixel is decoded.
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    too_large = f"is over the limit of {max_pixels:,} pixels. Raise --max-pixels if it is real."
    try:
        with _opened(source) as image:
            reduced_from = None
            if image.width * image.height > max_pixels:
                raise ImageError(f"at {image.width}x{image.height}, {too_large}")
            if at_least and image.format in ("JPEG", "MPO"):
                reduced_from = image.size
                image.draft(None, (at_least, at_least))
            with _budget.hold(image.width * image.height):
                _load(image)
                picture = Picture(image, reduced_from)
                try:
                    yield picture
                finally:
                    picture.close()
                    if source.image is None:
                        image.close()
    except VitcliError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(too_large) from error
    except Exception as error:  # a decoder may raise anything on a damaged file
        cause = "its header is not valid" if "cannot identify" in str(error) else describe(error)
        raise ImageError(
            f"is damaged or truncated: {cause.strip()}. Restore it from a copy."
        ) from error


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    if source.image is not None:
        yield source.image
        return
    with source.open() as stream:
        yield _open(stream)


def _open(stream: BinaryIO) -> ImageFile.ImageFile:
    start = stream.read(SIGNATURE_BYTES)
    if not start:
        raise ImageError("is empty. Restore it from a copy.")
    if (name := format_of(start)) is None:
        raise ImageError("is not a picture in a supported format. Convert it to JPEG or PNG.")
    _register(name)
    if name == "PNG":
        _check_png(stream)
    image = Image.open(stream, formats=[name])
    if getattr(image, "tag_v2", {}).get(SUBFILE_TYPE, 0) & 1:
        raise ImageError("starts with a thumbnail, as camera raw files do. Export it as JPEG.")
    return image


def _check_png(stream: BinaryIO) -> None:
    """Pillow's decoder skips the checksums of pixel data, and its `verify` parses a file twice."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(8)
    while len(header := stream.read(8)) == 8 and header[4:] != b"IEND":
        length = int.from_bytes(header[:4])
        checksum = zlib.crc32(stream.read(min(length, end)), zlib.crc32(header[4:]))
        if stream.read(4) != checksum.to_bytes(4) and header[4:] == b"IDAT":
            raise OSError("its pixel data fails the checksum")


@cache
def _register(name: str) -> None:
    if name == "HEIF":
        import pi_heif

        pi_heif.register_heif_opener()
    else:  # asking Pillow for a format that it has not loaded would import all of its plugins
        importlib.import_module(f"PIL.{PLUGINS.get(name, name.title())}ImagePlugin")


def _load(image: Image.Image) -> None:
    """Load, and restate a PNG's transparent colour in the 8 bits that its pixels now have."""
    clear = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    stored_as = tiles[0].args if tiles and clear is not None and image.format == "PNG" else None
    image.load()
    if stored_as in ("L;2", "L;4") and isinstance(clear, int):
        image.info["transparency"] = clear * 255 // (2 ** int(stored_as[2]) - 1)
    elif stored_as == "RGB;16B" and isinstance(clear, tuple):
        image.info["transparency"] = tuple(level >> 8 for level in clear)


def _orientation(image: Image.Image) -> int:
    if not image.info.keys() & {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture with damaged EXIF as it is stored
        return 1
