"""The search, and runs of what it writes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support import (
    ROOT,
    FiveTensorModel,
    close,
    lossy_file,
    noise_picture,
    read_records,
    smooth_picture,
    write_pictures,
)
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.checkpoints.native import save_native
from vitcli.engines.network import packed
from vitcli.optimize import judging, optimize, planning, search
from vitcli.optimize.trials import Bench
from vitcli.spec import Scoring, Stage

ROUGH = Stage((6, 4, 4)), Stage()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FiveTensorModel(tmp_path_factory.mktemp("model") / "model.safetensors").balanced()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_pictures(folder := tmp_path_factory.mktemp("pictures"), 160, smooth_picture)
    return folder


@pytest.fixture(scope="module")
def rough(model, tmp_path_factory):
    """Its first stage alone is wrong on many pictures."""
    return lossy_file(model, tmp_path_factory.mktemp("rough") / "m", [Stage((4, 4)), Stage()], 0.95)


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(search, "COSTS", (search.FIRST_COST,))
    monkeypatch.setattr(Bench, "fastest_form", lambda self, int8, pixels, forms: forms[0])


def logits_of(weights, inputs, **options):
    return np.array([result.logits for result in Classifier(weights, **options).classify(inputs)])


def with_times(monkeypatch, merged):
    """In place of a clock: int8 takes half of the exact model's time, and merging `merged`."""
    real = Bench.time

    def time(bench, engine, *arguments):
        stage = engine.stages[0]
        share = merged if stage.kept_patches else 0.5 if stage.form else 1
        return real(bench, engine, *arguments)[0], share

    monkeypatch.setattr(Bench, "time", time)


def test_a_model_keeps_its_answers_on_other_pictures(cli, model, pictures, tmp_path):
    fast, flags = tmp_path / "fast.safetensors", ("--agreement", 0.9, "--format", "json")
    source = shutil.copy(model, tmp_path / "source.safetensors")
    report = cli("optimize", pictures, "-w", source, "-o", fast, *flags).json
    source.unlink()
    low, high = report["agreement_95_interval"]
    assert low <= report["agreement"] <= high and high >= 0.9
    assert (report["unseen_pictures"], report["search_pictures"]) == (80, 80)
    assert cli("inspect", fast, "--format", "json").json["optimization"] == report
    for make in (smooth_picture, noise_picture):
        others = [make(seed) for seed in range(1000, 1300)]
        lossy, exact = logits_of(fast, others), logits_of(model, others)
        assert (lossy.argmax(1) == exact.argmax(1)).mean() >= 0.89 and (lossy != exact).any()
    cli("optimize", pictures, "-w", fast, "-o", tmp_path / "again").refused("optimised already")
    cli("classify", pictures, "-w", fast, "--size", 32).refused("fixed when it was made")


@pytest.mark.parametrize(("seconds", "merges"), [(0.02, True), (0.6, False)])
def test_merging_is_chosen_where_it_pays(model, pictures, tmp_path, monkeypatch, seconds, merges):
    with_times(monkeypatch, seconds)
    report = optimize(Classifier(model), pictures, tmp_path / "fast", agreement=0.85)
    assert report["stages"][0].startswith("patches by block") == merges
    assert report["stages"][-2:] == ["all patches", "exact"] and report["plans_judged"] == 1


def test_a_plan_that_misses_gives_way_to_a_safer_one(model, pictures, tmp_path, monkeypatch):
    real = judging._Chain.run_stage

    def spoilt(chain, pixels, stage):
        outputs = real(chain, pixels, stage)
        return outputs._replace(logits=-outputs.logits) if len(chain.engines) == 3 else outputs

    with_times(monkeypatch, 0.02)
    monkeypatch.setattr(judging._Chain, "run_stage", spoilt)
    report = optimize(Classifier(model), pictures, tmp_path / "fast", agreement=0.85)
    assert (report["plans_judged"], report["stages"]) == (2, ["all patches", "exact"])


def test_a_headless_model_keeps_its_cosine(cli, pictures, tmp_path):
    save("siglip", tmp_path)
    fast, flags = tmp_path / "fast.safetensors", ("--no-merge", "--agreement", 0.99)
    report = cli("optimize", pictures, "-w", tmp_path, "-o", fast, *flags, "--format", "json").json
    assert report["stages"] == ["all patches", "exact"] and report["agreement"] >= 0.99
    assert "Estimated mean cosine " in cli("embed", pictures, "-w", fast).ok().err


@pytest.mark.parametrize(("count", "is_called_slow"), [(60, False), (200, True)])
def test_only_a_long_enough_run_calls_a_model_slow(
    cli, model, tmp_path, monkeypatch, count, is_called_slow
):
    monkeypatch.setattr("vitcli.cli.optimize.NOTICEABLE_SPEED_UP", float("inf"))
    write_pictures(folder := tmp_path / "pictures", count, smooth_picture)
    flags = "--agreement", 0.8, "--no-merge", "-o", tmp_path / "fast.safetensors"
    notes = cli("optimize", folder, "-w", model, *flags).ok().err
    assert ("not noticeably faster" in notes) == is_called_slow != ("only 30 pictures" in notes)


