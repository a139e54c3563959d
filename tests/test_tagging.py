import json
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from support import FiveTensorModel, csv_rows, noise_picture, randomise
from test_raw_and_jxl import RED, quarters, write_dng
from tiny_checkpoints import vit

from vitcli.output.xmp import RDF, SUBJECT, Packet

EXIFTOOL = shutil.which("exiftool")
needs_exiftool = pytest.mark.skipif(not EXIFTOOL, reason="exiftool is not installed")
LABEL = 'Käse & <b>"AC/DC"</b> 犬'
DC = 'xmlns:dc="http://purl.org/dc/elements/1.1/"'


def xmp(body, attributes=""):
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}">\r\n<!-- mine -->'
        f'<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4" '
        f'xmp:Label="a&#xA;b>" {DC} {attributes}>{body}</rdf:Description></rdf:RDF></x:xmpmeta>'
    )


def exiftool(*arguments):
    done = subprocess.run([EXIFTOOL, *map(str, arguments)], capture_output=True, check=True)
    return done.stdout


def tags_of(*paths):
    read = json.loads(exiftool("-json", "-XMP:all", "-Warning", *paths))
    return [
        {k: v for k, v in tags.items() if k not in ("SourceFile", "XMPToolkit")} for tags in read
    ]


@pytest.fixture
def tag(cli, tmp_path_factory):
    """Classifies with a model that calls every picture LABEL."""
    metadata = {"num_heads": "2", "labels": json.dumps([LABEL] * 2)}
    folder = tmp_path_factory.mktemp("model")
    model = FiveTensorModel(folder / "m.safetensors", metadata, classes=2)
    return lambda *more: cli("classify", *more, "-w", model, "--xmp", "--no-compile")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@needs_exiftool
def test_new_sidecars(tag, tmp_path):
    noise_picture().save(tmp_path / "a.jpg")
    write_dng(tmp_path / "b.dng", quarters([RED] * 4))
    before = contents(tmp_path)
    plan = tag(tmp_path, "--dry-run").ok()
    assert contents(tmp_path) == before and "Would tag 2" in plan.err
    assert tag(tmp_path).ok().records == plan.records and plan.records[0]["keywords"] == [LABEL]
    after = contents(tmp_path)
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"a.jpg.xmp", "b.dng.xmp", "b.xmp"}
    assert tags_of(*tmp_path.glob("*.xmp")) == [{"Subject": LABEL}] * 3
    again = tag(tmp_path, "--format", "csv").ok()
    assert contents(tmp_path) == after and "Tagged 0; 2 had" in again.err
    assert csv_rows(again.out)[0]["keywords"] == LABEL


@needs_exiftool
def test_existing_sidecars_keep_every_byte(tag, tmp_path):
    old = "<dc:subject><rdf:Bag><rdf:li>Zoë</rdf:li></rdf:Bag></dc:subject>"
    packet = (
        f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{xmp(old)}  <?xpacket end="w"?>'
    )
    forms = [
        (xmp(old).encode("utf-8-sig"), ["Zoë", LABEL]),
        (packet.encode(), ["Zoë", LABEL]),
        (xmp(old).replace("rdf:", "r:").replace(":rdf", ":r").encode(), ["Zoë", LABEL]),
        (xmp("").replace("rdf:", "r:").replace(":rdf", ":r").encode(), LABEL),
        (xmp("<dc:subject><rdf:Bag /></dc:subject>").encode(), LABEL),
        (xmp("<dc:subject/>").encode(), LABEL),
        (xmp("").encode(), LABEL),
    ]
    sidecars = [tmp_path / f"{number}.png.xmp" for number in range(len(forms))]
    for sidecar, (content, _) in zip(sidecars, forms, strict=True):
        noise_picture().save(sidecar.with_suffix(""))
        sidecar.write_bytes(content)
    before = tags_of(*sidecars)
    tag(tmp_path).ok()
    assert tags_of(*sidecars) == [
        b | {"Subject": s} for b, (_, s) in zip(before, forms, strict=True)
    ]
    for sidecar, (content, _) in zip(sidecars, forms, strict=True):
        remaining = iter(sidecar.read_bytes())
        assert all(byte in remaining for byte in content)


@needs_exiftool
def test_a_new_sidecar_hides_nothing(tag, tmp_path):
    for name in ("inside.jpg", "short.jpg"):
        noise_picture().save(tmp_path / name)
    fields = "-Subject=Rome", "-HierarchicalSubject=Italy|Rome", "-TagsList=Italy/Rome"
    exiftool(*fields, "-overwrite_original", tmp_path / "inside.jpg")
    exiftool(*fields, "-Rating=5", tmp_path / "short.xmp")
    tag(tmp_path).ok()
    expected = {
        "Subject": ["Rome", LABEL],
        "HierarchicalSubject": ["Italy|Rome", LABEL],
        "TagsList": ["Italy/Rome", LABEL.replace("/", "-")],
    }
    names = "inside.jpg.xmp", "short.jpg.xmp", "short.xmp"
    assert tags_of(*(tmp_path / n for n in names)) == [expected, *[expected | {"Rating": 5}] * 2]


