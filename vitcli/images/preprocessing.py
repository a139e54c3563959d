"""From a source to what the model takes: resized 8-bit pixels, or a tensor as it is."""

import math
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from vitcli.errors import ImageError
from vitcli.images.arrays import read_row
from vitcli.images.colour import over_white
from vitcli.images.decoding import Picture, decode
from vitcli.images.sources import Source
from vitcli.spec import DEFAULT_MAX_PIXELS, ModelSpec, Preprocessing, Resize, Size
from vitcli.vectors import Array

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Past this many times the crop's area, only the part that the crop keeps is resized.
MAX_RESIZED_AREA = 16
# A reduced JPEG keeps this many times the resized side, so that the filter still does the work.
DRAFT_MARGIN = 1.5


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    max_pixels: int = DEFAULT_MAX_PIXELS
    fast_decode: bool = False
    identifies: bool = False
    """Whether the pipeline takes each picture's identity, which costs a hash of its file."""

    def load(self, source: Source) -> Array:
        """uint8 (H, W, C) from a picture, or floats (C, H, W) from a tensor batch."""
        preprocessing, channels = self.spec.preprocessing, self.spec.architecture.channels
        if source.pixels is not None:
            return source.pixels
        if source.is_tensor:
            return read_row(source, (channels, *preprocessing.size))
        if channels not in MODES and source.error is None:
            raise ImageError(f"cannot fill the model's {channels} channels. Use a .npy batch.")
        at_least = None
        if self.fast_decode and preprocessing.resize_to:
            at_least = round(max(preprocessing.resize_to) * DRAFT_MARGIN)
        side = max(preprocessing.resize_to or [sys.maxsize])
        shrink = partial(_shrunk, preprocessing) if channels == 3 else None
        with decode(
            source, self.max_pixels, at_least, preprocessing.white_level, side, shrink
        ) as picture:
            fitted = _fit(
                _in_channels(picture, channels), (picture.height, picture.width), preprocessing
            )
            if fitted.mode != MODES[channels]:  # grey is widened after resizing, which is cheaper
                fitted = fitted.convert(MODES[channels])
            return np.frombuffer(fitted.tobytes(), np.uint8).reshape(*preprocessing.size, channels)


def thumbnail(source: Source, side: int, max_pixels: int = DEFAULT_MAX_PIXELS) -> Image.Image:
    with decode(source, max_pixels, side, white_level="max", raw_side=side) as picture:
        small = over_white(picture.colours, picture.alpha).convert("RGB")
    small.thumbnail((side, side))
    return small


def _in_channels(picture: Picture, channels: int) -> Image.Image:
    if channels in (2, 4):
        image = picture.colours.convert(MODES[channels - 1])
        image.putalpha(picture.alpha or 255)
        return image
    image = over_white(picture.colours, picture.alpha)
    return image.convert("L") if channels == 1 and image.mode != "L" else image


def _shrunk(
    preprocessing: Preprocessing, image: Image.Image, upright: Size, is_sideways: bool
) -> Image.Image:
    """A large picture at the size that `_fit` gives it before the crop; any other as it is."""
    height, width = _resized(upright, preprocessing)
    is_strip = height * width > MAX_RESIZED_AREA * math.prod(preprocessing.size)
    if is_strip or 2 * height > upright[0] or 2 * width > upright[1]:
        return image
    resample = Image.Resampling[preprocessing.resample.name]
    if not is_sideways:
        return image.resize((width, height), resample)
    # Pillow rounds between its two passes, so they keep the order that they have when upright.
    return image.resize((image.width, width), resample).resize((height, width), resample)


def _fit(image: Image.Image, original: Size, preprocessing: Preprocessing) -> Image.Image:
    height, width = preprocessing.size
    resample = Image.Resampling[preprocessing.resample.name]
    resized_height, resized_width = _resized(original, preprocessing)
    top = _offset(resized_height - height, preprocessing.round_crop)
    left = _offset(resized_width - width, preprocessing.round_crop)
    if resized_height * resized_width > MAX_RESIZED_AREA * height * width and min(top, left) >= 0:
        across, down = image.width / resized_width, image.height / resized_height
        right, bottom = (left + width) * across, (top + height) * down
        box = left * across, top * down, min(right, image.width), min(bottom, image.height)
        if preprocessing.resize_to:
            return image.resize((width, height), resample, box)
    if image.size != (resized_width, resized_height):
        image = image.resize((resized_width, resized_height), resample)
    if image.size == (width, height):
        return image
    return image.crop((left, top, left + width, top + height))  # black beyond the edges


def _resized(original: Size, preprocessing: Preprocessing) -> Size:
    height, width = original
    if preprocessing.resize_to is None:
        if preprocessing.resize == Resize.STRETCH and original != preprocessing.size:
            raise ImageError(
                f"is {height}x{width}, and this checkpoint does not resize pictures. Pass --resize."
            )
        return original
    box_height, box_width = preprocessing.resize_to
    if preprocessing.resize == Resize.STRETCH:
        return box_height, box_width
    is_wider = width * box_height >= height * box_width
    covers = preprocessing.resize == Resize.CROP
    # transformers and torchvision truncate the long side; timm rounds it for an oblong target.
    whole = int if covers and box_height == box_width else round
    if is_wider == covers:
        return box_height, max(1, whole(box_height * width / height))
    return max(1, whole(box_width * height / width)), box_width


def _offset(margin: int, rounds: bool) -> int:
    return round(margin / 2) if rounds and margin > 0 else margin // 2
