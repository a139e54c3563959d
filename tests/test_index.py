import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    STORED,
    FiveTensorModel,
    close,
    noise_picture,
    run_process,
    start_process,
    wait_until,
    write_classes,
    write_pictures,
)

from vitcli import Classifier
from vitcli.engines import LoadedModel
from vitcli.engines.engine import Engine
from vitcli.images.preprocessing import Loader


@pytest.fixture
def index(tmp_path):
    return tmp_path / "photos.db"


@pytest.fixture
def computed(monkeypatch):
    """Gives the number of pictures that have reached a model since it was last asked."""
    sizes, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, x: sizes.append(len(x)) or run(self, x))
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


@pytest.fixture(autouse=True)
def trusted_timestamps(monkeypatch):
    monkeypatch.setattr("vitcli.storage.identity.SETTLED_AFTER_NS", 0)


def sql(index, statement):
    with closing(sqlite3.connect(index, 60)) as connection, connection:
        return connection.execute(statement).fetchall()


def check(run, model, paths):
    assert [record["path"] for record in run.ok().records] == list(map(str, paths))
    close([record["logits"] for record in run.records], list(map(model.expected, paths)))


def test_only_new_and_changed_pictures_reach_the_model(cli, model, photos, index, computed):
    folder, paths = photos
    plain = [cli(name, folder, "-w", model).ok().out for name in ("classify", "embed")]
    computed()
    indexed = [
        cli(name, folder, "-w", model, "--index", index).out for name in ("classify", "embed")
    ]
    assert indexed == plain and computed() == 6

    before = os.stat(paths[4])
    noise_picture(77, 24, 30).save(paths[4])  # a BMP of the same size and date
    os.utime(paths[4], ns=(before.st_atime_ns, before.st_mtime_ns))
    noise_picture(78).save(folder / "new.png")
    check(
        cli("classify", folder, "-w", model, "--index", index), model, [*paths, folder / "new.png"]
    )
    assert computed() == 2

    moved = folder.rename(folder.with_name("moved"))
    run = cli("classify", moved, "-w", model, "--index", index)
    check(run, model, sorted(path for path in moved.rglob("*") if path.is_file()))
    assert computed() == 0


def test_unchanged_files_are_not_read_and_start_no_engine(cli, model, photos, index, monkeypatch):
    (photos[0] / "broken.jpg").write_text("no")
    first = cli("classify", photos[0], "-w", model, "--index", index)
    monkeypatch.setattr(LoadedModel, "engine", None)
    monkeypatch.setattr("vitcli.indexing.identified", None)
    again = cli("classify", photos[0], "-w", model, "--index", index)
    assert (again.code, again.out) == (1, first.out) and b"not a picture" in again.out


@pytest.mark.parametrize(
    "flags", [("--mean", 0.5), ("--resize", "crop"), ("--dtype", "float64"), ("--max-pixels", 650)]
)
def test_settings_are_never_mixed(cli, model, photos, index, flags):
    command = "classify", photos[0], "-w", model, "--no-compile"
    first, expected = cli(*command, "--index", index).out, cli(*command, *flags).out
    assert expected != first
    assert [cli(*command, *flags, "--index", index).out for _ in "12"] == [expected] * 2


def test_models_are_never_mixed(cli, photos, index, tmp_path):
    for seed, dtype in enumerate([torch.float32, torch.float32, torch.float64]):
        model = FiveTensorModel(tmp_path / "same name.safetensors", seed=seed, dtype=dtype)
        run = cli("classify", photos[0], "-w", model, "--index", index, "--no-compile")
        check(run, model, photos[1])


def test_known_and_new_pictures_keep_their_order(
    cli, model, tmp_path, index, monkeypatch, computed
):
    monkeypatch.setattr("vitcli.indexing.MAX_WAITING", 3)
    monkeypatch.setattr("vitcli.indexing.LOOKED_UP_AT_ONCE", 7)
    paths = write_pictures(tmp_path / "many", 40)
    known = [path for number, path in enumerate(paths) if number % 9 not in (0, 1, 4)]
    cli("classify", *known, "-w", model, "--index", index).ok()
    listed = "\n".join(paths).encode()
    check(cli("classify", "-", "-w", model, "--index", index, stdin=listed), model, paths)
    assert computed() == 40


def test_inputs_that_are_not_files(model, photos, index, tmp_path):
    np.save(tmp_path / "batch.npy", np.random.default_rng(0).random((2, 3, 16, 16), "f4"))
    inputs = [
        noise_picture(1),
        noise_picture(2),
        Path(photos[1][0]).read_bytes(),
        tmp_path / "batch.npy",
        "gone.png",
        Path(photos[1][1]).read_bytes(),
    ]

    def answers(**options):
        return [
            (r.path, r.error or r.logits.tolist())
            for r in Classifier(model, **options).classify(inputs)
        ]

    assert answers(index=index) == answers(index=index) == answers()


