"""Labelled pictures: class folders, or a CSV or JSON of path and label."""

import csv
import io
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitcli.errors import UsageError
from vitcli.images.discovery import Discovery
from vitcli.images.exclusion import Globs, Listed
from vitcli.images.formats import PICTURE_SUFFIXES
from vitcli.images.sources import Source, is_url
from vitcli.storage.text import read_text

PATH_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "picture")
LABEL_NAMES = ("label", "class", "classname", "category", "target")
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
ROWS_ABOVE_HEADER = 20

Entry = tuple[str, object, object]
"""Where in the file, the path and the label."""


@dataclass(frozen=True)
class Dataset:
    name: str
    sources: list[Source]
    labels: list[str]
    passed_over: Counter[str]


def read_dataset(data: str | os.PathLike[str], exclude: Globs = ()) -> Dataset:
    path, discovery = Path(data), Discovery(exclude=exclude)
    pairs = list(_from_folders(path, discovery) if path.is_dir() else _from_table(path, discovery))
    if not pairs:
        raise UsageError(
            f"{path}: no labelled images found. Give a folder with one subfolder for each class, "
            "or a CSV or JSON of path and label."
        )
    # macOS stores accents decomposed; a spreadsheet composes them.
    labels = [unicodedata.normalize("NFC", label) for _, label in pairs]
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if not path.is_dir() and spellings.setdefault(label.casefold(), label) != label:
            raise UsageError(
                f"{path}: labels {spellings[label.casefold()]!r} and {label!r} differ only in "
                "case. Spell them alike, or tell them apart."
            )
    return Dataset(str(path), [source for source, _ in pairs], labels, discovery.passed_over)


def _from_folders(folder: Path, discovery: Discovery) -> Iterator[tuple[Source, str]]:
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
        yield from ((source, label) for source in discovery.sources(path))


def _from_table(table: Path, discovery: Discovery) -> Iterator[tuple[Source, str]]:
    text = read_text(table)
    is_json = table.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("[", "{"))
    for place, path, label in (_json_entries if is_json else _csv_entries)(table, text):
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if not isinstance(path, str) or not path.strip():
            raise UsageError(f"{table}: {place} has no path. Fill it in, or remove the entry.")
        if type(label) not in (str, int) or not str(label).strip():
            raise UsageError(f"{table}: {place} has no single label. Give it one, or remove it.")
        if reason := discovery.exclusion.of_input(Listed(path)):
            discovery.passed_over[reason] += 1
            continue
        for source in discovery.sources(_resolved(path, table.parent)):
            yield source, " ".join(str(label).split())


def _resolved(path: str, folder: Path) -> str:
    if is_url(path.strip()):
        return path.strip()
    spellings = [os.path.join(folder, form) for form in (path, path.strip().replace("\\", "/"))]
    return next(filter(os.path.lexists, spellings), spellings[-1])


def _column(names: list[str], wanted: tuple[str, ...], table: Path) -> int | None:
    plain = ["".join(filter(str.isalnum, name)).lower() for name in names]
    found = next((name for name in wanted if name in plain), None)
    if found and plain.count(found) > 1:
        raise UsageError(f"{table}: has two columns named {found}. Rename one.")
    return plain.index(found) if found else None


def _csv_entries(table: Path, text: str) -> Iterator[Entry]:
    start = text.split("\n", ROWS_ABOVE_HEADER)[:ROWS_ABOVE_HEADER]
    for skipped, line in enumerate(start):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            path, label = _column(cells, PATH_NAMES, table), _column(cells, LABEL_NAMES, table)
            if path is not None and label is not None:
                return _csv_rows(table, text, delimiter, skipped + 1, cells, (path, label))
            suffix = os.path.splitext(cells[0].strip())[1].lower() if len(cells) == 2 else ""
            if suffix in PICTURE_SUFFIXES and not any(map(str.strip, start[:skipped])):
                return _csv_rows(table, text, delimiter, skipped, ["path", "label"], (0, 1))
    raise UsageError(f"{table}: has no header with the columns path and label. Add one.")


def _csv_rows(
    table: Path,
    text: str,
    delimiter: str,
    skipped: int,
    header: list[str],
    columns: tuple[int, int],
) -> Iterator[Entry]:
    body = io.StringIO(text.split("\n", skipped)[-1] if text.count("\n") >= skipped else "")
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            place = f"line {skipped + rows.line_num}"
            if any(map(str.strip, row[len(header) :])):
                raise UsageError(
                    f"{table}: {place} has too many cells. Quote any with {delimiter!r}."
                )
            if any(map(str.strip, row)) and row != header:  # joined files repeat it
                padded = row + [""] * len(header)
                yield place, padded[columns[0]], padded[columns[1]]
    except csv.Error as error:
        raise UsageError(
            f"{table}: line {skipped + rows.line_num}: {error}. Check its quotes."
        ) from error


def _json_entries(table: Path, text: str) -> Iterator[Entry]:
    content: Any
    try:
        try:
            content = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, table))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{table}: is not valid JSON ({error}). Correct it.") from error
    if isinstance(content, dict):
        tables = [
            v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(tables) == 1:  # records under a key such as "data"
            content = tables[0]
        elif _column(list(content), PATH_NAMES, table) is not None:
            content = [content]
        elif all(isinstance(paths, list) for paths in content.values()):
            content = [(path, label) for label, paths in content.items() for path in paths]
        else:
            content = list(content.items())
    for number, entry in enumerate(content if isinstance(content, list) else [content], 1):
        if isinstance(entry, dict):
            values = list(entry.values())
            columns = (_column(list(entry), names, table) for names in (PATH_NAMES, LABEL_NAMES))
            entry = [None if column is None else values[column] for column in columns]
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise UsageError(f'{table}: entry {number} is not {{"path": ..., "label": ...}}.')
        yield f"entry {number}", entry[0], entry[1]


def _unique(pairs: list[tuple[str, Any]], table: Path) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise UsageError(f"{table}: gives {key!r} two values. Keep one.")
    return content
