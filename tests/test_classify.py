import json
import re

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from reference import reference_logits
from safetensors.numpy import save_file
from support import FiveTensorModel, close, csv_rows, json_lines, noise_picture

import vitcli
from vitcli import Classifier
from vitcli.model import five_tensor


@pytest.mark.parametrize(
    "flags", [[], ["--no-compile"], ["--batch-size", 4, "--threads", 1], ["--threads", 5]]
)
def test_folder_gives_the_reference_logits_in_order(cli, model, photos, flags):
    folder, paths = photos
    records = cli("classify", folder, "-w", model, *flags).ok().records
    assert [list(record) for record in records] == [["path", "logits"]] * 6
    assert [record["path"] for record in records] == paths
    close([record["logits"] for record in records], list(map(model.expected, paths)))


@pytest.mark.parametrize("flag", ["--compile", "--no-compile"])
def test_five_tensor_file_runs_vit_classify_itself(
    cli, model, photos, monkeypatch, empty_cache, flag
):
    real = five_tensor.vit_classify
    monkeypatch.setattr(five_tensor, "vit_classify", lambda *a, **k: real(*a, **k) + 100)
    path = photos[1][0]
    close(cli("classify", path, "-w", model, flag).records[0]["logits"], model.expected(path) + 100)


def test_every_format_holds_the_same_exact_numbers(cli, model, photos, tmp_path):
    folder, paths = photos
    (folder / "z.jpg").write_bytes(b"")
    exact = [result.logits.tolist() for result in list(Classifier(model).classify(folder))[:6]]
    for suffix in ("jsonl", "json", "csv", "parquet"):
        run = cli("classify", folder, "-w", model, "-o", tmp_path / f"out.{suffix}")
        assert (run.code, run.out) == (1, b"")
    records = json_lines((tmp_path / "out.jsonl").read_bytes())
    assert [record["logits"] for record in records[:6]] == exact
    assert list(records[6]) == ["path", "error"]
    assert json.loads((tmp_path / "out.json").read_bytes()) == records
    rows = csv_rows((tmp_path / "out.csv").read_bytes())
    assert list(rows[0]) == ["path", *(f"logit_{index}" for index in range(5)), "error"]
    assert [[float(row[f"logit_{i}"]) for i in range(5)] for row in rows[:6]] == exact
    assert [row["error"] for row in rows] == [""] * 6 + [records[6]["error"]]
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["path"][:6], table["logits"]) == (paths, [*exact, None])


def test_top_k_with_labels(cli, model, photos, tmp_path):
    path, labels = photos[1][0], ["a", "b", "a", "d", "e"]
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    command = "classify", path, "-w", model, "--labels", tmp_path / "labels.txt", "--top-k"
    (record,) = cli(*command, 9).ok().records
    logits = torch.tensor(model.expected(path))
    order = logits.argsort(descending=True).tolist()
    assert list(record) == ["path", "top"]
    assert [(best["index"], best["label"]) for best in record["top"]] == [
        (i, labels[i]) for i in order
    ]
    close([best["score"] for best in record["top"]], logits.softmax(0)[order])
    (row,) = csv_rows(cli(*command, 2, "--format", "csv").out)
    assert (row["index_2"], float(row["logit_2"])) == (str(order[1]), record["top"][1]["logit"])
    assert f"{logits.max():.3f}" in cli(*command, 2, "--format", "table").out.decode()


def test_float64_file_computes_in_float64(cli, photos, tmp_path):
    double = FiveTensorModel(tmp_path / "m.safetensors", dtype=torch.float64)
    path = photos[1][0]
    close(cli("classify", path, "-w", double).records[0]["logits"], double.expected(path), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_file_computes_in_float32(cli, photos, tmp_path, dtype):
    half, path = FiveTensorModel(tmp_path / "m.safetensors", dtype=dtype), photos[1][0]
    close(cli("classify", path, "-w", half).records[0]["logits"], half.expected(path))


def test_head_count_is_never_guessed(cli, photos, tmp_path):
    path, bare = photos[1][0], FiveTensorModel(tmp_path / "bare.safetensors", metadata={})
    cli("classify", path, "-w", bare).refused("--num-heads")
    cli("classify", path, "-w", bare, "--num-heads", 3).refused("does not divide")
    run = cli("classify", path, "-w", bare, "--num-heads", 2)
    close(run.records[0]["logits"], bare.expected(path))
    empty = FiveTensorModel(tmp_path / "empty.safetensors", metadata={}, depth=0)
    close(cli("classify", path, "-w", empty).records[0]["logits"], empty.expected(path))


def test_oblong_grey_model_needs_its_size(cli, photos, tmp_path):
    path, grey = photos[1][0], FiveTensorModel(tmp_path / "m.safetensors", channels=1, patches=6)
    cli("classify", path, "-w", grey).refused("--size")
    cli("classify", path, "-w", grey, "--size", "8x8").refused("--size", "6 patches")
    run = cli("classify", path, "-w", grey, "--size", "8x12")
    close(run.records[0]["logits"], grey.expected(path, (8, 12), "L"))


def test_preprocessing_from_metadata_and_flags(cli, tmp_path):
    picture = noise_picture(0, 32, 64)
    picture.save(path := tmp_path / "wide.png")
    metadata = {"num_heads": "2", "mean": "[0.1, 0.2, 0.3]", "std": "0.5", "resize": "crop"}
    model = FiveTensorModel(tmp_path / "m.safetensors", metadata)
    cropped = np.asarray(picture.resize((32, 16), Image.Resampling.BILINEAR))[:, 8:24] / 255
    run = cli("classify", path, "-w", model)
    close(run.records[0]["logits"], model.on_pixels((cropped - [0.1, 0.2, 0.3]) / 0.5))
    padded = np.zeros((16, 16, 3))
    padded[4:12] = np.asarray(picture.resize((16, 8), Image.Resampling.NEAREST)) / 255
    flags = "--resize", "pad", "--resample", "nearest", "--mean", 0
    close(
        cli("classify", path, "-w", model, *flags).records[0]["logits"],
        model.on_pixels(padded / 0.5),
    )
    origins = cli("inspect", model, "--mean", 0, "--format", "json").json["origins"]
    assert (origins["mean"], origins["std"], origins["resample"]) == (
        "--mean",
        "metadata",
        "default",
    )
    assert re.search(r"size +16x16 +from square patch grid", cli("inspect", model).out.decode())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cuda:99"], "not available"),
        (["--device", "tpu"], "unknown"),
        (["--mean", "1,2"], "3 channel"),
        (["--mean", "nan"], "finite"),
        (["--std", "0"], "above zero"),
        (["--size", "big"], "--size"),
        (["--resume"], "-o FILE"),
        (["--shard", "0/2"], "I/N"),
        (["--class", "a dog"], "no text model"),
        (["--prompt", "{}"], "--class"),
        (["--min-score", "0.5"], "--sort-into"),
        (["--reject-unknown"], "vitcli train"),
        (["-o", "no/such/folder/out.csv"], "does not exist"),
    ],
)
def test_bad_usage(cli, model, photos, flags, words):
    cli("classify", photos[0], "-w", model, *flags).refused(words)


