import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from support import (
    SAMPLES,
    close,
    csv_rows,
    noise_picture,
    start_process,
    wait_until,
    write_classes,
)
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.engines import LoadedModel
from vitcli.images.sources import Source
from vitcli.training import loop, lossy_forms, run
from vitcli.training.augmentation import augment
from vitcli.training.recipe import AUGMENTATIONS, Schedule
from vitcli.training.records import RunRecords
from vitcli.training.splitting import Example, hold_out, split_examples
from vitcli.training.tasks import FineTuning, FromScratch

SCRATCH = "--from-scratch", "--size", 8, "--patch", 4, "--width", 16, "--depth", 1


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    save("dinov2 backbone", folder := tmp_path_factory.mktemp("backbone"))
    return folder


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.safetensors"


def top1_on_new_pictures(cli, output):
    return cli("eval", write_classes(output.parent / "new", seed=1), "-w", output).json["top1"]


def test_new_head(cli, backbone, data, output, monkeypatch):
    command = "train", data, "-w", backbone, "-o", output, "--format", "json", "--views", 1
    report = cli(*command).json
    assert report["train_pictures"] + report["val_pictures"] == 36 > 4 * report["val_pictures"]
    assert top1_on_new_pictures(cli, output) == 1
    trained = Classifier(output)
    assert trained.labels == ("blue", "green", "red")
    whole = Classifier(backbone, resize="stretch", size=trained.model.spec.preprocessing.size)
    close(*(next(model.embed(data)).embedding for model in (trained, whole)))
    history = csv_rows(output.with_suffix(".history.csv").read_bytes())
    assert float(history[-1]["train_loss"]) < float(history[0]["train_loss"])
    assert Image.open(output.with_suffix(".history.png")).width > 500
    assert cli("inspect", output, "--format", "json").json["training"] == report

    (data / "red" / "0.png").rename(data / "red" / "renamed.png")
    monkeypatch.setattr(LoadedModel, "engine", None)  # features must now come from the cache
    assert cli(*command, "--overwrite").json == report


def test_unknowns(cli, backbone, data, output, tmp_path):
    shutil.move(data / "blue", tmp_path / "blue")
    cli("train", data, "-w", backbone, "-o", output).ok()

    def rejected(folder):
        run = cli("classify", folder, "-w", output, "--reject-unknown")
        return np.mean([record["unknown"] for record in run.records])

    assert rejected(tmp_path / "blue") == 1 and rejected(data) < 0.35
    cli(
        "classify",
        tmp_path / "blue",
        "-w",
        output,
        "--reject-unknown",
        "--sort-into",
        tmp_path / "s",
    )
    assert [path.name for path in (tmp_path / "s").iterdir()] == ["unsure"]


@pytest.mark.parametrize(("blocks", "changed"), [("1", [False, False, True]), ("all", [True] * 3)])
def test_unfreeze(cli, backbone, data, output, blocks, changed):
    flags = "--unfreeze", blocks, "--epochs", 3, "--lr", 1e-3
    cli("train", data, "-w", backbone, "-o", output, *flags).ok()
    before, after = open_checkpoint(backbone).read_tensors(), load_file(output)
    names = "patch.weight", "blocks.1.up.weight", "blocks.2.up.weight"
    assert [not torch.equal(before[name], after[name]) for name in names] == changed
    assert top1_on_new_pictures(cli, output) == 1


def test_fine_tuning_that_only_harms_keeps_the_backbone(cli, backbone, data, output, monkeypatch):
    def blurred(self, progress, embedded=FineTuning.embedded):
        """Colours this distinct survive any real tuning."""
        rows, chance = embedded(self, progress), np.random.default_rng(0)
        return {digest: chance.permutation(row) for digest, row in rows.items()}

    monkeypatch.setattr(FineTuning, "embedded", blurred)
    flags = "--unfreeze", 1, "--epochs", 1
    assert "blocks stay" in cli("train", data, "-w", backbone, "-o", output, *flags).ok().err
    before, after = open_checkpoint(backbone).read_tensors(), load_file(output)
    assert torch.equal(before["blocks.2.up.weight"], after["blocks.2.up.weight"])
    assert cli("train", data, "-w", backbone, "-o", output, *flags, "--overwrite").code == 1


