"""Several labels to a picture: reading them, training on them and scoring them."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from support import FiveTensorModel, close, noise_picture, smooth_picture, write_pictures
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.checkpoints.imagenet import imagenet_classes
from vitcli.errors import UsageError
from vitcli.images.label_columns import Columns
from vitcli.images.labelled import read_dataset

EXPECTED = {"a.png": {"glass", "dirty"}, "b.png": {"glass"}, "c.png": {"paper", "dirty"}}
EXPECTED |= {"d.png": {"paper"}}
CELLS = "path,label\na.png,glass;dirty\nb.png,glass\nc.png,paper;dirty\nd.png,paper\n"
COLOURS = ("red", "green", "blue")


def read(tmp_path, text, **options):
    (tmp_path / "list").write_text(text)
    pictures = read_dataset(tmp_path / "list", **options).pictures()
    return {source.path.rpartition("/")[2]: labels for source, labels in pictures}


@pytest.mark.parametrize(
    "text",
    [
        CELLS,
        CELLS.replace(";", " | "),
        'path,label\na.png,"glass, dirty"\nb.png,glass\nc.png,"dirty,paper"\nd.png,paper\n',
        "path,tags\n" + "".join(f'{name},"{sorted(own)}"\n' for name, own in EXPECTED.items()),
        "path,label\n"
        + "".join(f"{n},{one}\n" for n, own in EXPECTED.items() for one in sorted(own)),
        "path,label,Label 2\na.png,glass,dirty\nb.png,glass,\nc.png,paper,dirty\nd.png,paper\n",
        "id;file;glass;paper;dirty\n7;a.png;1;0;1\n8;b.png;1.0;;0\n9;c.png;0;1;TRUE\n5;d.png;0;1;0",
        json.dumps([{"path": name, "labels": sorted(own)} for name, own in EXPECTED.items()]),
        json.dumps({name: sorted(own) for name, own in EXPECTED.items()}),
        '{"glass": ["a.png", "b.png"], "paper": ["c.png", "d.png"], "dirty": ["a.png", "c.png"]}',
    ],
)
def test_each_form_is_read_with_the_flag_and_refused_without(tmp_path, text):
    assert read(tmp_path, text, multi_label=True) == EXPECTED
    with pytest.raises(UsageError, match="--multi-label"):
        read(tmp_path, text)


def test_names_with_commas_and_spaces_stay_whole(tmp_path):
    for names in (imagenet_classes().values(), ["maillot", "maillot, tank suit"]):
        names = list({name.casefold(): name for name in names}.values())
        text = "path,label\n" + "".join(f'{n}.png,"{name}"\n' for n, name in enumerate(names))
        assert list(read(tmp_path, text).values()) == [{name} for name in names]
    text = 'path,label\na.png,"tench, Tinca tinca;red fish"\nb.png,red fish\nc.png,\n'
    assert list(read(tmp_path, text, multi_label=True).values()) == [
        {"tench, Tinca tinca", "red fish"},
        {"red fish"},
        set(),
    ]
    assert read(tmp_path, CELLS, multi_label=False)["a.png"] == {"glass;dirty"}
    assert read(tmp_path, CELLS.replace(";", " "), multi_label=True) == EXPECTED


def test_columns_are_named_in_the_message_and_by_flags(cli, model, tmp_path):
    text = "Survey\nSpecimen;Taxon;Site\na.png;1;north\n"
    with pytest.raises(UsageError, match=r"'Specimen', 'Taxon', 'Site'.*--path-column"):
        read(tmp_path, text)
    both = Columns("specimen", ("Taxon", "Site"))
    assert read(tmp_path, text, columns=both, multi_label=True) == {"a.png": {"1", "north"}}
    noise_picture().save(tmp_path / "a.png")
    command = "eval", tmp_path / "list", "-w", model, "--path-column", "Specimen"
    cli(*command).refused("'Taxon'", "--label-column")
    assert cli(*command, "--label-column", "Taxon").json["evaluated"] == 1
    assert read(tmp_path, "path,label,class\na.png,cat,0\nb.png,dog,1\n")["b.png"] == {"dog"}


def write_mixtures(folder, seed):
    """Each colour is in a picture or not. Returns the list, beside a folder for each colour."""
    rows = ["path,label"]
    for number, present in enumerate(list(product((0, 1), repeat=3)) * 8):
        pixels = np.asarray(noise_picture([seed, number], 16, 16)) // 3 + 150 * np.uint8(present)
        labels = [name for name, is_in in zip(COLOURS, present, strict=True) if is_in]
        for place in ("all", *(f"classes/{label}" for label in labels)):
            (folder / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / place / f"{number}.png")
        rows.append(f"all/{number}.png,{';'.join(labels)}")
    (folder / "list.csv").write_text("\n".join(rows))
    return folder / "list.csv"


@pytest.mark.parametrize("kind", ["head", "folders", "scratch"])
def test_training_learns_each_label(cli, tmp_path, kind):
    data, output = write_mixtures(tmp_path / "data", 0), tmp_path / "m.safetensors"
    start = "--from-scratch", "--size", 8, "--width", 16, "--depth", 1, "--epochs", 60
    if kind != "scratch":
        (tmp_path / "backbone").mkdir()
        save("dinov2 backbone", tmp_path / "backbone")
        start = "-w", tmp_path / "backbone", "--no-compile", "--weight-decay", 0.01
    data = data.with_name("classes") if kind == "folders" else data
    cli("train", data, *start, "-o", output).refused("--multi-label")
    report = cli("train", data, *start, "-o", output, "--multi-label", "--format", "json").json
    assert (report["classes"], report["left_out"]) == (3, 40 if kind == "folders" else 0)
    new = write_mixtures(tmp_path / "new", 1).with_name("classes")
    result = cli("eval", new, "-w", output, "--no-compile").json
    assert result["evaluated"] == 56 and result["mean_ap"] > 0.98
    assert min(score["f1"] for score in result["classes"]) > 0.9
    trained = Classifier(output, compile=False)
    assert len(trained.model.spec.thresholds) == 3
    chosen = trained.classes.chosen(next(trained.classify(new / "red" / "5.png")).logits)
    assert {prediction.label for prediction in chosen} == {"red", "blue"}


def test_metrics_match_scikit_learn(cli, tmp_path):
    thresholds = [0.3, 0.5, 0.6, 0.5, 0.4]
    metadata = {"num_heads": "2", "scoring": "sigmoid", "thresholds": str(thresholds)}
    model = FiveTensorModel(tmp_path / "m.safetensors", metadata)
    paths = write_pictures(tmp_path, 40, smooth_picture)
    truths = np.random.default_rng(0).integers(0, 2, (40, 5))
    rows = [",".join(map(str, [path, *row])) for path, row in zip(paths, truths, strict=True)]
    (data := tmp_path / "list.csv").write_text("\n".join(["path,0,1,2,3,4", *rows]))
    scores = 1 / (1 + np.exp(-np.array(list(map(model.expected, paths)))))
    command = "eval", data, "-w", model, "--no-compile"
    result = cli(*command, "--report", tmp_path / "page.html").json
    close(result["mean_ap"], metrics.average_precision_score(truths, scores), 1e-9)
    given = scores >= thresholds
    expected = metrics.precision_recall_fscore_support(truths, given, average=None, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        close([score[name] for score in result["classes"]], values, 1e-12)
    assert len(result["mistakes"]) == (given != truths).any(1).sum()
    assert f"Mean AP {result['mean_ap']:.2%}" in cli(*command, "--format", "table").out.decode()


def test_a_model_of_one_class_a_picture_refuses_such_data(cli, model, tmp_path):
    write_pictures(tmp_path / "data" / "0", 2)
    shutil.copytree(tmp_path / "data" / "0", tmp_path / "data" / "1")
    command = "eval", tmp_path / "data", "-w", model
    cli(*command).refused("00000.png", "--multi-label")
    cli(*command, "--multi-label").refused("one class")
    assert cli(*command, "--no-multi-label").json["evaluated"] == 4
