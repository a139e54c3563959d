"""Plain torch, on any device."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vitcli.checkpoints import Checkpoint
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.engine import Engine, EngineOptions, Outputs, batch_size_for, joined
from vitcli.engines.gpu import GpuFullError, reporting_full_gpu, turn_on
from vitcli.engines.network import Network
from vitcli.vectors import Array

log = logging.getLogger(__name__)


@contextmanager
def true_float32() -> Iterator[None]:
    """Undo, for a while, a host program's choice of TF32 or bfloat16 for float32 products."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


class EagerEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, device: str) -> None:
        super().__init__(checkpoint.spec, options)
        self.device = device
        operations = 1e11 if device == "cpu" else 1.5e12
        self.batch_size = options.batch_size or batch_size_for(self.spec, operations, 256)
        self._one_at_a_time = threading.Lock()
        limit_torch_threads(options.threads)
        with turn_on(device), reporting_full_gpu(checkpoint.name):
            self.network = Network(checkpoint, self.precision, device)

    def run_stage(self, pixels: Array, stage: int) -> Outputs:
        parts: list[Outputs] = []
        while len(pixels):
            batch = pixels[: self.batch_size]
            try:
                with turn_on(self.device), reporting_full_gpu("Even one picture"):
                    parts.append(self._run_batch(batch, stage))
                pixels = pixels[len(batch) :]
            except GpuFullError:
                if len(batch) == 1:
                    raise
                self.batch_size = min(self.batch_size, len(batch) // 2)
                log.info("%s ran out of memory; batches are now %d.", self.device, self.batch_size)
        return joined(parts)

    def _run_batch(self, pixels: Array, stage: int) -> Outputs:
        torch.init_num_threads()  # or a new thread's first product takes every core
        uploaded = self.upload(torch.from_numpy(pixels))
        with self._one_at_a_time, torch.no_grad(), true_float32():
            logits, embeddings = self.compute(uploaded, stage)
        # Waiting for the device outside the lock lets the next batch be queued meanwhile.
        return Outputs(logits.cpu().numpy(), embeddings.cpu().numpy())

    def upload(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.device)

    def compute(self, pixels: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        return self.network(pixels, self.stages[stage].kept_patches)
