"""Inputs in, records out, a summary and an exit code."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from vitcli.classifier import Classifier
from vitcli.cli.inputs import Inputs
from vitcli.cli.models import describe_checks
from vitcli.cli.signals import uninterrupted
from vitcli.cli.terminal import log
from vitcli.images.sources import Source
from vitcli.output.destination import Destination
from vitcli.progress import Progress
from vitcli.results import Result

Run = Callable[[Iterable[Source]], Iterator[Result]]

INTERRUPTED, PIPE_CLOSED = 130, 141
FAILURES_SHOWN = 10


class Tally:
    """The failures of a run, of which the first are shown, and its last line."""

    def __init__(self, shows_failures: bool = True) -> None:
        self.failed, self._shows_failures, self._started = 0, shows_failures, time.monotonic()

    def fail(self, path: str, error: str) -> None:
        self.failed += 1
        if self._shows_failures and self.failed <= FAILURES_SHOWN:
            log.warning("%s: %s", path, error)

    def summarise(self, done: str, more: str) -> None:
        level = logging.WARNING if self.failed else logging.INFO
        seconds = time.monotonic() - self._started
        log.log(level, "%s, %d failed in %.1f s. %s", done, self.failed, seconds, more)


def stream(
    inputs: Inputs, run: Run, destination: Destination, progress: Progress, classifier: Classifier
) -> int:
    is_file, finished = isinstance(destination.target, Path), destination.finished
    errors_are_seen = sys.stdout.isatty() and not is_file
    # A write to a pipe may wait for ever, so it stays open to signals.
    whole = uninterrupted if is_file else nullcontext
    sources, tally, done = inputs.sources(), Tally(not errors_are_seen), 0
    try:
        # The destination holds the real stdout. What a library prints is not data.
        with redirect_stdout(sys.stderr):
            try:
                results = run(destination.remaining(sources))
                progress.start("Pictures")
                inputs.count_in_background(
                    progress, lambda s: not (finished and finished.may_hold(s))
                )
                for result in results:
                    with whole():
                        destination.write(result)
                        done += 1
                    progress.advance()
                    if result.error is not None:
                        tally.fail(result.path, result.error)
                destination.complete()
            finally:
                with whole():
                    destination.close()
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        advice = "Run the same command with --resume to continue."
        if not destination.can_resume:
            advice = "A run with -o FILE.jsonl or FILE.csv can be continued with --resume."
        if destination.keeps_old_file:
            advice = f"{destination.name} is as it was. {advice}"
        log.warning("Interrupted after %d pictures. %s", done, advice)
        return INTERRUPTED
    skipped = f"{finished.skipped} were already in {destination.name}. " if finished else ""
    tally.summarise(
        f"{done - tally.failed} done", skipped + describe_checks(classifier) + inputs.passed_over()
    )
    return 1 if tally.failed else 0
