"""`vitcli search`."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError


@dataclass(frozen=True)
class QueryOptions:
    section = "Query"

    text: Annotated[
        str | None, Option(metavar="WORDS", help="What to find, for CLIP or SigLIP.")
    ] = None
    like: Annotated[
        str | None, Option(metavar="PICTURE", help="Find pictures like this one, with any model.")
    ] = None
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help=options.PROMPT_HELP)] = None
    top_k: Annotated[int, Option("--top-k", "-k", min=1, metavar="K", help="How many to give.")] = (
        10
    )

    def __post_init__(self) -> None:
        if (self.text is None) == (self.like is None):
            raise UsageError("Give either --text WORDS or --like PICTURE.")
        if self.prompt and self.text is None:
            raise UsageError("--prompt goes around --text. Drop it with --like.")


@dataclass(frozen=True)
class FoundOptions:
    section = "Output"

    output: options.RecordsOutput = None
    format: options.RecordsFormat = None
    paths: Annotated[bool, Option("--paths", help="Print bare paths, one a line.")] = False
    print0: Annotated[bool, Option("--print0", help="The same, ended by NUL for xargs -0.")] = False
    report: options.Report = None
    overwrite: options.Overwrite = False
    quiet: options.Quiet = False

    def __post_init__(self) -> None:
        if (self.paths or self.print0) and (self.format or self.output):
            raise UsageError("--paths and --print0 print to stdout. Drop --format and -o.")


def search(
    inputs: options.InputOptions,
    checkpoint: options.CheckpointOptions,
    query: QueryOptions,
    output: FoundOptions,
    engine: options.EngineOptions,
) -> None:
    """Print the pictures most like a text or another picture.

    The best come first, by cosine similarity. Exit code 1: some inputs could not be read.

    \b
    Examples:
      vitcli search photos -w google/siglip-base-patch16-224 --index photos.db \\
        --text "a red bicycle" --report found.html
      vitcli search photos -w facebook/dinov2-small --like cat.jpg --print0 | xargs -0 ls -l
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.models import describe_checks, named_files, open_classifier
    from vitcli.cli.records import STDIN
    from vitcli.cli.streaming import PIPE_CLOSED, Tally
    from vitcli.cli.terminal import data_stream, reporting
    from vitcli.output.destination import Destination, open_file
    from vitcli.output.formats import choose_format, write_paths
    from vitcli.output.records import FOUND
    from vitcli.search import search

    found, classes = Inputs(inputs), options.ClassOptions()
    path = None if output.output == Path("-") else output.output
    format = choose_format(output.format, path, sys.stdout.isatty())
    with reporting(output.quiet) as progress, ExitStack() as claims:
        classifier, stdout = open_classifier(checkpoint, engine, classes), data_stream(progress)
        read: list[str | Path | int] = [
            *found.names,
            query.like or "",
            *named_files(classifier, classes),
            STDIN,
        ]
        if output.report:
            from vitcli.output.pages import claim_page

            claims.enter_context(claim_page(output.report, output.overwrite, read, path))
        destination = Destination(stdout, format, FOUND)
        if path:
            file = open_file(path, format, FOUND, None, read, output.overwrite)
            destination = claims.enter_context(file)
        claims.callback(destination.close)

        sources, tally = found.sources(), Tally()
        progress.start("Pictures")
        found.count_in_background(progress, lambda _: True)
        best = search(
            classifier,
            sources,
            text=query.text,
            like=query.like,
            prompts=query.prompt,
            k=query.top_k,
            progress=progress,
            on_failure=lambda source, error: tally.fail(source.name, error),
        )
        if output.report:
            from vitcli.output.gallery import write_found

            title = query.text or f"Pictures like {query.like}"
            write_found(
                output.report, title, best, tally.failed, classifier.model.loader.max_pixels
            )
        try:
            if output.paths or output.print0:
                write_paths(stdout, [result.path for result in best], output.print0)
            else:
                for result in best:
                    destination.write(result)
                destination.complete()
        except BrokenPipeError:
            raise typer.Exit(PIPE_CLOSED) from None
        tally.summarise(f"{len(best)} found", describe_checks(classifier) + found.passed_over())
    raise typer.Exit(1 if tally.failed else 0)
