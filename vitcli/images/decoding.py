"""The one picture decoder: bytes in, what a viewer shows out."""

import importlib
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from vitcli.errors import ImageError
from vitcli.images.colour import to_srgb
from vitcli.images.depth import Depth
from vitcli.images.formats import SIGNATURE_BYTES, format_of, is_raw
from vitcli.images.jpeg import load_jpeg
from vitcli.images.jxl import jxl_size, read_jxl
from vitcli.images.raw import read_raw
from vitcli.images.sources import Source, describe
from vitcli.spec import DEFAULT_MAX_PIXELS, Size, WhiteLevel

PIXELS_AT_ONCE = 250_000_000
MAX_PNG_METADATA = 256 << 20
# More than any JPEG needs, so that a film behind a photo is not read whole.
JPEG_HEADER_BYTES, JPEG_BYTES_PER_PIXEL = 64 << 20, 8
DECODER_BYTES_PER_PIXEL = 8
SUBFILE_TYPE = 254
# A HEIC has no smaller size but its thumbnail. A phone's, of 240 pixels, may stand for 256.
THUMBNAIL_SHARE = 0.93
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


Shrink = Callable[[Image.Image, Size, bool], Image.Image]
"""May reduce a picture as it is stored, given its upright size and whether it lies on its side."""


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

    def __init__(
        self,
        image: Image.Image,
        orientation: int,
        reduced_from: tuple[int, int] | None,
        shrink: Shrink | None,
    ) -> None:
        # The size in the file decides the crop, also where fewer pixels were decoded.
        width, height = reduced_from or image.size
        is_sideways = 5 <= orientation <= 8
        self.width, self.height = (height, width) if is_sideways else (width, height)
        # Turning and converting a camera's pixels takes as long as decoding them.
        if shrink and image.mode == "RGB" and not image.has_transparency_data:
            image = shrink(image, (self.height, self.width), is_sideways)
        self.colours, self.alpha = to_srgb(image)
        if (turn := UPRIGHTING.get(orientation)) is not None:
            self.colours = self.colours.transpose(turn)
            self.alpha = self.alpha and self.alpha.transpose(turn)

    def close(self) -> None:
        del self.colours, self.alpha


@contextmanager
def decode(
    source: Source,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    at_least: int | None = None,
    white_level: WhiteLevel | None = None,
    raw_side: int = sys.maxsize,
    shrink: Shrink | None = None,
) -> Iterator[Picture]:
    """Decode the first frame. With `at_least`, a large JPEG is reduced to no shorter a side.

    A raw file gives its preview, or is developed at half size, if no side is then under `raw_side`.
    """
    if source.error is not None:
        raise ImageError(source.error)
    # Pillow's own limit is below real cameras; ours is checked before any pixel is decoded.
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    too_large = f"is over the limit of {max_pixels:,} pixels. Raise --max-pixels if it is real."

    def check_size(width: int, height: int) -> int:
        if width * height > max_pixels:
            raise ImageError(f"at {width}x{height}, {too_large}")
        return width * height

    try:
        with _opened(source, raw_side, check_size) as (depth, orientation):
            image, reduced_from = depth.image, None
            pixels = check_size(*image.size)
            if at_least and image.format in ("JPEG", "MPO", "HEIF"):
                reduced_from = image.size
                side = (
                    round(THUMBNAIL_SHARE * min(raw_side, at_least))
                    if image.format == "HEIF"
                    else at_least
                )
                with _as_damage(Exception):
                    image.draft(None, (side, side))
            with _budget.hold(image.width * image.height):
                _load(image, depth.stream, pixels)
                shallow = depth.to_eight_bits(white_level, partial(_load_as, depth))
                _restate_transparency(shallow, depth.layout)
                picture = Picture(shallow, orientation or _orientation(image), reduced_from, shrink)
                try:
                    yield picture
                finally:
                    picture.close()
                    if source.image is None:
                        image.close()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(too_large) from error
    except MemoryError as error:
        error.add_note(f"while reading {source.name}")
        raise


