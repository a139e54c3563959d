"""The distinct pictures of a run, each with its labels."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from vitcli.engines.pipeline import map_readable
from vitcli.errors import ImageError, UsageError
from vitcli.images.labelled import Dataset, refuse_twins
from vitcli.images.sources import Source, identified
from vitcli.progress import Progress
from vitcli.vectors import Array

# More identical files with different labels than this are no slips.
SLIPS, SHARE_OF_SLIPS = 2, 0.02

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    source: Source
    labels: tuple[str, ...]
    digest: str
    """Of the content, so that neither a rename nor a copy changes the split."""

    @property
    def label(self) -> str:
        return ";".join(self.labels)


def content_digest(source: Source) -> str:
    if source.error is not None:
        raise ImageError(source.error)
    if source.row is not None:
        raise ImageError("is a tensor batch. Training takes pictures.")
    return identified(source).identity.digest


def distinct_examples(
    datasets: list[Dataset], multi_label: bool | None, threads: int, progress: Progress
) -> list[list[Example]]:
    """Each data set's examples. Of identical files, only the last data set's first is kept."""
    groups: dict[str, list[tuple[int, Example]]] = defaultdict(list)
    for index, dataset in reversed(list(enumerate(datasets))):
        pictures = dataset.pictures()
        if multi_label is None:
            refuse_twins(dataset.name, pictures)
        found = map_readable(content_digest, (source for source, _ in pictures), threads)
        tracked = progress.track(found, "Comparing files", len(pictures))
        for digest, (source, own) in zip(tracked, pictures, strict=True):
            if digest is not None:
                groups[digest].append((index, Example(source, tuple(sorted(own)), digest)))
    kept: list[list[Example]] = [[] for _ in datasets]
    copies, conflicts = 0, []
    for twins in groups.values():
        index, first = twins[0]
        labels = tuple(sorted({label for _, twin in twins for label in twin.labels}))
        if multi_label or len(labels) == 1:
            kept[index].append(replace(first, labels=labels))
            copies += len(twins) - len({twin.labels for _, twin in twins})
        else:
            conflicts.append(", ".join(f"{e.source.name} ({e.label})" for _, e in twins))
    if multi_label is None and len(conflicts) > max(SLIPS, SHARE_OF_SLIPS * len(groups)):
        raise UsageError(
            f"{datasets[0].name}: {len(conflicts)} pictures are in several classes, such as "
            f"{conflicts[0]}. Add --multi-label, or --no-multi-label to leave them out."
        )
    for conflict in conflicts:
        log.warning("Skipped identical files with different labels: %s", conflict)
    if copies:
        log.info("Left out %d identical copies of other pictures.", copies)
    return kept


def label_sets(examples: list[Example]) -> Array:
    """A number for each example, equal where all the labels are."""
    return np.unique([example.label for example in examples], return_inverse=True)[1]


def rarest_labels(examples: list[Example]) -> list[str]:
    """The one class that each example stands for, where only one can count."""
    counts = Counter(label for example in examples for label in example.labels)
    return [min(example.labels, key=counts.__getitem__, default="") for example in examples]
