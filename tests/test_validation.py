"""What held-out pictures say: folds, calibration, intervals, suspects and thresholds."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.datasets import load_digits
from support import close, csv_rows, noise_picture, write_classes
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.evaluate.curves import Curve
from vitcli.images.sources import Source
from vitcli.progress import SILENT
from vitcli.spec import Precision
from vitcli.training import Recipe, duplicates
from vitcli.training.backbone import seeing_whole_pictures
from vitcli.training.calibration import best_thresholds, calibrate
from vitcli.training.examples import Example
from vitcli.training.head import AS_ONE, Head, Heads
from vitcli.training.held_out import HeldOut
from vitcli.training.lossy_forms import is_faithful
from vitcli.training.splitting import Split, folds, hold_out
from vitcli.training.targets import Objective
from vitcli.training.tasks import FineTuning

QUICK = "--no-compile", "--weight-decay", 0.01


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    save("dinov2 backbone", folder := tmp_path_factory.mktemp("backbone"))
    return folder


def split_of(labels):
    examples = [Example(Source(str(n)), (str(label),), str(n)) for n, label in enumerate(labels)]
    return Split(tuple(sorted(set(map(str, labels)))), examples, examples[:1])


def by_digest(rows):
    return {str(number): row for number, row in enumerate(rows.astype("f4"))}


@pytest.mark.parametrize("at_once", [1024, 64])
def test_shots_of_one_scene_share_a_fold(monkeypatch, at_once):
    monkeypatch.setattr(duplicates, "COMPARED_AT_ONCE", at_once)
    chance, scenes = np.random.default_rng(0), np.arange(600) // 4
    vectors = chance.normal(size=(150, 256))[scenes] + 0.03 * chance.normal(size=(600, 256))
    whole = split_of(scenes % 2)
    groups = duplicates.near_duplicates(whole.train, by_digest(vectors))
    assert metrics.adjusted_rand_score(scenes, [groups[e.digest] for e in whole.train]) == 1
    sides = [[int(e.digest) for e in fold.validation] for fold in folds(whole, groups, 0)]
    assert sorted(np.concatenate(sides)) == list(range(600))
    for held in (*sides, list(map(int, hold_out(whole.train, groups, 0.2, 0)))):
        assert len(held) == 120 == 4 * len(set(scenes[held]))


@pytest.mark.parametrize("is_noise", [False, True])
def test_mean_score_is_the_accuracy_on_new_pictures(is_noise):
    digits, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    digits, labels = digits[order], labels if is_noise else labels[order]
    whole, heads = split_of(labels[:100]), Heads([by_digest(digits)], Recipe(), AS_ONE, SILENT)
    penalty, held_out = heads.cross_validate(list(folds(whole, {}, 0)), 1e-3, "")
    logits = heads.fitted(heads.task(whole), penalty).head.logits(
        torch.tensor(digits[100:]).float()
    )
    scores, guesses = held_out.calibration(logits.detach()).softmax(1).max(1)
    close(scores.mean(), metrics.accuracy_score(labels[100:], guesses), 0.05)


def test_several_labels_are_calibrated_and_get_their_best_thresholds():
    generator = torch.Generator().manual_seed(0)
    true = 2 * torch.randn(3000, 3, generator=generator) - torch.tensor([0, 1, 3])
    targets, logits = torch.rand(3000, 3, generator=generator) < true.sigmoid(), 5 * true + 4
    close(calibrate(logits, targets)(logits).sigmoid(), true.sigmoid(), 0.06)
    for column, threshold in enumerate(best_thresholds(logits, targets).tolist()):
        truths, scores = targets[:, column].numpy(), logits[:, column].double().numpy()
        precision, recall, _ = metrics.precision_recall_curve(truths, scores)
        best = (2 * precision * recall / (precision + recall + 1e-12)).max()
        close(metrics.f1_score(truths, scores > threshold), best, 1e-9)


def test_interval_is_wilsons_and_counts_a_group_once():
    whole = split_of([0, 1] * 40)
    logits = torch.eye(2)[[0, 1] * 32 + [1, 0] * 8]
    held_out = HeldOut(Objective(whole, True), whole.train, logits)
    for size in (1, 4):
        accuracy, interval = held_out.accuracy({str(n): str(n // size) for n in range(80)})
        assert accuracy == 0.8
        close(interval, binomtest(64 // size, 80 // size).proportion_ci(method="wilson"), 2e-4)


def test_wrong_labels_head_the_suspects(cli, backbone, tmp_path):
    data = write_classes(tmp_path / "data", ("=red", "green", "blue"), count=20)
    for name in ("3.png", "4.png"):
        (data / "=red" / name).rename(data / "blue" / f"wrong {name}")
    command = "train", data, "-w", backbone, "--no-compile", "-o", tmp_path / "m.safetensors"
    (suspects := tmp_path / "m.suspects.csv").write_text("precious")
    cli(*command).refused(suspects, "--overwrite")
    cli(*command, "--overwrite").ok()
    rows = csv_rows(suspects.read_bytes())
    assert list(rows[0]) == ["path", "label", "suggested", "score"]
    assert {(row["path"], row["label"], row["suggested"]) for row in rows[:2]} == {
        (str(data / "blue" / f"wrong {n}.png"), "blue", "'=red") for n in (3, 4)
    }


def test_the_end_of_a_wide_picture_counts_and_training_pictures_are_told_apart(
    cli, backbone, tmp_path
):
    for side, channel, number in np.ndindex(2, 2, 10):
        pixels = np.asarray(noise_picture([side, channel, number], 16, 64)) // 3
        pixels[:, -16:, channel] = 255
        (folder := tmp_path / str(side) / str(channel)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{side} {number}.png")
    flags = "--no-compile", "-w", tmp_path / "m"
    cli("train", tmp_path / "0", "-w", backbone, *QUICK, "-o", tmp_path / "m").ok()
    new = cli("eval", tmp_path / "1", *flags).json
    assert (new["top1"], new["trained_on"], new["unseen"]) == (1, 0, None)
    assert "trained on 20 of" in cli("eval", tmp_path / "0", *flags).err
    (tmp_path / "1" / "0" / "1 0.png").rename(tmp_path / "1" / "1" / "wrong.png")
    shutil.copytree(tmp_path / "0", tmp_path / "1", dirs_exist_ok=True)
    mixed = cli("eval", tmp_path / "1", *flags).json
    assert (mixed["trained_on"], mixed["top1"], mixed["unseen"]["top1"]) == (20, 39 / 40, 19 / 20)
    assert mixed["thresholds"][0]["precision"] == 19 / 20


def test_advice_is_the_lowest_score_that_reaches_the_precision():
    chance = np.random.default_rng(0)
    scores = chance.uniform(0.3, 1, 500).round(3)  # with ties
    right = chance.random(500) < scores
    precisions, _, steps = metrics.precision_recall_curve(right, scores)
    for target in (0.8, 0.9, 0.95):
        advice = Curve(scores, right, scores).advice(target)
        kept = scores >= steps[precisions[:-1] >= target].min()
        assert ((scores >= advice.min_score) == kept).all() and advice.coverage == kept.mean()
    assert Curve(scores, scores < 0.5, scores).advice(0.9).min_score is None


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_frozen_and_trained_blocks_together_are_the_model(backbone, tmp_path, precision, tolerance):
    noise_picture().save(path := tmp_path / "a.png")
    classifier = Classifier(backbone, compile=False)
    model = replace(
        classifier.model, options=replace(classifier.model.options, precision=Precision(precision))
    )
    examples = [Example(Source(str(path)), ("a",), "a")]
    task = FineTuning(Split(("a",), examples, []), Recipe(), model, "cpu")
    task.start(model.checkpoint.read_tensors(), Head(torch.zeros(1), torch.eye(1), {}), 2)
    close(task.embedded(SILENT)["a"], next(classifier.embed(path)).embedding, tolerance)


def test_rounding_is_judged_against_the_differences_between_pictures():
    common, differences, rounding = np.random.default_rng(0).normal(size=(3, 6, 50))
    for size, expected in ((1, True), (0.02, False)):
        exact = common[0] + size * differences
        assert is_faithful(by_digest(exact + 0.01 * rounding), by_digest(exact[:3])) == expected
    assert not is_faithful(by_digest(exact[:2]), by_digest(exact[:3]))


def test_only_a_backbone_with_positions_for_more_patches_sees_larger_pictures(backbone):
    model = Classifier(backbone).model
    patch, (rows, _) = model.spec.architecture.patch, model.spec.grid

    def size(stored, model=model, may_grow=True):
        told = replace(model, checkpoint=replace(model.checkpoint, stored_grid=(stored, stored)))
        return seeing_whole_pictures(told, may_grow).spec.preprocessing.size[0] // patch

    assert [size(stored) for stored in (rows, rows + 3, 37)] == [rows, rows + 3, 28]
    assert size(37, may_grow=False) == rows
    assert size(37, Classifier(backbone, size=2 * patch).model) == 2