def test_missed_target_and_too_few_pictures_write_nothing(cli, pictures, model, tmp_path):
    save("vit backbone", tmp_path)
    fast = tmp_path / "fast.safetensors"
    run = cli("optimize", pictures, "-w", tmp_path, "-o", fast, "--agreement", 1, "--no-merge")
    assert (run.code, run.out) == (1, b"") and "Nothing was written" in run.err
    one = pictures / "00000.png"
    cli("optimize", *[one] * 200, "-w", model, "-o", fast).refused("1 distinct", "too few")
    cli("optimize", pictures, "-w", model, "-o", model).refused("input")
    assert not fast.exists()


def test_a_run_is_checked_says_so_and_repeats(cli, model, rough, pictures, tmp_path):
    exact, classifier = logits_of(model, pictures), Classifier(rough)
    first = np.array([result.logits for result in classifier.classify(pictures)])
    pixels = np.stack(
        [classifier.model.loader.load(r.source) for r in classifier.classify(pictures)]
    )
    unchecked = classifier.model.engine.run_stage(pixels, 0).logits
    agreements = [(logits.argmax(1) == exact.argmax(1)).mean() for logits in (unchecked, first)]
    assert agreements[0] < 0.9 and agreements[1] >= 0.94
    checks = classifier.checks
    assert checks.estimate >= checks.target == 0.95 and min(checks.shares) > 0 < checks.spot_checks
    assert np.isclose(first, exact, atol=1e-4).all(1).sum() == checks.answered[-1]
    listed = "\n".join(sorted(map(str, pictures.iterdir()))).encode()
    for flags in ([], ["--threads", 1], ["--threads", 5]):
        run = cli("classify", "-", "-w", rough, *flags, stdin=listed).ok()
        assert [record["logits"] for record in run.records] == first.tolist()
        assert str(checks) in run.err

    output = tmp_path / "out.jsonl"
    for shard in ("1/2", "2/2"):
        cli("classify", pictures, "-w", rough, "--shard", shard, "-o", output, "--resume").ok()
    parts = [r["logits"] for r in sorted(read_records(output), key=lambda r: r["path"])]
    assert (np.argmax(parts, 1) == exact.argmax(1)).mean() >= 0.94


def test_the_exact_model_gets_exactly_decoded_pixels(model, tmp_path):
    smooth_picture(0, 600, 800).save(path := tmp_path / "large.jpg")
    fast = lossy_file(model, tmp_path / "fast.safetensors", [Stage()], agreement=1)
    close(logits_of(fast, path), logits_of(model, path), 1e-5)


def test_a_threshold_on_the_score_is_kept(model, rough, pictures):
    def unsure(weights, **options):
        best = (r.top(1)[0] for r in Classifier(weights).classify(pictures, **options))
        return np.array([(prediction.index, prediction.score < threshold) for prediction in best])

    threshold = np.median([r.top(1)[0].score for r in Classifier(model).classify(pictures)])
    told, untold = unsure(rough, min_score=threshold), unsure(rough)
    kept = [(answers == unsure(model)).all(1).mean() for answers in (untold, told)]
    assert kept[0] < kept[1] >= 0.94


def test_classes_in_words_and_embeddings_are_kept(pictures, tmp_path):
    save("siglip", tmp_path)
    fast, words = lossy_file(tmp_path, tmp_path / "fast", ROUGH, 0.99), ["a dog", "red", "big cat"]
    lossy, exact = (logits_of(weights, pictures, classes=words) for weights in (fast, tmp_path))
    assert (lossy.argmax(1) == exact.argmax(1)).mean() >= 0.98
    lossy, exact = (
        np.array([result.embedding for result in Classifier(w).embed(pictures, normalize=True)])
        for w in (fast, tmp_path)
    )
    assert 0.99 <= (lossy * exact).sum(1).mean() < 0.9999


@pytest.mark.parametrize("scoring", [Scoring.SIGMOID, Scoring.RAW])
def test_labels_and_regressions_are_kept(model, pictures, tmp_path, monkeypatch, scoring):
    checkpoint, source = open_checkpoint(model), tmp_path / "source"
    save_native(
        source, replace(checkpoint.spec, scoring=scoring), packed(checkpoint.read_tensors()), None
    )
    with_times(monkeypatch, 0.02)
    report = optimize(Classifier(source), pictures, tmp_path / "fast", agreement=0.9)
    others = [smooth_picture(seed) for seed in range(1000, 1200)]
    lossy, exact = logits_of(tmp_path / "fast", others), logits_of(source, others)
    if scoring == Scoring.RAW:
        assert 0 < np.abs(lossy - exact).mean() <= report["target"] < 0.15 * exact.std(0).mean()
    else:
        assert ((lossy > 0) == (exact > 0)).all(1).mean() >= 0.89


def test_format_1_says_that_it_is_unchecked(cli):
    stored = ROOT / "tests" / "stored"
    assert (
        "unchecked" in cli("classify", stored / "data", "-w", stored / "optimised.safetensors").err
    )


@given(st.integers(2, 500), st.floats(0, 1))
def test_interval_is_wilsons(count, share):
    wrong = round(count * share)
    expected = binomtest(wrong, count).proportion_ci(method="wilson")
    close(judging.interval((np.arange(count) < wrong).astype(float), True), expected)


def test_a_chain_costs_what_sending_on_the_riskiest_pictures_does():
    risks = np.repeat([0.0, 0.4], [90, 10])
    allowed = 0.02 / planning.SHARE_SPENT  # half of the ten may stay
    assert planning.chain_cost([risks], [0.1], allowed) == pytest.approx(0.1 + 0.05)
    assert planning.chain_cost([risks, 0 * risks], [0.1, 0.4], allowed) == pytest.approx(0.12)
