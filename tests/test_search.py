import base64
import io
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from support import close, csv_rows, run_process, smooth_picture, write_pictures
from tiny_checkpoints import save, word_tokenizer

from vitcli import Classifier
from vitcli.output import gallery
from vitcli.output.text import significant


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """A checkpoint and pictures, with transformers' embeddings of them and of a text."""
    folder = tmp_path_factory.mktemp("siglip")
    network, processor = save("siglip", folder / "model")
    paths = write_pictures(folder / "photos", 150, smooth_picture)
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    text = ["This is a photo of a red dog."]
    ids = word_tokenizer()(text, padding="max_length", max_length=12, return_tensors="pt").input_ids
    with torch.no_grad():
        both = network(input_ids=ids, pixel_values=pixels)
    flags = folder / "photos", "-w", folder / "model", "--no-compile", "--index", folder / "index"
    return flags, np.array(paths), both.image_embeds.numpy(), both.text_embeds[0].numpy()


def test_best_by_text_and_by_picture(cli, siglip):
    flags, paths, pictures, text = siglip
    for query, vector in ((("--text", "a red dog"), text), (("--like", paths[140]), pictures[140])):
        records, best = (
            cli("search", *flags, *query).ok().records,
            np.argsort(-pictures @ vector)[:10],
        )
        assert [list(record) for record in records] == [["path", "score"]] * 10
        assert [record["path"] for record in records] == list(paths[best])
        close([record["score"] for record in records], (pictures @ vector)[best])


def test_a_repeated_search_loads_no_model(cli, siglip):
    command = "search", *siglip[0], "--text", "a red dog"
    expected = cli(*command).ok().out
    run = run_process(*command, command=[sys.executable, "-X", "importtime", "-m", "vitcli"]).ok()
    imported = {line.split()[-1] for line in run.err.splitlines()}
    assert run.out == expected and imported & {"numpy", "torch", "openvino", "tokenizers"} == {
        "numpy"
    }


def test_every_format(cli, model, photos, tmp_path):
    command = "search", photos[0], "-w", model, "--like", photos[1][2], "-k", 3
    records = cli(*command).ok().records
    paths = [record["path"] for record in records]
    assert len(records) == 3 and paths[0] == photos[1][2]
    assert cli(*command, "--format", "json").json == records
    cli(*command, "-o", tmp_path / "found.csv").ok()
    cli(*command, "-o", tmp_path / "found.csv").refused("already exists")
    assert csv_rows((tmp_path / "found.csv").read_bytes()) == [
        r | {"score": str(r["score"])} for r in records
    ]
    cli(*command, "-o", tmp_path / "found.parquet").ok()
    assert (
        pyarrow.parquet.read_table(
            tmp_path / "found.parquet", columns=["path", "score"]
        ).to_pylist()
        == records
    )
    assert cli(*command, "--format", "table").out.decode().split()[:4] == [
        "score",
        "picture",
        "1.000",
        paths[0],
    ]
    assert cli(*command, "--paths").out.decode().splitlines() == paths


