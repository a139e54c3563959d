"""Labelled pictures: class folders, or a CSV or JSON of path and label."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitcli.errors import ImageError, UsageError
from vitcli.images.discovery import Discovery
from vitcli.images.exclusion import Globs, Listed
from vitcli.images.label_cells import labels_of_cells
from vitcli.images.label_columns import Columns, Entry, entries_of
from vitcli.images.label_lists import read_list
from vitcli.images.sources import Source, identified, is_url

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
NO_LABEL = ""


@dataclass(frozen=True)
class Dataset:
    name: str
    sources: list[Source]
    """A picture stands here once for each of its labels, or once with `NO_LABEL`."""
    labels: list[str]
    passed_over: Counter[str]

    def pictures(self) -> list[tuple[Source, frozenset[str]]]:
        found: dict[str, tuple[Source, frozenset[str]]] = {}
        for source, label in zip(self.sources, self.labels, strict=True):
            key = os.path.normpath(source.name)
            first, labels = found.get(key, (source, frozenset()))
            found[key] = first, labels | {label} - {NO_LABEL}
        return list(found.values())


def read_dataset(
    data: str | os.PathLike[str],
    exclude: Globs = (),
    columns: Columns | None = None,
    multi_label: bool | None = None,
    is_name: Callable[[str], bool] = lambda _: False,
) -> Dataset:
    """Several labels to a picture need `multi_label`. If that is false, no cell is divided.

    Nor is a cell for which `is_name` holds.
    """
    path, discovery, columns = Path(data), Discovery(exclude=exclude), columns or Columns()
    if is_folder := path.is_dir():
        if columns != Columns():
            raise UsageError(f"{path}: is a folder. Drop --path-column and --label-column.")
        entries = list(_class_folders(path, discovery))
    else:
        entries = entries_of(path, read_list(path, columns), columns)
    sources, labels = [], []
    for entry, names in zip(
        entries, labels_of_cells(entries, multi_label, is_name, is_folder), strict=True
    ):
        if not multi_label and len(names) != 1:
            way_out = "Give it one, remove it, or add --multi-label."
            if names:
                way_out = "Add --multi-label, or --no-multi-label if that is one name."
            if len(names) > 1 and len(entry.cells) > 1:
                way_out = "Add --multi-label, or keep one, as --label-column does."
            found = f", but {' and '.join(map(repr, names))}" if names else ""
            raise UsageError(f"{path}: {entry.place} has no single label{found}. {way_out}")
        if not is_folder and (reason := discovery.exclusion.of_input(Listed(entry.path))):
            discovery.passed_over[reason] += 1
            continue
        place = entry.path if is_folder else _resolved(entry.path, path.parent)
        for source in discovery.sources(place):
            sources += [source] * max(len(names), 1)
            # macOS stores accents decomposed; a spreadsheet composes them.
            labels += [unicodedata.normalize("NFC", name) for name in names] or [NO_LABEL]
    if not sources:
        raise UsageError(
            f"{path}: no labelled images found. Give a folder with one subfolder for each class, "
            "or a CSV or JSON of path and label."
        )
    dataset = Dataset(str(path), sources, labels, discovery.passed_over)
    if not is_folder:
        _refuse_two_spellings(dataset)
    for source, own in () if multi_label else dataset.pictures():
        if len(own) > 1:
            raise UsageError(
                f"{path}: gives {source.name} the labels {' and '.join(map(repr, sorted(own)))}. "
                "Add --multi-label, or keep one."
            )
    return dataset


def _class_folders(folder: Path, discovery: Discovery) -> Iterator[Entry]:
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}. Check its rights.") from error
    entries = [path for path in visible if not discovery.passes_over(str(path))]
    classes = [path for path in entries if path.is_dir()]
    if len(classes) > 1 and {path.name.lower() for path in classes} <= SPLIT_NAMES:
        raise UsageError(f"{folder}: holds splits, not classes. Name one, such as {classes[-1]}.")
    if loose := len(entries) - len(classes):
        discovery.passed_over["outside the class folders"] += loose
    for path in classes:
        label = os.fsencode(path.name).decode(errors="backslashreplace")
        yield Entry(f"folder {label}", str(path), (label,))


def _resolved(path: str, folder: Path) -> str:
    if is_url(path.strip()):
        return path.strip()
    spellings = [os.path.join(folder, form) for form in (path, path.strip().replace("\\", "/"))]
    return next(filter(os.path.lexists, spellings), spellings[-1])


def _refuse_two_spellings(dataset: Dataset) -> None:
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(dataset.labels):
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise UsageError(
                f"{dataset.name}: labels {first!r} and {label!r} differ only in case. "
                "Spell them alike, or tell them apart."
            )


def refuse_twins(name: str, pictures: Iterable[tuple[Source, Set[object]]]) -> None:
    """One file under one name in two class folders was put there on purpose."""
    namesakes = defaultdict(list)
    for source, labels in pictures:
        if source.row is None:
            with suppress(OSError):  # reading it will report that
                key = os.path.basename(source.path), os.path.getsize(source.path)
                namesakes[key].append((source, labels))
    for (_, size), alike in namesakes.items():
        seen: dict[str, tuple[Source, Set[object]]] = {}
        for source, labels in alike if size and len(alike) > 1 else ():
            with suppress(ImageError):
                digest = identified(source).identity.digest or source.path
                twin, others = seen.setdefault(digest, (source, labels))
                if others != labels:
                    raise UsageError(
                        f"{name}: {twin.name} and {source.name} are one picture in two "
                        "classes. Add --multi-label, or --no-multi-label if that is a slip."
                    )
