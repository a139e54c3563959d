"""The way of every picture: decode, preprocess, engine, in input order and bounded memory."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from vitcli.engines.engine import Engine, Outputs
from vitcli.errors import ImageError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source, identified, is_url
from vitcli.vectors import Array

# A worker that waits for an object store leaves its core idle.
REMOTE_WORKERS_PER_THREAD = 8
# Pictures in memory wait at full size, so few of them are taken ahead.
MAX_BATCH_BYTES = 64_000_000
NOT_FINITE = "gives a result that is NaN or infinite. Check its values and --dtype."

Row = tuple[Source, Outputs | str]
"""An input with its row of each output, or with the reason that it has none."""

log = logging.getLogger(__name__)


def run_pipeline(sources: Iterable[Source], loader: Loader, engine: Engine) -> Iterator[Row]:
    """Each worker decodes a batch and then runs it, so one's decoding overlaps another's run."""
    process = partial(answer_batch, loader, engine.run)
    return map_batches(process, sources, engine.batch_size, engine.workers)


def answer_batch(
    loader: Loader, run: Callable[[Array], Outputs], batch: list[Source], keep: bool = False
) -> list[Row]:
    """With `keep`, each source carries its pixels on."""
    answers: dict[int, Outputs | str] = {}
    by_kind: dict[bool, dict[int, Array]] = {}
    for index, source in enumerate(batch):
        try:
            if loader.identifies and source.pixels is None:
                source = identified(source)
                batch[index] = replace(batch[index], identity=source.identity)
            pixels = loader.load(source)
            if keep:
                batch[index] = replace(batch[index], pixels=pixels)
            by_kind.setdefault(source.is_tensor, {})[index] = pixels
        except ImageError as error:
            answers[index] = str(error)
    for loaded in by_kind.values():
        logits, embeddings = run(np.stack(list(loaded.values())))
        finite = np.asarray(np.isfinite(logits).all(1) & np.isfinite(embeddings).all(1))
        for row, index in enumerate(loaded):
            answers[index] = Outputs(logits[row], embeddings[row]) if finite[row] else NOT_FINITE
    return [(source, answers[index]) for index, source in enumerate(batch)]


def map_readable[T](
    work: Callable[[Source], T], sources: Iterable[Source], workers: int
) -> Iterator[T | None]:
    """For jobs that go on without an unreadable picture: it is reported, and gives None."""

    def attempt(source: Source) -> T | None:
        try:
            return work(source)
        except ImageError as error:
            report_skipped(source, error)
            return None

    return map_batches(lambda batch: list(map(attempt, batch)), sources, 16, workers)


def report_skipped(source: Source, cause: object) -> None:
    log.warning("Skipped %s: %s", source.name, cause)


def map_batches[T](
    process: Callable[[list[Source]], list[T]],
    sources: Iterable[Source],
    size: int,
    workers: int,
    at_pause: Sequence[T] = (),
) -> Iterator[T]:
    """`at_pause` follows the answers wherever the inputs pause or end."""
    stream = iter(sources)
    first = next((source for source in stream if source is not PAUSE), None)
    if first is None:
        return
    if is_url(first.path):
        workers *= REMOTE_WORKERS_PER_THREAD
    pending: deque[Future[list[T]]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="vitcli")
    try:
        for batch in _batches(chain([first], stream), size, workers):
            if batch:
                pending.append(pool.submit(process, batch))
            # Taking ahead keeps every worker busy while the oldest batch is a slow one.
            ahead = 4 * workers if batch else 0
            while pending and (len(pending) > ahead or pending[0].done()):
                yield from pending.popleft().result()
            if not batch:
                yield from at_pause
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(sources: Iterable[Source], size: int, workers: int) -> Iterator[list[Source]]:
    """Batches that grow to `size`, so that a short job also uses every worker.

    An empty one stands for a pause or the end.
    """
    batch: list[Source] = []
    taken = held_bytes = 0
    for source in chain(sources, [PAUSE]):
        if source is not PAUSE:
            batch.append(source)
            held_bytes += source.held_bytes
        is_full = len(batch) >= min(size, 1 + taken // workers) or held_bytes > MAX_BATCH_BYTES
        if batch and (is_full or source is PAUSE):
            yield batch
            batch, taken, held_bytes = [], taken + len(batch), 0
        if source is PAUSE:
            yield []
