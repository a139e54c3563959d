"""A head of one logit is two classes wherever a class is chosen."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FiveTensorModel, close, csv_rows, smooth_picture, write_pictures

from vitcli import Classifier
from vitcli.explain import Explainer


@pytest.fixture
def binary(tmp_path):
    """The model, its pictures and their logits, of which about half are positive."""
    model = FiveTensorModel(tmp_path / "m.safetensors", classes=1).balanced({"labels": '["ripe"]'})
    paths = write_pictures(tmp_path / "in", 12, smooth_picture)
    logits = np.array([model.expected(path)[0] for path in paths])
    assert 2 < (logits > 0).sum() < 10
    return model, paths, logits


def test_records_keep_the_raw_logit_and_rank_two_classes(cli, binary):
    model, paths, logits = binary
    rows = csv_rows(cli("classify", *paths, "-w", model, "--format", "csv").ok().out)
    assert list(rows[0]) == ["path", "logit_0", "error"]
    close([float(row["logit_0"]) for row in rows], logits)
    rows = csv_rows(cli("classify", *paths, "-w", model, "--format", "csv", "-k", 5).ok().out)
    assert [row["label_1"] for row in rows] == ["ripe" if z > 0 else "not ripe" for z in logits]
    close([float(row["score_2"]) for row in rows], 1 / (1 + np.exp(np.abs(logits))))
    negative = Explainer(Classifier(model)).explain(paths[logits.argmin()]).target
    assert (negative.label, negative.logit) == ("not ripe", pytest.approx(-logits.min(), abs=1e-4))


def test_sorting_and_evaluating(cli, binary, tmp_path):
    model, paths, logits = binary
    (names := tmp_path / "names.txt").write_text("no\nyes")
    flags = "-w", model, "--labels", names
    records = cli("classify", *paths, *flags, "--sort-into", tmp_path / "sorted").ok().records
    assert [Path(r["destination"]).parent.name == "yes" for r in records] == list(logits > 0)
    assert cli("eval", tmp_path / "sorted", *flags).json["top1"] == 1
    shutil.copytree(tmp_path / "in", tmp_path / "all" / "yes")
    assert cli("eval", tmp_path / "all", *flags).json["top1"] == np.mean(logits > 0)
