"""The pictures that a search uses: a seeded sample without repeats."""

import hashlib
import heapq
import os
from collections.abc import Iterable

import numpy as np

from vitcli.engines.pipeline import map_readable
from vitcli.errors import UsageError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source
from vitcli.progress import Progress
from vitcli.vectors import Array


def draw_sample(
    sources: Iterable[Source],
    loader: Loader,
    most: int,
    seed: int,
    threads: int,
    progress: Progress,
) -> tuple[list[Source], Array]:
    """The pictures in a random order, and their pixels."""

    def chance(content: bytes) -> bytes:
        return hashlib.blake2b(content, salt=str(seed).encode()[:16]).digest()

    real = (source for source in sources if source is not PAUSE)
    chosen = heapq.nsmallest(most, real, key=lambda source: chance(os.fsencode(source.name)))
    loaded = progress.track(map_readable(loader.load, chosen, threads), "Reading", len(chosen))
    # Keyed by content, so that no picture is both searched on and judged on.
    pairs = {
        chance(pixels.tobytes()): (source, pixels)
        for pixels, source in zip(loaded, chosen, strict=True)
        if pixels is not None
    }
    ordered = [pairs[key] for key in sorted(pairs)]
    if len({source.is_tensor for source, _ in ordered}) > 1:
        raise UsageError("The inputs mix pictures and tensor batches. Give one kind.")
    return [source for source, _ in ordered], np.array([pixels for _, pixels in ordered])
