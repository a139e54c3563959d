"""Which columns of a list hold the path and the labels."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vitcli.errors import UsageError

PATH_NAMES = (
    *("path", "filepath", "imagepath", "file", "filename"),
    *("image", "imagename", "img", "picture"),
)
LABEL_NAMES = (
    *("label", "class", "classname", "category", "target"),
    *("labels", "classes", "categories", "tags", "tag"),
)
FURTHER_LABEL = re.compile(
    rf"(second|secondary|third|other|extra|additional)?({'|'.join(LABEL_NAMES)})\d*"
)
YES, NO = {"1", "1.0", "true", "yes", "y", "x"}, {"0", "0.0", "false", "no", "n", ""}
TICKS = YES | NO

log = logging.getLogger(__name__)

Cell = str | tuple[str, ...]
"""Several values come from a list in JSON."""


@dataclass(frozen=True)
class Columns:
    """Their names, where they are not the usual ones."""

    path: str | None = None
    labels: tuple[str, ...] = ()


class Table(NamedTuple):
    header: list[str]
    rows: dict[str, list[Cell]]
    """By their place in the file."""


class Entry(NamedTuple):
    place: str
    path: str
    cells: tuple[str, ...]


def matching(header: list[str], wanted: tuple[str, ...]) -> list[int]:
    """The columns that have the first of those names that occurs, however it is spelt."""
    for spell in (str.strip, _plain):
        for name in wanted:
            if found := [at for at, own in enumerate(header) if spell(own) == spell(name) != ""]:
                return found
    return []


def path_columns(header: list[str], columns: Columns) -> list[int]:
    if columns.path:
        return matching(header, (columns.path,))
    return matching(list(map(_plain, header)), PATH_NAMES)


def entries_of(file: Path, table: Table, columns: Columns) -> list[Entry]:
    header, rows = table

    def lacking(what: str, flag: str) -> UsageError:
        found = ", ".join(repr(name.strip()[:40]) for name in header[:30]) or "none"
        return UsageError(
            f"{file}: has no header with {what}. Its columns are {found}. Name {flag}."
        )

    if not (paths := path_columns(header, columns)):
        what = f"the column {columns.path!r}" if columns.path else "a column of paths"
        raise lacking(what, "the right ones with --path-column and --label-column")
    if len(paths) > 1:
        raise UsageError(f"{file}: has two columns named {header[paths[0]]}. Rename one.")
    for name in columns.labels:
        if not matching(header, (name,)):
            raise lacking(f"the column {name!r}", "one of them with --label-column")
    named = [at for name in columns.labels for at in matching(header, (name,))]
    used = named or _label_columns(table)
    candidates = named or [at for at, name in enumerate(header) if name and at != paths[0]]
    ticked = [at for at in candidates if _holds_ticks(table, at)]
    if are_ticks := len(ticked) > 1 and (ticked == named or not used):
        used = ticked
    if not used:
        raise lacking("a column of labels", "it with --label-column, as paths with --path-column")
    unused = [name for at, name in enumerate(header) if name and at not in (*paths, *used)]
    if unused and not named:
        log.info("%s: unused columns, unless --label-column names them: %s", file, unused)
    entries = []
    for place, row in rows.items():
        if not isinstance(path := row[paths[0]], str) or not path.strip():
            raise UsageError(f"{file}: {place} has no path. Fill it in, or remove the entry.")
        if are_ticks:
            if odd := [at for at in used if _text(row[at]) not in TICKS]:
                raise UsageError(
                    f"{file}: {place} has {row[odd[0]]!r} for {header[odd[0]]}. Give 0 or 1, or "
                    "name the columns of labels with --label-column."
                )
            cells = [header[at] for at in used if _text(row[at]) in YES]
        else:
            cells = [text for at in used for text in _texts(row[at])]
        entries.append(Entry(place, path, tuple(filter(None, map(str.strip, cells)))))
    return entries


def _label_columns(table: Table) -> list[int]:
    """The usual one, and others like it unless they only restate it, as `class` beside `label`."""
    plain = list(map(_plain, table.header))
    alike = [at for at, name in enumerate(plain) if FURTHER_LABEL.fullmatch(name)]
    first = (matching(plain, LABEL_NAMES) or alike)[:1]

    def restates(at: int) -> bool:
        pairs = {(row[first[0]], row[at]) for row in table.rows.values()}
        is_other_word = plain[at] in LABEL_NAMES and plain[at] != plain[first[0]]
        return is_other_word and len(pairs) == len(dict(pairs))

    return [at for at in alike if not restates(at)]


def _holds_ticks(table: Table, column: int) -> bool:
    """In most cells, so that one slip is reported and does not drop the label."""
    ticks = [text in TICKS for row in table.rows.values() if (text := _text(row[column]))]
    return 2 * sum(ticks) > len(ticks)


def _texts(cell: Cell) -> tuple[str, ...]:
    return (cell,) if isinstance(cell, str) else cell


def _text(cell: Cell) -> str:
    return str(cell).strip().lower()


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
