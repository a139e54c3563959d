"""Filing pictures into one folder for each class. Nothing is moved, changed or overwritten."""

import filecmp
import hashlib
import os
import re
import shutil
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from vitcli.errors import ImageError
from vitcli.images.sources import is_url, open_bytes
from vitcli.output.text import UNPRINTABLE
from vitcli.results import Result
from vitcli.spec import SortBy
from vitcli.storage.atomic import locked, replacing, writing
from vitcli.storage.identity import is_same_file

UNSURE = "unsure"
MAX_NAME_BYTES = 200
FICLONE = 0x40049409
RESERVED = re.compile(r"unsure|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def safe_name(text: str) -> str:
    """One visible path component that every common file system accepts."""
    name = re.sub(r'[/\\:*?"<>|]', "_", UNPRINTABLE.sub("_", text))
    return _shortened(os.fsdecode(name.encode())).strip(". ") or "_"  # UTF-8 in any locale


def folder_names(labels: Sequence[str]) -> list[str]:
    """A folder for each class. Names that would meet, in any letter case, get their index."""
    names = [safe_name(label) for label in labels]
    while True:
        keys = [unicodedata.normalize("NFC", name).casefold() for name in names]
        uses = Counter(keys)
        clashing = [i for i, key in enumerate(keys) if uses[key] > 1 or RESERVED.fullmatch(key)]
        if not clashing:
            return names
        for index in clashing:
            names[index] = f"{names[index].replace('.', '_')} ({index})"


@dataclass
class Sorter:
    folder: Path
    labels: Sequence[str]
    sort_by: SortBy = SortBy.COPY
    min_score: float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        self.class_folders = folder_names(self.labels)
        self.added = self.present = 0
        self._owners: dict[int, int] = {}  # so that twins with one name both arrive

    def file(self, result: Result) -> Result:
        """Put the picture in its place, and return its result with `destination` set."""
        if result.error is not None:
            return result
        path = result.source.path
        if result.source.row is not None or not (is_url(path) or os.path.isfile(path)):
            return Result(result.source, error="is not a file, so it cannot be sorted. Save it.")
        (best,) = result.top(1)
        is_unsure = result.unknown or (self.min_score is not None and best.score < self.min_score)
        folder = self.folder / (UNSURE if is_unsure else self.class_folders[best.index])
        try:
            with writing(folder):
                result.destination = str(self._place(path, folder))
            return result
        except ImageError as error:
            return Result(result.source, error=str(error))

    def _place(self, path: str, folder: Path) -> Path:
        origin = path if is_url(path) else os.path.abspath(path)
        if not self.dry_run:
            folder.mkdir(parents=True, exist_ok=True)
        for target in candidate_paths(origin, folder / os.path.basename(origin)):
            slot = hash(str(target).casefold())
            if self._owners.get(slot, hash(origin)) != hash(origin):
                continue
            # Parallel runs, such as shards, take turns at each name.
            with nullcontext() if self.dry_run else locked(target, wait=True):
                if not os.path.lexists(target):
                    if not self.dry_run:
                        self._create(origin, target)
                    self.added += 1
                elif _holds(target, origin):
                    self.present += 1
                else:
                    continue
            self._owners[slot] = hash(origin)
            return target
        raise AssertionError("the candidates never end")

    def _create(self, origin: str, target: Path) -> None:
        if self.sort_by == SortBy.SYMLINK and not is_url(origin):
            os.symlink(origin, target)
            return
        if self.sort_by == SortBy.LINK and not is_url(origin):
            with suppress(OSError):  # another file system, or one without hard links
                os.link(os.path.realpath(origin), target)
                return
        with replacing(target) as scratch:
            if not _clone(origin, scratch):
                with open_bytes(origin) as original, scratch.open("wb") as copy:
                    shutil.copyfileobj(original, copy)
            if not is_url(origin):
                shutil.copystat(origin, scratch)


def _clone(origin: str, target: Path) -> bool:
    """Make a copy that shares its blocks until either file is edited, as Btrfs and XFS can."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), open(origin, "rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, FICLONE, original.fileno())
            return True
    return False


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > MAX_NAME_BYTES:
        name = name[: min(len(name) - 1, MAX_NAME_BYTES)]
    return name


def candidate_paths(origin: str, wanted: Path) -> Iterator[Path]:
    """The wanted path, then others that depend on `origin` and so are the same next time."""
    yield wanted
    for attempt in count():
        tag = hashlib.sha256(os.fsencode(f"{origin}\0{attempt}")).hexdigest()[:8]
        yield wanted.with_name(f"{_shortened(wanted.stem)}-{tag}{wanted.suffix[:10]}")


def _holds(target: Path, origin: str) -> bool:
    if not target.is_file():
        return False
    if is_url(origin):
        return open_bytes(origin).read() == target.read_bytes()
    return is_same_file(origin, target) or (
        not target.is_symlink() and filecmp.cmp(origin, target, shallow=False)
    )
