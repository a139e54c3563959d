"""Continuing a results file: which pictures it has answered, and which records are out of date."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from urllib.parse import unquote_to_bytes

from vitcli.errors import ImageError
from vitcli.images.sources import (
    PAUSE,
    Source,
    groups_of,
    identified,
    identity_if_unchanged,
    is_url,
)
from vitcli.output.rereading import ResultsFile, Stored
from vitcli.output.run_note import Receipt, RunNote, record_digest
from vitcli.storage.atomic import replacing
from vitcli.storage.identity import Identity
from vitcli.storage.outputs import refuse_other_run

# In a stamp's place: the record has no identity, and was written before the time that follows.
BEFORE = "<"
# FAT rounds timestamps to two seconds.
CLOCK_TICK_NS = 2_000_000_000
REQUESTS_AT_ONCE = 64


class Finished:
    """Records are known by their number in the file. One is dropped only once it is replaced."""

    def __init__(self, file: ResultsFile, note: RunNote, sorted_into: Path | None) -> None:
        self.file, self.note, self.skipped = file, note, 0
        self._receipts: list[bytes] = []
        self._by_place: dict[bytes, int] = {}
        self._by_name: dict[bytes, int] = {}
        """Of records whose path, from this folder, would lead somewhere else."""
        self._unfinished: dict[str, int] = {}
        self._replaced: set[int] = set()
        self._outdated_stamps: set[str] = set()
        self._has_new_stamps = False
        self._whole_bytes = len(file.header)
        for number, (content, stored, receipt) in enumerate(self._checked_records()):
            self._whole_bytes += len(content)
            self._receipts.append(receipt.line())
            start = os.path.join(note.home, os.fsdecode(unquote_to_bytes(receipt.folder)))
            place = _place(stored.path, start)
            self._replace(place)
            if stored.has_failed or (sorted_into and not _is_filed(stored, sorted_into)):
                self._unfinished[place] = number
                continue
            self._by_place[_key(place)] = number
            if place != _place(stored.path):
                self._by_name[_key(_place(stored.path))] = number

    def __len__(self) -> int:
        return len(self._receipts)

    def may_hold(self, source: Source) -> bool:
        """A quick guess, for a progress bar."""
        return _key(_place(source.name)) in self._by_place

    def remaining(self, sources: Iterable[Source]) -> Iterator[Source]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for group in groups_of(sources, REQUESTS_AT_ONCE):
                # An object that no listing has stamped costs a request.
                asks = any(is_url(s.path) and not s.identity.stamp for s in group)
                held = pool.map(self._holds, group) if asks else map(self._holds, group)
                for source, is_held in zip(group, held, strict=True):
                    self.skipped += is_held
                    if not is_held:
                        yield source

    def prepare(self) -> None:
        """Make the file and its note ready for more records."""
        self.note.rewrite(self._receipts)
        os.truncate(self.file.path, self._whole_bytes)

    def answered(self, source: Source) -> None:
        place = _place(source.name)
        self._replace(place)
        # A folder that could not be listed, or a batch that could not be opened, now can.
        place = _place(source.path)
        while self._unfinished and place:
            self._replace(place)
            place = parent if (parent := os.path.dirname(place)) != place else ""

    def tidy(self) -> None:
        """Take out the records that later ones have replaced."""
        if self._outdated_stamps:
            stamps = (Receipt.parse(line).stamp for line in self._receipts)
            self._replaced |= {
                n for n, stamp in enumerate(stamps) if stamp in self._outdated_stamps
            }
        if self._replaced:
            with replacing(self.file.path) as scratch, scratch.open("wb") as new:
                new.writelines(chain([self.file.header], self._kept(self.file.records())))
        if self._replaced or self._has_new_stamps:
            added = islice(self.note.lines(), len(self._receipts), None)
            self.note.rewrite(self._kept(chain(self._receipts, added)))

    def _kept(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for number, line in enumerate(lines) if number not in self._replaced)

    def _replace(self, place: str) -> None:
        for number in (self._by_place.pop(_key(place), None), self._unfinished.pop(place, None)):
            if number is not None:
                self._replaced.add(number)

    def _holds(self, source: Source) -> bool:
        key = _key(_place(source.name))
        if source is PAUSE or (number := self._by_place.get(key, self._by_name.get(key))) is None:
            return False
        receipt = Receipt.parse(self._receipts[number])
        now = _unchanged(source, receipt.identity)
        if key in self._by_place:
            if now is None and source.row is not None:  # the batch may now have fewer rows
                self._outdated_stamps.add(receipt.stamp)
            elif now is not None and now != receipt.identity:
                self._receipts[number] = Receipt(receipt.record, receipt.folder, *now).line()
                self._has_new_stamps = True
        return now is not None

    def _checked_records(self) -> Iterator[tuple[bytes, Stored, Receipt]]:
        header, lines, is_checked = self.note.header(), self.note.lines(), False
        unknown = Identity(f"{BEFORE}{self.file.path.stat().st_mtime_ns}")
        for content in self.file.records():
            digest, receipt, has_passed_any = record_digest(content), None, False
            for line in lines:  # passes the receipts of records that were taken out
                if line.startswith(digest.encode()):
                    receipt = Receipt.parse(line)
                    break
                has_passed_any = True
            stored = self.file.parse(content)
            if receipt is None and has_passed_any:
                raise self.file.refusal(f"was edited, or replaced by another file: {stored.path}")
            if not (stored.has_failed or is_checked):
                if not (header and (receipt or header.first_record.startswith(digest))):
                    name = self.note.path.name
                    raise self.file.refusal(f"has no {name} beside it, or that of another file")
                refuse_other_run(self.file.path, header.settings, self.note.settings)
                is_checked = True
            # Notes of version 1 have no receipts, and a power cut may take the last ones.
            receipt = receipt or self.note.receipt(content, Source(stored.path, identity=unknown))
            yield content, stored, receipt


def _unchanged(source: Source, earlier: Identity) -> Identity | None:
    if not earlier.stamp.startswith(BEFORE):
        return identity_if_unchanged(source, earlier)
    with suppress(OSError, ImageError):
        if os.stat(source.path).st_mtime_ns > int(earlier.stamp[1:]) + CLOCK_TICK_NS:
            return None
        return identified(source).identity
    return earlier


def _is_filed(stored: Stored, folder: Path) -> bool:
    return os.path.exists(folder.joinpath(*Path(stored.destination or "").parts[-2:]))


def _place(path: str, start: str = "") -> str:
    return path if is_url(path) else os.path.abspath(os.path.join(start, path))


def _key(place: str) -> bytes:
    return hashlib.blake2b(os.fsencode(place), digest_size=15).digest()
