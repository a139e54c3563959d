"""A torch function compiled by OpenVINO and cached, with one stream for each core."""

import logging
import mmap
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache as once
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.engine import EngineOptions
from vitcli.engines.runtime import openvino
from vitcli.errors import UsageError
from vitcli.spec import Precision
from vitcli.storage import cache
from vitcli.vectors import Array

HINTS = {Precision.FLOAT32: "f32", Precision.BFLOAT16: "bf16", Precision.FLOAT16: "f16"}
CAPABILITIES = {Precision.BFLOAT16: "BF16", Precision.FLOAT16: "FP16"}
MOST_OPENINGS, MOST_DISAGREEMENT = 3, 0.01

log = logging.getLogger(__name__)
_tracing = threading.Lock()


class Compiled:
    """Takes any number of rows, from any thread."""

    def __init__(
        self,
        name: str,
        identity: object,
        make_function: Callable[[], Callable[..., Any]],
        example: Array,
        precision: Precision,
        options: EngineOptions,
    ) -> None:
        """With an `identity` for the function, later runs never call `make_function`."""
        streams, self.rows = 1 if options.low_latency else options.cores, len(example)
        self._config = {
            # Left alone, OpenVINO picks bfloat16 or float16 where the CPU has it.
            "INFERENCE_PRECISION_HINT": HINTS[precision],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": options.cores,
            "ENABLE_HYPER_THREADING": not options.low_latency,
            "ENABLE_CPU_PINNING": False,  # parallel runs would pin themselves to the same cores
        }
        form = example.shape, str(example.dtype), precision
        key = cache.key_of(identity, form, cache.code_version(), _machine()) if identity else None
        for _ in range(MOST_OPENINGS):
            self.model = self._open(name, key, make_function, example)
            requests = [self.model.create_infer_request() for _ in range(streams)]
            if _answer_alike(requests, example):
                break
            log.info(
                "%s: OpenVINO's threads disagree on a test input, so it is opened again.", name
            )
        else:
            raise UsageError(f"{name}: OpenVINO's threads keep disagreeing. Pass --no-compile.")
        self._idle = SimpleQueue[Any]()
        for request in requests:
            request.get_input_tensor().data[:] = 0  # rows that a short batch leaves
            self._idle.put(request)

    def __call__(self, inputs: Array) -> Array:
        request, parts = self._idle.get(), []
        try:
            for start in range(0, len(inputs), self.rows):
                batch = inputs[start : start + self.rows]
                request.get_input_tensor().data[: len(batch)] = batch
                parts.append(request.infer(share_outputs=True)[0][: len(batch)].copy())
        finally:
            self._idle.put(request)
        return np.concatenate(parts)

    def _open(
        self, name: str, key: str | None, make_function: Callable[[], Any], example: Array
    ) -> Any:
        model = self._import(cache.fetch(key)) if key else None
        self.was_cached = model is not None
        if model is None:
            if key:
                log.info("Compiling %s for this CPU. Later runs skip this.", name)
            model = self._compile(name, make_function, example)
            if key:
                cache.store(key, lambda path: path.write_bytes(model.export_model().getbuffer()))
        return model

    def _import(self, entry: Path | None) -> Any:
        with suppress(RuntimeError, OSError, ValueError):
            if entry:
                with entry.open("rb") as file:
                    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                # The model goes on reading its weights from this.
                self._blob = openvino.Tensor(np.frombuffer(pages, np.uint8), shared_memory=True)
                model = _core().import_model(self._blob, "CPU", self._config)
                # Most weights are repacked by now; the rest page in again.
                if sys.platform == "linux":
                    pages.madvise(mmap.MADV_DONTNEED)
                return model
        return None

    def _compile(self, name: str, make_function: Callable[[], Any], example: Array) -> Any:
        from vitcli.engines.tracing import trace

        limit_torch_threads()
        try:
            with _tracing:
                graph = trace(make_function(), example)
            return _core().compile_model(graph, "CPU", self._config)
        except (RuntimeError, MemoryError, openvino.frontend.OpConversionFailure) as error:
            raise UsageError(
                f"{name}: could not be compiled: {error}. Pass --no-compile."
            ) from error


def _answer_alike(requests: list[Any], example: Array) -> bool:
    """Whether requests that run at once, and so on different streams, give one answer.

    Very rarely, one stream of a model that has just been opened gives nothing but wrong answers.
    """
    if len(requests) == 1:
        return True
    # Small whole numbers are valid pixels, floats and token ids.
    probe = (np.arange(example.size) % 5).astype(example.dtype).reshape(example.shape)
    for request in requests:
        request.get_input_tensor().data[:] = probe
    for request in requests:
        request.start_async()
    for request in requests:
        request.wait()
    first, *others = (np.nan_to_num(request.get_output_tensor().data) for request in requests)
    tolerance = MOST_DISAGREEMENT * np.abs(first).max(initial=0)
    return all(np.allclose(other, first, rtol=0, atol=tolerance) for other in others)


def has_arithmetic(precision: Precision) -> bool:
    capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return CAPABILITIES.get(precision, "FP32") in capabilities


def is_avx2() -> bool:
    *found, cap = _instructions()
    has_avx512 = bool({"AVX512_SKX", "X86_V4"} & set(found)) and not cap.startswith("AVX2")
    return bool({"AVX2", "X86_V3"} & set(found)) and not has_avx512


@once
def _core() -> Any:
    return openvino.Core()


def _machine() -> object:
    names = "FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES"
    return openvino.__version__, [_core().get_property("CPU", n) for n in names], _instructions()


def _instructions() -> list[str]:
    """The vector instructions that this CPU has, and then the user's cap on them."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return [*found, os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()]
