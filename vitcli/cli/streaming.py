"""What `classify` and `embed` share: inputs in, records out, a summary and an exit code."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import typer

from vitcli import cache
from vitcli.classifier import Classifier
from vitcli.cli.models import named_files, open_classifier
from vitcli.cli.terminal import Bar, data_stream
from vitcli.errors import UsageError
from vitcli.images.discovery import Discovery, describe_passed_over, read_paths
from vitcli.images.formats import BATCH_SUFFIXES
from vitcli.images.sources import PAUSE, Source, is_url, shard_of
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

log = logging.getLogger(__name__)


class Inputs:
    """The command's inputs, which can be walked more than once unless one is stdin."""

    def __init__(self, options: dict[str, Any], excluded: Iterable[Path] = ()) -> None:
        self.names: list[str] = list(options["inputs"])
        self.null, self.excluded = options.get("null", False), tuple(excluded)
        self.shard = _parse_shard(options.get("shard"))
        self.discovery = Discovery(self.excluded)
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
        """Fails at once if there is none. A shard alone may be empty."""
        found = self._walk(self.discovery)
        first = next((source for source in found if source is not PAUSE), None)
        if first is None:
            where = ", ".join(self.names[:3]).replace("-", "stdin" if self.names == ["-"] else "-")
            raise UsageError(
                f"{where}: no images found. {self.passed_over() or 'Check the inputs.'}"
            )
        return self._own_part(chain([first], found))

    def count_in_background(self, progress: Progress, is_wanted: Callable[[Source], bool]) -> None:
        """Give the bar its total from a second walk, so that no record waits for it."""
        if isinstance(progress, Bar) and not any(
            name == "-" or is_url(name) for name in self.names
        ):
            sources = self._own_part(self._walk(Discovery(self.excluded)))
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
    options = context.params
    output = Path(options["output"]) if options["output"] not in (None, "-") else None
    format = choose_format(
        options["format"] and Format(options["format"]), output, sys.stdout.isatty()
    )
    identity = {}
    if output is not None:
        check_output_path(output, [*inputs.names, *named_files(context, classifier), STDIN])
        shown_labels = classifier.labels if layout.top_k or "destination" in layout.extras else ()
        identity = {
            "model or preprocessing": classifier.fingerprint,
            "format or set of fields": cache.key_of(format, layout),
            "list of labels": cache.key_of(shown_labels),
            **{name: str(value) for name, value in settings.items()},
        }
    destination = Destination(
        output or data_stream(progress), format, layout, identity, options["resume"]
    )
    sources = inputs.sources()
    done = failed = 0
    started = time.monotonic()
    try:
        with destination:
            results = run(destination.remaining(sources))
            progress.start("Pictures")
            inputs.count_in_background(progress, lambda s: s not in (destination.finished or ()))
            for result in results:
                destination.write(result)
                progress.advance()
                done += 1
                failed += result.error is not None
                if (
                    result.error
                    and failed <= FAILURES_SHOWN
                    and (output or not sys.stdout.isatty())
                ):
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
    notes = [f"{done - failed} done, {failed} failed in {time.monotonic() - started:.1f} s."]
    if destination.finished:
        notes.append(f"{destination.finished.skipped} were already in {output}.")
    log.log(
        logging.WARNING if failed else logging.INFO,
        " ".join([*notes, inputs.passed_over()]).strip(),
    )
    return 1 if failed else 0


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard {text} is not I/N with I from 1 to N. An example is 2/8.")
    return int(match[1]), int(match[2])
