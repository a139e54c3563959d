import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import VITCLI, FiveTensorModel, close, run_process, start_process
from tiny_checkpoints import BACKBONES, CLASSIFIERS, save

from vitcli import Classifier
from vitcli.checkpoints import open_checkpoint
from vitcli.engines import EngineOptions, choosing, cuda
from vitcli.engines.compiled import CompiledEngine
from vitcli.engines.eager import EagerEngine
from vitcli.engines.network import Network
from vitcli.errors import UsageError
from vitcli.spec import Precision
from vitcli.storage import cache, identity

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), "u1")
# Reports what the program imported, and stops it at any use of the network.
WATCHED = """
import atexit, os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork"):
        print("NETWORK", event, arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(watch)
atexit.register(lambda: print("LOADED", *(n for n, m in sys.modules.items() if m), file=sys.stderr))
from vitcli.cli.main import main
main()
"""


def watched(*arguments, home):
    # OpenVINO holds its reports back where it sees CI, which would make this test pass for nothing.
    environment = {k: v for k, v in os.environ.items() if k != "CI"} | {"HOME": str(home)}
    run = run_process(*arguments, command=[sys.executable, "-c", WATCHED], env=environment).ok()
    return set(run.err.rpartition("LOADED")[2].split())


def test_no_telemetry_and_no_torch_once_warm(model, photos, empty_cache, tmp_path):
    (home := tmp_path / "home").mkdir()
    cold, warm = (watched("classify", photos[0], "-w", model, home=home) for _ in range(2))
    assert {"torch", "openvino"} <= cold and "openvino_telemetry" not in cold | warm
    assert "openvino" in warm and "torch" not in warm
    assert not (home / "intel").exists()
    assert not {"numpy", "torch", "PIL", "rich"} & watched("classify", "--help", home=home)


def test_cache_is_never_stale(cli, photos, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "HASH_DIRECTLY_BELOW", 0)  # as for a large file
    monkeypatch.setattr(identity, "SETTLED_AFTER_NS", 0)
    path, weights = photos[1][0], tmp_path / "m.safetensors"
    for seed in (0, 1):
        model = FiveTensorModel(weights, seed=seed)
        os.utime(weights, (1e9, 1e9))  # the same size and time, as `cp -p` may leave
        for compiles in (True, False):
            run = cli("classify", path, "-w", model)
            assert ("Compiling" in run.err) == compiles
            close(run.records[0]["logits"], model.expected(path))
    assert "Compiling" in cli("classify", path, "-w", model, "--num-heads", 4).err
    monkeypatch.setattr(cache, "code_version", lambda: "next")
    assert "Compiling" in cli("classify", path, "-w", model).err


def flip_bytes(content):
    middle = len(content) // 2
    return content[:middle] + bytes(64) + content[middle + 64 :]


@pytest.mark.parametrize("damage", [flip_bytes, lambda content: content[:99], lambda _: b""])
def test_damaged_cache_costs_only_time(cli, model, photos, empty_cache, damage):
    first = cli("classify", photos[0], "-w", model)
    (entry,) = empty_cache.glob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    second = cli("classify", photos[0], "-w", model).ok()
    assert second.out == first.out and "Compiling" in second.err


def test_unwritable_cache_costs_only_time(cli, model, photos, empty_cache):
    empty_cache.write_text("a file stands where the folder should be")
    assert len(cli("classify", photos[0], "-w", model).ok().records) == 6