def test_from_scratch_writes_a_plain_five_tensor_file(cli, data, output):
    cli("train", data, *SCRATCH, "-o", output, "--epochs", 30, "--l1", 1e-5).ok()
    assert set(load_file(output)) == {
        "w_proj",
        "cls_token",
        "pos_embed",
        "blocks_weights",
        "w_head",
    }
    assert top1_on_new_pictures(cli, output) == 1
    assert "unknown" in cli("classify", data, "-w", output, "--reject-unknown").records[0]


def test_killed_run_ends_like_an_unbroken_one(cli, data, output, tmp_path):
    command = "train", data, *SCRATCH, "--epochs", 80, "--patience", 80, "--threads", 1, "-o"
    checkpoint = RunRecords(output).checkpoint
    with start_process(*command, output) as process:
        wait_until(checkpoint.exists)
        process.kill()
    assert not output.exists()
    cli(*command, output).refused("--resume")
    cli(*command, output, "--resume", "--seed", 1).refused("differs in its options")
    assert "Resuming after epoch" in cli(*command, output, "--resume").ok().err
    cli(*command, unbroken := tmp_path / "unbroken.safetensors").ok()
    torch.testing.assert_close(load_file(output), load_file(unbroken), rtol=0, atol=0)
    assert not checkpoint.exists()


@pytest.mark.parametrize("blocks", [0, 2])
def test_interrupted_backbone_run_resumes_exactly(cli, backbone, data, output, monkeypatch, blocks):
    command = "train", data, "-w", backbone, "--unfreeze", blocks, "--epochs", 3, "-o", output
    cli(*command).ok()
    unbroken, real_save = {k: v.clone() for k, v in load_file(output).items()}, RunRecords.save

    def save_and_stop(*arguments):
        real_save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunRecords, "save", save_and_stop)
        assert cli(*command, "--overwrite").code == 130
    assert "Resuming after epoch 1" in cli(*command, "--resume").ok().err
    torch.testing.assert_close(load_file(output), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rate", "cause"), [(1e30, "no longer finite"), (30, "No epoch did better")]
)
def test_failed_run_writes_no_model_and_replaces_none(cli, data, output, rate, cause):
    command = "train", data, *SCRATCH, "-o", output, "--epochs", 4
    run = cli(*command, "--lr", rate)
    assert run.code == 1 and cause in run.err and not list(output.parent.glob("model*"))
    cli(*command).ok()
    before = {path: path.read_bytes() for path in output.parent.glob("model*")}
    cli(*command).refused("--overwrite")
    cli(*command, "--resume").refused("--overwrite")
    run = cli(*command, "--lr", rate, "--overwrite")
    assert run.code == 1 and "as it was" in run.err
    assert {path: path.read_bytes() for path in output.parent.glob("model*")} == before


def test_late_divergence_keeps_the_best_model_where_there_is_none(cli, data, output, monkeypatch):
    real = FromScratch.train_logits

    def failing(task, batches, epoch):
        return (logits * (1 if epoch < 9 else np.inf) for logits in real(task, batches, epoch))

    monkeypatch.setattr(FromScratch, "train_logits", failing)
    run = cli("train", data, *SCRATCH, "-o", output, "--epochs", 12)
    assert run.code == 1 and "from epoch 8" in run.err
    assert top1_on_new_pictures(cli, output) == 1
    before = output.read_bytes()
    assert cli("train", data, *SCRATCH, "-o", output, "--seed", 1, "--overwrite").code == 1
    assert output.read_bytes() == before


def test_early_stopping(cli, data, output, tmp_path):
    noisy = write_classes(tmp_path / "val", seed=1)
    for number in range(5):
        (noisy / "red" / f"{number}.png").rename(noisy / "blue" / f"wrong {number}.png")
    flags = "--val", noisy, "--patience", 4, "--format", "json"
    report = cli("train", data, *SCRATCH, "-o", output, *flags).json
    assert report["epochs"] == report["best_epoch"] + 4 < 100


