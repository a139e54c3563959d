"""Files that releases wrote. Format 1 lies in `stored/`, and later ones under their number."""

import json
import shutil

import numpy as np
import pytest
from support import STORED, close

from vitcli import Classifier
from vitcli.images.sources import Source

FOLDERS = {1: STORED, 2: STORED / "2"}


def answers(version):
    return json.loads((FOLDERS[version] / "answers.json").read_text())


@pytest.mark.parametrize(
    ("version", "name", "flags", "tolerance"),
    [
        (1, "trained", ["--reject-unknown"], 1e-3),
        (1, "optimised", ["--reject-unknown"], 0.3),
        (2, "trained", ["--reject-unknown"], 1e-3),
        (2, "optimised", [], 0.2),
    ],
)
def test_models_give_their_answers(cli, version, name, flags, tolerance):
    run = cli("classify", STORED / "data", "-w", FOLDERS[version] / f"{name}.safetensors", *flags)
    close([record["logits"] for record in run.ok().records], answers(version)[name], tolerance)


def test_each_stage_is_made_as_it_was():
    model = Classifier(FOLDERS[2] / "optimised.safetensors").model
    pixels = np.stack([model.loader.load(Source(str(p))) for p in sorted(STORED.glob("data/*/*"))])
    for stage, expected in enumerate(answers(2)["stages"]):
        close(model.engine.run_stage(pixels, stage).logits, expected, 0.03)


@pytest.mark.parametrize("version", FOLDERS)
def test_unfinished_work_continues(cli, tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(FOLDERS[version], tmp_path / "stored"))
    shutil.copytree(STORED / "data", "data", dirs_exist_ok=True)
    run = cli("classify", "data", "-w", "trained.safetensors", "-o", "results.jsonl", "--resume")
    assert "2 were already" in run.ok().err
    flags = "--from-scratch", "--size", 8, "--width", 8, "--depth", 1, "--epochs", 3, "--resume"
    run = cli("train", "data", *flags, "-o", "run.safetensors")
    assert "Resuming after epoch 1" in run.ok().err
