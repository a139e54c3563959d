"""Keeping users' text as text in terminals and spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
# Controls, direction overrides, and the bytes of a name that is not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def significant(score: float) -> str:
    """Three digits that count, however small the score is."""
    return f"{score:.3f}" if abs(score) >= 0.1 or not score else f"{score:#.3g}"


def path_cell(path: str) -> str:
    """A path that no spreadsheet runs, and that still opens the file."""
    return f"./{path}" if path.lstrip(" ").startswith(FORMULA_STARTS) else path


def text_cell(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def csv_cells(cells: Iterable[object]) -> str:
    """One CSV row without its line end."""
    row = io.StringIO()
    csv.writer(row).writerow(cells)
    return row.getvalue().removesuffix("\r\n")