def test_no_images(cli, model, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    cli("classify", tmp_path, "-w", model).refused("no images", "1 not a picture")
    cli("classify", tmp_path / "typo", "-w", model).refused("typo", "no such file")
    cli("classify", "-", "-w", model).refused("stdin")


def test_tensor_batches_go_straight_to_the_model(cli, tmp_path):
    model = FiveTensorModel(tmp_path / "m.safetensors", channels=5)
    batch = np.random.default_rng(0).normal(size=(3, 5, 16, 16)).astype("f4")
    np.save(tmp_path / "a.npy", batch)
    save_file({"x": batch}, tmp_path / "b.safetensors")
    cli("classify", tmp_path, "-w", model).refused("--channels")
    records = cli("classify", tmp_path, "-w", model, "--channels", 5).ok().records
    assert records[4]["path"] == f"{tmp_path}/b.safetensors[1]"
    expected = reference_logits(batch, model.tensors, 2)
    close([record["logits"] for record in records], [*expected, *expected])


def test_bad_tensors_get_error_records(cli, model, photos, tmp_path):
    with_nan = np.zeros((2, 3, 16, 16), "f4")
    with_nan[0, 0, 0, 0] = np.nan
    arrays = [with_nan, np.zeros((1, 3, 16, 16), "u1"), np.zeros((1, 16, 16, 3)), np.array([{}])]
    for index, array in enumerate(arrays):
        np.save(tmp_path / f"{index}.npy", array)
    run = cli("classify", *sorted(tmp_path.glob("*.npy")), photos[1][0], "-w", model)
    errors = [record.get("error", "") for record in run.records]
    for error, word in zip(
        errors, ["NaN", "", "uint8", "(N, 3, 16, 16)", "readable", ""], strict=True
    ):
        assert word in error and bool(word) == bool(error)
    close(run.records[1]["logits"], model.on_pixels(np.zeros((16, 16, 3))))


def test_python_api_takes_pictures_that_are_closed_behind_it(model, photos):
    def opened():
        for path in photos[1]:
            with Image.open(path) as image:
                yield image

    results = list(Classifier(model).classify(opened()))
    assert [result.path for result in results] == photos[1]
    close([result.logits for result in results], list(map(model.expected, photos[1])))


def test_python_api_streams_an_endless_input(model, photos):
    def endless():
        while True:
            yield photos[1][0]

    assert next(Classifier(model).classify(endless())).top(1)[0].label.isdigit()


def test_five_tensor_embedding_is_what_the_head_reads(cli, model, photos):
    path = photos[1][0]
    embedding = np.array(cli("embed", path, "-w", model).records[0]["embedding"])
    close(embedding @ model.tensors["w_head"].numpy(), model.expected(path))
    (row,) = csv_rows(cli("embed", path, "-w", model, "--normalize", "--format", "csv").out)
    close([float(row[f"embedding_{i}"]) for i in range(16)], embedding / np.linalg.norm(embedding))


def test_version_and_quiet(cli, model, photos):
    assert cli("--version").out.decode() == f"vitcli {vitcli.__version__}\n"
    assert cli("classify", photos[0], "-w", model, "--quiet").ok().err == ""


def test_first_mistakes_get_a_command_to_paste(cli, model, photos):
    cli("classify", "my photos").refused("vitcli classify 'my photos' -w google/vit-base")
    cli("embed", "a", "--model", "b").refused("vitcli embed a --weights b")


@pytest.mark.parametrize("command", ["classify", "embed", "train", "eval", "optimize", "explain"])
def test_help_has_sections_and_nothing_cut_off(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in cli("--help").out.decode().partition("Commands:")[2]
    text = cli(command, "--help").out.decode()
    assert {"Input:", "Checkpoint:", "Engine:"} <= set(text.splitlines()) and "list[" not in text


def test_a_narrow_table_keeps_paths_whole(cli, model, photos, monkeypatch):
    monkeypatch.setattr("vitcli.output.table.MAX_WIDTH", 80)
    monkeypatch.chdir(photos[0])
    lines = cli("classify", "a.png", photos[1][1], "-w", model, "--format", "table").out.decode()
    header, short, _, _, long, *_ = lines.splitlines()
    assert len(header) == len(short) == 80 and short.startswith("a.png ") and long == photos[1][1]
