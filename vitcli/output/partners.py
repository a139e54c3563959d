"""The files that belong to a picture: the raw file of the same shot, and XMP sidecars."""

import os
from collections import defaultdict
from functools import lru_cache

from vitcli.images.formats import PICTURE_SUFFIXES, RAW_SUFFIXES, is_raw

FOLDERS_REMEMBERED = 64


class Partners:
    """Lists each folder once, so it is for one run."""

    def __init__(self) -> None:
        self._shots = lru_cache(FOLDERS_REMEMBERED)(_shots)

    def shot(self, path: str) -> list[str]:
        """The pictures and raw files whose names differ from this one's only in the suffix."""
        stem = os.path.splitext(path)[0]
        suffixes = self._shots(os.path.dirname(path)).get(os.path.basename(stem), [])
        return sorted({path, *(stem + suffix for suffix in suffixes)})

    def raw_files(self, path: str) -> list[str]:
        return [other for other in self.shot(path) if is_raw(other) and other != path]

    def sidecars(self, path: str) -> list[str]:
        """`a.nef.xmp` as darktable and digiKam name it, then Lightroom's `a.xmp` if it applies.

        They need not exist. The short name is the raw file's, and else that of an only picture.
        """
        full, short = _sidecar(path), _sidecar(os.path.splitext(path)[0])
        has_short = is_raw(path) or (os.path.isfile(short) and self.shot(path) == [path])
        return [full, short] if has_short and short != full else [full]


def _sidecar(start: str) -> str:
    spellings = f"{start}.xmp", f"{start}.XMP"
    return next(filter(os.path.isfile, spellings), spellings[0])


def _shots(folder: str) -> dict[str, list[str]]:
    suffixes = defaultdict(list)
    try:
        names = os.listdir(folder or ".")
    except OSError:  # a folder may let its files be read, but not listed
        return {}
    for stem, suffix in map(os.path.splitext, names):
        is_picture = suffix.lower() in PICTURE_SUFFIXES or suffix.lower() in RAW_SUFFIXES
        if is_picture and os.path.isfile(os.path.join(folder, stem + suffix)):
            suffixes[stem].append(suffix)
    return suffixes
