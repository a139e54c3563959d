"""int8, merging and narrowing: each against the exact pass, and compiled against torch."""

import os
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import FiveTensorModel, close, lossy_file, run_process, smooth_picture
from tiny_checkpoints import BACKBONES, CLASSIFIERS, save

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.engines.compiling import has_arithmetic
from vitcli.engines.network import Network, packed
from vitcli.model.forward import forward
from vitcli.model.layers import linear
from vitcli.model.lossy import int8_layer, narrowed
from vitcli.model.weights import PROJECTIONS, Linear, assemble
from vitcli.optimize.quantising import InputStatistics, input_grid
from vitcli.spec import Form, Precision, Stage

CAPPED = """
import sys, numpy
from vitcli import Classifier
outputs = Classifier(sys.argv[1]).model.engine.run_stage(numpy.load(sys.argv[2]), 0)
print(outputs.logits.tolist())
"""


def pictures(side, count=60):
    return np.stack([np.asarray(smooth_picture(seed, side, side)) for seed in range(count)])


def in_torch(path, pixels):
    checkpoint = open_checkpoint(path)
    stage = checkpoint.spec.stages[0]
    network = Network(checkpoint, Precision.FLOAT32, "cpu", stage=stage)
    return network(torch.from_numpy(pixels), stage.kept_patches)[0].numpy()


@pytest.mark.parametrize("kind", [k for k in (*CLASSIFIERS, *BACKBONES) if "dinov3" not in k])
def test_merging_identical_patches_changes_nothing(tmp_path, kind):
    """Rotary positions cannot be zeroed, so their patches are never identical."""
    save(kind, tmp_path)
    network = Network(open_checkpoint(tmp_path), Precision.FLOAT64, "cpu")
    network.weights.positions.zero_()
    pixels = torch.full((1, 32, 32, 3), 40, dtype=torch.uint8)
    pixels[:, :8] = 200  # two kinds of patch, four and twelve of each
    close(network(pixels, (9, 5, 3))[1], network(pixels)[1], 1e-8)


def test_narrowing_to_every_direction_changes_nothing(tmp_path):
    save("dinov2 swiglu", tmp_path)
    checkpoint, generator = open_checkpoint(tmp_path), torch.Generator().manual_seed(0)
    exact, bases = packed(checkpoint.read_tensors()), {}
    for site in (f"blocks.{index}.{kind}" for index in range(2) for kind in PROJECTIONS):
        encode = torch.eye(24) + 0.1 * torch.randn(24, 24, generator=generator)
        bases |= {f"{site}.encode": encode, f"{site}.decode": encode.inverse().T}
        bases[f"{site}.mean"] = torch.randn(24, generator=generator)
    images = torch.randn(2, 3, 32, 32, generator=generator)
    plain, narrow = (
        forward(images, assemble(tensors, 3), checkpoint.spec.architecture, (12, 8, 6))[0]
        for tensors in (exact, narrowed(exact, bases))
    )
    close(narrow, plain, 1e-3)


def test_narrowing_finds_the_few_directions_that_tokens_have(tmp_path):
    """Patches of 12 values fill few of the first block's 128 directions."""
    model = FiveTensorModel(tmp_path / "m.safetensors", patch=2, width=128, depth=3)
    save_file({k: v / 4 for k, v in model.tensors.items()}, model.path, {"num_heads": "2"})
    fast = lossy_file(model, tmp_path / "fast.safetensors", [Stage(narrowed=True)], 0.9, 0.01)
    assert (
        len(open_checkpoint(fast).read_tensors()["narrow.blocks.0.before_attention.encode"]) == 32
    )
    exact = Classifier(model).model.engine.run(pictures(8)).logits
    assert np.abs(in_torch(fast, pictures(8)) - exact).max() < 0.1 * exact.std()
    assert fast.stat().st_size < 1.1 * model.path.stat().st_size


@pytest.mark.parametrize("kind", ["deit distilled", "dinov2 swiglu", "siglip classifier"])
def test_compiled_stages_match_torch_whatever_their_batch(tmp_path, kind):
    save(kind, tmp_path)
    fast, pixels = lossy_file(tmp_path, tmp_path / "fast", [Stage((12, 8, 6))]), pictures(32)
    engine = Classifier(fast).model.engine
    compiled = engine.run_stage(pixels, 0).logits
    # A rounding may tip a near tie between two patches, but only in a few pictures.
    assert (np.abs(compiled - in_torch(fast, pixels)).max(1) < 0.05).mean() >= 0.9
    assert (engine.run_stage(pixels[::-3], 0).logits == compiled[::-3]).all()


@pytest.mark.parametrize("form", [Form(), Form(convolutions=False), Form(bfloat16=True)], ids=str)
def test_each_form_reaches_int8_kernels(tmp_path, form):
    if form.bfloat16 and not has_arithmetic(Precision.BFLOAT16):
        pytest.skip("this CPU has no bfloat16 arithmetic")
    save("vit", tmp_path)
    fast, pixels = lossy_file(tmp_path, tmp_path / "fast", [Stage(form=form)]), pictures(32)
    engine = Classifier(fast).model.engine
    facts = [
        node.get_rt_info() for node in engine.compiled(True, 0).model.get_runtime_model().get_ops()
    ]
    kinds = Counter((f["layerType"].astype(str), f["runtimePrecision"].astype(str)) for f in facts)
    # The patches, two whole blocks, and the last one's keys and values.
    assert kinds["Convolution" if form.convolutions else "FullyConnected", "u8"] == 15
    close(
        engine.run_stage(pixels, 0).logits, in_torch(fast, pixels), 0.15 if form.bfloat16 else 0.05
    )


@pytest.mark.parametrize(("instructions", "needs"), [("AVX2", "X86_V3"), ("AVX512_CORE", "X86_V4")])
def test_int8_does_not_saturate_without_vnni(model, tmp_path, instructions, needs):
    if needs not in np.show_config(mode="dicts")["SIMD Extensions"].get("found", []):
        pytest.skip(f"this CPU has no {instructions}")
    fast = lossy_file(model, tmp_path / "fast.safetensors", [Stage()])
    np.save(stored := tmp_path / "pixels.npy", pictures(16))
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    run = run_process(fast, stored, command=[sys.executable, "-c", CAPPED], env=environment)
    close(run.json, in_torch(fast, pictures(16)), 0.1)


@given(st.integers(1, 40), st.integers(0, 999))
def test_quantised_layer_is_close_and_fits_sixteen_bits(inputs, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(200, inputs, generator=generator) * torch.logspace(-1, 1, inputs) + 3
    layer = Linear(torch.randn(7, inputs, generator=generator), torch.randn(7, generator=generator))
    int8 = int8_layer(layer, input_grid(layer.weight, InputStatistics.of(x), 0.5))
    pairs = torch.nn.functional.pad(int8.weight.int(), (0, inputs % 2)).reshape(7, -1, 2)
    assert 255 * max(pairs.clamp(min=0).sum(-1).max(), -pairs.clamp(max=0).sum(-1).min()) < 2**15
    assert (linear(x, int8) - linear(x, layer)).std() < 0.04 * (x @ layer.weight.T).std()