def test_an_edited_picture_is_not_taken_for_its_file(model, photos, index):
    path, classifier = photos[1][0], Classifier(model, index=index)
    with open(path, "rb") as file:
        list(classifier.classify([path, file]))
    with Image.open(path) as edited:
        edited.paste("red", (0, 0, 20, 20))
        (result,) = classifier.classify(edited)
        close(result.logits, next(Classifier(model).classify(edited)).logits)


def test_a_file_that_changes_on_its_way_is_not_stored(
    cli, model, photos, index, tmp_path, monkeypatch
):
    path, load = photos[1][0], Loader.load
    twin = shutil.copy(path, tmp_path / "twin.png")
    with monkeypatch.context() as patch:
        patch.setattr(Loader, "load", lambda *a: noise_picture(99).save(path) or load(*a))
        cli("classify", path, "-w", model, "--index", index).ok()
    check(cli("classify", twin, "-w", model, "--index", index), model, [twin])


def test_a_damaged_row_is_computed_again(cli, model, photos, index):
    cli("classify", photos[0], "-w", model, "--index", index).ok()
    sql(index, "UPDATE outputs SET numbers = zeroblob(length(numbers))")
    check(cli("classify", photos[0], "-w", model, "--index", index), model, photos[1])


def test_other_files_are_refused_and_kept(cli, model, photos, index, tmp_path):
    command = "classify", photos[0], "-w", model, "--overwrite", "--index"
    sql(catalogue := tmp_path / "digikam4.db", "CREATE TABLE files (name)")
    (tmp_path / "x").write_text("x")
    for path in (catalogue, Path(photos[1][0]), tmp_path / "x"):
        before = path.read_bytes()
        cli(*command, path).refused(path, "not a vitcli index")
        assert path.read_bytes() == before
    cli(*command, tmp_path).refused("is a folder")
    cli(*command, index, "-o", index, "--format", "csv").refused("is an input")
    cli("embed", photos[0], "-w", model, "--index", index).ok()
    sql(index, "PRAGMA user_version = 2")
    cli(*command, index).refused("later vitcli")


def test_killed_and_parallel_runs(cli, model, tmp_path, index, computed):
    paths = write_pictures(tmp_path / "many", 300)
    cli("classify", paths[0], "-w", model, "--index", index).ok()
    killed = start_process("classify", "-", "-w", model, "--index", index)
    killed.stdin.write("".join(f"{path}\n" for path in paths[:100]).encode())
    killed.stdin.flush()
    wait_until(lambda: sql(index, "SELECT count(*) FROM outputs") == [(100,)])
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    # A small cache makes the half-done transaction reach the file before the kill.
    dying = (
        "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]);"
        "c.execute('PRAGMA cache_size=1');"
        "c.execute('UPDATE outputs SET numbers = zeroblob(20000)'); os._exit(9)"
    )
    assert run_process(index, command=[sys.executable, "-c", dying]).code == 9
    computed()
    check(cli("classify", *paths[:100], "-w", model, "--index", index), model, paths[:100])
    command = "classify", tmp_path / "many", "-w", model, "--index", index
    runs = [start_process(*command, "-o", tmp_path / f"{n}.csv") for n in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    check(cli(*command), model, paths)
    assert computed() == 0 and not list(tmp_path.glob("photos.db?*"))


def test_resuming_knows_pictures_that_came_from_the_index(cli, model, photos, index, tmp_path):
    cli("embed", photos[0], "-w", model, "--index", index).ok()
    command = "classify", photos[0], "-w", model, "-o", tmp_path / "out.jsonl", "--resume"
    cli(*command, "--index", index).ok()
    assert "6 were already" in cli(*command).ok().err


def test_training_and_evaluation_share_it(cli, model, tmp_path, index, computed, empty_cache):
    data, flags = write_classes(tmp_path / "data"), ("-w", model, "--no-compile", "--index", index)
    (labels := tmp_path / "labels.txt").write_text("red\ngreen\nblue\nx\ny")
    cli("train", data, *flags, "-o", tmp_path / "new.safetensors").ok()
    computed()
    evaluation = cli("eval", data, *flags, "--labels", labels).json
    assert computed() == 0
    assert evaluation == cli("eval", data, *flags[:3], "--labels", labels).json


def test_training_goes_on_with_a_damaged_cache(cli, model, tmp_path, empty_cache):
    data, output = write_classes(tmp_path / "data"), tmp_path / "new.safetensors"
    command = "train", data, "-w", model, "--no-compile", "-o", output, "--overwrite"
    cli(*command).ok()
    expected = cli("classify", data, "-w", output, "--no-compile").out
    (entry,) = empty_cache.glob("*.growing")
    entry.write_bytes(b"rubbish" * 1000)
    assert "cache was not updated" in cli(*command).ok().err
    assert cli("classify", data, "-w", output, "--no-compile").out == expected


def test_an_index_of_format_1_gives_its_answers(cli, index, monkeypatch):
    shutil.copy(STORED / "index.db", index)
    monkeypatch.setattr(LoadedModel, "engine", None)
    run = cli("classify", STORED / "data", "-w", STORED / "trained.safetensors", "--index", index)
    expected = json.loads((STORED / "answers.json").read_text())["trained"]
    close([record["logits"] for record in run.ok().records], expected, 1e-3)
