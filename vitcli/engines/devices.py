"""Choosing a device. Without a sign of a GPU, torch is not imported to ask."""

import ctypes
import logging
import re

from vitcli.errors import UsageError

log = logging.getLogger(__name__)


def resolve_device(name: str, needs_float64: bool = False) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(f"device {name!r} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "cpu" or (name == "auto" and not _has_gpu_driver()):
        return "cpu"
    import torch

    if name == "mps":
        has_mps = torch.backends.mps.is_available()
        if not has_mps or needs_float64:
            cause = "has no float64" if has_mps else "is not available here"
            raise UsageError(f"device mps {cause}. Use --device cpu.")
        return name
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        if name == "auto":
            return "cpu"
        raise UsageError(
            f"device {name} is not available: torch {torch.__version__} sees {gpus} CUDA "
            "device(s). Use --device cpu, or install a CUDA build of torch."
        )
    device = f"cuda:{index}"
    try:  # torch also counts cards that it has no kernels for; running one settles it
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        problem = f"torch {torch.__version__} cannot run on {device} ({cause})"
        if name != "auto":
            raise UsageError(
                f"{problem}. Use --device cpu, or a free card and a build of torch made for it."
            ) from error
        log.warning("%s, so the CPU is used.", problem)
        return "cpu"
    return device


def _has_gpu_driver() -> bool:
    for driver in ("libcuda.so.1", "nvcuda.dll", "libamdhip64.so"):
        try:
            ctypes.CDLL(driver)
        except OSError:
            continue
        return True
    return False
