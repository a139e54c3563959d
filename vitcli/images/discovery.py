"""From files, folders, URLs and path lists to a stream of sources, in a stable order."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from io import BufferedIOBase
from typing import cast

from vitcli.errors import ImageError, UsageError
from vitcli.images import remote
from vitcli.images.arrays import NotABatchError, rows_of
from vitcli.images.exclusion import Exclusion, Globs, Listed
from vitcli.images.formats import (
    BATCH_SUFFIXES,
    PICTURE_SUFFIXES,
    RAW_SUFFIXES,
    SIGNATURE_BYTES,
    format_of,
)
from vitcli.images.memory import InMemory, is_in_memory, sources_in_memory
from vitcli.images.sources import PAUSE, Source, describe, is_url
from vitcli.storage.identity import Identity

Input = str | os.PathLike[str] | Source | InMemory

MAX_PATH_BYTES = 1 << 16
# Enough for a command line, and no growing set for a list of millions.
MAX_NAMED_REMEMBERED = 10_000
# Neither hidden, nor with the name of a system folder.
PLAIN_PICTURE = re.compile(
    rf"[^.].*({'|'.join(map(re.escape, sorted(PICTURE_SUFFIXES)))})", re.IGNORECASE | re.ASCII
)


class Discovery:
    """One walk. `passed_over` counts, by reason, what folders held besides pictures."""

    def __init__(
        self, excluded: Iterable[str | os.PathLike[str]] = (), exclude: Globs = ()
    ) -> None:
        self.exclusion = Exclusion(exclude)
        self.passed_over: Counter[str] = Counter()
        self._excluded = {os.path.realpath(path) for path in excluded}
        self._visited: set[tuple[int, int]] = set()
        self._named: set[str] = set()

    def sources(self, inputs: Input | Iterable[Input]) -> Iterator[Source]:
        is_single = isinstance(inputs, str | os.PathLike | Source) or is_in_memory(inputs)
        for index, given in enumerate([inputs] if is_single else cast(Iterable[Input], inputs)):
            if isinstance(given, Source):
                yield given
            elif not isinstance(given, str | os.PathLike):
                yield from sources_in_memory(given, index)
            elif reason := self.exclusion.of_input(path := os.fsdecode(given)):
                self.passed_over[reason] += 1
            elif is_url(path := str(path)):  # no longer `Listed`, which encoders do not know
                yield from self._url(path)
            elif self._excluded and self._is_excluded(path):
                self.passed_over["in the output folder"] += 1
            elif os.path.isdir(path):
                yield from self._walk(path)
            elif not self._was_walked(path):
                if len(self._named) < MAX_NAMED_REMEMBERED:
                    self._named.add(os.path.abspath(path))
                yield from _named_file(path)

    def passes_over(self, path: str) -> bool:
        """Whether a folder's entry is left out for its name, which is then counted."""
        is_hidden = os.path.basename(path).startswith(".")
        if reason := "hidden" if is_hidden else self.exclusion.of_entry(path):
            self.passed_over[reason] += 1
        return reason is not None

    @property
    def _takes_every_picture(self) -> bool:
        return not (self._named or self.exclusion.globs)

    def _was_walked(self, path: str) -> bool:
        """Whether a folder has given this file already, as in the output of a bare `find`."""
        if not self._visited or os.path.basename(path).startswith(".") or not os.path.isfile(path):
            return False
        folder = os.stat(os.path.dirname(path) or ".")
        return (folder.st_dev, folder.st_ino) in self._visited and any(Discovery()._file(path))

    def _is_excluded(self, path: str) -> bool:
        # A sorted picture may be a link to an original, so only its folder is resolved.
        folder = os.path.realpath(path if os.path.isdir(path) else os.path.dirname(path))
        return any(f"{folder}{os.sep}".startswith(f"{top}{os.sep}") for top in self._excluded)

    def _walk(self, top: str) -> Iterator[Source]:
        stack = [self._open_folder(top)]
        while stack:
            entry = next(stack[-1], None)
            if entry is None:
                stack.pop()
            elif isinstance(entry, Source):
                yield entry
            else:
                stack.append(self._open_folder(entry))

    def _open_folder(self, folder: str) -> Iterator[Source | str]:
        """A folder's sources and the paths of its subfolders, by name."""
        try:
            status = os.stat(folder)
            if self._excluded and self._is_excluded(folder):
                return
            if (status.st_dev, status.st_ino) in self._visited and status.st_ino:
                self.passed_over["folder already read"] += 1
                return
            self._visited.add((status.st_dev, status.st_ino))
            names, unusual = [], set()
            with os.scandir(folder) as entries:
                for entry in entries:
                    names.append(entry.name)
                    if not entry.is_file(follow_symlinks=False):
                        unusual.add(entry.name)
        except OSError as error:
            yield _unreadable_folder(folder, error)
            return
        names.sort()
        start = os.path.join(folder, "")
        for name in names:
            path = start + name
            # Nearly every entry of an archive is this, and a search of an index waits for the walk.
            if name not in unusual and PLAIN_PICTURE.fullmatch(name) and self._takes_every_picture:
                yield Source(path)
                continue
            if self.passes_over(path):
                continue
            try:
                mode = os.stat(path).st_mode if name in unusual else stat.S_IFREG
            except OSError:  # a broken link may have led to a picture or to a folder of them
                yield Source(path)
                continue
            if stat.S_ISDIR(mode):
                yield path
            elif self._named and os.path.abspath(path) in self._named:
                continue
            elif stat.S_ISREG(mode):
                yield from self._file(path)
            else:
                self.passed_over["not a regular file"] += 1

    def _file(self, path: str, stamp: str = "") -> Iterator[Source]:
        suffix = os.path.splitext(path)[1].lower()
        if suffix in RAW_SUFFIXES and not find_spec("rawpy"):
            self.passed_over["camera raw, which needs the `raw` extra"] += 1
        elif suffix == ".xmp":  # a tagged archive has as many as pictures, so none is opened
            self.passed_over["sidecar"] += 1
        elif suffix in BATCH_SUFFIXES and not is_url(path):
            try:
                yield from rows_of(path)
            except NotABatchError:
                self.passed_over["not a tensor batch"] += 1
            except ImageError as error:
                yield Source(path, error=str(error))
        elif suffix in PICTURE_SUFFIXES or suffix in RAW_SUFFIXES or _may_be_picture(path):
            yield Source(path, identity=Identity(stamp))
        else:
            self.passed_over["not a picture"] += 1

    def _url(self, url: str) -> Iterator[Source]:
        is_picture = os.path.splitext(url)[1].lower() in PICTURE_SUFFIXES
        try:
            is_folder = not is_picture and remote.is_folder(url)
        except OSError as error:
            yield _unreadable_folder(url, error)
            return
        yield from self._remote_folder(url) if is_folder else [Source(url)]

    def _remote_folder(self, url: str) -> Iterator[Source]:
        try:
            entries = remote.list_folder(url)
        except OSError as error:
            yield _unreadable_folder(url, error)
            return
        for name, is_folder, stamp in entries:
            child = f"{url.rstrip('/')}/{name}"
            if not self.passes_over(child):
                yield from self._remote_folder(child) if is_folder else self._file(child, stamp)