def test_bad_and_repeated_files_are_reported(cli, backbone, data, output, tmp_path):
    (data / "red" / "broken.jpg").write_text("no picture")
    shutil.copy(data / "red" / "0.png", data / "blue" / "twin.png")
    shutil.copy(data / "red" / "1.png", data / "red" / "copy.png")
    validation = write_classes(tmp_path / "val", count=2, seed=1)
    shutil.copy(data / "green" / "0.png", validation / "green" / "leak.png")
    run = cli("train", data, "-w", backbone, "-o", output, "--val", validation, "--format", "json")
    assert "broken.jpg" in run.err and "twin.png (blue)" in run.err and "0.png (red)" in run.err
    assert (run.json["train_pictures"], run.json["val_pictures"]) == (34, 7)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--from-scratch"),
        (["--from-scratch", "--size", 30], "--patch"),
        (["--from-scratch", "--num-heads", 5], "--width"),
        (["--from-scratch", "--augment", "blur"], "blur"),
        (["--from-scratch", "--lr", "nan"], "--learning-rate"),
        (["--from-scratch", "--unfreeze", 1], "backbone"),
    ],
)
def test_bad_usage(cli, data, output, flags, words):
    cli("train", data, "-o", output, *flags).refused(words)


@given(st.lists(st.integers(2, 40), min_size=2, max_size=5), st.integers(0, 99))
def test_split_is_stratified_and_independent_of_order(counts, seed):
    examples = [
        Example(Source(""), (str(label),), f"{label} {n}")
        for label, count in enumerate(counts)
        for n in range(count)
    ]
    split, reverse = (
        split_examples("", order, hold_out(order, {}, 0.25, seed), seed)
        for order in (examples, examples[::-1])
    )
    assert split == reverse
    assert sorted(e.digest for e in split.train + split.validation) == sorted(
        e.digest for e in examples
    )
    for label, count in enumerate(counts):
        held = sum(example.label == str(label) for example in split.validation)
        assert 0 < held < count and abs(held - count / 4) <= 0.5


@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_each_augmentation_changes_pictures_and_adds_no_border(kind):
    pixels = np.asarray(noise_picture()) // 2 + 100
    changed = [augment(pixels, (kind,), random.Random(seed)) for seed in range(8)]
    assert all(c.shape == pixels.shape and c.min() >= 75 for c in changed)
    assert any((c != pixels).any() for c in changed)


def test_optimiser_steps_like_torchs_adamw(monkeypatch):
    monkeypatch.setattr(loop, "WARM_UP_SHARE", 1e-9)
    ours, theirs = (torch.linspace(-1, 2, 6).requires_grad_() for _ in range(2))
    task = type("Task", (), {"parameters": {"weight": ours}, "rate_factor": lambda *_: 1.0})()
    schedule = Schedule(1, 1, 0.1, weight_decay=0.2, patience=1, clip=2.0)
    moments = {f"{kind}.weight": torch.zeros(6) for kind in loop.MOMENTS}
    reference = torch.optim.AdamW([theirs], 0.1, weight_decay=0.2)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 10)
    for step in range(1, 11):
        loop.take_step(task, schedule, moments, ours.pow(4).sum(), step, 10)
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 2.0)
        reference.step()
        rates.step()
    close(ours.detach(), theirs.detach(), 1e-5)


def test_balance_gives_a_rare_class_its_say(cli, output, tmp_path):
    """Of the red pictures a third is `rare`: a minority, unless each class weighs the same."""
    data = write_classes(tmp_path / "data", ("rare", "common"), count=40)
    for path in list(write_classes(tmp_path / "alike", ["common"], count=80, seed=2).glob("*/*")):
        path.rename(data / "common" / f"alike {path.name}")
    red = write_classes(tmp_path / "red", ["rare"], count=20, seed=3)

    def score_of_rare(flag):
        cli("train", data, *SCRATCH, "--epochs", 20, "-o", output, flag, "--overwrite").ok()
        return np.mean([r.classes.scores(r.logits)[1] for r in Classifier(output).classify(red)])

    assert score_of_rare("--balance") > 0.5 > score_of_rare("--no-balance") + 0.05


