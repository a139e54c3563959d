"""torch on a CUDA GPU: overlapped uploads, and compilation once a job is long."""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from vitcli.checkpoints import Checkpoint
from vitcli.engines.eager import EagerEngine
from vitcli.engines.engine import EngineOptions
from vitcli.engines.gpu import is_out_of_memory

# A stream's length is unknown. Compiling after about as long as compiling takes costs at most
# twice the better of always and never.
COMPILE_AFTER_S = 30.0

log = logging.getLogger(__name__)


class CudaEngine(EagerEngine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, device: str) -> None:
        super().__init__(checkpoint, options, device)
        self._may_compile = options.compile
        self._compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
        self._first_full_batch_at: float | None = None

    def upload(self, pixels: Tensor) -> Tensor:
        # A side stream, so that the copy runs beside the batch that is being computed.
        side = torch.cuda.Stream(self.device)
        with torch.cuda.stream(side):
            uploaded = pixels.pin_memory().to(self.device, non_blocking=True)
        side.synchronize()
        uploaded.record_stream(torch.cuda.current_stream(self.device))
        return uploaded

    def compute(self, pixels: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        # Only full batches are compiled for: each other shape would be compiled again.
        if self._may_compile and len(pixels) == self.batch_size and self._job_is_long():
            try:
                self._compiled = self._compiled or torch.compile(self.network, dynamic=False)
                return self._compiled(pixels, self.stages[stage].kept_patches)
            except Exception as error:  # it needs Triton and a C compiler, and fails in many ways
                if is_out_of_memory(error):
                    raise
                self._may_compile = False
                log.info("torch.compile failed, so the run goes on without it: %s", error)
        return super().compute(pixels, stage)

    def _job_is_long(self) -> bool:
        if self._first_full_batch_at is None:
            self._first_full_batch_at = time.monotonic()
        return time.monotonic() - self._first_full_batch_at >= COMPILE_AFTER_S
