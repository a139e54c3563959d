"""What `classify` and `embed` share: inputs in, records out, a summary and an exit code."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

import typer

from vitcli import cache
from vitcli.classifier import Classifier
from vitcli.cli.inputs import Inputs
from vitcli.cli.models import named_files, open_classifier
from vitcli.cli.terminal import data_stream, log
from vitcli.images.sources import Source
from vitcli.output.destination import (
    Destination,
    check_output_path,
    choose_format,
)
from vitcli.output.records import Layout
from vitcli.progress import Progress
from vitcli.results import Result
from vitcli.spec import Format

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
) -> int:
    """Write a record for each input, and return the exit code."""
    destination = _destination(context, inputs, classifier, layout, settings, progress)
    errors_are_seen = sys.stdout.isatty() and not isinstance(destination.target, Path)
    sources, started = inputs.sources(), time.monotonic()
    done = failed = 0
    try:
        # The destination holds the real stdout. What a library prints is not data.
        with destination, redirect_stdout(sys.stderr):
            results = run(destination.remaining(sources))
            progress.start("Pictures")
            inputs.count_in_background(progress, lambda s: s not in (destination.finished or ()))
            for result in results:
                destination.write(result)
                progress.advance()
                done += 1
                failed += result.error is not None
                if result.error and failed <= FAILURES_SHOWN and not errors_are_seen:
                    log.warning("%s: %s", result.path, result.error)
            destination.open()
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        advice = "Run the same command with --resume to continue."
        if not destination.can_resume:
            advice = "A run with -o FILE.jsonl or FILE.csv can be continued with --resume."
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
) -> Destination:
    options = context.params
    output = None if str(options["output"] or "-") == "-" else Path(options["output"])
    asked = options["format"] and Format(options["format"])
    format = choose_format(asked, output, sys.stdout.isatty())
    if output is None:
        return Destination(data_stream(progress), format, layout, {}, options["resume"])
    check_output_path(output, [*inputs.names, *named_files(context, classifier), STDIN])
    shows_labels = layout.top_k or "destination" in layout.extras
    identity = {
        "model or preprocessing": classifier.fingerprint,
        "format or set of fields": cache.key_of(format, layout),
        "list of labels": cache.key_of(classifier.labels if shows_labels else ()),
        **{name: cache.key_of(value) for name, value in settings.items()},
    }
    return Destination(output, format, layout, identity, options["resume"])
