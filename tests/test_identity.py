"""A record, or a compiled model, stands only for the very file that it was made from."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, FiveTensorModel, close, json_lines, noise_picture, read_records

from vitcli import Classifier, VitcliError
from vitcli.engines import tracing
from vitcli.images import sources
from vitcli.storage import identity


@pytest.fixture(params=["settled", "just written"])
def file_age(request, monkeypatch):
    if request.param == "settled":
        monkeypatch.setattr(identity, "SETTLED_AFTER_NS", -(10**9))


def write_card(folder, seed):
    """Every card's files have the same names, sizes and times."""
    (folder / "DCIM").mkdir(parents=True, exist_ok=True)
    paths = [folder / "DCIM" / f"{number}.bmp" for number in range(3)]
    for number, path in enumerate(paths):
        noise_picture([seed, number]).save(path)
        os.utime(path, (1e9, 1e9))
    return paths


def logits_in(output):
    return [
        record.get("logits") or [float(record[f"logit_{index}"]) for index in range(5)]
        for record in read_records(output)
    ]


def test_two_cards_with_the_same_names(cli, model, tmp_path, monkeypatch, file_age):
    cards, output = [write_card(tmp_path / name, n) for n, name in enumerate("AB")], tmp_path / "r"
    for card in "ABAB":
        monkeypatch.chdir(tmp_path / card)
        run = cli("classify", "DCIM", "-w", model, "-o", output, "--resume").ok()
    assert "3 were already" in run.err
    close(logits_in(output), list(map(model.expected, cards[0] + cards[1])))


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv"])
def test_a_replaced_picture_gets_one_current_record(cli, model, tmp_path, file_age, name):
    paths, output = write_card(tmp_path, 0), tmp_path / name
    command = "classify", tmp_path / "DCIM", "-w", model, "-o", output, "--resume"
    cli(*command).ok()
    noise_picture(9).save(paths[0])
    os.utime(paths[0], (1e9, 1e9))
    paths[1].touch()
    assert "1 done" in cli(*command).ok().err
    close(logits_in(output), list(map(model.expected, [*paths[1:], paths[0]])))
    assert "0 done" in cli(*command).ok().err


def test_unchanged_files_are_not_read_again(cli, model, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_AFTER_NS", -(10**9))
    command = "classify", photos[0], "-w", model, "-o", tmp_path / "r.jsonl", "--resume"
    cli(*command).ok()
    Path(photos[1][0]).touch()
    cli(*command).ok()
    monkeypatch.setattr(sources, "open_bytes", None)
    assert "6 were already" in cli(*command).ok().err


def test_a_kill_before_the_old_record_is_taken_out(cli, model, tmp_path, monkeypatch):
    paths, output = write_card(tmp_path, 0), tmp_path / "r.jsonl"
    command = "classify", tmp_path / "DCIM", "-w", model, "-o", output, "--resume"
    cli(*command).ok()
    write_card(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr("vitcli.output.resuming.Finished.tidy", lambda _: None)
        cli(*command).ok()
    assert "0 done" in cli(*command).ok().err
    close(logits_in(output), list(map(model.expected, paths)))


def test_a_moved_project_resumes(cli, model, tmp_path, monkeypatch):
    write_card(tmp_path / "old", 0)
    command = "classify", "DCIM", "-w", model, "--resume", "-o"
    monkeypatch.chdir(tmp_path / "old")
    cli(*command, "r.jsonl").ok()
    cli(*command, elsewhere := tmp_path / "r.jsonl").ok()
    monkeypatch.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    assert "0 done" in cli(*command, elsewhere).ok().err
    noise_picture(9).save("DCIM/2.bmp")
    assert "1 done" in cli(*command, "r.jsonl").ok().err
    close(logits_in(Path("r.jsonl")), list(map(model.expected, sorted(Path("DCIM").iterdir()))))


def test_other_inputs_keep_their_failures_and_absent_ones_their_answers(cli, model, tmp_path):
    first, second = write_card(tmp_path / "A", 0), write_card(tmp_path / "B", 1)
    first[0].write_bytes(b"")
    flags = "-w", model, "-o", (output := tmp_path / "r.jsonl"), "--resume"
    assert cli("classify", *first, *second, *flags).code == 1
    before = output.read_bytes()
    second[0].unlink()
    cli("classify", *second, *flags).ok()
    assert output.read_bytes() == before


def test_a_batch_that_was_unreadable_and_then_shrinks(cli, model, tmp_path):
    (batch := tmp_path / "x.npy").write_bytes(b"\x93NUMPY")
    command = "classify", batch, "-w", model, "-o", (output := tmp_path / "r.jsonl"), "--resume"
    assert cli(*command).code == 1
    for rows in (4, 2):
        np.save(batch, np.full((rows, 3, 16, 16), rows, "f4"))
        cli(*command).ok()
        close(logits_in(output), [model.on_pixels(np.full((16, 16, 3), rows))] * rows)


def add_column(content):
    header, *rows = content.splitlines()
    return b"\n".join([header + b",checked", *(row + b",yes" for row in rows)]) + b"\n"


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("r.csv", lambda _: b"path,label\na.png,cat\n"),
        ("r.csv", add_column),
        ("r.csv", lambda content: content.replace(b",\n", b",looks wrong\n", 1)),
        ("r.csv", lambda content: content.replace(b"c.jpg", b'c".jpg')),
        ("r.csv", lambda content: content[:-1] + b",mine"),
        ("r.jsonl", lambda _: b'{"path": "a.png", "label": "cat"}'),
        ("r.jsonl", lambda content: content + b'{"path": "a.png", "error": "x", "mine": 1}\n'),
        ("r.jsonl", lambda content: content.replace(b"]}", b'], "checked": true}')),
    ],
)
def test_resume_never_touches_what_the_user_wrote(cli, model, photos, tmp_path, name, edit):
    command = "classify", photos[0], "-w", model, "-o", (output := tmp_path / name), "--resume"
    cli(*command).ok()
    output.write_bytes(edited := edit(output.read_bytes()))
    cli(*command).refused(name, "cannot be resumed")
    assert output.read_bytes() == edited