def test_a_raw_file_that_is_sorted_along_has_its_keywords(tag, tmp_path):
    noise_picture().save(tmp_path / "a.jpg")
    write_dng(tmp_path / "a.nef", quarters([RED] * 4))
    (tmp_path / "a.xmp").write_text(xmp(""))
    tag(tmp_path, "--sort-into", tmp_path / "sorted").ok()
    copies = [Packet(path.read_bytes()) for path in tmp_path.glob("sorted/*/*.xmp")]
    assert [copy.keywords(SUBJECT) for copy in copies] == [[LABEL]] * 3


def test_a_short_sidecar_of_two_pictures_is_left_alone(tag, tmp_path):
    for name in ("a.jpg", "a.png"):
        noise_picture().save(tmp_path / name)
    (tmp_path / "a.xmp").write_bytes(original := xmp("").encode())
    tag(tmp_path).ok()
    assert (tmp_path / "a.xmp").read_bytes() == original and len(contents(tmp_path)) == 5


def test_no_keyword_is_added_in_another_letter_case_or_encoding():
    body = "<dc:subject><rdf:Bag><rdf:li>KÄSE</rdf:li></rdf:Bag></dc:subject>"
    content = f'<?xml version="1.0" encoding="ISO-8859-1"?>{xmp(body)}'.encode("latin-1")
    tagged = Packet(content).tagged(["Käse", "é犬", "É犬"])
    assert tagged.keywords(SUBJECT) == ["KÄSE", "É犬"] and b"\xc9&#29356;" in tagged.content


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"<html/>",
        xmp("").encode()[:-20],
        xmp("").encode("utf-16"),
        xmp("", 'dc:subject="Rome"').encode(),
        b'<!DOCTYPE x [<!ENTITY a "b">]>' + xmp("").encode(),
    ],
)
def test_a_sidecar_that_is_not_understood_is_kept(tag, tmp_path, content):
    for name in ("a.png", "b.png"):
        noise_picture().save(tmp_path / name)
    (tmp_path / "a.png.xmp").write_bytes(content)
    run = tag(tmp_path)
    assert run.code == 1 and "a.png.xmp" in run.records[0]["error"] and run.records[1]["keywords"]
    assert (tmp_path / "a.png.xmp").read_bytes() == content


def test_every_passing_label_is_tagged_and_filed(cli, photos, tmp_path):
    network, processor = vit(num_labels=20, problem_type="multi_label_classification")
    randomise(network).save_pretrained(model := tmp_path / "model")
    processor.save_pretrained(model)
    target = tmp_path / "sorted"
    run = cli("classify", photos[0], "-w", model, "--xmp", "--sort-into", target, "--no-compile")
    for record in run.ok().records:
        logits = network(**processor(Image.open(record["path"]), return_tensors="pt")).logits[0]
        passing = {f"LABEL_{i}" for i, logit in enumerate(logits) if logit > 0}
        name = Path(record["path"]).name
        assert len(passing) > 1 and set(record["keywords"]) == passing
        assert {path.parent.name for path in target.glob(f"*/{name}")} == passing
        for label in passing:
            assert (
                set(Packet((target / label / f"{name}.xmp").read_bytes()).keywords(SUBJECT))
                == passing
            )


@pytest.mark.parametrize("raw", ["A.DNG", "A.nef"])  # before and after its JPEG
def test_partners_stay_together_under_one_name(cli, model, tmp_path, raw):
    archive, target = tmp_path / "archive", tmp_path / "sorted"
    for seed, card in enumerate(["1", "2"]):
        (archive / card).mkdir(parents=True)
        noise_picture(seed).save(archive / card / "A.JPG")
    write_dng(archive / "2" / raw, quarters([RED] * 4))
    for name in ("A.xmp", "A.JPG.xmp", f"{raw}.xmp", "A.txt", "AB.xmp"):
        (archive / "2" / name).write_text(name)
    flags = "-w", model, "--sort-into", target, "--min-score", 1
    cli("classify", archive, *flags).ok()
    filed = contents(target / "unsure")
    assert filed.pop("A.JPG") == (archive / "1" / "A.JPG").read_bytes()
    (stem,) = {name.partition(".")[0] for name in filed}
    originals = contents(archive / "2")
    assert {name.replace(stem, "A"): data for name, data in filed.items()} == {
        name: originals[name] for name in ("A.JPG", raw, "A.xmp", "A.JPG.xmp", f"{raw}.xmp")
    }
    (target / "unsure" / f"{stem}.xmp").write_text("edited")
    (target / "unsure" / raw.replace("A", stem, 1)).unlink()
    assert "Added 0" in cli("classify", archive / "2" / "A.JPG", *flags).ok().err
    after = contents(target / "unsure")
    assert len(after) == 6 and after[f"{stem}.xmp"] == b"edited"
