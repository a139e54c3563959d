"""The hidden file beside a results file, so that the records themselves stay plain.

Its first line holds the run's settings. Each further line is the receipt of one record.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

import msgspec

from vitcli.errors import UsageError
from vitcli.images.sources import Source, is_url
from vitcli.storage.atomic import replacing
from vitcli.storage.identity import Identity
from vitcli.storage.outputs import RunIdentity

NOTE_VERSION = 2


class Header(msgspec.Struct, omit_defaults=True):
    version: int
    settings: RunIdentity
    first_record: str = ""
    """Version 1 has no receipts, only this digest."""


class Receipt(NamedTuple):
    record: str
    """The start of the SHA-256 of the record's bytes."""
    folder: str
    """Where a relative path starts, seen from the results file and percent-encoded."""
    stamp: str
    digest: str

    @classmethod
    def parse(cls, line: bytes) -> "Receipt":
        return cls(*line.decode()[:-1].split(" "))

    def line(self) -> bytes:
        return " ".join(self).encode() + b"\n"

    @property
    def identity(self) -> Identity:
        return Identity(self.stamp, self.digest)


def record_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class RunNote:
    """The caller holds the results file's lock."""

    def __init__(self, output: Path, settings: RunIdentity) -> None:
        self.output, self.settings = output, settings
        self.path = output.with_name(f".{output.name}.vitcli")
        self.home = os.path.realpath(output.parent)
        here = os.getcwd()
        with suppress(ValueError):  # Windows has no way from one drive to another
            here = os.path.relpath(here, self.home)
        self._here = quote(os.fsencode(here))
        self._file: BinaryIO | None = None

    def header(self) -> Header | None:
        try:
            with self.path.open("rb") as file:
                header = msgspec.json.decode(file.readline(), type=Header)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        if header.version > NOTE_VERSION:
            raise UsageError(f"{self.output}: was written by a later vitcli. Upgrade to resume it.")
        return header

    def lines(self) -> Iterator[bytes]:
        """The receipts, without one that was cut off."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in islice(file, 1, None):
                if line.endswith(b"\n") and line.isascii() and line.count(b" ") == 3:
                    yield line

    def receipt(self, content: bytes, source: Source) -> Receipt:
        is_relative = not (os.path.isabs(source.path) or is_url(source.path))
        return Receipt(record_digest(content), self._here if is_relative else "", *source.identity)

    def rewrite(self, lines: Iterable[bytes]) -> None:
        self.close()
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            file.write(msgspec.json.encode(Header(NOTE_VERSION, self.settings)) + b"\n")
            file.writelines(lines)

    def add(self, receipt: Receipt) -> None:
        self._file = self._file or self.path.open("ab", buffering=0)
        self._file.write(receipt.line())

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
