"""The on-disk cache. Whatever is wrong with it costs time and never changes an answer."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

from vitcli.errors import OutputError, UsageError
from vitcli.spec import LATER_FIELDS
from vitcli.storage.atomic import WORKING_FILE, locked, replacing
from vitcli.storage.identity import digest_of, settled_stamp

DEFAULT_LIMIT_GB = 8.0
HASH_DIRECTLY_BELOW = 8 << 20
ABANDONED_AFTER_S = 3600
OWN_FILE = re.compile(r"[0-9a-f]{40}\.(entry|sum|digest|growing|growing-journal)")

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("VITCLI_CACHE_DIR") or user_cache_path("vitcli"))


def key_of(*parts: object) -> str:
    content = msgspec.to_builtins(parts)
    return hashlib.sha256(json.dumps(_without_unset(content)).encode()).hexdigest()[:40]


def _without_unset(value: object) -> object:
    if isinstance(value, dict):
        return {k: _without_unset(v) for k, v in value.items() if v or k not in LATER_FIELDS}
    return list(map(_without_unset, value)) if isinstance(value, list | tuple) else value


@cache
def code_version() -> str:
    """Changes with vitcli's source and torch's version, and does not import torch."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    if (torch := find_spec("torch")) and torch.origin:
        sources.append(Path(torch.origin).with_name("version.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, remembered for as long as its stamp stays the same."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < HASH_DIRECTLY_BELOW or not (stamp := settled_stamp(status)):
            return digest_of(file)
        memo = cache_folder() / f"{key_of(status.st_dev, stamp)}.digest"
        with suppress(OSError, ValueError):
            digest, check = memo.read_text().split()
            if check == key_of(stamp, digest):
                return digest
        digest = digest_of(file)
    with suppress(OSError):
        memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        memo.write_text(f"{digest} {key_of(stamp, digest)}")
    return digest


def fetch(key: str) -> Path | None:
    """The entry's file, if it is there and is what was stored."""
    entry = cache_folder() / f"{key}.entry"
    checksum = entry.with_suffix(".sum")
    try:
        if checksum.read_text() != key_of(key, file_digest(entry)):
            return None
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        os.utime(checksum)  # marks the use; touching the entry would make it be hashed again
    return entry


def store(key: str, write: Callable[[Path], object]) -> None:
    entry = cache_folder() / f"{key}.entry"
    limit = _limit_bytes()
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(entry):
            with replacing(entry) as scratch:
                write(scratch)
                checksum = key_of(key, file_digest(scratch))
            entry.with_suffix(".sum").write_text(checksum)
        _evict(entry.parent, limit)
    except (OSError, OutputError) as error:
        log.info("The cache was not updated, so the next run repeats this work: %s", error)


@contextmanager
def growing_entry(key: str) -> Iterator[Path]:
    """The place of a file that checks its own content. If it cannot be used, the block is left."""
    entry, limit = cache_folder() / f"{key}.growing", _limit_bytes()
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(entry)
    try:
        yield entry
    except OutputError as error:
        log.info("The cache was not updated, so the next run repeats this work: %s", error)
        with suppress(OSError):
            entry.unlink()
    with suppress(OSError):
        _evict(entry.parent, limit)


def _limit_bytes() -> float:
    setting = os.environ.get("VITCLI_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(setting) * 1e9
    except ValueError:
        raise UsageError(f"VITCLI_CACHE_GB is {setting!r}. Set it to a number.") from None


def _evict(folder: Path, limit: float) -> None:
    """Remove the least recently used entries beyond the limit, and what killed runs left."""
    abandoned_before = time.time() - ABANDONED_AFTER_S
    groups: dict[str, list[tuple[Path, os.stat_result]]] = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # a parallel run may be evicting too
            stat = path.stat()
            if OWN_FILE.fullmatch(path.name):
                groups.setdefault(path.stem, []).append((path, stat))
            elif WORKING_FILE.fullmatch(path.name) and stat.st_mtime < abandoned_before:
                path.unlink()
    used = 0
    for group in sorted(groups.values(), key=lambda files: -max(s.st_mtime for _, s in files)):
        size = sum(max(stat.st_size, 4096) for _, stat in group)
        if used + size <= limit:
            used += size
            continue
        for path, _ in group:
            path.unlink(missing_ok=True)
