"""Cores and GPUs, on stand-ins: none of this needs or runs a GPU."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import write_classes
from torch.overrides import TorchFunctionMode

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.engines import EngineOptions, cores, devices, eager, gpu
from vitcli.engines.network import Network
from vitcli.errors import UsageError
from vitcli.explain import job as explain
from vitcli.model.layers import round_to_bytes
from vitcli.spec import Precision
from vitcli.training import run as job

PIXELS = np.zeros((4, 16, 16, 3), "u1")
MPS_FULL = RuntimeError("MPS backend out of memory (MPS allocated: 9.06 GB)")


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Control groups on a machine with 64 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def version_1(quota):
    own = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/"
    return {"own": own, "cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "200000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"own": "0::/", "cpu.max": "9900000 100000"}, 64),
        ({"own": "0::/a/b", "a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (version_1(400000), 4),
        (version_1(-1), 64),
    ],
)
def test_cpu_quotas(container, files, expected):
    container(files)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(("before", "after"), [(64, 2), (1, 1)])
def test_torch_keeps_to_the_quota(container, model, monkeypatch, before, after):
    container(version_1(200000))
    monkeypatch.setattr(torch, "get_num_threads", lambda: before)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    assert Classifier(model, device="cpu", compile=False).model.engine.threads == 2
    assert chosen == [after]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(devices, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    def install(count, kernel):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch, "ones", kernel)

    return install


def test_mps_only_when_named(gpus):
    gpus(0, None)
    assert [devices.resolve_device(name) for name in ("auto", "mps")] == ["cpu", "mps"]


def test_cuda_only_with_kernels_for_the_card(gpus):
    gpus(1, lambda *_, **__: torch.zeros(1))
    assert devices.resolve_device("auto") == "cuda:0"
    gpus(1, raising(RuntimeError("CUDA error: no kernel image is available\nFor debugging")))
    assert devices.resolve_device("auto") == "cpu"
    with pytest.raises(UsageError, match=r"cuda:0 \(.*no kernel image is available\). Use --dev"):
        devices.resolve_device("cuda")


def test_mps_rounds_alike_without_the_kernel(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

    x = torch.tensor([-7, 0.2, 0.5, 1.5, 2.5, 99.7, 254.6, 300], requires_grad=True)
    expected = round_to_bytes(x)
    monkeypatch.delattr(torch, "fake_quantize_per_tensor_affine")
    rounded = round_to_bytes(x.as_subclass(OnMps))
    assert rounded.tolist() == expected.tolist()
    gradients = [torch.autograd.grad(y.sum(), x)[0].tolist() for y in (rounded, expected)]
    assert gradients[0] == gradients[1]


def test_only_cuda_gets_copies_that_do_not_wait(model):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert not (kwargs or {}).get("non_blocking")
            return func(*args, **kwargs or {})

    network = Network(open_checkpoint(model), Precision.FLOAT32, "meta")
    with Watching():
        network(torch.from_numpy(PIXELS).to("meta"))


def test_no_other_thread_gets_at_mps_during_any_step(model, monkeypatch):
    alone = []

    def step(result):
        def intrude():
            alone.append(not gpu._mps_turn.acquire(blocking=False))

        (other := threading.Thread(target=intrude)).start()
        other.join()
        return result

    output = SimpleNamespace(cpu=lambda: step(torch.zeros(4, 5)))
    monkeypatch.setattr(eager, "Network", lambda *_: step(lambda *_: step((output, output))))
    engine = eager.EagerEngine(open_checkpoint(model), EngineOptions(), "mps")
    engine.upload = step
    engine.run(PIXELS)
    assert alone == [True] * 5


@pytest.mark.parametrize("full", [torch.OutOfMemoryError(), MPS_FULL])
def test_full_gpu_is_a_clear_error(cli, model, photos, tmp_path, monkeypatch, full):
    monkeypatch.setattr(job, "fit", raising(full))
    data = write_classes(tmp_path / "data")
    scratch = "--from-scratch", "--size", 8, "--width", 8, "--depth", 1
    cli("train", data, *scratch, "-o", tmp_path / "m.safetensors").refused("memory", "--batch-size")
    for step in ("forward", "Network"):
        monkeypatch.setattr(explain, step, raising(full))
        run = cli("explain", photos[1][0], "-w", model, "-o", tmp_path / step)
        run.refused("memory", "--device cpu")


def test_other_failures_are_not_called_a_full_gpu(model):
    engine = eager.EagerEngine(open_checkpoint(model), EngineOptions(), "cpu")
    engine.compute = raising(RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        engine.run(PIXELS)
