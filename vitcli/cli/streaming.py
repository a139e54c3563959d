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


def stream(
    inputs: Inputs, run: Run, destination: Destination, progress: Progress, classifier: Classifier
) -> int:
    is_file, finished = isinstance(destination.target, Path), destination.finished
    errors_are_seen = sys.stdout.isatty() and not is_file
    # A write to a pipe may wait for ever, so it stays open to signals.
    whole = uninterrupted if is_file else nullcontext
    sources, started = inputs.sources(), time.monotonic()
    done = failed = 0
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
                    failed += result.error is not None
                    if result.error and failed <= FAILURES_SHOWN and not errors_are_seen:
                        log.warning("%s: %s", result.path, result.error)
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
    summary = f"{done - failed} done, {failed} failed in {time.monotonic() - started:.1f} s."
    if destination.finished:
        summary += f" {destination.finished.skipped} were already in {destination.name}."
    summary += describe_checks(classifier)
    log.log(logging.WARNING if failed else logging.INFO, "%s %s", summary, inputs.passed_over())
    return 1 if failed else 0
