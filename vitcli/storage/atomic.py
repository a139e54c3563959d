"""Files that have one writer at a time, and appear whole or not at all."""

import errno
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vitcli.errors import OutputError

WORKING_FILE = re.compile(r"\.vitcli-[0-9a-f]{16}\.(lock|partial)")
LONGEST_WAIT_S = 3600


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turn a failed write into an error that names its target."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL and target == "stdout":
            raise BrokenPipeError(errno.EPIPE, "the reader has gone") from error
        cause = error.strerror or error
        raise OutputError(
            f"cannot write {target}: {cause}. Free some space or choose another place."
        ) from error


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Be the only run that writes `path`. What a killed writer of it left is removed."""
    import portalocker

    lock = portalocker.TemporaryFileLock(
        _working_file(path, "lock"), LONGEST_WAIT_S if wait else 0, 0.005, fail_when_locked=False
    )
    with ExitStack() as held:
        with writing(path):
            try:
                held.enter_context(lock)
            except portalocker.AlreadyLocked:
                raise OutputError(
                    f"{path}: another run is writing it. Wait, or choose another name."
                ) from None
            except portalocker.LockException:  # some network file systems have no locks
                Path(lock.filename).unlink(missing_ok=True)
            _working_file(path, "partial").unlink(missing_ok=True)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is complete. The caller holds the lock."""
    final = Path(os.path.realpath(path))  # a link is written through
    scratch = _working_file(final, "partial")
    try:
        with writing(path):
            yield scratch
            with suppress(PermissionError), scratch.open("rb+") as written:
                os.fsync(written.fileno())
            with suppress(OSError):  # a private file stays private
                shutil.copymode(final, scratch)
            scratch.replace(final)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _working_file(path: Path, kind: str) -> Path:
    """Short, whatever the length of `path`."""
    tag = hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:16]
    return path.absolute().with_name(f".vitcli-{tag}.{kind}")
