"""Whether a file is still the same: by its stamp where that can tell, else by its content."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

# A second write within the file system's clock tick would leave the timestamps as they are.
SETTLED_AFTER_NS = 2_000_000_000


class Identity(NamedTuple):
    """Either part is empty where it is not known."""

    stamp: str = ""
    digest: str = ""


def stamp_of(status: os.stat_result) -> str:
    """Changes whenever the file is written or replaced, and sometimes when it is not."""
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.blake2b(b"%d %d %d %d" % facts, digest_size=8).hexdigest()


def settled_stamp(status: os.stat_result) -> str:
    """The stamp, or nothing while the next write might leave it unchanged."""
    return stamp_of(status) if time.time_ns() - status.st_ctime_ns > SETTLED_AFTER_NS else ""


def digest_of(content: BinaryIO) -> str:
    return hashlib.file_digest(cast(Any, content), "sha256").hexdigest()


def is_same_file(first: str | Path | int, second: str | Path) -> bool:
    try:
        return os.path.samestat(os.stat(first), os.stat(second))
    except (OSError, ValueError):
        return False
