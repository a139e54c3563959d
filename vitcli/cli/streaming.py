"""What `classify` and `embed` share: inputs in, records out, a summary and an exit code."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path

import typer

from vitcli.classifier import Classifier
from vitcli.cli.inputs import Inputs
from vitcli.cli.models import named_files, open_classifier
from vitcli.cli.signals import uninterrupted
from vitcli.cli.terminal import data_stream, log
from vitcli.errors import UsageError
from vitcli.images.sources import Source
from vitcli.output.destination import NOT_RESUMABLE, Destination, choose_format, open_file
from vitcli.output.records import Layout
from vitcli.progress import Progress
from vitcli.results import Result
from vitcli.spec import Format
from vitcli.storage import cache

INTERRUPTED, PIPE_CLOSED = 130, 141
FAILURES_SHOWN = 10
STDIN = 0


def open_for_streaming(context: typer.Context, inputs: Inputs) -> Classifier:
    runner = None
    if address := context.params["ray"]:
        from vitcli.distributed import RayRunner

        runner = RayRunner(address)
    return open_classifier(context, runner=runner, low_latency=inputs.is_one_picture)


def stream_records(
    context: typer.Context,
    inputs: Inputs,
    classifier: Classifier,
    layout: Layout,
    run: Callable[[Iterator[Source]], Iterator[Result]],
    settings: dict[str, object],
    progress: Progress,
    sorted_into: Path | None = None,
) -> int:
    """Write a record for each input, and return the exit code."""
    with _destination(context, inputs, classifier, layout, settings, progress, sorted_into) as to:
        classifier.loader = replace(classifier.loader, identifies=to.can_resume)
        return _stream(inputs, run, to, progress)


def _stream(
    inputs: Inputs,
    run: Callable[[Iterator[Source]], Iterator[Result]],
    destination: Destination,
    progress: Progress,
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
    log.log(logging.WARNING if failed else logging.INFO, "%s %s", summary, inputs.passed_over())
    return 1 if failed else 0


def _destination(
    context: typer.Context,
    inputs: Inputs,
    classifier: Classifier,
    layout: Layout,
    settings: dict[str, object],
    progress: Progress,
    sorted_into: Path | None,
) -> AbstractContextManager[Destination]:
    options = context.params
    output = None if str(options["output"] or "-") == "-" else Path(options["output"])
    asked = options["format"] and Format(options["format"])
    format = choose_format(asked, output, sys.stdout.isatty())
    if output is None:
        if options["resume"]:
            raise UsageError(NOT_RESUMABLE)
        return nullcontext(Destination(data_stream(progress), format, layout))
    shows_labels = layout.top_k or "destination" in layout.extras
    identity = {
        "model or preprocessing": classifier.fingerprint,
        "format or set of fields": cache.key_of(format, layout),
        "list of labels": cache.key_of(classifier.labels if shows_labels else ()),
        **{name: cache.key_of(value) for name, value in settings.items()},
    }
    return open_file(
        output,
        format,
        layout,
        identity,
        [*inputs.names, *named_files(context, classifier), STDIN],
        overwrite=options["overwrite"],
        resume=options["resume"],
        sorted_into=sorted_into,
    )
