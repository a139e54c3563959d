"""Scaling samples of more than 8 bits, for which somebody has to say what value is white."""

import sys
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from PIL import Image

from vitcli.errors import ImageError
from vitcli.spec import WhiteLevel
from vitcli.vectors import Array

BITS_PER_SAMPLE, PHOTOMETRIC, MAX_SAMPLE_VALUE, PLANAR, SAMPLE_FORMAT = 258, 262, 281, 284, 339
FULL_SCALE = 65535
# Data that stays below this is as likely to have 10 or 12 bits as to be very dark.
SURELY_SIXTEEN_BITS = 4096
CODESTREAM, CODESTREAM_WITHIN, PRECISION_AT = b"\xff\x4f\xff\x51", 1 << 20, 42
OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
WAY_OUT = "Give --white-level the value of white, such as 1023 or 4095, or `max`."


class Depth:
    """What an opened file says of its samples. Made before loading, which forgets the layout."""

    def __init__(
        self, image: Image.Image, stream: BinaryIO | None = None, significant_bits: int = 0
    ) -> None:
        self.image, self.stream, self.significant_bits = image, stream, significant_bits
        self.tags = getattr(image, "tag_v2", {})
        self.tile = next(iter(getattr(image, "tile", ())), None)
        self.layout = _layout(self.tile.args) if self.tile else ""
        self.stretched_from = self._stretched_from()
        """The file's own white, where Pillow scales it to the range of the picture's mode."""

    def to_eight_bits(
        self, white_level: WhiteLevel | None, load_as: Callable[[str], Image.Image]
    ) -> Image.Image:
        """`load_as` decodes the file again, taking its samples to have another layout."""
        image, is_grey = self.image, self.image.mode.startswith(("I", "F"))
        if not is_grey and not self._needs_low_bytes(white_level):
            return image
        values = self._grey() if is_grey else self._colours(load_as)
        scaled = np.multiply(values, 255 / self._white(values, white_level), dtype=np.float32)
        levels = np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
        # Pillow inverts white-is-zero TIFFs only up to 8 bits.
        result = Image.fromarray(255 - levels if self.tags.get(PHOTOMETRIC) == 0 else levels)
        if image.mode == "RGBA":
            result.putalpha(image.getchannel("A"))
        elif (clear := image.info.get("transparency")) is not None:
            result.putalpha(Image.fromarray(np.atleast_3d(values != clear).any(2)))
        result.info["icc_profile"] = image.info.get("icc_profile")
        return result

    def _stretched_from(self) -> int | None:
        if self.tile and self.tile.codec_name in ("ppm", "ppm_plain") and self.image.mode != "1":
            return int(self.tile.args[-1])
        if self.stream and self.image.format == "JPEG2000":
            self.stream.seek(0)
            _, found, rest = self.stream.read(CODESTREAM_WITHIN).partition(CODESTREAM)
            precision = int.from_bytes((found + rest)[PRECISION_AT : PRECISION_AT + 1]) & 0x7F
            return (2 << precision) - 1 if found else None
        return None

    def _needs_low_bytes(self, white_level: WhiteLevel | None) -> bool:
        """Pillow keeps 8 bits of deep colour, which is right only if the whole range is used."""
        white = self.stretched_from or (FULL_SCALE if ";16" in self.layout[2:] else 255)
        if white <= 255 or self.image.mode not in ("RGB", "RGBA") or self.image.format == "BMP":
            return False
        if white_level is not None or white < FULL_SCALE:
            return white_level is not None
        brightest = int(np.asarray(self.image)[..., :3].max()) << 8
        return brightest <= max(SURELY_SIXTEEN_BITS, self._tagged_white(), self._png_white())

    def _grey(self) -> Array:
        values = np.asarray(self.image)
        if self.stretched_from:
            return np.asarray(np.rint(values * np.float32(self.stretched_from / FULL_SCALE)), "u2")
        if self.image.mode == "I" and self.tags and self.tags.get(SAMPLE_FORMAT, (1,))[0] == 1:
            return values.view(np.uint32)  # Pillow has no unsigned mode of 32 bits
        return values

    def _colours(self, load_as: Callable[[str], Image.Image]) -> Array:
        high = np.asarray(self.image)[..., :3]
        if self.stream and self.tile and self.tile.codec_name == "ppm":
            self.stream.seek(self.tile.offset)
            return np.frombuffer(self.stream.read(2 * high.size), ">u2").reshape(high.shape)
        if self.layout == "LA;16B":
            low = np.asarray(load_as("RGBA"))[..., 1:2]
        elif self.layout.startswith(("RGB;", "RGBA;", "RGBX;")) and self.tags.get(PLANAR) != 2:
            low = np.asarray(load_as(self.layout[:-1] + OTHER_BYTE_ORDER[self.layout[-1]]))
        elif high.any():
            raise ImageError(
                "holds deep colour whose range is ambiguous, in a layout that --white-level "
                "cannot scale. Save it as a 16-bit PNG."
            )
        else:
            return high.astype(np.uint16)
        return np.asarray(high.astype(np.uint16) << 8 | low[..., :3])

    def _white(self, values: Array, white_level: WhiteLevel | None) -> float:
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise ImageError("holds NaN or infinity, so its range is ambiguous. Replace them.")
        if white_level == "max" or low == high == 0:
            return high if high > 0 else 1
        if white := white_level or (low >= 0 and self._own_white(values, high)):
            return white
        raise ImageError(
            f"holds values from {low:g} to {high:g} and does not state its depth, so its range is "
            f"ambiguous. {WAY_OUT}"
        )

    def _own_white(self, values: Array, high: float) -> int | None:
        if self.image.mode == "F":
            return 1 if high <= 1 else None
        for stated in (self.stretched_from or 0, self._tagged_white()):
            if high <= stated != FULL_SCALE:
                return stated
        if self.significant_bits:
            return self._png_white() if self._is_unscaled(values, high) else FULL_SCALE
        is_sixteen_bits = self.image.mode != "I" or self.image.format == "PPM"
        return FULL_SCALE if is_sixteen_bits and high >= SURELY_SIXTEEN_BITS else None

    def _tagged_white(self) -> int:
        """What a TIFF's tags give, or 0. Many programs write 65,535 whatever the data is."""
        if self.tags.get(BITS_PER_SAMPLE) == (12,):
            return 4095
        largest = self.tags.get(MAX_SAMPLE_VALUE, (0,))[0]
        white = (1 << largest.bit_length()) - 1 if isinstance(largest, int) else 0
        return 0 if white == FULL_SCALE else white

    def _png_white(self) -> int:
        return (1 << self.significant_bits) - 1

    def _is_unscaled(self, values: Array, high: float) -> bool:
        """PNG asks for data to be stretched to 16 bits, but some cameras only state their own."""
        if high > (white := self._png_white()) or white >= FULL_SCALE:
            return False
        spare = 16 - self.significant_bits
        original = values >> spare
        is_shifted = (values == original << spare).all()
        return not is_shifted and np.abs(values - original * (FULL_SCALE / white)).max() > 1


def _layout(arguments: object) -> str:
    """Pillow's raw mode, such as `RGB;16B`, from the arguments of a tile."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
