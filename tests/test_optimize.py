import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support import close, run_process, smooth_picture, write_pictures
from tiny_checkpoints import BACKBONES, CLASSIFIERS, save

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.checkpoints.native import save_native
from vitcli.engines import Outputs
from vitcli.engines.network import Network, packed
from vitcli.engines.tracing import for_avx2, trace
from vitcli.model.layers import linear
from vitcli.model.weights import Linear
from vitcli.optimize import planning, search
from vitcli.optimize.calibration import calibrate
from vitcli.optimize.quantising import InputStatistics, quantise
from vitcli.progress import SILENT
from vitcli.spec import Precision, Stage


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_pictures(folder := tmp_path_factory.mktemp("pictures"), 160, smooth_picture)
    return folder


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(search, "SHAPES", search.SHAPES[-1:])
    monkeypatch.setattr(search, "COSTS", (0.6,))


def logits_of(weights, inputs, **options):
    return np.array([result.logits for result in Classifier(weights, **options).classify(inputs)])


def int8_file(source, path, stages):
    model = Classifier(source)
    pixels = np.stack(
        [np.asarray(smooth_picture(n, *model.model.spec.preprocessing.size)) for n in range(24)]
    )
    tensors = calibrate(
        packed(model.model.checkpoint.read_tensors()), model.model.spec, pixels, SILENT
    ).tensors([])
    save_native(path, replace(model.model.spec, stages=stages), tensors, None)
    return path


def test_five_tensor_model_keeps_its_answers_on_other_pictures(cli, model, pictures, tmp_path):
    fast = tmp_path / "fast.safetensors"
    report = cli(
        "optimize", pictures, "-w", model, "-o", fast, "--agreement", 0.9, "--format", "json"
    ).json
    low, high = report["agreement_95_interval"]
    assert low <= report["agreement"] <= high and report["agreement"] >= 0.9
    assert (report["unseen_pictures"], report["search_pictures"]) == (80, 80)
    assert cli("inspect", fast, "--format", "json").json["optimization"] == report
    others = [smooth_picture(seed) for seed in range(1000, 1200)]
    lossy, exact = logits_of(fast, others), logits_of(model, others)
    assert (lossy.argmax(1) == exact.argmax(1)).mean() > 0.85 and (lossy != exact).any()
    close(logits_of(fast, others[:9], batch_size=1, threads=1), lossy[:9])
    cli("optimize", pictures, "-w", fast, "-o", tmp_path / "again").refused("optimised already")
    cli("classify", pictures, "-w", fast, "--size", 32).refused("fixed when it was made")


def test_headless_model_keeps_its_embeddings_and_its_words(cli, pictures, tmp_path):
    save("siglip", tmp_path)
    fast = tmp_path / "fast.safetensors"
    flags = "--no-merge", "--agreement", 0.99, "--format", "json"
    report = cli("optimize", pictures, "-w", tmp_path, "-o", fast, *flags).json
    assert report["stages"] == ["all patches"] and report["agreement"] >= 0.99
    other, words = [smooth_picture(999)], {"classes": ["a dog", "a cat"]}
    close(logits_of(fast, other, **words), logits_of(tmp_path, other, **words), 0.1)


def test_missed_target_and_too_few_pictures_write_nothing(cli, pictures, model, tmp_path):
    save("vit backbone", tmp_path)
    fast = tmp_path / "fast.safetensors"
    run = cli("optimize", pictures, "-w", tmp_path, "-o", fast, "--agreement", 1, "--no-merge")
    assert (run.code, run.out) == (1, b"") and "Nothing was written" in run.err
    one = pictures / "00000.png"
    cli("optimize", *[one] * 200, "-w", model, "-o", fast).refused("1 distinct", "too few")
    cli("optimize", pictures, "-w", model, "-o", model).refused("input")
    assert not fast.exists()


@pytest.mark.parametrize("kind", [*CLASSIFIERS, *BACKBONES])
def test_merging_identical_patches_changes_nothing(tmp_path, kind):
    save(kind, tmp_path)
    network = Network(open_checkpoint(tmp_path), Precision.FLOAT64, "cpu")
    network.weights.positions.zero_()
    pixels = torch.full((1, 32, 32, 3), 40, dtype=torch.uint8)
    pixels[:, :8] = 200  # two kinds of patch, four and twelve of each
    close(network(pixels, (9, 5, 3))[1], network(pixels)[1], 1e-8)