@contextmanager
def _as_damage(kind: type[Exception], pixels: int = 0) -> Iterator[None]:
    """Blame the file. A library's decoder may raise anything for that, our own code OSError."""
    try:
        yield
    except (MemoryError, Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise
    except kind as error:
        # C decoders report a failed allocation as broken data, so see whether one fails here too.
        np.empty(pixels * DECODER_BYTES_PER_PIXEL, np.uint8)
        if "MAX_TEXT" in str(error):
            raise ImageError(
                f"holds over {MAX_PNG_METADATA >> 20} MiB of text or profile. Remove its metadata."
            ) from error
        cause = "its header is not valid" if "cannot identify" in str(error) else describe(error)
        raise ImageError(
            f"is damaged or truncated: {cause.strip()}. Restore it from a copy."
        ) from error


@contextmanager
def _opened(
    source: Source, raw_side: int, check_size: Callable[[int, int], int]
) -> Iterator[tuple[Depth, int | None]]:
    """With the orientation, where it is not the one in the picture's own EXIF."""
    if source.image is not None:
        yield Depth(source.image), None
        return
    with source.open() as stream:
        with _as_damage(OSError):
            start = stream.read(SIGNATURE_BYTES)
        if not start:
            raise ImageError("is empty. Restore it from a copy.")
        name = format_of(start)
        if is_raw(source.path) and name in (None, "TIFF"):
            yield read_raw(stream, raw_side, lambda *size: _budget.hold(check_size(*size)))
            return
        if name == "JXL":
            with _as_damage(Exception):
                size = jxl_size(stream)
            with _budget.hold(pixels := check_size(*size)), _as_damage(Exception, pixels):
                image = read_jxl(stream)
            yield Depth(image), None
            return
        if name is None:
            raise ImageError("is not a picture in a supported format. Convert it to JPEG or PNG.")
        _register(name)
        with _as_damage(OSError):
            significant_bits = _check_png(stream) if name == "PNG" else 0
        with _as_damage(Exception, _webp_pixels(start) if name == "WEBP" else 0):
            image = Image.open(stream, formats=[name])
            subfile_type = int(getattr(image, "tag_v2", {}).get(SUBFILE_TYPE, 0))
        if subfile_type & 1:
            raise ImageError(
                "starts with a thumbnail, as camera raw files do. Give it their suffix."
            )
        yield Depth(image, stream, significant_bits), None


def _webp_pixels(start: bytes) -> int:
    """From the header, since libwebp allocates its canvas before Pillow can tell the size."""
    header = int.from_bytes(start[20:30], "little")
    width_at, height_at = {b"VP8X": (32, 56), b"VP8L": (8, 22)}.get(start[12:16], (48, 64))
    return (header >> width_at & 0x3FFF) * (header >> height_at & 0x3FFF)


def _check_png(stream: BinaryIO) -> int:
    """Check the pixel data's checksums and return the significant bits. Pillow skips both."""
    end, significant_bits = stream.seek(0, os.SEEK_END), 0
    stream.seek(8)
    while len(header := stream.read(8)) == 8 and header[4:] != b"IEND":
        body = stream.read(min(int.from_bytes(header[:4]), end))
        is_sound = stream.read(4) == zlib.crc32(body, zlib.crc32(header[4:])).to_bytes(4)
        if header[4:] == b"IDAT" and not is_sound:
            raise OSError("its pixel data fails the checksum")
        if header[4:] == b"sBIT" and body and body[0] <= 16:
            significant_bits = body[0]
    return significant_bits


@cache
def _register(name: str) -> None:
    if name == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
        return
    # Asking Pillow for a format that it has not loaded would import all of its plugins.
    plugin = importlib.import_module(f"PIL.{PLUGINS.get(name, name.title())}ImagePlugin")
    if name == "PNG":  # editors write more history than the 1 MiB that Pillow unpacks
        vars(plugin).update(MAX_TEXT_CHUNK=MAX_PNG_METADATA, MAX_TEXT_MEMORY=MAX_PNG_METADATA)


def _load(image: Image.Image, stream: BinaryIO | None, pixels: int) -> None:
    if stream and image.format in ("JPEG", "MPO") and isinstance(image, ImageFile.ImageFile):
        with _as_damage(OSError, pixels):
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            most = JPEG_HEADER_BYTES + JPEG_BYTES_PER_PIXEL * pixels
            load_jpeg(image, stream.read(min(size, most)))
    with _as_damage(Exception, pixels):
        image.load()


def _load_as(depth: Depth, layout: str) -> Image.Image:
    assert depth.stream and depth.image.format
    with _as_damage(Exception):
        image = Image.open(depth.stream, formats=[depth.image.format])
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in image.tile
    ]
    _load(image, depth.stream, image.width * image.height)
    return image


def _restate_transparency(image: Image.Image, layout: str) -> None:
    """Give a PNG's transparent colour in the 8 bits that its pixels now have."""
    clear = image.info.get("transparency")
    if layout in ("L;2", "L;4") and isinstance(clear, int):
        image.info["transparency"] = clear * 255 // (2 ** int(layout[2]) - 1)
    elif layout == "RGB;16B" and isinstance(clear, tuple):
        image.info["transparency"] = tuple(level >> 8 for level in clear)


def _orientation(image: Image.Image) -> int:
    if not image.info.keys() & {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # viewers show a picture with damaged EXIF as it is stored
        return 1
