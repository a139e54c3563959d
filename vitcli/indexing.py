"""Rows through an index, so that only the pictures which it lacks reach the model."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vitcli.engines import LoadedModel, Outputs
from vitcli.engines.checks import Checks
from vitcli.engines.loaded import Runner
from vitcli.engines.pipeline import Row, map_batches
from vitcli.errors import ImageError
from vitcli.images.sources import (
    PAUSE,
    URL,
    Source,
    current_stamp,
    groups_of,
    identified,
    identity_if_unchanged,
    stamped,
)
from vitcli.spec import Precision
from vitcli.storage.identity import Identity
from vitcli.storage.index import Index, open_index

LOOKED_UP_AT_ONCE = 500
HASHED_AT_ONCE = 4
MAX_WAITING = 4096
ABSOLUTE = re.compile(rf"[/\\]|[a-zA-Z]:[/\\]|{URL.pattern}")  # quicker than os.path


class Entry(NamedTuple):
    source: Source
    numbers: bytes | None = None
    """The logits and then the embedding, if the index has them."""


@dataclass(frozen=True)
class IndexedRunner:
    path: Path
    runner: Runner = LoadedModel.rows
    """Answers what the index lacks."""
    restarts_cheaply: bool = True
    """A cluster does not, so it gets all of its pictures in one call."""

    def __call__(
        self, model: LoadedModel, sources: Iterable[Source], checks: Checks | None = None
    ) -> Iterator[Row]:
        assert checks is None, "only exact answers are stored"
        with open_index(self.path, model.fingerprint(), model.loader.max_pixels) as index:
            yield from _Run(self, model, index).rows(sources)


class _Run:
    def __init__(self, settings: IndexedRunner, model: LoadedModel, index: Index) -> None:
        self.settings, self.model, self.index = settings, model, index
        is_double = (model.options.precision or model.spec.precision) == Precision.FLOAT64
        self.dtype, self.classes = np.dtype("<f8" if is_double else "<f4"), model.spec.num_classes
        self.working_folder = os.path.join(os.getcwd(), "")

    def rows(self, sources: Iterable[Source]) -> Iterator[Row]:
        groups = groups_of(sources, LOOKED_UP_AT_ONCE)
        entries = chain.from_iterable(map(self._looked_up, groups))
        spares_engine = self.settings.restarts_cheaply
        for entry in entries:
            if entry.numbers is not None:
                yield entry.source, self._outputs(entry.numbers)
            elif entry.source is PAUSE:
                self.index.save()
            elif spares_engine and (error := self._error_of(entry.source)):
                yield entry.source, error  # a broken file must not cost every run the model's start
            else:
                spares_engine = False
                yield from self._through_model(chain([entry], entries))
                self.index.save()

    def _through_model(self, entries: Iterator[Entry]) -> Iterator[Row]:
        """Rows from a new picture on, until the input pauses or too many wait for the model."""
        waiting: deque[Entry] = deque()

        def new_sources() -> Iterator[Source]:
            for entry in entries:
                if entry.source is not PAUSE:
                    waiting.append(entry)
                    if entry.numbers is None:
                        yield entry.source
                is_enough = entry.source is PAUSE or len(waiting) > MAX_WAITING
                if is_enough and self.settings.restarts_cheaply:
                    return

        def known_rows() -> Iterator[Row]:
            while waiting and (numbers := waiting[0].numbers) is not None:
                yield waiting.popleft().source, self._outputs(numbers)

        for _, row in self.settings.runner(self.model, new_sources(), None):
            yield from known_rows()
            source = waiting.popleft().source
            if not isinstance(row, str) and _is_as_identified(source):
                numbers = np.concatenate(row, dtype=self.dtype).tobytes()
                self.index.add_outputs(source.identity.digest, numbers)
            yield source, row
        yield from known_rows()

    def _looked_up(self, group: list[Source]) -> Iterator[Entry]:
        places = [self._place(source) for source in group]
        earlier = self.index.identities(places)
        unchanged = [
            identity
            if (identity := earlier.get(place)) and identity.stamp == current_stamp(source)
            else None
            for source, place in zip(group, places, strict=True)
        ]
        stored = self.index.outputs([identity.digest for identity in unchanged if identity])

        def identify(batch: list[Source]) -> list[Source]:
            return [_identified(source, earlier.get(self._place(source))) for source in batch]

        others = [source for source, identity in zip(group, unchanged, strict=True) if not identity]
        read = map_batches(identify, others, HASHED_AT_ONCE, self.model.options.cores)
        for source, place, identity in zip(group, places, unchanged, strict=True):
            if identity:
                yield Entry(Source(source.path, identity=identity), stored.get(identity.digest))
            elif source is PAUSE:
                yield Entry(source)
            else:
                source = next(read)
                stamp, digest = source.identity
                if place and stamp and digest and source.identity != earlier.get(place):
                    self.index.add_file(place, source.identity)
                numbers = self.index.outputs([digest]).get(digest)
                yield Entry(replace(source, content=None) if numbers else source, numbers)

    def _place(self, source: Source) -> bytes:
        """Empty for what is not one whole file or object."""
        if source.error or source.content is not None or source.image or source.is_tensor:
            return b""
        is_whole = ABSOLUTE.match(source.path)
        return os.fsencode(source.path if is_whole else self.working_folder + source.path)

    def _outputs(self, numbers: bytes) -> Outputs:
        values = np.frombuffer(numbers, self.dtype).copy()
        return Outputs(values[: self.classes], values[self.classes :])

    def _error_of(self, source: Source) -> str | None:
        try:
            self.model.loader.load(source)
        except ImageError as error:
            return str(error)
        return None


def _identified(source: Source, earlier: Identity | None) -> Source:
    source = stamped(source)
    if earlier and earlier.stamp == source.identity.stamp:
        return replace(source, identity=earlier)
    with suppress(ImageError):  # the pipeline reports it
        known = identified(source)
        # A file is read again, so that thousands can wait for a cluster. A pipe cannot be.
        is_file = source.content is None and os.path.isfile(source.path)
        return replace(known, content=None) if is_file else known
    return source


def _is_as_identified(source: Source) -> bool:
    """An answer to a file that changed on its way would be stored under the wrong digest."""
    if not source.identity.digest or source.content is not None:
        return bool(source.identity.digest)
    return identity_if_unchanged(Source(source.path), source.identity) is not None
