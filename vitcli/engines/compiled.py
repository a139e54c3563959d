"""The CPU engine: the forward pass compiled by OpenVINO and cached, one stream per core."""

from __future__ import annotations

import logging
import mmap
import os
import sys
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from vitcli.checkpoints import Checkpoint
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.engine import Engine, EngineOptions, Outputs, batch_size_for, joined
from vitcli.engines.runtime import openvino
from vitcli.errors import UsageError
from vitcli.spec import Precision
from vitcli.storage import cache
from vitcli.vectors import Array

if TYPE_CHECKING:
    from vitcli.engines.network import Network

HINTS = {Precision.FLOAT32: "f32", Precision.BFLOAT16: "bf16", Precision.FLOAT16: "f16"}
CAPABILITIES = {Precision.BFLOAT16: "BF16", Precision.FLOAT16: "FP16"}

log = logging.getLogger(__name__)


class CompiledEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        super().__init__(checkpoint.spec, options)
        # The graph's shape is fixed and a short batch pays for all of it, so it stays small.
        fastest = batch_size_for(self.spec, 4e8, 64)
        self.batch_size = options.batch_size or fastest
        self._rows = min(self.batch_size, fastest)
        self._checkpoint = checkpoint
        self._core = openvino.Core()
        self._capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if CAPABILITIES.get(self.precision, "FP32") not in self._capabilities:
            log.info("This CPU has no %s arithmetic; float32 is faster on it.", self.precision)
            self.precision = Precision.FLOAT32
        self._streams = 1 if options.low_latency else self.threads
        self._config = {
            # Left alone, OpenVINO picks bfloat16 or float16 where the CPU has it.
            "INFERENCE_PRECISION_HINT": HINTS[self.precision],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": self._streams,
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": not options.low_latency,
            "ENABLE_CPU_PINNING": False,  # parallel runs would pin themselves to the same cores
        }
        self._requests: dict[tuple[bool, int], SimpleQueue[Any]] = {}
        self._mapped: list[Any] = []  # an imported model reads its weights from these
        self._opening = threading.Lock()
        for stage in range(len(self.stages)):  # now, so that bad weights fail before any output
            self._idle_requests(self.spec.architecture.channels <= 4, stage)
        self.__dict__.pop("_network", None)

    def run_stage(self, pixels: Array, stage: int) -> Outputs:
        idle = self._idle_requests(pixels.dtype == np.uint8, stage)
        request, parts, classes = idle.get(), [], self.spec.num_classes
        try:
            for start in range(0, len(pixels), self._rows):
                batch = pixels[start : start + self._rows]
                request.get_input_tensor().data[: len(batch)] = batch
                rows = request.infer(share_outputs=True)[0][: len(batch)]
                parts.append(Outputs(rows[:, :classes].copy(), rows[:, classes:].copy()))
        finally:
            idle.put(request)
        return joined(parts)

    def _idle_requests(self, from_pictures: bool, stage: int) -> SimpleQueue[Any]:
        with self._opening:
            if (from_pictures, stage) not in self._requests:
                model = self._load(from_pictures, self.stages[stage].kept_patches)
                idle: SimpleQueue[Any] = SimpleQueue()
                for _ in range(self._streams):
                    request = model.create_infer_request()
                    request.get_input_tensor().data[:] = 0  # rows that a short batch leaves
                    idle.put(request)
                self._requests[from_pictures, stage] = idle
            return self._requests[from_pictures, stage]

    def _load(self, from_pictures: bool, kept_patches: tuple[int, ...]) -> Any:
        def compile_model() -> Any:
            return self._compile(from_pictures, kept_patches)

        if not self._checkpoint.files:  # a model in memory has no lasting identity
            return compile_model()
        cpu = (
            self._core.get_property("CPU", "FULL_DEVICE_NAME"),
            self._capabilities,
            _instructions(),
        )
        form = from_pictures, kept_patches, self._rows, self.precision
        key = cache.key_of(
            self._checkpoint.fingerprint, form, cache.code_version(), openvino.__version__, cpu
        )
        if entry := cache.fetch(key):
            with suppress(RuntimeError, OSError, ValueError):
                return self._import(entry)
        log.info("Compiling %s for this CPU. Later runs skip this.", self._checkpoint.name)
        model = compile_model()
        cache.store(key, lambda path: path.write_bytes(model.export_model().getbuffer()))
        return model

    def _import(self, entry: Path) -> Any:
        with entry.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        blob = openvino.Tensor(np.frombuffer(pages, np.uint8), shared_memory=True)
        self._mapped.append(blob)
        model = self._core.import_model(blob, "CPU", self._config)
        if sys.platform == "linux":  # most weights are repacked by now; the rest page in again
            pages.madvise(mmap.MADV_DONTNEED)
        return model

    def _compile(self, from_pictures: bool, kept_patches: tuple[int, ...]) -> Any:
        from vitcli.engines.tracing import trace

        size, channels = self.spec.preprocessing.size, self.spec.architecture.channels
        shape = (*size, channels) if from_pictures else (channels, *size)
        example = np.zeros((self._rows, *shape), np.uint8 if from_pictures else np.float32)
        try:
            graph = trace(self._network, example, kept_patches)
            return self._core.compile_model(graph, "CPU", self._config)
        except (RuntimeError, MemoryError, openvino.frontend.OpConversionFailure) as error:
            raise UsageError(
                f"{self._checkpoint.name}: could not be compiled: {error}. Pass --no-compile."
            ) from error

    @cached_property
    def _network(self) -> Network:
        from vitcli.engines.network import Network
        from vitcli.engines.tracing import for_avx2

        limit_torch_threads()
        return Network(self._checkpoint, Precision.FLOAT32, "cpu", for_avx2 if _is_avx2() else None)


def _instructions() -> list[str]:
    """The vector instructions that this CPU has, and then the user's cap on them."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return [*found, os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()]


def _is_avx2() -> bool:
    *found, cap = _instructions()
    has_avx512 = bool({"AVX512_SKX", "X86_V4"} & set(found)) and not cap.startswith("AVX2")
    return bool({"AVX2", "X86_V3"} & set(found)) and not has_avx512
