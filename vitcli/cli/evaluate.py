"""`vitcli eval`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options


def evaluate(
    data: options.DataOptions,
    checkpoint: options.CheckpointOptions,
    classes: options.ClassOptions,
    engine: options.EngineOptions,
    format: Annotated[
        options.Summary | None, Option(help="Default: table on a terminal, json in a pipe.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with the mistakes.")
    ] = None,
    skip_unknown: Annotated[
        bool, Option("--skip-unknown", help="Leave out classes that the model does not have.")
    ] = False,
    multi_label: Annotated[
        bool | None,
        Option(help="A picture may have several labels, or none. Default: as the model says."),
    ] = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure a model on labelled pictures, and list its mistakes.

    Classes are matched by name. Exit code 1: some pictures could not be read.

    \b
    Examples:
      vitcli eval fruit/test -w fruit.safetensors --report mistakes.html
      vitcli eval imagenet/val -w google/vit-base-patch16-224 --format json
    """
    from vitcli.cli.models import describe_checks, named_files, open_classifier
    from vitcli.cli.terminal import log, print_summary, reporting
    from vitcli.evaluate import evaluate
    from vitcli.evaluate.tables import as_tables
    from vitcli.images.label_columns import Columns
    from vitcli.storage.outputs import claim

    with ExitStack() as claims:
        with reporting(quiet) as progress:
            classifier = open_classifier(checkpoint, engine, classes)
            if report is not None:
                inputs = [data.data, *named_files(classifier, classes)]
                claims.enter_context(claim(report, overwrite, inputs, (".html", ".htm")))
            evaluation = evaluate(
                classifier,
                data.data,
                skip_unknown=skip_unknown,
                exclude=data.exclude or (),
                columns=Columns(data.path_column, tuple(data.label_column or ())),
                multi_label=multi_label,
                progress=progress,
            )
        default = options.Summary.TABLE if sys.stdout.isatty() else options.Summary.JSON
        print_summary(format or default, asdict(evaluation), lambda: as_tables(evaluation))
        if evaluation.trained_on and (format or default) == options.Summary.JSON:
            log.warning("%s", evaluation.remark())
        if report is not None:
            from vitcli.evaluate.report import write_report

            write_report(evaluation, report)
    if closing := describe_checks(classifier):
        log.info("%s", closing)
    raise typer.Exit(1 if evaluation.failed else 0)
