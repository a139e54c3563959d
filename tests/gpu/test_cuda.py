"""Needs a CUDA device, and neither the network nor OpenVINO: `make gpu`."""

import numpy as np
import pytest
import torch
from support import (
    FiveTensorModel,
    close,
    lossy_file,
    smooth_picture,
    write_classes,
    write_pictures,
)

from vitcli import Classifier
from vitcli.engines import cuda
from vitcli.explain import Explainer
from vitcli.spec import Stage

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def logits_of(weights, paths, **options):
    return np.array([result.logits for result in Classifier(weights, **options).classify(paths)])


@pytest.fixture
def paths(tmp_path):
    return write_pictures(tmp_path / "pictures", 200, smooth_picture)


def test_true_float32_even_if_the_host_chose_tf32(model, paths, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    close(logits_of(model, paths, device="cuda", batch_size=16), list(map(model.expected, paths)))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.2), ("float16", 0.05)]
)
def test_compiled(model, paths, monkeypatch, caplog, dtype, tolerance):
    monkeypatch.setattr(cuda, "COMPILE_AFTER_S", 0)
    with caplog.at_level("INFO", "vitcli"):
        logits = logits_of(model, paths, device="cuda", dtype=dtype, batch_size=4, threads=2)
    close(logits, list(map(model.expected, paths)), tolerance)
    assert "failed" not in caplog.text


def test_optimised_file(model, paths, tmp_path):
    fast = lossy_file(model, tmp_path / "fast.safetensors", (Stage((8, 8)), Stage()))
    on_gpu = logits_of(fast, paths, device="cuda")
    assert (on_gpu.argmax(1) == logits_of(model, paths, device="cuda").argmax(1)).mean() > 0.85


def test_batch_shrinks_when_memory_runs_out(tmp_path):
    model = FiveTensorModel(tmp_path / "m.safetensors", patch=1, patches=4096)
    engine = Classifier(model, device="cuda", batch_size=64).model.engine
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        logits = engine.run(np.zeros((64, 64, 64, 3), "u1")).logits
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.batch_size < 64 and len(logits) == 64


def test_training_and_explaining(cli, tmp_path):
    data, first, second = (
        write_classes(tmp_path / "data"),
        tmp_path / "a.safetensors",
        tmp_path / "b.safetensors",
    )
    cli("train", data, "--from-scratch", "--epochs", 20, "--device", "cuda", "-o", first).ok()
    cli("train", data, "-w", first, "--unfreeze", "all", "--device", "cuda", "-o", second).ok()
    assert cli("eval", data, "-w", second, "--device", "cuda").json["top1"] == 1
    on_gpu, on_cpu = (
        Explainer(Classifier(second, device=d)).explain(data).heat for d in ("cuda", "cpu")
    )
    close(on_gpu, on_cpu)