def test_odd_names_failures_and_bad_queries(cli, model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("-rf.png", "two\nlines.png"):
        shutil.copy(photos[1][0], name)
    Path("broken.jpg").write_text("no")
    flags = "search", "-w", model, "--like", photos[1][0]
    run = cli(*flags, "--print0", "--", "two\nlines.png", "broken.jpg", "-rf.png")
    assert (run.code, run.out) == (1, b"two\nlines.png\0./-rf.png\0") and "broken.jpg" in run.err
    cli(*flags, "--paths", "two\nlines.png").refused("--print0")
    cli(*flags, ".", "--text", "a dog").refused("either")
    cli(*flags[:3], ".", "--text", "a dog").refused("no text model", "--like")
    cli(*flags[:4], "broken.jpg", ".").refused("broken.jpg", "not a picture")
    cli(*flags[:4], photos[0], ".").refused("not one picture")


def figures(page):
    """The path and the thumbnail of each picture on a page."""
    found = re.findall(r'<img alt="([^"]*)" src="data:image/jpeg;base64,([^"]*)"', page)
    return [(path, Image.open(io.BytesIO(base64.b64decode(jpeg)))) for path, jpeg in found]


def test_search_report(cli, model, photos, tmp_path):
    query = shutil.copy(photos[1][0], tmp_path / "<script>.png")
    command = "search", photos[0], "-w", model, "--like", query, "--report", tmp_path / "r.html"
    records = cli(*command).ok().records
    page = (tmp_path / "r.html").read_text()
    assert [path for path, _ in figures(page)] == [record["path"] for record in records]
    assert all(image.size == Image.open(path).size for path, image in figures(page))
    assert "<script" not in page and "&lt;script&gt;" in page
    cli(*command).refused("already exists")
    cli(*command, "--overwrite", "-o", tmp_path / "r.html", "--format", "csv").refused("both")


def test_classify_report_is_bounded_and_keeps_the_doubtful(cli, siglip, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_PER_CLASS", 6)
    monkeypatch.setattr(gallery, "MAX_NEAR_MISSES", 3)
    command = "classify", *siglip[0], "gone<i>.png", "--class", "<i>dog"
    ranked = sorted(cli(*command, "--reject-unknown").records[:-1], key=lambda r: r["match"])
    command += "--min-score", ranked[50]["match"], "--report", tmp_path / "r.html"
    assert cli(*command).code == 1
    page = (tmp_path / "r.html").read_text()
    shown = [ranked[rank]["path"] for rank in (50, 51, 52, 147, 148, 149, 49, 48, 47)]
    assert [path for path, _ in figures(page)] == shown
    assert "100 in a class, 50 unsure, 1 failed" in page and "94 more" in page and "<i>" not in page
    cli(*command, "-o", tmp_path / "r.csv", "--resume").refused("--index")


def test_a_class_in_words_is_a_filter(cli, siglip, tmp_path):
    flags, paths, _, _ = siglip
    command = "classify", *paths[:20], *flags[1:], "--class", "a dog"
    plain, marked = cli(*command).records, cli(*command, "--reject-unknown").records
    assert [r["logits"] for r in marked] == [r["logits"] for r in plain] and "unknown" not in plain[
        0
    ]
    matches = np.array([record["match"] for record in marked])

    def filed(*more):
        run = cli(*command, "--sort-into", tmp_path / "sorted", "--dry-run", *more).ok()
        return [Path(record["destination"]).parent.name == "a dog" for record in run.records]

    assert filed() == list(matches >= 0.5) == [not record["unknown"] for record in marked]
    assert not all(filed()) and all(filed("--no-reject-unknown"))
    for least in (matches.min(), np.median(matches)):
        assert filed("--min-score", least) == list(matches >= least)


def test_margins_agree_with_verdicts_and_ignore_other_classes(siglip):
    (_, _, weights, *_), paths, _, _ = siglip
    one, two = (
        Classifier(weights, classes=c, compile=False) for c in (["dog"], ["dog", "animals"])
    )
    rows = [row for _, row in one.rows(list(paths[:20]))]
    least = float(np.median([one.decision(True).score(row) for row in rows]))
    alone, together = one.decision(True, least), two.decision(True, least)
    assert list(together.background.members) == [1]
    for row in rows:
        close(together.background.matches(row.embeddings)[0], alone.score(row))
        for decision in (alone, together):
            assert bool(decision.verdict(row).chosen()) == (decision.known_margin(row) >= 0)


def test_small_scores_keep_their_digits():
    scores = 0.98765, 0.0312345, 0.00021, 3.14159e-7, 0, -12.3456
    assert list(map(significant, scores)) == [
        "0.988",
        "0.0312",
        "0.000210",
        "3.14e-07",
        "0.000",
        "-12.346",
    ]
