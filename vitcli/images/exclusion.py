"""What is never input: the folders that systems keep for themselves, and `--exclude`."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from vitcli.errors import UsageError

# Thumbnails, bins and snapshots of Synology, QNAP, NetApp, Windows, macOS and fsck.
SYSTEM_FOLDER = re.compile(
    r"@eaDir|@tmp|@sharebin|[#@]recycle|[#@~]snapshot|@Recently-Snapshot|@__thumb|@Transcode"
    r"|\$RECYCLE\.BIN|(?-i:RECYCLE[RD])|System Volume Information|FOUND\.\d{3}"
    r"|__MACOSX|Network Trash Folder|lost\+found",
    re.IGNORECASE,
)

Globs = str | Iterable[str]


class Listed(str):
    """A path that a program has listed. Unlike one that a person names, it may lie in junk."""


def is_system_folder(path: str) -> bool:
    return SYSTEM_FOLDER.fullmatch(os.path.basename(path.rstrip("/" + os.sep))) is not None


class Exclusion:
    def __init__(self, globs: Globs = ()) -> None:
        self.globs = (globs,) if isinstance(globs, str) else tuple(globs)
        if not all(PurePath(glob).parts for glob in self.globs):
            raise UsageError("--exclude is empty. Give a name or a pattern, such as '*_small.jpg'.")

    def of_entry(self, path: str) -> str | None:
        """Why this entry of a folder is passed over, if it is."""
        if is_system_folder(path):
            return "system folder"
        return "excluded" if self._matches(path) else None

    def of_input(self, path: str) -> str | None:
        """The same for a path that was given, whose folders no walk has judged."""
        is_listed = isinstance(path, Listed)
        if is_listed and any(map(SYSTEM_FOLDER.fullmatch, path.replace(os.sep, "/").split("/"))):
            return "system folder"
        if not self.globs:
            return None
        # Nobody means a named folder to be left out for where it lies.
        folders = PurePath(path).parents[:-1] if is_listed or not os.path.isdir(path) else ()
        return "excluded" if any(map(self._matches, [path, *map(str, folders)])) else None

    def _matches(self, path: str) -> bool:
        return any(
            PurePath(path).match(glob) or PurePath(os.path.abspath(path)).match(glob)
            for glob in self.globs
        )
