"""What all work on a GPU has to allow for: its memory runs out, and MPS takes one thread."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from vitcli.errors import UsageError

# MPS, and CUDA outside torch's own allocator, raise a plain RuntimeError.
FULL = re.compile(r"out of memory|Invalid buffer size|CUBLAS_STATUS_ALLOC_FAILED")

_mps_turn = threading.RLock()


class GpuFullError(UsageError):
    """The GPU's memory has run out."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or FULL.search(str(error)) is not None


@contextmanager
def reporting_full_gpu(work: str, way_out: str = "Use --device cpu.") -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise GpuFullError(f"{work} does not fit in the GPU's memory. {way_out}") from error


def turn_on(device: str) -> AbstractContextManager[object]:
    """Hold this around any use of the device: two threads in MPS at once crash the process."""
    return _mps_turn if device == "mps" else nullcontext()
