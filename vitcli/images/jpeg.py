"""Decoding a JPEG so that its data, not its end marker, says whether it is whole.

libjpeg paints grey once it meets a marker where data should be, and Pillow hides its warning. So
the marker is held back: a decoder that still asks for data then has been given too little.
"""

import re
from typing import Any

import numpy as np
from PIL import Image, ImageFile

HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
PROGRESSIVE_FRAME, FIRST_RESTART, END, SCAN = 0xC2, 0xD0, 0xD9, 0xDA
# Restart markers and others without a length are passed over, as stray bytes are.
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
# libjpeg reads up to 8 bytes ahead. No code is all ones, so these cannot pass for a picture.
READ_AHEAD = b"\xff\x00" * 8
SEARCHED_AT_ONCE = 1 << 18
STOPS_EARLY = "its data stops before the picture is complete"


def load_jpeg(image: ImageFile.ImageFile, content: bytes) -> None:
    """Fill an opened JPEG, or an MPO's first frame, with the pixels that Pillow gives."""
    if (last_scan := _last_scan(content)) is None:
        return  # arithmetic coding may leave out its last bytes, so it is left to Pillow
    end, restarts = last_scan
    image.load_prepare()
    # `load` does the same, but does not tell how much of the data was taken.
    decoder = Image._getdecoder(image.mode, "jpeg", image.tile[0].args, image.decoderconfig)
    try:
        decoder.setimage(image.im, (0, 0, *image.size))
        _feed(decoder, memoryview(content)[:end], restarts)
    finally:
        decoder.cleanup()
    image.tile = []


def _feed(decoder: Any, data: memoryview, restarts: int) -> None:
    # A picture of several scans is drawn only at the end marker. A decoder that is past the last
    # scan skips any byte. One that is inside it, or awaits a restart, leaves a lone byte untaken.
    probes = b"\0", bytes([0xFF, FIRST_RESTART + restarts % 8, 0]), bytes([0xFF, END])
    taken, status = decoder.decode(data)
    rest = bytes(data[taken:]) if taken >= 0 else b""
    for piece in (rest + READ_AHEAD, *probes):
        if taken < 0:
            break
        taken, status = decoder.decode(piece)
        if 0 <= taken < len(piece):
            break
    if taken >= 0:
        raise OSError(STOPS_EARLY)
    if status < 0:
        raise OSError("its data is not valid")


def _last_scan(content: bytes) -> tuple[int, int] | None:
    """The end and the restart count of the scan that completes every coefficient."""
    frame, at = None, 2
    awaited: list[tuple[int, set[int]]] = []
    while (marker := MARKER.search(content, at)) and (kind := marker[0][1]) != END:
        start = marker.end()
        at = start + int.from_bytes(content[start : start + 2])
        body = content[start + 2 : at]
        if kind in HUFFMAN_FRAMES:
            frame, awaited = kind, [(component, set(range(64))) for component in body[6::3]]
        elif kind == SCAN and frame is None:
            return None
        elif kind == SCAN and len(body) > 3:
            at, restarts = _end_of_scan(content, at)
            first, last, bits = body[-3:] if frame == PROGRESSIVE_FRAME else (0, 63, 0)
            for component, coefficients in awaited:
                if component in body[1:-3:2] and not bits & 0x0F:  # down to the lowest bit
                    coefficients.difference_update(range(first, last + 1))
            if not any(coefficients for _, coefficients in awaited):
                return at, restarts
    raise OSError(STOPS_EARLY)


def _end_of_scan(content: bytes, start: int) -> tuple[int, int]:
    """With numpy, since a regular expression would hold the GIL for a tenth of the decoding."""
    restarts = 0
    for at in range(start, len(content), SEARCHED_AT_ONCE):
        block = np.frombuffer(content, np.uint8)[at : at + SEARCHED_AT_ONCE + 1]
        places = (block[:-1] == 0xFF).nonzero()[0]
        for place in places[block[places + 1] != 0].tolist():
            kind = content[at + place + 1]
            if FIRST_RESTART <= kind < FIRST_RESTART + 8:
                restarts += 1
            elif kind != 0xFF:
                return at + place, restarts
    return len(content), restarts
