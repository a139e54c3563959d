import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FiveTensorModel,
    noise_picture,
    read_records,
    run_process,
    start_process,
    write_pictures,
)

from vitcli.output.sorting import folder_names


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("sort_by", ["link", "copy", "symlink"])
def test_sorts_once_and_changes_nothing(cli, model, photos, sort_by):
    folder, paths = photos
    shutil.copy2(folder / "a.png", folder / "b" / "a.png")  # one name, and even one content
    originals, target = contents(folder), folder / "sorted"
    command = "classify", folder, "-w", model, "--sort-into", target, "--sort-by", sort_by
    plan = cli(*command, "--dry-run").ok().records
    assert not target.exists()
    records = cli(*command).ok().records
    assert records == plan and len(contents(target)) == 7
    for record in records:
        destination = Path(record["destination"])
        assert destination.parent == target / str(model.expected(record["path"]).argmax())
        assert destination.read_bytes() == originals[Path(record["path"])]
        assert destination.samefile(record["path"]) == (sort_by != "copy")
        assert destination.is_symlink() == (sort_by == "symlink")
    assert originals.items() <= contents(folder).items()

    noise_picture(9).save(folder / "0.png")
    again = cli(*command).ok()
    assert again.records[1:] == records and len(contents(target)) == 8 and "Added 1 " in again.err
    listed = cli(
        "classify", "-", *command[2:], stdin=f"{records[0]['destination']}\n{paths[0]}".encode()
    )
    assert [record["path"] for record in listed.records] == paths[:1]


def test_never_overwrites_and_copies_where_links_fail(cli, model, photos, tmp_path, monkeypatch):
    def across_devices(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_devices)
    (taken := tmp_path / "sorted" / "unsure" / "a.png").parent.mkdir(parents=True)
    taken.write_text("mine")
    run = cli(
        "classify",
        photos[1][0],
        "-w",
        model,
        "--sort-into",
        tmp_path / "sorted",
        "--min-score",
        1,
        "--sort-by",
        "link",
    )
    destination = Path(run.ok().records[0]["destination"])
    assert taken.read_text() == "mine" and destination.parent == taken.parent
    assert destination.read_bytes() == Path(photos[1][0]).read_bytes()


def test_label_cannot_leave_the_folder(cli, photos, tmp_path):
    model = FiveTensorModel(
        tmp_path / "m.safetensors", {"num_heads": "2", "labels": '["../../up", "/up"]'}, classes=2
    )
    cli("classify", photos[0], "-w", model, "--sort-into", tmp_path / "x" / "sorted").ok()
    assert len(list((tmp_path / "x" / "sorted").glob("*/*"))) == 6


@given(
    st.lists(st.text() | st.sampled_from(["..", "a", "A", "a (1)", "unsure", "nul.txt", "é" * 300]))
)
def test_each_class_has_a_plain_folder_of_its_own(labels):
    names = folder_names(labels)
    assert len({name.casefold() for name in names} - {"unsure"}) == len(labels)
    for name in names:
        assert Path(name).name == name and name[0] != "." and len(name.encode()) < 256


def test_editing_a_sorted_picture_leaves_the_original(cli, model, photos, tmp_path):
    original = Path(photos[1][0])
    before = original.read_bytes()
    run = cli("classify", original, "-w", model, "--sort-into", tmp_path / "sorted")
    with open(run.ok().records[0]["destination"], "r+b") as copy:
        copy.write(b"edited")
    assert original.read_bytes() == before


def test_parallel_runs_file_each_picture_once(cli, model, tmp_path):
    paths, target = write_pictures(tmp_path / "many", 400), tmp_path / "sorted"
    cli("classify", paths[0], "-w", model).ok()  # both start from the compiled model
    command = "classify", tmp_path / "many", "-w", model, "--sort-into", target, "-o"
    runs = [start_process(*command, tmp_path / f"{n}.jsonl") for n in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert sorted(path.name for path in contents(target)) == [Path(path).name for path in paths]


def test_what_a_killed_copy_left_goes_with_the_next_run(cli, model, photos, tmp_path):
    target = tmp_path / "sorted"
    command = "classify", photos[1][0], "-w", model, "--sort-into", target
    dying = "import os, shutil; shutil.copystat = lambda *_: os._exit(9)\n"
    dying += "from vitcli.cli.main import main; main()"
    assert run_process(*command, command=[sys.executable, "-c", dying]).code == 9
    assert contents(target) and not list(target.glob("*/*.png"))
    cli(*command).ok()
    assert [path.name for path in contents(target)] == ["a.png"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_resuming_files_what_has_gone_again(cli, model, photos, tmp_path, name):
    target, output = tmp_path / "sorted", tmp_path / name
    command = "classify", photos[0], "-w", model, "--sort-into", target, "-o", output, "--resume"
    cli(*command).ok()
    before = contents(target)
    next(iter(before)).unlink()
    assert "5 were already" in cli(*command).ok().err
    shutil.rmtree(target)
    cli(*command).ok()
    assert contents(target) == before
    assert sorted(record["path"] for record in read_records(output)) == photos[1]
