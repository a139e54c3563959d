"""`vitcli train`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError
from vitcli.spec import DEFAULT_MAX_PIXELS, Precision


def train(
    context: typer.Context,
    data: options.Data,
    output: options.ModelOutput,
    weights: Annotated[
        str | None, Option("--weights", "-w", metavar="BACKBONE", help=options.WEIGHTS_HELP)
    ] = None,
    val: Annotated[
        Path | None, Option(metavar="DATA", help="Validate on these instead of a split of DATA.")
    ] = None,
    exclude: options.Exclude = None,
    val_fraction: Annotated[float, Option(help="Share of each class held out.")] = 0.2,
    unfreeze: Annotated[
        str, Option(metavar="N|all", help="Fine-tune the last N blocks, or the whole model.")
    ] = "0",
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Train a five-tensor model without a backbone.")
    ] = False,
    size: options.Size = None,
    patch: Annotated[int | None, Option(min=1, help="From scratch: a patch's side.")] = None,
    channels: options.Channels = None,
    width: Annotated[int | None, Option(min=1, help="From scratch: features of a token.")] = None,
    depth: Annotated[int | None, Option(min=1, help="From scratch: blocks.")] = None,
    num_heads: options.NumHeads = None,
    epochs: Annotated[int | None, Option(min=1, help="The most passes over the data.")] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", help="Adam's peak rate.")
    ] = None,
    weight_decay: Annotated[
        float | None, Option(help="Default for a head: chosen on the validation data.")
    ] = None,
    l1: Annotated[float, Option(help="L1 penalty on the weights.")] = 0.0,
    clip: Annotated[float, Option(help="The largest gradient norm; 0 for no clipping.")] = 1.0,
    balance: Annotated[bool, Option(help="Give every class the same weight in the loss.")] = True,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many epochs without a better loss.")
    ] = None,
    augment: Annotated[
        str, Option(help="Some of these with commas, or none.")
    ] = "flip,rotate,crop,brightness",
    views: Annotated[
        int, Option(min=0, max=100, help="Augmented copies of each picture for a new head.")
    ] = 0,
    seed: options.Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint.")] = False,
    format: options.SummaryFormat = options.Summary.TABLE,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.ResizeMode = None,
    resample: options.ResampleFilter = None,
    white_level: options.WhiteLevel = None,
    device: options.Device = "auto",
    dtype: Annotated[Precision | None, Option(help="Arithmetic of a new head's features.")] = None,
    threads: options.Threads = None,
    compile: options.Compile = True,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a classifier on labelled pictures. The default is a new head on a frozen backbone.

    \b
    Examples:
      vitcli train fruit -w facebook/dinov2-small -o fruit.safetensors
      vitcli train labels.csv -w facebook/dinov2-small -o m.safetensors --unfreeze 2
      vitcli train digits --from-scratch --size 8 --patch 2 --channels 1 -o d.safetensors
    """
    if from_scratch == (weights is not None):
        raise UsageError(
            "Give either -w BACKBONE, such as facebook/dinov2-small, or --from-scratch."
        )
    if not from_scratch and (patch or width or depth):
        raise UsageError("--patch, --width and --depth are a backbone's own. Add --from-scratch.")
    if unfreeze != "all" and not unfreeze.isdecimal():
        raise UsageError(f"--unfreeze is {unfreeze!r}. Give a number of blocks, or `all`.")

    from vitcli.cli.models import open_classifier
    from vitcli.cli.terminal import log, print_summary, reporting
    from vitcli.output.description import as_table
    from vitcli.training import Recipe, Scratch, train

    choices = options.given(context, tuple(field.name for field in fields(Recipe)))
    choices["unfreeze"] = unfreeze if unfreeze == "all" else int(unfreeze)
    choices["augment"] = tuple(
        name.strip() for name in augment.split(",") if name not in ("", "none")
    )
    shape = options.given(context, tuple(field.name for field in fields(Scratch)))
    with reporting(quiet) as progress:
        start = (
            Scratch(**{name: value for name, value in shape.items() if value is not None})
            if from_scratch
            else open_classifier(context, batch_size=None)
        )
        try:
            report = train(
                data,
                start,
                output,
                Recipe(**choices),
                validation=val,
                exclude=exclude or (),
                resume=resume,
                overwrite=overwrite,
                progress=progress,
            )
        except KeyboardInterrupt:
            log.warning("Interrupted. Run the same command with --resume to continue.")
            raise
    print_summary(format, report, lambda: as_table({"training": report}))
    log.info("Wrote %s, with its history beside it as CSV and PNG.", output)
