"""A command's INPUT arguments."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from vitcli.cli.options import InputOptions
from vitcli.cli.terminal import Bar
from vitcli.errors import UsageError
from vitcli.images.discovery import Discovery, describe_passed_over, read_paths
from vitcli.images.exclusion import Listed, is_system_folder
from vitcli.images.formats import BATCH_SUFFIXES
from vitcli.images.sources import PAUSE, Source, is_url, shard_of
from vitcli.progress import Progress


class Inputs:
    """The command's inputs, which can be walked more than once unless one is stdin."""

    def __init__(
        self, options: InputOptions, shard: str | None = None, excluded: Iterable[Path] = ()
    ) -> None:
        self.names = options.inputs
        if len(self.names) > 1:  # a shell's `*` lists system folders too
            self.names = [Listed(name) if is_system_folder(name) else name for name in self.names]
        self.null, self.excluded = options.null, tuple(excluded)
        self.shard = _parse_shard(shard)
        self.globs = options.exclude or ()
        self.discovery = Discovery(self.excluded, self.globs)
        if all(
            name != "-" and not is_url(name) and not os.path.lexists(name) for name in self.names
        ):
            raise UsageError(f"{self.names[0]}: no such file or folder, so no images were found.")

    @property
    def is_one_picture(self) -> bool:
        name, *others = self.names
        is_single = name != "-" and not is_url(name) and not os.path.isdir(name)
        return is_single and not others and not name.lower().endswith(BATCH_SUFFIXES)

    def sources(self) -> Iterator[Source]:
        """Fails if there is none, though a shard may be empty."""
        found = self._at_least_one()
        # Files are checked before the model loads; a silent pipe must not hold the loading up.
        return self._own_part(found if "-" in self.names else chain([next(found)], found))

    def _at_least_one(self) -> Iterator[Source]:
        found = self._walk(self.discovery)
        first = next((source for source in found if source is not PAUSE), None)
        if first is None:
            where = ", ".join("stdin" if name == "-" else name for name in self.names[:3])
            raise UsageError(f"{where}: no images found. Check the inputs. {self.passed_over()}")
        yield first
        yield from found

    def count_in_background(self, progress: Progress, is_wanted: Callable[[Source], bool]) -> None:
        """Give the bar its total from a second walk, so that no record waits for it."""
        if isinstance(progress, Bar) and not any(
            name == "-" or is_url(name) for name in self.names
        ):
            sources = self._own_part(self._walk(Discovery(self.excluded, self.globs)))
            threading.Thread(
                target=lambda: progress.set_total(sum(map(is_wanted, sources))), daemon=True
            ).start()

    def passed_over(self) -> str:
        return describe_passed_over(self.discovery.passed_over)

    def _walk(self, discovery: Discovery) -> Iterator[Source]:
        stdin: Any = sys.stdin.buffer if "-" in self.names else None
        paths = (read_paths(stdin, self.null) if name == "-" else [name] for name in self.names)
        return discovery.sources(chain.from_iterable(paths))

    def _own_part(self, sources: Iterator[Source]) -> Iterator[Source]:
        return shard_of(sources, *self.shard) if self.shard else sources


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard {text} is not I/N with I from 1 to N. An example is 2/8.")
    return int(match[1]), int(match[2])
