"""Continuing a results file: what it already holds, and whether the same model wrote it."""

import csv
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from vitcli.errors import UsageError
from vitcli.files import atomic_path
from vitcli.images.sources import PAUSE, Source
from vitcli.spec import Format

NOTE_VERSION = 1


class _Note(msgspec.Struct):
    version: int
    settings: dict[str, str]
    first_record: str
    """Ties the note to the file, which another program may have replaced since."""


class RunNote:
    """A hidden file beside the output, so that the records themselves stay plain."""

    def __init__(self, output: Path, settings: dict[str, str]) -> None:
        self.output, self.settings = output, settings
        self.path = output.with_name(f".{output.name}.vitcli")
        self._file = self.path.open("ab+", buffering=0)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise UsageError(
                    f"{output}: another run is writing it. Wait, or change -o."
                ) from None
            except OSError:
                pass  # some network file systems have no locks

    def save(self, first_record: bytes) -> None:
        self._file.truncate(0)
        self._file.write(
            msgspec.json.encode(_Note(NOTE_VERSION, self.settings, _digest(first_record)))
        )
        os.fsync(self._file.fileno())

    def check(self, first_record: bytes) -> None:
        self._file.seek(0)
        try:
            note = msgspec.json.decode(self._file.read(), type=_Note)
        except msgspec.DecodeError:
            note = None
        if note is None or note.first_record != _digest(first_record):
            raise UsageError(
                f"{self.output}: cannot be resumed, because {self.path.name} beside it is missing "
                "or describes another file. Write to a new file."
            )
        if changed := [
            key for key, value in note.settings.items() if self.settings.get(key) != value
        ]:
            raise UsageError(
                f"{self.output}: was written with another {' and '.join(changed)}. "
                "Repeat the first command, or write to a new file."
            )

    def close(self) -> None:
        if not os.fstat(self._file.fileno()).st_size:
            self.path.unlink(missing_ok=True)
        self._file.close()


class Finished:
    """The inputs that a results file has answered."""

    def __init__(self, output: Path, format: Format, note: RunNote) -> None:
        self.output, self.format = output, format
        self.skipped = 0
        self._keys: set[bytes] = set()
        self._whole_bytes, self._has_failures = 0, False
        with output.open("rb") as file:
            for content, path, has_failed in self._records(file):
                self._whole_bytes += len(content)
                self._has_failures |= has_failed
                if path is not None and not has_failed:
                    if not self._keys:
                        note.check(content)
                    self._keys.add(_key(path))

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, source: Source) -> bool:
        return source is not PAUSE and _key(source.name) in self._keys

    def remaining(self, sources: Iterable[Source]) -> Iterator[Source]:
        for source in sources:
            if source in self:
                self.skipped += 1
            else:
                yield source

    def tidy(self) -> None:
        """Drop a cut-off last record, and the failed ones, which are about to be tried again."""
        if not self._has_failures:
            os.truncate(self.output, self._whole_bytes)
            return
        with atomic_path(self.output.resolve()) as scratch:
            with self.output.open("rb") as old, scratch.open("wb") as new:
                new.writelines(content for content, _, failed in self._records(old) if not failed)
            shutil.copymode(self.output, scratch)

    def _records(self, file: BinaryIO) -> Iterator[tuple[bytes, str | None, bool]]:
        """Each whole record's bytes, its path (None for a header) and whether it failed."""
        is_csv = self.format == Format.CSV
        start, first_bytes = b"path," if is_csv else b'{"path"', file.read(7)
        if not (first_bytes.startswith(start) or start.startswith(first_bytes)):
            raise UsageError(f"{self.output}: is not vitcli's {self.format}. Write to a new file.")
        file.seek(0)
        lines: list[bytes] = []
        quotes = 0
        for number, line in enumerate(file, 1):
            lines.append(line)
            quotes += line.count(b'"') if is_csv else 0
            if quotes % 2 or not line.endswith(b"\n"):  # a name may hold line breaks
                continue
            content, lines = b"".join(lines), []
            try:
                path, has_failed = _parse_csv(content) if is_csv else _parse_json(content)
            except (ValueError, LookupError, TypeError, csv.Error) as error:
                raise UsageError(
                    f"{self.output}: line {number} is not a record. Remove it, or change -o."
                ) from error
            is_header = is_csv and number == 1
            yield content, None if is_header else path, has_failed and not is_header


def _parse_json(content: bytes) -> tuple[str, bool]:
    # Numbers are not converted, which would take most of the time.
    record = json.loads(content, parse_float=len)
    return os.fspath(record["path"]), "error" in record


def _parse_csv(content: bytes) -> tuple[str, bool]:
    path, *_, error = next(csv.reader([content.decode(errors="surrogateescape")]))
    return path, bool(error)


def _key(path: str) -> bytes:
    return hashlib.blake2b(os.fsencode(os.path.abspath(path)), digest_size=15).digest()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
