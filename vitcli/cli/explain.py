"""`vitcli explain`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from vitcli.cli import options


def explain(
    inputs: options.InputOptions,
    checkpoint: options.CheckpointOptions,
    classes: options.ClassOptions,
    device: options.DeviceOptions,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Folder for the PNGs.")],
    target: Annotated[
        str | None, Option(metavar="CLASS", help="A name or index to explain. Default: the best.")
    ] = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Draw a heat map of what in a picture speaks for a class.

    Prints a line for each picture with the file that was written, as JSON in a pipe.

    \b
    Examples:
      vitcli explain cat.jpg -w google/vit-base-patch16-224 -o maps
      vitcli explain photos -w fruit.safetensors -o maps --target banana
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.models import open_classifier
    from vitcli.cli.terminal import data_stream, log, reporting
    from vitcli.errors import ImageError
    from vitcli.explain import Explainer
    from vitcli.explain.heat_map import HeatMapFolder
    from vitcli.images.sources import PAUSE
    from vitcli.storage.atomic import writing

    # Earlier maps are not input, unless the user's own pictures lie in that folder.
    holds_inputs = any(
        Path(name).resolve().is_relative_to(output.resolve()) for name in inputs.inputs
    )
    found, failed = Inputs(inputs, excluded=[] if holds_inputs else [output]), 0
    line_for = _readable if sys.stdout.isatty() else json.dumps
    with reporting(quiet) as progress:
        explainer = Explainer(open_classifier(checkpoint, device, classes), target)
        folder = HeatMapFolder(output, overwrite)
        sources, stream = (s for s in found.sources() if s is not PAUSE), data_stream(progress)
        progress.start("Pictures")
        found.count_in_background(progress, lambda _: True)
        for source in sources:
            try:
                explanation = explainer.explain(source)
                record = vars(explanation.target) | {"file": str(folder.add(explanation))}
            except ImageError as error:
                record, failed = {"error": str(error)}, failed + 1
            with writing("stdout"):
                stream.write(f"{line_for({'path': source.name} | record)}\n".encode())
                stream.flush()
            progress.advance()
        log.info("%d written, %d failed. %s", folder.count, failed, found.passed_over())
    raise typer.Exit(1 if failed else 0)


def _readable(record: dict[str, Any]) -> str:
    from vitcli.output.text import printable, significant

    if "error" in record:
        return printable(f"{record['path']}: {record['error']}")
    outcome = f"{record['label']} ({significant(record['score'])}) -> {record['file']}"
    return printable(f"{record['path']}: {outcome}")
