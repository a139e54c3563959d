"""Training and validation sets that share no picture."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vitcli.engines.pipeline import map_readable
from vitcli.errors import ImageError, UsageError
from vitcli.images.labelled import Dataset
from vitcli.images.sources import Source, identified
from vitcli.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    source: Source
    label: str
    digest: str
    """Of the content, so that neither a rename nor a copy changes the split."""


@dataclass(frozen=True)
class Split:
    classes: tuple[str, ...]
    train: list[Example]
    validation: list[Example]


def content_digest(source: Source) -> str:
    if source.error is not None:
        raise ImageError(source.error)
    if source.row is not None:
        raise ImageError("is a tensor batch. Training takes pictures.")
    return identified(source).identity.digest


def distinct_examples(
    datasets: list[Dataset], threads: int, progress: Progress
) -> list[list[Example]]:
    """Each data set's examples. Of identical files, only the last data set's first is kept."""
    groups: dict[str, list[tuple[int, Example]]] = defaultdict(list)
    for index, dataset in reversed(list(enumerate(datasets))):
        found = map_readable(content_digest, dataset.sources, threads)
        tracked = progress.track(found, "Comparing files", len(dataset.sources))
        for digest, source, label in zip(tracked, dataset.sources, dataset.labels, strict=True):
            if digest is not None:
                groups[digest].append((index, Example(source, label, digest)))
    kept: list[list[Example]] = [[] for _ in datasets]
    copies = 0
    for (index, example), *others in groups.values():
        if any(other.label != example.label for _, other in others):
            twins = ", ".join(
                f"{e.source.name} ({e.label})" for e in [example, *(o for _, o in others)]
            )
            log.warning("Skipped identical files with different labels: %s", twins)
        else:
            kept[index].append(example)
            copies += len(others)
    if copies:
        log.info("Left out %d identical copies of other pictures.", copies)
    return kept


def split_examples(
    name: str, examples: list[Example], validation: list[Example] | None, fraction: float, seed: int
) -> Split:
    """Stratified and seeded, unless a validation set is given."""
    by_class: dict[str, list[Example]] = defaultdict(list)
    for example in _shuffled(examples, seed):
        by_class[example.label].append(example)
    classes = tuple(sorted(by_class))
    if len(classes) < 2:
        raise UsageError(
            f"{name}: has readable pictures of {len(classes)} class(es). Give two or more."
        )
    if validation is not None:
        if unknown := sorted({example.label for example in validation} - set(classes)):
            raise UsageError(
                f"--val has class {unknown[0]!r}, which {name} lacks. Add or rename it."
            )
        train, validation = _shuffled(examples, seed), _shuffled(validation, seed)
    else:
        train, validation = [], []
        for label in classes:
            members = by_class[label]
            held = min(max(1, round(len(members) * fraction)), len(members) - 1)
            validation += members[:held]
            train += members[held:]
    if not validation:
        raise UsageError(f"{name}: leaves no picture to validate on. Add pictures, or pass --val.")
    return Split(classes, train, validation)


def _shuffled(examples: Iterable[Example], seed: int) -> list[Example]:
    return sorted(examples, key=lambda e: hashlib.sha256(f"{seed} {e.digest}".encode()).digest())
