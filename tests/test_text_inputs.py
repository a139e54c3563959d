"""Labels and labelled lists, as people save them."""

import json
import os

import pytest
from support import noise_picture, run_process

from vitcli.classes.labels import read_labels
from vitcli.errors import UsageError
from vitcli.images.labelled import read_dataset

NAMES = ("café", "tench, Tinca tinca", "3")


@pytest.mark.parametrize(
    "text",
    [
        "café\ntench, Tinca tinca\n3",
        "\ufeffcafé \r\n\r\ntench, Tinca tinca\r\n3\r\n\r\n",
        "café\rtench, Tinca tinca\r3\r",
        json.dumps(["café", "tench, Tinca tinca", 3]),
        json.dumps({"2": "3", "0": "café", "1": "tench, Tinca tinca"}),
        json.dumps({"id2label": dict(enumerate(NAMES)), "model_type": "vit"}),
        json.dumps({"3": 2, "café": 0, "tench, Tinca tinca": 1}),
        json.dumps({index: ["n01", name] for index, name in enumerate(NAMES)}),
    ],
)
def test_labels(tmp_path, text):
    (tmp_path / "labels").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels") == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a\nb".encode("utf-16"), "UTF-8"),
        ("a\nb".encode("utf-16-le"), "UTF-8"),
        ("café".encode("latin-1"), "UTF-8"),
        (b'{"1": "a", "2": "b"}', "from 0"),
        (b'["a", "b"', "JSON"),
        (b'["a", null]', "not a name"),
        (b"\n", "no names"),
        (b"a\nb", "2 names, but the model has 5"),
    ],
)
def test_bad_labels(cli, model, photos, tmp_path, content, cause):
    (path := tmp_path / "labels.txt").write_bytes(content)
    cli("classify", photos[0], "-w", model, "--labels", path).refused(path, cause)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nin/a.png,café\nin/b.png,7\n",
        "in/a.png,café\nin/b.png,7",
        "\ufeffMy list\r\n\r\nid;Class;File name\r\n"
        "1; cafe\u0301 ;in\\a.png\r\n;;\r\n2;7;in/b.png\r\n",
        'image\tlabel\n"in/a.png"\tcafé\nimage\tlabel\nin/b.png\t7\n',
        '[{"path": "in/a.png", "label": "café"}, {"label": 7.0, "path": "in/b.png"}]',
        '{"path": "in/a.png", "label": "café"}\n{"path": "in/b.png", "label": 7}\n',
        '{"in/a.png": "café", "in/b.png": 7}',
        '{"café": ["in/a.png"], "7": ["in/b.png"]}',
        '{"data": [{"file": "in/a.png", "class": "café"}, {"file": "in/b.png", "class": 7}]}',
    ],
)
def test_labelled_lists(tmp_path, text):
    (tmp_path / "in").mkdir()
    for name in "ab":
        noise_picture().save(tmp_path / "in" / f"{name}.png")
    (tmp_path / "list").write_bytes(text.encode())
    dataset = read_dataset(tmp_path / "list")
    assert [source.path for source in dataset.sources] == [f"{tmp_path}/in/{n}.png" for n in "ab"]
    assert dataset.labels == ["café", "7"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\na.png,\n", "line 2 has no single label"),
        ("path,label\na.png,tench, Tinca\n", "too many cells"),
        ('path,label\na.png,"cat\nb.png,dog\n', "quotes"),
        ("path,label\na.png,Cat\nb.png,cat\n", "differ only in case"),
        ("path,cat,dog\na.png,1,0\nb.png,n/a,1\nc.png,0,1\n", "line 3 has 'n/a' for cat"),
        ("x,y\n1,2\n", "no header"),
        ("path,label,label\na.png,a,b\n", "'a' and 'b'. Add --multi-label"),
        ("path,path,label\na.png,a,b\n", "two columns"),
        ("path,label\n", "no labelled images"),
        ('{"a.png": "cat", "a.png": "dog"}', "two values"),
        ('[{"path": "a.png", "label": ["a", "b"]}]', "no single label"),
    ],
)
def test_ambiguous_lists(tmp_path, text, cause):
    (tmp_path / "list").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_dataset(tmp_path / "list")


def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split / "cat").mkdir(parents=True)
    with pytest.raises(UsageError, match="splits"):
        read_dataset(tmp_path)


def test_labels_outside_the_locale(model, tmp_path):
    (labels := tmp_path / "labels.txt").write_bytes("é0\né1\né2\né3\né4".encode())
    (tmp_path / "list.csv").write_bytes("a.png,é0".encode())
    noise_picture(0, 8, 8).save(tmp_path / "a.png")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def run(*arguments):
        flags = "-w", model, "--labels", labels, "--format", "table"
        return run_process(*arguments, *flags, env=ascii_only, cwd=tmp_path).ok()

    assert rb"\xe90" in run("eval", "list.csv").out
    run("classify", "a.png", "--sort-into", "sorted")
    assert os.listdir(bytes(tmp_path / "sorted"))[0].startswith("é".encode())
