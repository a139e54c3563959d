"""The one rule for outputs: what exists is kept, unless the user says otherwise."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vitcli.errors import UsageError
from vitcli.storage.atomic import locked, writing
from vitcli.storage.identity import is_same_file

RunIdentity = dict[str, str]
"""A digest of each thing that shapes the work, under the words that name it to a user."""

OVERWRITE = "--overwrite to replace it"
MODEL_SUFFIXES = (".safetensors",)


@contextmanager
def claim(
    output: Path,
    overwrite: bool,
    inputs: Iterable[str | Path | int] = (),
    suffixes: tuple[str, ...] = (),
    way_out: str = OVERWRITE,
) -> Iterator[None]:
    """Fail before the work if `output` must not be written, and keep other runs from it."""
    check_place(output)
    if any(is_same_file(path, output) for path in inputs):
        raise UsageError(f"{output}: is an input of this run. Choose another name.")
    if suffixes and output.suffix.lower() not in ("", *suffixes):
        raise UsageError(f"{output}: would not hold what its name says. End it in {suffixes[0]}.")
    with writing(output):
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise UsageError(f"{output}: cannot be written. Choose another place.")
    with locked(output.resolve()):
        refuse_existing(output, overwrite, way_out)
        yield


def check_place(output: Path) -> None:
    if os.path.isdir(output) or not os.path.isdir(output.parent):
        cause = "is a folder" if os.path.isdir(output) else "lies in a folder that does not exist"
        raise UsageError(f"{output}: {cause}. Name a file in an existing folder.")
    if is_stream(output):
        raise UsageError(f"{output}: is not a regular file. Choose another name.")


def refuse_existing(output: Path, overwrite: bool, way_out: str = OVERWRITE) -> None:
    if holds_data(output) and not overwrite:
        raise UsageError(f"{output}: already exists. Add {way_out}, or choose another name.")


def refuse_other_run(path: Path, stored: RunIdentity, current: RunIdentity) -> None:
    if changed := [name for name, digest in stored.items() if current.get(name) != digest]:
        raise UsageError(
            f"{path}: was begun by a command that differs in its {' and '.join(changed)}. "
            "Repeat that command, or start again with --overwrite in place of --resume."
        )


def holds_data(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def is_stream(path: str | Path) -> bool:
    """A device or a pipe, which can be written to and holds nothing to lose."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
