"""Notes and progress on stderr."""

from __future__ import annotations

import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, cast

from vitcli.cli.options import Summary
from vitcli.output.destination import BUFFER_BYTES
from vitcli.output.text import printable
from vitcli.progress import SILENT, Progress
from vitcli.storage.atomic import writing

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.progress import Progress as RichProgress

log = logging.getLogger("vitcli")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: under a live bar, rich stands in for it.
        print(printable(record.getMessage()).rstrip(), file=sys.stderr)


class Bar(Progress):
    def __init__(self, live: RichProgress) -> None:
        self.live = live
        self.task = live.add_task("", total=None, visible=False)

    def start(self, description: str, total: int | None = None) -> None:
        self.live.remove_task(self.task)
        self.task = self.live.add_task(printable(description), total=total)

    def set_total(self, total: int) -> None:
        self.live.update(self.task, total=total)

    def advance(self, steps: int = 1) -> None:
        self.live.advance(self.task, steps)


class _AboveBar(io.RawIOBase):
    """The terminal's stdout while a bar is drawn on it."""

    def __init__(self, bar: Bar) -> None:
        self.console = bar.live.console

    def isatty(self) -> bool:
        return True

    def write(self, content: bytes) -> int:  # type: ignore[override]
        from rich.segment import Segment, Segments

        self.console.print(Segments([Segment(content.decode())]), end="", crop=False)
        return len(content)


@contextmanager
def reporting(quiet: bool, bar: bool = True) -> Iterator[Progress]:
    """Send the package's notes to stderr, and yield a bar if stderr is a terminal."""
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if quiet or not bar or not sys.stderr.isatty():
        yield SILENT
        return
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed:.1f}/s" if task.speed else "", "progress.data.speed")

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        Rate(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as live:
        yield Bar(live)


def data_stream(progress: Progress) -> BinaryIO:
    """Binary stdout, with a buffer that holds any record whole."""
    with writing("stdout"):
        sys.stdout.write("")  # a closed one is refused before any work is done
    if isinstance(progress, Bar) and sys.stdout.isatty():
        return cast(BinaryIO, _AboveBar(progress))
    try:
        return open(sys.stdout.fileno(), "wb", BUFFER_BYTES, closefd=False)
    except io.UnsupportedOperation:  # a host program has replaced stdout
        return sys.stdout.buffer


def print_summary(format: Summary, content: object, table: Callable[[], RenderableType]) -> None:
    with writing("stdout"):
        if format == Summary.JSON:
            print(json.dumps(content, indent=2, allow_nan=False), flush=True)
        else:
            from rich.console import Console

            Console(highlight=False, width=None if sys.stdout.isatty() else 120).print(
                table(), crop=False
            )