def test_parallel_cold_runs_agree(model, photos, empty_cache):
    processes = [start_process("classify", photos[0], "-w", model) for _ in range(2)]
    outputs = {process.communicate(timeout=120)[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0]
    warm = run_process("classify", photos[0], "-w", model, command=VITCLI)
    assert outputs == {warm.out} and "Compiling" not in warm.err


def test_new_worker_threads_round_alike(model, photos):
    classifier = Classifier(model, compile=False, dtype="float64")
    runs = ([result.logits for result in classifier.classify(photos[1])] for _ in range(100))
    assert len({np.array(run).tobytes() for run in runs}) == 1


def test_cache_evicts_the_least_recently_used(empty_cache, monkeypatch):
    monkeypatch.setenv("VITCLI_CACHE_GB", "0.00025")
    a, b, c = map(cache.key_of, "abc")
    for age, key in enumerate((a, b)):
        cache.store(key, lambda path: path.write_bytes(bytes(100_000)))
        for path in empty_cache.glob(f"{key}.*"):
            os.utime(path, (age, age))
    others = [empty_cache / name for name in ("film.partial", "go.sum", "a.entry", "a.txt")]
    for path in (*others, abandoned := empty_cache / f".vitcli-{'0' * 16}.partial"):
        path.write_bytes(bytes(300_000))
        os.utime(path, (0, 0))
    assert cache.fetch(a)
    cache.store(c, lambda path: path.write_bytes(bytes(100_000)))
    assert [bool(cache.fetch(key)) for key in (a, b, c)] == [True, False, True]
    assert all(path.exists() for path in others) and not abandoned.exists()


def test_torch_serves_without_openvino(model, monkeypatch):
    assert isinstance(Classifier(model, device="cpu").model.engine, CompiledEngine)
    monkeypatch.setattr(choosing, "find_spec", lambda name: None)
    assert isinstance(Classifier(model, device="cpu").model.engine, EagerEngine)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_the_residual_wide(tmp_path, dtype):
    model = FiveTensorModel(tmp_path / "m.safetensors")
    exact = Classifier(model, compile=False).model.engine.run(PIXELS).logits
    lowered = Classifier(model, compile=False, dtype=dtype).model.engine.run(PIXELS).logits
    assert 0 < np.abs(lowered - exact).max() < 0.15
    huge = 1e6 * np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype("f4")
    assert np.isfinite(
        Classifier(model, compile=False, dtype=dtype).model.engine.run(huge).logits
    ).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_compiled_half_precision(model, dtype):
    engine = Classifier(model, dtype=dtype, device="cpu").model.engine
    if engine.precision != dtype:
        pytest.skip(f"this CPU has no {dtype} arithmetic")
    exact = Classifier(model).model.engine.run(PIXELS).logits
    assert 1e-4 < np.abs(engine.run(PIXELS).logits - exact).max() < 0.3


@pytest.mark.parametrize("kind", [*CLASSIFIERS, *BACKBONES])
def test_every_tensor_reaches_the_device(tmp_path, kind):
    save(kind, tmp_path)
    network = Network(open_checkpoint(tmp_path), Precision.BFLOAT16, "meta")
    pixels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8, device="meta")
    for kept_patches in ((), (12, 8, 4)):
        logits, embeddings = network(pixels, kept_patches)
        assert logits.is_meta and embeddings.is_meta and embeddings.dtype == torch.float32


@pytest.mark.parametrize(
    "full", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_batches_shrink_when_memory_runs_out(model, full):
    engine = EagerEngine(open_checkpoint(model), EngineOptions(batch_size=8), "cpu")
    expected, compute, limit = (
        engine.run(PIXELS).logits,
        engine.compute,
        SimpleNamespace(pictures=3),
    )

    def cramped(pixels, stage):
        if len(pixels) > limit.pictures:
            raise full
        return compute(pixels, stage)

    engine.compute = cramped
    close(engine.run(PIXELS).logits, expected)
    assert engine.batch_size == 2
    limit.pictures = 0
    with pytest.raises(UsageError, match="--device cpu"):
        engine.run(PIXELS)


def test_cuda_engine_compiles_whole_graphs_for_long_jobs_only(tmp_path, monkeypatch):
    save("vit", tmp_path)
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **k: compile(f, backend=backend, fullgraph=True, **k)
    )
    monkeypatch.setattr(cuda.CudaEngine, "upload", EagerEngine.upload)
    engine = cuda.CudaEngine(open_checkpoint(tmp_path), EngineOptions(batch_size=2), "cpu")
    pixels = PIXELS.reshape(2, 32, 32, 3)
    expected = engine.run(pixels).logits
    monkeypatch.setattr(cuda, "COMPILE_AFTER_S", 0)
    engine.run(pixels[:1])
    assert not graphs
    close(engine.run(pixels).logits, expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("spoilt_openings", [2, 3])
def test_a_stream_that_answers_differently_is_never_used(
    cli, model, photos, monkeypatch, spoilt_openings
):
    from vitcli.engines.compiling import Compiled

    command, real_open = ("classify", photos[0], "-w", model, "--threads", 2), Compiled._open
    expected, spoilt = cli(*command).ok().out, iter(range(spoilt_openings))

    def spoil(compiled, name, key, make_function, example):
        sound = real_open(compiled, name, key, make_function, example)
        if next(spoilt, None) is None:
            return sound
        function = make_function()
        wrong = real_open(compiled, name, None, lambda: lambda x: function(x * 0 + 200), example)
        streams = iter([sound, wrong])
        return SimpleNamespace(create_infer_request=lambda: next(streams).create_infer_request())

    monkeypatch.setattr(Compiled, "_open", spoil)
    done = cli(*command)
    if spoilt_openings == 3:
        done.refused("keep disagreeing", "--no-compile")
    else:
        assert done.ok().out == expected and done.err.count("opened again") == 2
