"""Reading users' text files, and making files appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vitcli.errors import OutputError, UsageError

MAX_TEXT_BYTES = 1 << 30
PARTIAL_SUFFIX = ".partial"


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path}: is over the 1 GiB limit for a text file. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path}: is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turn a failed write into an error that names its target."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise OutputError(
            f"cannot write {target}: {cause}. Free some space or choose another place."
        ) from error


@contextmanager
def atomic_path(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is complete."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            yield scratch
            with suppress(PermissionError), scratch.open("rb+") as written:
                os.fsync(written.fileno())
        if not replace:
            path.touch(exist_ok=False)  # claims the name, or raises FileExistsError
        with writing(path):
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def is_same_file(first: str | Path | int, second: str | Path) -> bool:
    try:
        return os.path.samestat(os.stat(first), os.stat(second))
    except (OSError, ValueError):
        return False
