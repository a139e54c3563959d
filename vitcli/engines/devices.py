"""Choosing a device. Without a sign of a GPU, torch is not imported to ask."""

import ctypes
import platform
import re
import sys

from vitcli.errors import UsageError


def resolve_device(name: str, needs_float64: bool = False) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(f"device {name!r} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "cpu" or (name == "auto" and not _gpu_is_possible()):
        return "cpu"
    import torch

    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        return (
            "cuda:0"
            if torch.cuda.is_available()
            else "mps"
            if has_mps and not needs_float64
            else "cpu"
        )
    if name == "mps":
        if not has_mps or needs_float64:
            cause = "has no float64" if has_mps else "is not available here"
            raise UsageError(f"device mps {cause}. Use --device cpu.")
        return name
    index = int(name.partition(":")[2] or 0)
    if index >= gpus or not torch.cuda.is_available():
        raise UsageError(
            f"device {name} is not available: torch {torch.__version__} sees {gpus} CUDA "
            "device(s). Use --device cpu, or install a CUDA build of torch."
        )
    return f"cuda:{index}"


def _gpu_is_possible() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    for driver in ("libcuda.so.1", "nvcuda.dll", "libamdhip64.so"):
        try:
            ctypes.CDLL(driver)
        except OSError:
            continue
        return True
    return False
