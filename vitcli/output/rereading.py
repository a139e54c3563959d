"""Reading a results file back, and refusing one that holds anything of the user's own."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vitcli.errors import UsageError
from vitcli.output.records import Layout


class Stored(NamedTuple):
    path: str
    has_failed: bool
    destination: str | None


class ResultsFile:
    def __init__(self, path: Path, is_csv: bool, layout: Layout) -> None:
        self.path, self.is_csv = path, is_csv
        self._fields = layout.columns() if is_csv else layout.fields()
        self.header = ",".join(self._fields).encode() + b"\n" if is_csv else b""

    def records(self) -> Iterator[bytes]:
        """Each whole record's bytes. What a kill cut off is left out."""
        lines: list[bytes] = []
        quotes = 0
        with self.path.open("rb") as file:
            if not self.header.startswith(file.read(len(self.header))):
                raise self.refusal("has other columns than this command writes")
            for line in file:
                lines.append(line)
                quotes += line.count(b'"') if self.is_csv else 0
                if quotes % 2 == 0 and line.endswith(b"\n"):  # a name may hold line breaks
                    yield b"".join(lines)
                    lines = []
        if lines and not self._is_cut_off(b"".join(lines)):
            raise self.refusal("ends in something that is not vitcli's record")

    def parse(self, content: bytes) -> Stored:
        try:
            if self.is_csv:
                record = dict(zip(self._fields, _cells(content), strict=True))
            else:  # numbers are not converted, which would take most of the time
                record = json.loads(content, parse_float=len)
                if list(record) not in (self._fields, ["path", "error"]):
                    raise ValueError("other fields")
            return Stored(str(record["path"]), bool(record.get("error")), record.get("destination"))
        except (ValueError, TypeError, csv.Error) as error:
            start = content[:60].decode(errors="replace").strip()
            raise self.refusal(f"has other fields than this command writes: {start}") from error

    def refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self.path}: cannot be resumed, because it {cause}. Change -o.")

    def _is_cut_off(self, tail: bytes) -> bool:
        if self.is_csv:
            # A stray quote would make every later line look like one unfinished record.
            return len(_cells(tail)) <= len(self._fields) and b",\n" not in tail
        with suppress(json.JSONDecodeError, UnicodeDecodeError):
            json.loads(tail)
            self.parse(tail)
        return b'{"path": '.startswith(tail[:9])


def _cells(content: bytes) -> list[str]:
    try:
        return next(csv.reader([content.decode(errors="surrogateescape")]))
    except csv.Error:
        return []
