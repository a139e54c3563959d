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
from vitcli.images.formats import is_raw
from vitcli.images.sources import is_url, open_bytes
from vitcli.output.partners import Partners
from vitcli.output.text import UNPRINTABLE
from vitcli.results import Result
from vitcli.spec import SortBy
from vitcli.storage.atomic import locked, replacing, writing
from vitcli.storage.identity import is_same_file

UNSURE = "unsure"
MAX_NAME_BYTES = 200
FOLDERS_IN_SUMMARY = 10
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
    dry_run: bool = False

    def __post_init__(self) -> None:
        self.class_folders = folder_names(self.labels)
        self.added = self.present = 0
        self._owners: dict[int, int] = {}  # so that twins with one name both arrive
        self._partners, self._counts = Partners(), Counter[str]()

    def file(self, result: Result) -> Result:
        """File the picture under each label, and return its result with `destination` set."""
        if result.error is not None:
            return result
        path = result.source.path
        if result.source.row is not None or not (is_url(path) or os.path.isfile(path)):
            return Result(result.source, error="is not a file, so it cannot be sorted. Save it.")
        names = [self.class_folders[chosen.index] for chosen in result.chosen] or [UNSURE]
        try:
            for name in reversed(names):  # the best last: a resumed run looks for that copy
                with writing(self.folder / name):
                    result.destination = str(self._place(path, self.folder / name))
        except ImageError as error:
            return Result(result.source, error=str(error))
        self._counts.update(names)
        return result

    def summary(self) -> str:
        largest = self._counts.most_common(FOLDERS_IN_SUMMARY)
        counts = ", ".join(f"{name} {count}" for name, count in largest) or "none"
        return f"By folder: {counts}{', ...' * (len(self._counts) > len(largest))}."

    def _place(self, path: str, folder: Path) -> Path:
        origin = path if is_url(path) else os.path.abspath(path)
        pictures, sidecars, shot = [origin], [], [origin]
        if not is_url(origin):
            pictures += self._partners.raw_files(origin)
            sidecars = [
                s for p in pictures for s in self._partners.sidecars(p) if os.path.isfile(s)
            ]
            # The files of a raw shot take one name together, whichever of them comes first.
            if any(map(is_raw, pictures)):
                shot = self._partners.shot(origin)
        if not self.dry_run:
            folder.mkdir(parents=True, exist_ok=True)
        stem, owner = os.path.splitext(shot[0])[0], hash(shot[0])
        for first in candidate_paths(shot[0], folder / os.path.basename(shot[0])):
            slot = hash(str(first).casefold())
            if self._owners.get(slot, owner) != owner:
                continue
            new_stem = first.name.removesuffix(shot[0][len(stem) :])
            targets = {f: folder / (new_stem + f[len(stem) :]) for f in (*shot, *sidecars)}
            targets[shot[0]] = first
            # Parallel runs, such as shards, take turns at each name.
            with nullcontext() if self.dry_run else locked(first, wait=True):
                taken = {file for file, target in targets.items() if os.path.lexists(target)}
                # Beside its own picture, a sidecar that differs has been edited since.
                if all(_holds(targets[file], file) for file in (taken & {*shot}) or taken):
                    self._fill({f: targets[f] for f in (*pictures, *sidecars) if f not in taken})
                    self.added += origin not in taken
                    self.present += origin in taken
                    self._owners[slot] = owner
                    return targets[origin]
        raise AssertionError("the candidates never end")

    def _fill(self, targets: dict[str, Path]) -> None:
        if not self.dry_run:
            for origin, target in targets.items():
                self._create(origin, target)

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