def describe_passed_over(counts: Counter[str]) -> str:
    reasons = ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
    return f"Passed over {counts.total()} ({reasons})." if counts else ""


def read_paths(stream: BufferedIOBase, null: bool = False) -> Iterator[str | Source]:
    """Paths as they arrive, with a pause wherever the next read might wait."""
    separator, rest, is_start = b"\0" if null else b"\n", b"", True
    while True:
        chunk = stream.read1(1 << 20)
        if is_start:
            _refuse_other_content(chunk, null)
            chunk, is_start = chunk.removeprefix(b"\xef\xbb\xbf"), False
        *lines, rest = (rest + (chunk or separator)).split(separator)
        if len(rest) > MAX_PATH_BYTES:
            raise UsageError("stdin: a path is over 64 KiB long. Check the use of --null.")
        for line in lines:
            if line.strip():
                yield Listed(os.fsdecode(line if null else line.removesuffix(b"\r")))
        if not chunk:
            return
        yield PAUSE


def _refuse_other_content(start: bytes, null: bool) -> None:
    if format_of(start[:SIGNATURE_BYTES]):
        raise UsageError("stdin: holds a picture, but `-` reads paths. Use /dev/stdin instead.")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError("stdin: is UTF-16 text. Save the list as UTF-8.")
    if not null and b"\0" in start:
        raise UsageError("stdin: holds NUL bytes. Add --null for `find -print0`, or use UTF-8.")


def _named_file(path: str) -> Iterable[Source]:
    try:
        return rows_of(path) if path.lower().endswith(BATCH_SUFFIXES) else [Source(path)]
    except ImageError as error:
        return [Source(path, error=str(error))]


def _may_be_picture(path: str) -> bool:
    try:
        if is_url(path):
            return format_of(remote.first_bytes(path)) is not None
        with open(path, "rb", buffering=0) as file:
            return format_of(file.read(SIGNATURE_BYTES)) is not None
    except OSError:
        return True  # nobody can tell, so it gets an error record


def _unreadable_folder(path: str, error: OSError) -> Source:
    return Source(
        path, error=f"cannot be listed: {describe(error)}. Check the path and its rights."
    )
