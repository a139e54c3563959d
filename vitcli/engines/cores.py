"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([visible or 1, *_quotas()])


def limit_torch_threads(threads: int | None = None) -> None:
    """torch counts the machine's cores, whatever the container's quota. A lower setting stays."""
    import torch

    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))


def _quotas() -> Iterator[int]:
    """The CPU limit, in cores, of each control group that holds this process."""
    for membership in os.fsdecode(_read(OWN_CGROUPS)).splitlines():
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # version 2
            top, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):  # a container may see its own group as the top
            with suppress(ValueError):  # no limit reads as nothing, "max" or -1
                quota, period = map(int, b" ".join(_read(top / folder / f) for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
