"""Data of more than 8 bits is scaled by a white that somebody has stated, or is refused."""

import struct
import zlib

import numpy as np
import png
import pytest
from PIL import Image
from support import close, noise_picture, write_classes
from test_pictures import saved, shown

from vitcli import Classifier
from vitcli.errors import ImageError

COLOURS = np.array(noise_picture(), "u2")
COLOURS[0, 0] = 255
GREY = COLOURS[..., :1]
OPAQUE = np.full_like(GREY, 65535)


def write_png(path, values, bits=None, **options):
    height, width, planes = values.shape
    layout = {"greyscale": planes < 3, "alpha": planes % 2 == 0, "bitdepth": 16}
    with path.open("wb") as file:
        png.Writer(width, height, **layout, **options).write(file, values.reshape(height, -1))
    if bits:
        header, *rest = png.Reader(bytes=path.read_bytes()).chunks()
        with path.open("wb") as file:
            png.write_chunks(file, [header, (b"sBIT", bytes([bits] * planes)), *rest])
    return path


def write_tiff(path, values, order="<", packed=False, kind="u2", more=()):
    height, width, planes = values.shape
    data = values.astype(order + kind).tobytes()
    data = zlib.compress(data) if packed else data
    tags = {256: width, 257: height, 258: 8 * int(kind[1]), 259: 8 if packed else 1, 273: 8}
    tags |= {262: 2 if planes == 3 else 1, 277: planes, 279: len(data), **dict(more)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    path.write_bytes(
        header + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)
    )
    return path


def write_pnm(path, values, white=65535):
    height, width, planes = values.shape
    header = f"P{5 if planes == 1 else 6} {width} {height} {white}\n"
    path.write_bytes(header.encode() + values.astype(">u2").tobytes())
    return path


WRITERS = {
    "png": write_png,
    "png with alpha": lambda path, values: write_png(path, np.dstack([values, OPAQUE])),
    "tiff": write_tiff,
    "big-endian tiff": lambda path, values: write_tiff(path, values, ">"),
    "deflated tiff": lambda path, values: write_tiff(path, values, ">", packed=True),
    "tiff with the default maximum": lambda path, v: write_tiff(path, v, more={281: 65535}),
    "pnm": write_pnm,
}
grey_and_colour = pytest.mark.parametrize("levels", [GREY, COLOURS], ids=["grey", "colour"])


@grey_and_colour
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_ten_bits_in_sixteen_need_a_white_level(tmp_path, write, levels):
    path = write(tmp_path / "a", levels * 4)
    with pytest.raises(ImageError, match=r"0 to 1020 .* --white-level"):
        shown(path)
    for white in (1020, "max"):
        assert (shown(path, white_level=white) == levels).all()
    assert (shown(path, white_level=340) == np.minimum(levels * 3, 255)).all()
    assert (shown(write(path, levels * 257)) == levels).all()
    for white in (None, "max"):
        assert not shown(write(path, levels * 0), white_level=white).any()
    assert shown(write(path, levels * 0 + 4096)).max() == 16
    with pytest.raises(ImageError, match="ambiguous"):
        shown(write(path, levels * 0 + 4095))


@grey_and_colour
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_stated_depth_is_used(tmp_path, levels, bits):
    white = 2**bits - 1
    values = np.rint(levels * (white / 255)).astype("u2")
    for path in (
        write_png(tmp_path / "a.png", values, bits),
        write_tiff(tmp_path / "a.tif", values, more={281: white}),
        write_pnm(tmp_path / "a.pnm", values, white),
    ):
        assert (shown(path) == levels).all()
        close(shown(path, white_level=2 * white) - levels / 2, 0, 0.6)
    dark = write_png(tmp_path / "a.png", values >> 7 << 16 - bits, bits)
    assert shown(dark).max() <= 2


def test_floats_and_wide_integers(tmp_path):
    for kind, factor, format in (("f4", 0.5, 3), ("i4", 1000, 2), ("u4", 2**24, 1), ("i2", 9, 2)):
        values = GREY.astype(float) * factor
        path = write_tiff(tmp_path / "a.tif", values, kind=kind, more={339: format})
        with pytest.raises(ImageError, match="--white-level"):
            shown(path)
        for white in (255 * factor, "max"):
            assert (shown(path, white_level=white) == GREY).all()
    with pytest.raises(ImageError, match="NaN"):
        shown(saved(Image.new("F", (4, 4), float("nan")), path), white_level=1)


def test_jpeg_2000_and_transparent_colours(tmp_path):
    path = saved(Image.fromarray(GREY[..., 0] * 4), tmp_path / "a.jp2")
    with pytest.raises(ImageError, match="--white-level"):
        shown(path)
    assert (shown(path, white_level=1020) == GREY).all()
    path = write_png(
        tmp_path / "a.png", COLOURS * 4, transparent=tuple(COLOURS[1, 1].astype(int) * 4)
    )
    assert (shown(path, white_level=1020)[1, :2] == [COLOURS[1, 0], [255] * 3]).all()


def test_eight_bits_stay_as_they_are(tmp_path):
    for name in ("a.png", "a.tif", "a.ppm", "a.jp2", "a.bmp"):
        assert (
            shown(saved(noise_picture(), tmp_path / name), white_level=9) == noise_picture()
        ).all()


def test_flag_and_keyword(cli, model, tmp_path):
    path = write_png(tmp_path / "a.png", COLOURS * 4)
    expected = model.on_pixels(
        np.asarray(Image.fromarray(COLOURS.astype("u1")).resize((16, 16), 2)) / 255
    )
    close(cli("classify", path, "-w", model, "--white-level", 1020).records[0]["logits"], expected)
    close(next(Classifier(model, white_level="max").classify(path)).logits, expected)
    assert len({Classifier(model, white_level=w).fingerprint for w in (None, 9, "9.0", "max")}) == 3
    for level in ("0", "-1", "nan", "inf", "white"):
        cli("classify", path, "-w", model, "--white-level", level).refused("--white-level")


@pytest.mark.parametrize("is_native", [False, True])
def test_a_trained_model_keeps_its_white_level(cli, model, tmp_path, is_native):
    data, trained = write_classes(tmp_path / "data", count=5), tmp_path / "m.safetensors"
    for path in data.glob("*/*.png"):
        write_png(path, np.asarray(Image.open(path), "u2") * 4)
    start = ["-w", model] if is_native else ["--from-scratch", "--size", 8, "--epochs", 2]
    cli("train", data, *start, "-o", trained, "--white-level", 1023).ok()
    for flags, level, origin in (
        ([], 1023, "metadata"),
        (["--white-level=max"], "max", "--white-level"),
    ):
        shows = cli("inspect", trained, "--format", "json", *flags).json
        assert shows["preprocessing"]["white_level"] == level
        assert shows["origins"]["white_level"] == origin
    assert cli("eval", data, "-w", trained).json["evaluated"] == 15
