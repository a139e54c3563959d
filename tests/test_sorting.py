import errno
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FiveTensorModel, noise_picture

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
        "classify", photos[1][0], "-w", model, "--sort-into", tmp_path / "sorted", "--min-score", 1
    )
    destination = Path(run.ok().records[0]["destination"])
    assert taken.read_text() == "mine" and destination.parent == taken.parent
    assert destination.read_bytes() == Path(photos[1][0]).read_bytes()


def test_label_cannot_leave_the_folder(cli, photos, tmp_path):
    model = FiveTensorModel(
        tmp_path / "m.safetensors", {"num_heads": "2", "labels": '["../../up"]'}, classes=1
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
