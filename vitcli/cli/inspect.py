"""`vitcli inspect`."""

from typing import Annotated

import typer

from vitcli.cli import options


def inspect(
    context: typer.Context,
    weights: Annotated[str, typer.Argument(metavar="WEIGHTS", help=options.WEIGHTS_HELP)],
    format: options.SummaryFormat = options.Summary.TABLE,
    num_heads: options.NumHeads = None,
    channels: options.Channels = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.ResizeMode = None,
    resample: options.ResampleFilter = None,
    white_level: options.WhiteLevel = None,
) -> None:
    """Show a model's architecture, labels and preprocessing, and where each value came from.

    \b
    Examples:
      vitcli inspect google/vit-base-patch16-224
      vitcli inspect model.safetensors --format json
    """
    from vitcli.checkpoints import open_checkpoint
    from vitcli.cli.terminal import print_summary
    from vitcli.output.description import as_table, describe

    checkpoint = open_checkpoint(weights, **options.given(context, options.CHECKPOINT_OPTIONS))
    description = describe(checkpoint)
    print_summary(format, description, lambda: as_table(description))
