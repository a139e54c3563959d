"""The formats of results. `--help` lists them, so this imports nothing heavy."""

from __future__ import annotations

import json
import os
import pkgutil
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import msgspec

from vitcli.errors import UsageError
from vitcli.output.text import csv_cells, path_cell, printable, text_cell
from vitcli.output.writer import Writer
from vitcli.storage.atomic import writing

if TYPE_CHECKING:
    from vitcli.output.records import Layout
    from vitcli.results import Result


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    TABLE = "table"


SUFFIXES = {f".{format}": format for format in Format} | {".ndjson": Format.JSONL, "": Format.JSONL}


def choose_format(format: Format | None, output: Path | None, on_terminal: bool) -> Format:
    if output is not None:
        if not (format := format or SUFFIXES.get(output.suffix.lower())):
            raise UsageError(
                f"{output}: vitcli writes no {output.suffix} files. End the name in .jsonl, .json, "
                ".csv or .parquet, or give --format."
            )
        return format
    if format == Format.PARQUET and on_terminal:
        raise UsageError("Parquet is not text. Add -o FILE.parquet.")
    return format or (Format.TABLE if on_terminal else Format.JSONL)


def writer_for(format: Format) -> type[Writer]:
    """Those that need rich or pyarrow have a module named after their format."""
    plain = {Format.JSONL: JsonLinesWriter, Format.JSON: JsonWriter, Format.CSV: CsvWriter}
    name = f"vitcli.output.{format}:{format.title()}Writer"
    return plain.get(format) or cast(type[Writer], pkgutil.resolve_name(name))


class JsonLinesWriter(Writer):
    def encode(self, result: Result) -> bytes:
        fields = (
            b'"%b": %b' % (key.encode(), self._encode_value(key, value))
            for key, value in self.layout.record(result).items()
        )
        return b"{%b}\n" % b", ".join(fields)

    def _encode_value(self, key: str, value: object) -> bytes:
        # msgspec is much faster on numbers; json escapes names that are not valid Unicode.
        return (
            msgspec.json.encode(value) if key == self.layout.vector else json.dumps(value).encode()
        )


class JsonWriter(JsonLinesWriter):
    def encode(self, result: Result) -> bytes:
        return (b"[\n" if self.is_first else b",\n") + super().encode(result)[:-1]

    def close(self) -> None:
        self.stream.write(b"[]\n" if self.is_first else b"\n]\n")
        super().close()


class CsvWriter(Writer):
    def __init__(self, stream: BinaryIO, layout: Layout, is_continued: bool = False) -> None:
        super().__init__(stream, layout, is_continued)
        self.columns, self.on_terminal = layout.columns(), stream.isatty()

    def opening(self) -> bytes:
        return ",".join(self.columns).encode() + b"\n"

    def encode(self, result: Result) -> bytes:
        record = self.layout.record(result)
        cells = [csv_cells([path_cell(result.path)])]
        if result.error is not None:
            cells.append(csv_cells([""] * (len(self.columns) - 2) + [text_cell(result.error)]))
        else:
            if "top" in record:
                for best in record["top"]:
                    cells.append(csv_cells((best | {"label": text_cell(best["label"])}).values()))
            elif self.layout.vector:
                cells.append(msgspec.json.encode(record[self.layout.vector])[1:-1].decode())
            cells += [_extra_cell(name, record[name]) for name in self.layout.extras]
            cells += [""] * (self.columns[-1] == "error")
        row = ",".join(cells)
        return (printable(row) if self.on_terminal else row).encode(
            errors="surrogateescape"
        ) + b"\n"


def _extra_cell(name: str, value: object) -> str:
    if isinstance(value, list):
        return csv_cells([text_cell("; ".join(value))]) if value else ""
    if isinstance(value, str):
        return csv_cells([text_cell(value) if name == "label" else path_cell(value)])
    return json.dumps(value)


def write_paths(stream: BinaryIO, paths: list[str], null: bool) -> None:
    """For `xargs`, so no path looks like an option or like two paths."""
    if not null and (broken := [path for path in paths if "\n" in path]):
        raise UsageError(f"{broken[0]}: has a line break in its name. Use --print0.")
    with writing("stdout"):
        for path in paths:
            safe = "./" * path.startswith("-") + (printable(path) if stream.isatty() else path)
            stream.write(os.fsencode(safe) + (b"\0" if null else b"\n"))
        stream.flush()
