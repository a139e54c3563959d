"""The model sees what a viewer shows: a variant and its clean twin give the same pixels."""

import io
import os
import struct
import threading
import zlib

import numpy as np
import pillow_heif
import png
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, PngImagePlugin
from support import DATA, close, needs_data, noise_picture, smooth_picture, write_classes

from vitcli import Classifier
from vitcli.errors import ImageError
from vitcli.images.colour import over_white
from vitcli.images.decoding import PixelBudget, decode
from vitcli.images.sources import Source

FORMATS = DATA / "formats"


def shown(path, **options):
    with decode(Source(str(path)), **options) as picture:
        return np.asarray(over_white(picture.colours, picture.alpha).convert("RGB"), int)


def saved(image, path, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "PPM", "JPEG2000", "WEBP"])
def test_content_decides_the_format(tmp_path, format):
    path = saved(noise_picture(), tmp_path / "picture.JPG", format=format, lossless=True)
    assert (shown(path) == np.asarray(noise_picture())).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, format, orientation):
    upright = np.asarray(smooth_picture())
    across = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    image, path = Image.fromarray(stored[orientation - 1]), tmp_path / "picture"
    options = {} if format == "TIFF" else {"quality": 98}
    saved(image, path, format=format, exif=exif, **options)
    assert np.abs(shown(path) - upright).mean() < 4


def test_twins_give_the_same_logits(model, tmp_path):
    colours = np.asarray(noise_picture())
    grey, alpha = colours[..., 0], colours[..., 1:2]
    on_white = np.rint(colours * (alpha / 255) + 255 - alpha).astype("u1")
    palette = noise_picture().quantize(16)
    twins = {
        "alpha.png": (Image.fromarray(np.dstack([colours, alpha])), Image.fromarray(on_white)),
        "deep.png": (Image.fromarray(grey.astype("u2") * 257), Image.fromarray(grey)),
        "deep.tif": (Image.fromarray(grey.astype("u2") * 257), Image.fromarray(grey)),
        "deep.pgm": (Image.fromarray(grey.astype("u2") * 257), Image.fromarray(grey)),
        "float.tif": (Image.fromarray(grey.astype("f4") / 255), Image.fromarray(grey)),
        "palette.gif": (palette, palette.convert("RGB")),
        "bits.png": (Image.fromarray(grey > 99), Image.fromarray((grey > 99).astype("u1") * 255)),
        "cmyk.tif": (noise_picture().convert("CMYK"), noise_picture()),
        "dot.png": (Image.new("RGB", (1, 1), "red"), Image.new("RGB", (9, 9), "red")),
    }
    classifier = Classifier(model)
    for name, (variant, clean) in twins.items():
        expected = model.expected(saved(clean, tmp_path / "clean.png"))
        for result in classifier.classify([saved(variant, tmp_path / name), variant]):
            close(result.logits, expected)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_first_frame(tmp_path, name):
    options = {"save_all": True, "append_images": [noise_picture(1)], "lossless": True}
    assert (shown(saved(noise_picture(), tmp_path / name, **options)) == noise_picture()).all()


def test_srgb_and_damaged_profiles_change_nothing(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, srgb[:200]):
        path = saved(noise_picture(), tmp_path / "a.png", icc_profile=profile)
        assert (shown(path) == noise_picture()).all()


def test_profile_with_swapped_primaries_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    path = saved(noise_picture(), tmp_path / "a.png", icc_profile=swapped)
    close(shown(path), np.asarray(noise_picture())[..., ::-1], 2)


@pytest.mark.parametrize("shape", [(1, 60_000), (60_000, 1)])
@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_very_long_pictures(model, shape, resize):
    strip = np.zeros((*shape, 3), "u1")
    strip.reshape(-1, 3)[29_990:30_010] = 255
    pixels = Classifier(model, resize=resize).model.loader.load(
        Source("", image=Image.fromarray(strip))
    )
    assert pixels.shape == (16, 16, 3)
    assert (pixels == 255).all() == (resize == "crop")


def png_claiming(width, height):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0")) + chunk(b"IEND", b"")
    )


