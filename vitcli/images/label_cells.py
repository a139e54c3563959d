"""Whether a cell such as `glass;dirty` holds one label or several."""

import ast
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from vitcli.images.label_columns import Entry


def labels_of_cells(
    entries: list[Entry], multi_label: bool | None, is_name: Callable[[str], bool], in_folders: bool
) -> list[list[str]]:
    """The labels of each entry. The same marks divide every cell of a data set."""
    cells = {cell for entry in entries for cell in entry.cells}
    divisible = set() if multi_label is False else {cell for cell in cells if not is_name(cell)}
    divided = {cell: _as_list(cell) for cell in divisible}
    plain = {cell for cell in divisible if divided[cell] is None}
    marks = ";|\n"
    if multi_label or not in_folders:
        marks += "," * _divides(",", plain, cells, any if multi_label else all)
    # Names have spaces too, so those divide only where nothing else gives a second label.
    has_several = (
        any(divided.values())
        or any(mark in cell for cell in plain for mark in marks)
        or any(len(entry.cells) > 1 for entry in entries)
        or len({os.path.normpath(entry.path) for entry in entries}) < len(entries)
    )
    if multi_label and not has_several and not in_folders:
        marks += " " * _divides(" ", plain, cells, all)
    divided |= {cell: re.split(f"[{marks}]", cell) for cell in plain}

    def labels(cell: str) -> list[str]:
        parts = [cell] if (found := divided.get(cell)) is None else found
        return parts if in_folders and len(parts) == 1 else [" ".join(p.split()) for p in parts]

    return [
        list(dict.fromkeys(name for cell in entry.cells for name in labels(cell) if name))
        for entry in entries
    ]


def _as_list(cell: str) -> list[str] | None:
    """A list as pandas writes it to a CSV: `['glass', 'dirty']`."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return list(map(str, ast.literal_eval(cell)))
    return None


def _divides(
    mark: str, divisible: set[str], cells: set[str], enough: Callable[[Iterable[bool]], bool]
) -> bool:
    """Labels turn up again in other cells. The parts of a name, `tench, Tinca tinca`, do not."""
    parts = {cell: {part.strip() for part in cell.split(mark)} for cell in cells}
    uses = Counter(part for own in parts.values() for part in own)
    votes = [enough(uses[p] > 1 for p in parts[cell]) for cell in divisible if mark in cell]
    # Of one label alone there may be a single combination; then only the spelling can tell.
    is_unspaced = enough is any and not any(f"{mark} " in cell for cell in divisible)
    return bool(votes) and (2 * sum(votes) >= len(votes) or is_unspaced)
