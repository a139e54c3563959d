import io
import struct
import sys

import numpy as np
import pillow_jxl  # noqa: F401 (lets Pillow write the format)
import pytest
from PIL import Image, ImageOps
from support import close, smooth_picture

from vitcli.images.decoding import decode
from vitcli.images.jxl import jxl_size
from vitcli.images.sources import Source

BYTE, ASCII, SHORT, LONG, SIGNED_RATIONAL = 1, 2, 3, 4, 10
RED, GREEN, BLUE, GREY = (200, 10, 10), (10, 200, 10), (10, 10, 200), (100, 100, 100)
XYZ_TO_SRGB = 3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.2040, 1.0570


def quarters(colours, width=192, height=128):
    corners = Image.fromarray(np.array(colours, "u1").reshape(2, 2, 3))
    return corners.resize((width, height), Image.Resampling.NEAREST)


def write_dng(path, scene, preview=None, orientation=1):
    """As cameras lay one out: a JPEG preview first, and the Bayer mosaic in a sub-directory."""
    content = bytearray(b"II*\0\0\0\0\0")

    def add(data):
        content.extend(b"\0" * (len(content) % 2) + data)
        return len(content) - len(data)

    def directory(tags):
        entries = b""
        for tag, (kind, *values) in sorted(tags.items()):
            data = struct.pack(
                f"<{len(values)}{dict(zip((1, 2, 3, 4, 10), 'BBHIi', strict=True))[kind]}", *values
            )
            field = data.ljust(4, b"\0") if len(data) <= 4 else struct.pack("<I", add(data))
            entries += (
                struct.pack("<HHI", tag, kind, len(values) // (1 + (kind == SIGNED_RATIONAL)))
                + field
            )
        return add(struct.pack("<H", len(tags)) + entries + bytes(4))

    def strip(image, data, bits, compression, photometric, is_preview):
        longs = {
            254: is_preview,
            256: image.width,
            257: image.height,
            273: add(data),
            278: image.height,
            279: len(data),
        }
        shorts = {258: bits, 259: [compression], 262: [photometric], 277: [len(bits)]}
        return {t: (LONG, v) for t, v in longs.items()} | {
            t: (SHORT, *v) for t, v in shorts.items()
        }

    rows, columns = np.indices((scene.height, scene.width))
    mosaic = np.asarray(scene)[rows, columns, rows % 2 + columns % 2].astype("<u2") * 257
    first = strip(scene, mosaic.tobytes(), [16], 1, 32803, 0)
    first |= {33421: (SHORT, 2, 2), 33422: (BYTE, 0, 1, 1, 2), 50717: (LONG, 65535)}
    if preview:
        preview.save(jpeg := io.BytesIO(), "JPEG", quality=95)
        first = strip(preview, jpeg.getvalue(), [8] * 3, 7, 6, 1) | {330: (LONG, directory(first))}
    matrix = [part for value in XYZ_TO_SRGB for part in (round(value * 10000), 10000)]
    first |= {271: (ASCII, *b"Test\0"), 272: (ASCII, *b"Camera\0"), 274: (SHORT, orientation)}
    first |= {50706: (BYTE, 1, 4, 0, 0), 50721: (SIGNED_RATIONAL, *matrix), 50778: (SHORT, 21)}
    content[4:8] = struct.pack("<I", directory(first))
    path.write_bytes(content)
    return path


def decoded(path, **options):
    with decode(Source(str(path)), **options) as picture:
        return np.asarray(picture.colours)


def upright(image, orientation):
    image = image.copy()
    image.getexif()[274] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def corner_colours(pixels):
    """Which channels are strong in the middle of each quarter."""
    height, width, _ = pixels.shape
    middles = pixels[height // 4 :: height // 2, width // 4 :: width // 2]
    return (middles > 0.7 * middles.max(2, keepdims=True)).tolist()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_raw_gives_its_preview_or_is_developed_upright(tmp_path, orientation):
    scene, preview = quarters([RED, GREEN, BLUE, GREY]), quarters([GREY, BLUE, RED, GREEN], 96, 64)
    path = write_dng(tmp_path / "shot.DNG", scene, preview, orientation)
    for side, source in ((64, preview), (65, scene)):
        pixels, expected = decoded(path, raw_side=side), upright(source, orientation)
        assert pixels.shape == expected.shape and corner_colours(pixels) == corner_colours(expected)


@pytest.mark.parametrize("preview", [None, quarters([GREY] * 4, 96, 96)])
def test_raw_without_a_preview_of_the_whole_picture(tmp_path, preview):
    scene = quarters([RED, GREEN, BLUE, GREY])
    pixels = decoded(write_dng(tmp_path / "a.dng", scene, preview), raw_side=32)
    assert pixels.shape == (64, 96, 3) and corner_colours(pixels) == corner_colours(
        np.asarray(scene)
    )


def test_raw_files_in_a_folder(cli, model, tmp_path, monkeypatch):
    preview = smooth_picture(0, 64, 96)
    whole = write_dng(tmp_path / "a.dng", quarters([RED] * 4), preview)
    preview.save(jpeg := io.BytesIO(), "JPEG", quality=95)
    bare = write_dng(tmp_path / "b.dng", quarters([RED] * 4))
    (tmp_path / "c.nef").write_bytes(bare.read_bytes()[:2000])
    good, large, cut = cli("classify", tmp_path, "-w", model, "--max-pixels", 10000).records
    close(good["logits"], model.expected(jpeg))
    assert "192x128" in large["error"] and "damaged" in cut["error"]
    monkeypatch.setitem(sys.modules, "rawpy", None)
    cli("classify", tmp_path, "-w", model).refused("3 camera raw", "`raw` extra")
    assert "`raw` extra" in cli("classify", whole, "-w", model).records[0]["error"]


@pytest.mark.parametrize("in_container", [False, True])
@pytest.mark.parametrize("size", [(64, 48), (8, 256), (600, 400), (33, 17), (9000, 3)])
def test_jpeg_xl_size_and_pixels(tmp_path, size, in_container):
    picture, path = smooth_picture(1, *size[::-1]), tmp_path / "no_suffix"
    picture.save(path, "JXL", lossless=True, effort=1, use_container=in_container)
    assert jxl_size(io.BytesIO(path.read_bytes())) == size
    assert (decoded(path) == np.asarray(picture)).all()


def test_jpeg_xl_in_a_folder(cli, model, tmp_path):
    (exif := Image.Exif())[274] = 6
    smooth_picture().save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as jpeg:
        jpeg.save(tmp_path / "b.jxl", lossless_jpeg=True)
    smooth_picture().save(tmp_path / "c.jxl", lossless=True, exif=exif.tobytes())
    (tmp_path / "d.jxl").write_bytes((tmp_path / "b.jxl").read_bytes()[:-200])
    smooth_picture(0, 100, 100).save(tmp_path / "e.jxl")
    run = cli("classify", tmp_path, "-w", model, "--max-pixels", 5000)
    original, packed, with_exif, cut, large = run.records
    close(packed["logits"], original["logits"])
    smooth_picture().save(plain := io.BytesIO(), "PNG")
    close(with_exif["logits"], model.expected(plain))  # only the codestream's orientation counts
    assert "damaged" in cut["error"] and "100x100" in large["error"]
