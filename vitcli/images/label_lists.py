"""A user's CSV or JSON of labelled pictures, as a header and rows."""

import csv
import io
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitcli.errors import UsageError
from vitcli.images.formats import PICTURE_SUFFIXES
from vitcli.images.label_columns import LABEL_NAMES, Cell, Columns, Table, matching, path_columns
from vitcli.storage.text import read_text

ROWS_ABOVE_HEADER = 20
PAIR = ["path", "label"]


def read_list(file: Path, columns: Columns) -> Table:
    text = read_text(file)
    is_json = file.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("[", "{"))
    return (_from_json if is_json else _from_csv)(file, text, columns)


def _from_csv(file: Path, text: str, columns: Columns) -> Table:
    """The header is the line that names most of what is sought, and then has the most cells."""
    start = text.split("\n", ROWS_ABOVE_HEADER)[:ROWS_ABOVE_HEADER]
    guesses = []
    for skipped, line in enumerate(start):
        for delimiter in ",;\t|":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                is_first = not any(above.strip(" \t,;|") for above in start[:skipped])
                if is_first and len(cells) == 2 and _is_picture(cells[0]):
                    return _csv_rows(file, text, delimiter, skipped, PAIR)
                has_path = bool(path_columns(cells, columns))
                has_label = bool(matching(cells, columns.labels or LABEL_NAMES))
                is_data = any(map(_is_picture, cells))
                rank = has_path and has_label, not is_data, has_path, sum(map(bool, cells))
                guesses.append((rank, delimiter, skipped + 1, cells))
    if not guesses:
        return Table([], {})
    return _csv_rows(file, text, *max(guesses, key=lambda guess: guess[0])[1:])


def _csv_rows(file: Path, text: str, delimiter: str, skipped: int, header: list[str]) -> Table:
    body = io.StringIO(text.split("\n", skipped)[-1] if text.count("\n") >= skipped else "")
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: dict[str, list[Cell]] = {}
    try:
        for row in reader:
            place = f"line {skipped + reader.line_num}"
            if any(map(str.strip, row[len(header) :])):
                raise UsageError(
                    f"{file}: {place} has too many cells. Quote any with {delimiter!r}. Several "
                    "labels go in one cell, and need --multi-label."
                )
            if any(map(str.strip, row)) and row != header:  # joined files repeat it
                rows[place] = [*row, *[""] * (len(header) - len(row))]
    except csv.Error as error:
        raise UsageError(
            f"{file}: line {skipped + reader.line_num}: {error}. Check its quotes."
        ) from error
    return Table(header, rows)


def _from_json(file: Path, text: str, columns: Columns) -> Table:
    content: Any
    try:
        try:
            content = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, file))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{file}: is not valid JSON ({error}). Correct it.") from error
    if isinstance(content, dict):
        tables = [
            v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(tables) == 1:  # records under a key such as "data"
            content = tables[0]
        elif path_columns(list(content), columns):
            content = [content]
        elif all(isinstance(v, list) and not _is_picture(k) for k, v in content.items()):
            content = [(path, label) for label, paths in content.items() for path in paths]
        else:
            content = list(content.items())
    records = {}
    for number, entry in enumerate(content if isinstance(content, list) else [content], 1):
        if isinstance(entry, list | tuple) and len(entry) == 2:
            entry = dict(zip(PAIR, entry, strict=True))
        if not isinstance(entry, dict):
            raise UsageError(f'{file}: entry {number} is not {{"path": ..., "label": ...}}.')
        records[f"entry {number}"] = entry
    header = list(dict.fromkeys(key for record in records.values() for key in record)) or PAIR
    rows = {place: [_cell(r.get(key)) for key in header] for place, r in records.items()}
    return Table(header, rows)


def _cell(value: object) -> Cell:
    if isinstance(value, list):
        return tuple(str(_cell(item)) for item in value)
    if isinstance(value, dict):  # only labels with their ticks mean something
        return tuple(name for name, tick in value.items() if tick == 1)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None or value != value else str(value)  # pandas writes NaN for a gap


def _is_picture(text: str) -> bool:
    return os.path.splitext(text.strip())[1].lower() in PICTURE_SUFFIXES


def _unique(pairs: list[tuple[str, Any]], file: Path) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise UsageError(
                f"{file}: gives {key!r} two values. Keep one, or list both and add --multi-label."
            )
    return content
