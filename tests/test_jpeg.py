"""A JPEG's data, not its end marker, says whether it is whole."""

import io
import re
import sys

import numpy as np
import pytest
from PIL import Image
from support import noise_picture, run_process

from vitcli.errors import ImageError
from vitcli.images.decoding import decode
from vitcli.images.sources import Source

END = b"\xff\xd9"
TRAILER = b"\0\0Panorama_Data" + np.random.default_rng(0).bytes(3000)
KINDS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0},
    "restarts": {"restart_marker_blocks": 3},
    "progressive": {"progressive": True},
    "progressive with restarts": {"progressive": True, "restart_marker_rows": 1},
}
every_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
every_size = pytest.mark.parametrize("at_least", [None, 8])


def encoded(image, format="JPEG", **options):
    image.save(content := io.BytesIO(), format, quality=90, **options)
    return content.getvalue()


@pytest.fixture
def pixels(tmp_path):
    def read(content, at_least=None):
        (path := tmp_path / "a.jpg").write_bytes(content)
        with decode(Source(str(path)), at_least=at_least) as picture:
            return np.asarray(picture.colours)

    return read


@every_kind
@every_size
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("grey_from", [0, 30, 65])
def test_whole_data_gives_the_pixels_of_pillow(pixels, options, at_least, mode, grey_from):
    image = noise_picture(0, 65, 83)
    image.paste((128, 128, 128), (0, grey_from, 83, 65))
    whole = encoded(image.convert(mode), comment=b"\xff\xda" + END, **options)
    with Image.open(io.BytesIO(whole)) as twin:
        twin.draft(None, at_least and (at_least, at_least))
        expected = np.asarray(twin.convert("L" if mode == "L" else "RGB"))
    stray = whole.replace(b"\xff\xdb", b"stray\xff\xff\xdb", 1)
    for ending in (END, b"", TRAILER, END + TRAILER, b"extraneous\xff" + END, END + whole):
        for start in (whole, stray):
            assert np.array_equal(pixels(start[:-2] + ending, at_least), expected)


@every_kind
@every_size
def test_data_that_stops_early_is_an_error(pixels, options, at_least):
    whole = encoded(noise_picture(0, 65, 83), **options)
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    for end in (*range(20, len(whole) - 12, 97), *markers):
        for ending in (b"", END, END + whole):
            if ending == END + whole and end < whole.index(b"\xff\xda") + 14:
                continue  # a cut header would run on into the second picture
            with pytest.raises(ImageError, match="truncated"):
                pixels(whole[:end] + ending, at_least)


@every_size
def test_mpo_needs_its_first_frame_whole(pixels, at_least):
    first, second = noise_picture(0, 65, 83), noise_picture(1, 65, 83)
    pair = encoded(first, "MPO", save_all=True, append_images=[second])
    end = pair.index(END + b"\xff\xd8")
    for content in (pair, pair[:end], pair[:-500]):
        assert np.array_equal(pixels(content, at_least), pixels(encoded(first), at_least))
    with pytest.raises(ImageError, match="stops"):
        pixels(pair[: end - 500] + pair[end:], at_least)


def test_marker_across_two_searched_blocks(pixels, monkeypatch):
    monkeypatch.setattr("vitcli.images.jpeg.SEARCHED_AT_ONCE", 1)
    whole = encoded(noise_picture(), progressive=True, restart_marker_rows=1)
    assert np.array_equal(pixels(whole), Image.open(io.BytesIO(whole)))


LIMITED = """
import resource, sys
from vitcli.images.decoding import Source, decode
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 40_000_000,) * 2)
decode(Source(sys.argv[1]), at_least=8).__enter__()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("name", ["a.jpg", "a.webp"])
def test_a_c_decoder_without_memory_does_not_blame_the_picture(tmp_path, name):
    Image.new("RGB", (4000, 4000)).save(tmp_path / name, progressive=True, subsampling=0, method=0)
    run = run_process(tmp_path / name, command=[sys.executable, "-c", LIMITED])
    assert "MemoryError" in run.err
    assert "ImageError" not in run.err
