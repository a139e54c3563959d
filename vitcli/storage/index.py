"""The index: one SQLite file of what models have said about pictures.

A picture is known by its digest, so a copy or a moved file needs no model. Nothing is ever out of
date: a changed picture has another digest, and another model has another key.
"""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from vitcli.errors import OutputError
from vitcli.storage.atomic import LONGEST_WAIT_S
from vitcli.storage.identity import Identity
from vitcli.storage.outputs import check_place

INDEX_VERSION = 1
APPLICATION_ID = int.from_bytes(b"vitc")
SAVE_EVERY_S = 1.0
# SQLite's default journal, unlike its write-ahead log, works on network drives and leaves one file.
SCHEMA = f"""
    PRAGMA page_size = 16384;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS files (
        path BLOB PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS outputs (
        model TEXT NOT NULL, digest TEXT NOT NULL, max_pixels INTEGER NOT NULL,
        checksum INTEGER NOT NULL, numbers BLOB NOT NULL, UNIQUE (model, digest)
    );
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {INDEX_VERSION};
    COMMIT;
"""


class Index:
    """One model's part of the file. Additions are saved about once a second, in one transaction."""

    def __init__(self, connection: sqlite3.Connection, model: str, max_pixels: int) -> None:
        self._connection, self._model = connection, model
        self._max_pixels = min(max_pixels, 2**63 - 1)
        self._new_files: list[tuple[bytes, str, str]] = []
        self._new_outputs: list[tuple[str, str, int, int, bytes]] = []
        self._saved_at = time.monotonic()

    def identities(self, places: Sequence[bytes]) -> dict[bytes, Identity]:
        """What each file was when it was last seen."""
        query = f"SELECT path, stamp, digest FROM files WHERE path IN ({_marks(places)})"
        rows = self._connection.execute(query, places).fetchall()
        return {place: Identity(stamp, digest) for place, stamp, digest in rows}

    def outputs(self, digests: Sequence[str]) -> dict[str, bytes]:
        """Without damaged rows, and those of pictures that may be over this run's pixel limit."""
        query = (
            "SELECT digest, checksum, numbers FROM outputs "
            f"WHERE model = ? AND digest IN ({_marks(digests)}) AND max_pixels <= ?"
        )
        rows = self._connection.execute(query, (self._model, *digests, self._max_pixels)).fetchall()
        return {digest: numbers for digest, check, numbers in rows if zlib.crc32(numbers) == check}

    def add_file(self, place: bytes, identity: Identity) -> None:
        self._new_files.append((place, *identity))
        self._save_if_due()

    def add_outputs(self, digest: str, numbers: bytes) -> None:
        row = self._model, digest, self._max_pixels, zlib.crc32(numbers), numbers
        self._new_outputs.append(row)
        self._save_if_due()

    def save(self) -> None:
        files, outputs = self._new_files, self._new_outputs
        self._new_files, self._new_outputs = [], []
        if files or outputs:
            with self._connection as database:
                database.executemany("REPLACE INTO files VALUES (?, ?, ?)", files)
                database.executemany("REPLACE INTO outputs VALUES (?, ?, ?, ?, ?)", outputs)
        self._saved_at = time.monotonic()

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_EVERY_S:
            self.save()


@contextmanager
def open_index(path: Path, model: str, max_pixels: int) -> Iterator[Index]:
    with _connected(path) as connection:
        index = Index(connection, model, max_pixels)
        try:
            yield index
        finally:
            index.save()


def prepare_index(path: Path) -> None:
    """Make a new index, or fail before the work if the file is something else."""
    check_place(path)
    with _connected(path):
        pass


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        connection = sqlite3.connect(
            path.absolute(), LONGEST_WAIT_S, isolation_level="IMMEDIATE", check_same_thread=False
        )
        with closing(connection):
            _check_format(connection, path)
            yield connection
    except sqlite3.Error as error:
        if (code := getattr(error, "sqlite_errorcode", 0)) == sqlite3.SQLITE_NOTADB:
            raise _foreign(path) from error
        is_damaged = code & 0xFF == sqlite3.SQLITE_CORRUPT
        way_out = "Delete it to start again" if is_damaged else "Check its rights and free space"
        raise OutputError(f"{path}: cannot be used as an index: {error}. {way_out}.") from error


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    application, version, pages = connection.execute(
        "SELECT * FROM pragma_application_id, pragma_user_version, pragma_page_count"
    ).fetchone()
    if not pages and os.path.getsize(path) != 1:  # SQLite takes a file of one byte for empty
        connection.executescript(SCHEMA)
    elif application != APPLICATION_ID:
        raise _foreign(path)
    elif version > INDEX_VERSION:
        raise OutputError(f"{path}: was written by a later vitcli. Upgrade, or name another index.")


def _foreign(path: Path) -> OutputError:
    return OutputError(f"{path}: exists and is not a vitcli index. Give --index another name.")


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))