def test_l1_draws_weights_to_zero(cli, data, output):
    def share_near_zero(l1):
        cli("train", data, *SCRATCH, "-o", output, "--epochs", 100, "--l1", l1, "--overwrite").ok()
        return (load_file(output)["blocks_weights"].abs() < 0.01).float().mean()

    assert share_near_zero(0.01) > 3 * share_near_zero(0)


def test_sample_model_reads_its_held_out_digits(cli):
    weights = SAMPLES / "digits.safetensors"
    assert weights.stat().st_size < 1e6
    assert cli("eval", SAMPLES / "digits", "-w", weights).json["top1"] >= 0.9


def test_pictures_are_flipped_only_when_asked(cli, output, tmp_path):
    for side, number in np.ndindex(2, 20):
        pixels = np.asarray(noise_picture([side, number], 16, 16)) // 3
        pixels[:, 8 * side : 8 * side + 8] += 150
        (folder := tmp_path / "sides" / str(side)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    command = "train", tmp_path / "sides", *SCRATCH, "-o", output, "--epochs", 60, "--overwrite"
    assert cli(*command, "--format", "json").json["accuracy"] == 1
    flipped = cli(*command, "--augment", "flip", "--format", "json")
    assert flipped.code == 1 or flipped.json["val_loss"] > 0.6


@pytest.mark.parametrize("blocks", [0, 2])
def test_run_begun_with_the_first_defaults_ends_with_them(
    cli, backbone, data, output, monkeypatch, blocks
):
    """Its checkpoint of format 1 has digests of flips, a crop and an ungrouped split."""
    flags = "--unfreeze", blocks, "--epochs", 2, "--weight-decay", 0.01, "--no-compile"
    command, real_save = ("train", data, "-w", backbone, "-o", output, *flags), RunRecords.save

    def save_and_stop(records, parameters, state, begun):
        real_save(records, parameters, state, begun._replace(held_out=None))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunRecords, "save", save_and_stop)
        patch.setattr("vitcli.training.run.near_duplicates", lambda *_: {})
        patch.setattr("vitcli.training.job.seeing_whole_pictures", lambda model, **_: model)
        assert cli(*command, "--augment", ",".join(AUGMENTATIONS)).code == 130
    cli(*command, "--resume", "--seed", 1).refused("differs in its options")
    assert "Resuming after epoch 1" in cli(*command, "--resume").ok().err
    assert open_checkpoint(output).spec.preprocessing.resize == "crop"


def test_a_cpu_without_bfloat16_is_not_asked_for_it(cli, backbone, data, output, monkeypatch):
    for module in ("compiling", "compiled"):
        monkeypatch.setattr(f"vitcli.engines.{module}.has_arithmetic", lambda p: p == "float32")
    notes = cli("train", data, "-w", backbone, "-o", output).ok().err
    assert "bfloat16" not in notes.replace(str(output.parent), "")


@pytest.mark.parametrize("most_error", [10.0, 0.0])
def test_int8_features_teach_an_exact_model_if_they_are_faithful(
    cli, backbone, data, output, monkeypatch, most_error
):
    for name, value in {"INT8_FROM_PICTURES": 20, "MERGED_FROM_PATCHES": 1}.items():
        monkeypatch.setattr(lossy_forms, name, value)
    monkeypatch.setattr(lossy_forms, "MAX_FEATURE_ERROR", most_error)
    (data / "red" / "broken.png").write_bytes(b"no picture")
    used, embed = [], run.embed_examples
    monkeypatch.setattr(
        run, "embed_examples", lambda model, *rest: used.append(model) or embed(model, *rest)
    )
    done = cli("train", data, "-w", backbone, "-o", output).ok()
    assert done.err.count("broken.png") == 1
    assert bool(used[-1].spec.stages) == bool(most_error) != ("float32 is used" in done.err)
    trained = Classifier(output)
    whole = Classifier(backbone, resize="stretch", size=trained.model.spec.preprocessing.size)
    close(*(next(model.embed(data / "blue")).embedding for model in (trained, whole)))
    assert cli("eval", write_classes(data.parent / "new", seed=1), "-w", output).json["top1"] == 1
