"""JPEG XL, through libjxl. Its binding decodes on opening, so the size is read here first."""

import io
import os
from typing import BinaryIO

from PIL import Image

CODESTREAM = b"\xff\x0a"
SIZE_HEADER_BYTES = 11
RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def jxl_size(stream: BinaryIO) -> tuple[int, int]:
    """Width and height, from the codestream's SizeHeader (ISO/IEC 18181-1)."""
    bits = int.from_bytes(_codestream_start(stream)[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if in_eights else take((9, 13, 18, 30)[take(2)]) + 1

    in_eights = take(1)
    height, ratio = side(), take(3)
    return (height * RATIOS[ratio - 1][0] // RATIOS[ratio - 1][1] if ratio else side()), height


def read_jxl(stream: BinaryIO) -> Image.Image:
    from pillow_jxl import Decoder

    stream.seek(0)
    try:
        is_jpeg, header, data, profile, _ = Decoder(num_threads=0)(stream.read())
    except RuntimeError as error:  # its text is advice on building libjxl
        raise OSError("libjxl cannot decode it") from error
    if is_jpeg:  # a JPEG that was packed without loss comes back as it was, with its EXIF
        return Image.open(io.BytesIO(data), formats=["JPEG"])
    # libjxl has turned it upright, and the format says to ignore the orientation in EXIF.
    mode = "F" if header.mode == "F;16" else header.mode  # half floats come widened
    image = Image.frombytes(mode, (header.width, header.height), bytes(data))
    image.info["icc_profile"] = bytes(profile)
    return image


def _codestream_start(stream: BinaryIO) -> bytes:
    stream.seek(0)
    if (start := stream.read(SIZE_HEADER_BYTES)).startswith(CODESTREAM):
        return start
    stream.seek(0)
    while len(box := stream.read(8)) == 8:
        length, kind = int.from_bytes(box[:4]), box[4:]
        rest = int.from_bytes(stream.read(8)) - 16 if length == 1 else length - 8
        if kind in (b"jxlc", b"jxlp"):
            stream.seek(4 * (kind == b"jxlp"), os.SEEK_CUR)  # a part starts with its number
            return stream.read(SIZE_HEADER_BYTES)
        if rest < 0:
            break
        stream.seek(rest, os.SEEK_CUR)
    raise OSError("it holds no picture data")