def test_deleted_rows_and_lost_receipts(cli, model, photos, tmp_path):
    command = "classify", photos[0], "-w", model, "-o", (output := tmp_path / "r.jsonl"), "--resume"
    cli(*command).ok()
    output.write_bytes(output.read_bytes().partition(b"\n")[2])
    (note := tmp_path / ".r.jsonl.vitcli").write_bytes(note.read_bytes()[:-90])
    assert "1 done" in cli(*command).ok().err
    assert sorted(record["path"] for record in read_records(output)) == photos[1]


def test_format_1_results_notice_a_later_picture(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored", tmp_path / "stored"))
    shutil.copy("data/red/0.png", "data/blue/0.png")
    os.utime("data/blue/0.png", (later := os.stat("results.jsonl").st_mtime + 60, later))
    flags = "-w", "trained.safetensors", "-o", "results.jsonl", "--resume"
    assert "1 were already" in cli("classify", "data", *flags).ok().err
    records = json_lines(Path("results.jsonl").read_bytes())
    assert len(records) == 12 and np.argmax(records[1]["logits"]) == 2
    assert "12 were already" in cli("classify", "data", *flags).ok().err


@pytest.mark.parametrize("when", ["after opening", "while compiling"])
@pytest.mark.parametrize("compile", [True, False])
def test_replaced_weights_neither_answer_nor_poison_the_cache(
    photos, tmp_path, empty_cache, monkeypatch, file_age, when, compile
):
    path, weights = photos[1][0], tmp_path / "m.safetensors"
    old = FiveTensorModel(weights, {"num_heads": "2", "labels": json.dumps(list("abcde"))})
    backup = shutil.copy(weights, tmp_path / "backup.safetensors")
    new = FiveTensorModel(tmp_path / "new.safetensors", seed=1)
    classifier, trace = Classifier(weights, compile=compile), tracing.trace
    if when == "after opening":
        shutil.copy(new, weights)
        with pytest.raises(VitcliError, match="changed since it was opened"):
            next(classifier.classify(path))
    else:
        monkeypatch.setattr(tracing, "trace", lambda *a: shutil.copy(new, weights) and trace(*a))
        close(next(classifier.classify(path)).logits, old.expected(path))
        weights.write_bytes(b"")  # mapped tensors would now give a bus error
        close(next(classifier.classify(path)).logits, old.expected(path))
    close(next(Classifier(backup).classify(path)).logits, old.expected(path))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows_left", [0, 400])
def test_a_batch_overwritten_in_mid_run(model, tmp_path, order, rows_left):
    values = np.random.default_rng(0).random((400, 3, 16, 16), "f4")
    np.save(batch := tmp_path / "x.npy", np.asarray(values, order=order))
    results = Classifier(model, batch_size=2, threads=1).classify(batch)
    close(next(results).logits, model.on_pixels(values[0].transpose(1, 2, 0)))
    np.save(batch, np.ones((rows_left, 3, 16, 16), "f4"))
    for result, row in zip(results, values[1:], strict=True):
        if result.error is None:
            close(result.logits, model.on_pixels(row.transpose(1, 2, 0)))
    assert "has changed" in result.error