def test_bad_files_leave_their_neighbours_alone(cli, model, photos):
    folder, good = photos
    jpeg = saved(noise_picture(0, 99, 99), io.BytesIO(), format="JPEG").getvalue()
    floats = saved(Image.fromarray(np.full((4, 4), 7, "f4")), io.BytesIO(), format="TIFF")
    bad = {
        "b0.jpg": (jpeg[: len(jpeg) // 2], "truncated"),
        "b1.jpg": (b"", "empty"),
        "b2.png": (b"<html>Not found</html>", "not a picture"),
        "b3.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        "b4.png": (png_claiming(17_000, 17_000), "--max-pixels"),
        "b5.png": (png_claiming(99_000, 99_000), "--max-pixels"),
        "b6.tif": (floats.getvalue(), "ambiguous"),
    }
    for name, (content, _) in bad.items():
        (folder / name).write_bytes(content)
    (folder / "b7.jpg").symlink_to("gone.jpg")
    run = cli("classify", folder, "-w", model)
    records = {record["path"]: record for record in run.records}
    assert (run.code, len(run.records)) == (1, 14)
    for name, (_, cause) in (bad | {"b7.jpg": (None, "No such file")}).items():
        assert cause in records[str(folder / name)]["error"]
    close([records[path]["logits"] for path in good], list(map(model.expected, good)))


def test_two_hundred_megapixels_pass(cli, model, tmp_path):
    path = saved(Image.new("L", (16_320, 12_260), 200), tmp_path / "huge.jpg")
    run = cli("classify", path, "-w", model).ok()
    close(run.records[0]["logits"], model.on_pixels(np.full((16, 16, 3), 200 / 255)))
    assert (
        "--max-pixels" in cli("classify", path, "-w", model, "--max-pixels", 99).records[0]["error"]
    )


def test_huge_pictures_wait_for_each_other():
    budget, entered = PixelBudget(100), threading.Event()

    def second():
        with budget.hold(500):
            entered.set()

    with budget.hold(60):
        threading.Thread(target=second).start()
        assert not entered.wait(0.1)
    assert entered.wait(10)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "PPM", "JPEG2000"])
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_picture_or_an_image_error(tmp_path_factory, format, changes):
    whole = saved(noise_picture(), io.BytesIO(), format=format).getvalue()
    content = bytearray(whole)
    for at, value in changes:
        content[at % len(content)] = value
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(content)
    try:
        assert shown(path, max_pixels=100_000).ndim == 3
    except ImageError as error:  # only the decoders' failures become this
        assert str(error).endswith(".")
    else:
        assert format != "PNG" or (shown(path) == noise_picture()).all()
    path.write_bytes(whole[: min(changes[0][0], len(whole) // 2)])
    with pytest.raises(ImageError):
        shown(path)


@pytest.mark.parametrize("where", ["decoding.to_srgb", "preprocessing._fit", "jpeg._last_scan"])
def test_a_bug_is_not_a_damaged_picture(model, photos, monkeypatch, where):
    monkeypatch.setattr(f"vitcli.images.{where}", lambda *_: [][0])
    with pytest.raises(IndexError):
        list(Classifier(model).classify(photos[0]))


def test_lack_of_memory_ends_the_run(cli, model, tmp_path, monkeypatch):
    def load(_):
        raise MemoryError

    data, output = write_classes(tmp_path / "data"), tmp_path / "m.safetensors"
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    cli("classify", data, "-w", model).refused("out of memory", data / "blue" / "0.png")
    for start in (["--from-scratch"], ["-w", model]):
        cli("train", data, *start, "-o", output).refused("out of memory")
    assert not output.exists()


def test_heic(tmp_path):
    path = tmp_path / "a.heic"
    pillow_heif.from_pillow(smooth_picture()).save(path, quality=95)
    assert np.abs(shown(path) - smooth_picture()).mean() < 4
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ImageError, match="damaged"):
        shown(path)


def test_png_with_megabytes_of_metadata(tmp_path, monkeypatch):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 70_000_000, zip=True)
    for options in ({"pnginfo": text}, {"icc_profile": bytes(3_000_000)}):
        path = saved(noise_picture(), tmp_path / "a.png", **options)
        assert (shown(path) == noise_picture()).all()
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 1000)
    with pytest.raises(ImageError, match="Remove its metadata"):
        shown(path)


