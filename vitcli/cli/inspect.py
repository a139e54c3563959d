"""`vitcli inspect`."""

from typing import Annotated

import typer

from vitcli.cli import options


def inspect(
    weights: Annotated[str, typer.Argument(metavar="WEIGHTS", help=options.WEIGHTS_HELP)],
    overrides: options.OverrideOptions,
    format: options.SummaryFormat = options.Summary.TABLE,
) -> None:
    """Show a model's architecture, labels and preprocessing.

    It also says where each value came from.

    \b
    Examples:
      vitcli inspect google/vit-base-patch16-224
      vitcli inspect model.safetensors --format json
    """
    from vitcli.cli.models import read_checkpoint
    from vitcli.cli.terminal import print_summary
    from vitcli.output.summary import as_table

    description = read_checkpoint(options.CheckpointOptions(weights, overrides)).describe()
    print_summary(format, description, lambda: as_table(description))
