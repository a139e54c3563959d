"""`vitcli embed`."""

from functools import partial
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options


def embed(
    records: options.RecordOptions,
    normalize: Annotated[bool, Option("--normalize", help="Scale to unit length.")] = False,
) -> None:
    """Print each picture's embedding, which the model's head reads.

    \b
    Examples:
      vitcli embed photos -w facebook/dinov2-small -o photos.parquet
      vitcli embed photos -w google/siglip-base-patch16-224 --normalize
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.records import RecordRun
    from vitcli.cli.terminal import reporting
    from vitcli.output.records import Layout

    found = Inputs(records.inputs, records.shard)
    with reporting(records.output.quiet, bar=not found.is_one_picture) as progress:
        run = RecordRun(records, options.ClassOptions(), found, progress)
        layout = Layout("embedding", run.classifier.model.spec.embedding_width)
        results = partial(run.classifier.embed, normalize=normalize)
        code = run.write(results, layout, {"--normalize": normalize})
    raise typer.Exit(code)