def test_fast_decode_is_close_and_only_on_in_lossy_modes(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    source = Source(str(saved(smooth_picture(0, 600, 800), tmp_path / "a.jpg", exif=exif)))

    def pixels(**options):
        return Classifier(model, resize="crop", **options).model.loader.load(source).astype(int)

    assert 0 < np.abs(pixels(fast_decode=True) - pixels()).mean() < 1.5
    assert (pixels(dtype="bfloat16") == pixels(fast_decode=True)).all()
    assert (pixels(dtype="bfloat16", fast_decode=False) == pixels()).all()


def test_walk_passes_over_and_counts(cli, model, photos):
    folder, paths = photos
    for name in ("._a.png", ".Trashes/x.png", "no_suffix"):
        (folder / name).parent.mkdir(exist_ok=True)
        noise_picture().save(folder / name, "PNG")
    (folder / "notes.txt").write_text("P1 is a car park")
    (folder / "b" / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.jpg")
    run = cli("classify", folder, "-w", model).ok()
    assert [record["path"] for record in run.records] == [*paths, str(folder / "no_suffix")]
    for reason in (
        "2 hidden",
        "1 not a picture",
        "1 not a regular",
        "1 folder already",
    ):
        assert reason in run.err
    named = cli(
        "classify", *(folder / n for n in ("._a.png", "notes.txt", "pipe.jpg")), "-w", model
    )
    assert ["error" in record for record in named.records] == [False, True, True]


def test_unreadable_folder_is_an_error_record(cli, model, photos, monkeypatch):
    folder, scandir = photos[0], os.scandir

    def guarded(path):  # permission bits do not stop root
        if str(path) == str(folder / "b"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    run = cli("classify", folder, "-w", model)
    assert (run.code, len(run.records), run.records[1]["path"]) == (1, 4, str(folder / "b"))
    assert "Permission denied" in run.records[1]["error"]


@needs_data
def test_pngsuite_against_another_decoder():
    paths = sorted((FORMATS / "pngsuite").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # viewers ignore it
        width, height, rows, info = reader.asDirect()
        values = np.array(list(rows)).reshape(height, width, -1) / (2 ** info["bitdepth"] - 1)
        colours, alpha = (values[..., :-1], values[..., -1:]) if info["alpha"] else (values, 1)
        assert np.abs(shown(path) - 255 * (colours * alpha + 1 - alpha)).max() <= 2, path.name


@needs_data
def test_reported_files():
    folder = FORMATS / "reported"
    for name in ("no-end-marker", "no-end-marker-progressive", "trailer-for-end-marker"):
        assert (shown(folder / f"{name}.jpg") == shown(folder / "clean.jpg")).all()
    for name in ("large-text.png", "large-profile.png"):
        assert (shown(folder / name) == shown(folder / "clean.png")).all()
    for name, cause in (("data-ends-early.jpg", "stops"), ("ten-bits-in-sixteen.tif", "--white")):
        with pytest.raises(ImageError, match=cause):
            shown(folder / name)
    scaled = shown(folder / "ten-bits-in-sixteen.tif", white_level=1020)
    assert (scaled == shown(folder / "clean-grey.png")).all()


@needs_data
def test_public_files(cli, model):
    corrupt = cli("classify", FORMATS / "pngsuite-corrupt", "-w", model).records
    assert ["error" in record for record in corrupt] == [True] * 14
    ordinary = cli("classify", FORMATS / "ordinary", "-w", model).records
    assert len(ordinary) == 50
    refused = {record["path"]: record["error"] for record in ordinary if "error" in record}
    ambiguous = "10ct_32bit_128.tiff", "16bit.MM.cropped.tif", "16bit.cropped.tif", "i_trns.png"
    assert tuple(map(os.path.basename, refused)) == ambiguous
    assert all("--white-level" in error for error in refused.values())
    cli("classify", *refused, "-w", model, "--white-level", "max").ok()


@needs_data
@pytest.mark.parametrize(
    ("variant", "clean", "tolerance"),
    [
        ("ordinary/hopper.Lab.tif", "ordinary/hopper.bmp", 8),
        ("ordinary/hopper.avif", "ordinary/hopper.bmp", 8),
        ("ordinary/hopper_orientation_6.webp", "ordinary/hopper.bmp", 8),
        ("ordinary/pil_sample_cmyk.jpg", "ordinary/pil_sample_rgb.jpg", 45),
        ("ordinary/RGB_10__128x128.heif", "ordinary/RGB_16__128x128.png", 4),
        *(
            (f"exif-orientation/Landscape_{n}.jpg", "exif-orientation/Landscape_1.jpg", 6)
            for n in "2468"
        ),
    ],
)
def test_public_twins(variant, clean, tolerance):
    assert np.abs(shown(FORMATS / variant) - shown(FORMATS / clean)).mean() < tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_picture_turned_after_resizing_is_its_upright_twin(model, tmp_path, orientation):
    exif, loader = Image.Exif(), Classifier(model, resize="crop").model.loader
    exif[0x0112] = orientation
    path = saved(noise_picture(0, 97, 150), tmp_path / "a.png", exif=exif)
    upright = Image.fromarray(shown(path).astype("u1"))
    size = [int(16 * side / min(upright.size)) for side in upright.size]
    left, top = ((side - 16) // 2 for side in size)
    expected = upright.resize(size, Image.Resampling.BILINEAR).crop(
        (left, top, left + 16, top + 16)
    )
    assert (loader.load(Source(str(path))) == np.asarray(expected)).all()


def test_a_large_picture_keeps_its_profile(model, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    load, picture = Classifier(model).model.loader.load, smooth_picture(0, 300, 400)
    pixels = load(Source(str(saved(picture, tmp_path / "a.png", icc_profile=swapped))))
    close(pixels.astype(int), load(Source("", image=picture))[..., ::-1], 2)


@pytest.mark.parametrize(("thumbnail", "is_used"), [(32, True), (12, False)])
def test_a_heic_thumbnail_serves_a_lossy_mode_if_it_is_large_enough(
    model, tmp_path, thumbnail, is_used
):
    path = tmp_path / "a.heic"
    pillow_heif.from_pillow(smooth_picture(0, 300, 400)).save(
        path, thumbnails=[thumbnail], quality=95
    )
    exact, fast = (
        Classifier(model, fast_decode=fast).model.loader.load(Source(str(path))).astype(int)
        for fast in (False, True)
    )
    assert (exact != fast).any() == is_used and np.abs(exact - fast).mean() < 12
