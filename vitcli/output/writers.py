"""One writer for each format. A record is flushed whole, as soon as it is known."""

import json
from typing import BinaryIO

import msgspec

from vitcli.output.records import Layout
from vitcli.output.text import csv_cells, path_cell, printable, text_cell
from vitcli.results import Result
from vitcli.spec import Format


class Writer:
    def __init__(self, stream: BinaryIO, layout: Layout, is_continued: bool = False) -> None:
        self.stream, self.layout, self.is_first = stream, layout, not is_continued

    def encode(self, result: Result) -> bytes:
        raise NotImplementedError

    def opening(self) -> bytes:
        return b""

    def write(self, result: Result) -> None:
        self.emit(self.encode(result))

    def emit(self, record: bytes) -> None:
        content = (self.opening() if self.is_first else b"") + record
        self.is_first = False
        self.stream.write(content)
        self.stream.flush()

    def close(self) -> None:
        self.stream.flush()


class JsonLinesWriter(Writer):
    def encode(self, result: Result) -> bytes:
        # msgspec is much faster on numbers; json escapes names that are not valid Unicode.
        fields = (
            b'"%b": %b'
            % (
                key.encode(),
                msgspec.json.encode(value)
                if key == self.layout.vector
                else json.dumps(value).encode(),
            )
            for key, value in self.layout.record(result).items()
        )
        return b"{%b}\n" % b", ".join(fields)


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
            else:
                cells.append(msgspec.json.encode(record[self.layout.vector])[1:-1].decode())
            for value in map(record.get, self.layout.extras):
                cells.append(
                    csv_cells([path_cell(value)]) if isinstance(value, str) else json.dumps(value)
                )
            cells.append("")
        row = ",".join(cells)
        return (printable(row) if self.on_terminal else row).encode(
            errors="surrogateescape"
        ) + b"\n"


def writer_for(format: Format) -> type[Writer]:
    if format == Format.TABLE:
        from vitcli.output.table import TableWriter

        return TableWriter
    if format == Format.PARQUET:
        from vitcli.output.parquet import ParquetWriter

        return ParquetWriter
    return {Format.JSONL: JsonLinesWriter, Format.JSON: JsonWriter, Format.CSV: CsvWriter}[format]