@pytest.mark.parametrize("kind", ["deit distilled", "dinov2 swiglu", "siglip classifier"])
def test_compiled_stages_match_torch(tmp_path, pictures, kind):
    save(kind, tmp_path)
    fast = int8_file(tmp_path, tmp_path / "fast.safetensors", (Stage((12, 8, 6)),))
    differences = np.abs(logits_of(fast, pictures) - logits_of(fast, pictures, compile=False))
    assert np.median(differences) < 0.01


def test_close_calls_are_run_again(model, pictures, tmp_path):
    def through(*stages):
        return logits_of(int8_file(model, tmp_path / "m", stages), pictures, compile=False)

    merged, whole = through(Stage((6, 6))), through(Stage())
    margins = np.diff(np.sort(merged)[:, -2:])
    threshold = float(np.median(margins))
    close(through(Stage((6, 6), threshold), Stage()), np.where(margins < threshold, whole, merged))


@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE"])
def test_int8_does_not_saturate_without_vnni(model, pictures, tmp_path, instructions):
    fast = int8_file(model, tmp_path / "fast.safetensors", (Stage(),))
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    capped = [
        r["logits"] for r in run_process("classify", pictures, "-w", fast, env=environment).records
    ]
    assert np.median(np.abs(capped - logits_of(fast, pictures, compile=False))) < 0.005


@given(st.integers(1, 40), st.integers(0, 999))
def test_quantised_layer_is_close_and_fits_sixteen_bits(inputs, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(200, inputs, generator=generator) * torch.logspace(-1, 1, inputs) + 3
    layer = Linear(torch.randn(7, inputs, generator=generator), torch.randn(7, generator=generator))
    int8 = quantise(layer, InputStatistics.of(x), 0.5)
    pairs = torch.nn.functional.pad(int8.weight.int(), (0, inputs % 2)).reshape(7, -1, 2)
    assert 255 * max(pairs.clamp(min=0).sum(-1).max(), -pairs.clamp(max=0).sum(-1).min()) < 2**15
    assert (linear(x, int8) - linear(x, layer)).std() < 0.04 * (x @ layer.weight.T).std()


@given(st.integers(2, 500), st.floats(0, 1))
def test_interval_is_wilsons(count, share):
    agreeing = round(count * share)
    expected = binomtest(agreeing, count).proportion_ci(method="wilson")
    close(planning.interval((np.arange(count) < agreeing).astype(float), True), expected)


def test_planned_loss_predicts_new_pictures():
    chance = np.random.default_rng(0)
    exact = chance.normal(0, 3, (20_000, 20))
    rough, fine = (exact + chance.normal(0, noise, exact.shape) for noise in (0.6, 0.02))
    chosen, weights = planning.telling_pictures(Outputs(exact[:800], None))
    trials = [
        planning.Trial(schedule, Outputs(logits[chosen], None), seconds)
        for schedule, logits, seconds in (((4,), rough, 1), ((), fine, 3))
    ]
    plans = planning.plans(trials, Outputs(exact[chosen], None), weights)
    plan = min((plan for plan in plans if plan.loss < 0.04), key=lambda plan: plan.cost)
    assert len(plan.stages) == 2 and plan.cost < 3
    answers = np.where(np.diff(np.sort(rough)[:, -2:]) < plan.stages[0].min_margin, fine, rough)
    assert abs((answers.argmax(1) != exact.argmax(1)).mean() - plan.loss) < 0.015


def test_only_int8_and_widening_layers_become_convolutions(tmp_path):
    def convolution_shapes(weights):
        network = Network(open_checkpoint(weights), Precision.FLOAT32, "cpu", for_avx2)
        graph = trace(network, np.zeros((1, 32, 32, 3), np.uint8), ())
        nodes = [node for node in graph.get_ops() if node.get_type_name() == "Convolution"]
        return {tuple(node.input(1).get_shape())[:2] for node in nodes}

    save("vit", source := tmp_path / "vit")
    assert convolution_shapes(source) == {(40, 24)}
    fast = int8_file(source, tmp_path / "fast.safetensors", (Stage(()),))
    assert convolution_shapes(fast) == {(40, 24), (24, 24), (24, 40), (24, 192)}
