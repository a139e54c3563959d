"""System folders and `--exclude` mean the same wherever inputs are found."""

import shutil

import numpy as np
import pytest
from support import write_classes, write_pictures

from vitcli import Classifier
from vitcli.errors import UsageError
from vitcli.images.labelled import read_dataset

JUNK = ["@eaDir", "#recycle", "$Recycle.Bin", "System Volume Information", "lost+found"]


def paths_of(run):
    return [record["path"] for record in run.ok().records]


def listing(folder):
    return "\n".join(map(str, sorted(p for p in folder.rglob("*") if p.is_file()))).encode()


def test_system_folders_are_passed_over(cli, model, photos):
    folder, paths = photos
    for name in JUNK:
        inside = write_pictures(folder / name / "a.png", 1)
    run = cli("classify", folder, "-w", model)
    assert (paths_of(run), "5 system folder" in run.err) == (paths, True)
    assert paths_of(cli("classify", *sorted(folder.iterdir()), "-w", model)) == paths
    assert paths_of(cli("classify", "-", "-w", model, stdin=listing(folder))) == paths
    assert paths_of(cli("classify", f"file://{folder}", "-w", model)) == [
        f"file://{p}" for p in paths
    ]
    for named in (folder / JUNK[-1], *inside):
        assert paths_of(cli("classify", named, "-w", model)) == inside


def test_system_folders_are_not_classes(tmp_path):
    data = write_classes(tmp_path / "data", ["recycled", "glass", *JUNK, "glass/@eaDir"], 1)
    table = tmp_path / "list.csv"
    table.write_text("".join(f"{path},{path.parent.name}\n" for path in data.rglob("*.png")))
    for place in (data, table):
        assert sorted(read_dataset(place).labels) == ["glass", "recycled"]
        assert read_dataset(place, "gl*").labels == ["recycled"]
    with pytest.raises(UsageError, match="splits"):
        read_dataset(write_classes(tmp_path / "splits", ["train", "val", "@eaDir"], 1))


@pytest.mark.parametrize(
    ("globs", "kept"),
    [
        (["*.png", "*.bmp"], [1, 2, 3]),
        (["b"], [0, 4, 5]),
        (["b/d/"], [0, 1, 3, 4, 5]),
        (["**/b/*"], [0, 4, 5]),
        (["{}/a.png"], [1, 2, 3, 4, 5]),
    ],
)
def test_exclude_matches_a_name_or_a_path(cli, model, photos, globs, kept):
    folder, paths = photos
    globs, expected = [glob.format(folder) for glob in globs], [paths[index] for index in kept]
    flags = "-w", model, *(f"--exclude={glob}" for glob in globs)
    assert paths_of(cli("classify", folder, *flags)) == expected
    assert paths_of(cli("classify", *paths, *flags)) == expected
    assert paths_of(cli("embed", "-", *flags, stdin=listing(folder))) == expected
    for run in (Classifier(model).classify, Classifier(model).embed):
        assert [result.path for result in run(folder, exclude=globs)] == expected


@pytest.mark.parametrize("command", ["classify", "embed", "explain", "optimize", "eval", "train"])
def test_every_command_excludes(cli, model, tmp_path, command):
    data = write_classes(tmp_path / "data", count=1)
    output = [] if command == "eval" else ["-o", tmp_path / "out"]
    cli(command, data, "-w", model, *output, "--exclude", "*.png").refused("images found")
    cli(command, data, "-w", model, *output, "--exclude", "").refused("--exclude")


def test_a_truncated_batch_in_a_folder_gets_a_record(cli, model, tmp_path):
    np.save(tmp_path / "cut.npy", np.zeros((2, 3, 16, 16), "f4"))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    (tmp_path / "empty.safetensors").touch()
    np.save(tmp_path / "labels.npy", np.arange(3))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    shutil.copy(model, tmp_path)
    run = cli("classify", tmp_path, "-w", model)
    failed = [record["path"] for record in run.records if "error" in record]
    assert failed == [str(tmp_path / "cut.npy"), str(tmp_path / "empty.safetensors")]
    assert (run.code, "3 not a tensor batch" in run.err) == (1, True)
