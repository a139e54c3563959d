"""The pictures that a search uses: a seeded sample without repeats."""

import hashlib
import heapq
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from vitcli.engines.pipeline import map_readable
from vitcli.errors import UsageError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source
from vitcli.progress import Progress
from vitcli.vectors import Array


@dataclass(frozen=True)
class Sample:
    exact: Array
    """Pixels as the exact model gets them."""
    fast: Array
    """The same pictures as an optimised model gets them: large JPEGs decoded at reduced size."""


def draw_sample(
    sources: Iterable[Source],
    loader: Loader,
    most: int,
    seed: int,
    threads: int,
    progress: Progress,
) -> Sample:
    def chance(content: bytes) -> bytes:
        return hashlib.blake2b(content, salt=str(seed).encode()[:16]).digest()

    def load(source: Source) -> tuple[Array, Array]:
        return loader.load(source), replace(loader, fast_decode=True).load(source)

    real = (source for source in sources if source is not PAUSE)
    chosen = heapq.nsmallest(most, real, key=lambda source: chance(os.fsencode(source.name)))
    loaded = map_readable(load, chosen, threads)
    # Keyed by content, so that no picture is both searched on and judged on.
    pairs = {
        chance(pair[0].tobytes()): pair
        for pair in progress.track(loaded, "Reading", len(chosen))
        if pair
    }
    ordered = [pairs[key] for key in sorted(pairs)]
    if len({exact.dtype == np.uint8 for exact, _ in ordered}) > 1:
        raise UsageError("The inputs mix pictures and tensor batches. Give one kind.")
    return Sample(
        np.array([exact for exact, _ in ordered]), np.array([fast for _, fast in ordered])
    )
