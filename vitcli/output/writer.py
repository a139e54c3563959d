"""What every format's writer does: a record is flushed whole, as soon as it is known."""

from __future__ import annotations

from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from vitcli.output.records import Layout
    from vitcli.results import Result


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
