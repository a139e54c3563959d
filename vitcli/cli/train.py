"""`vitcli train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError


@dataclass(frozen=True)
class ScratchOptions:
    section = "From scratch"

    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Train a five-tensor model without a backbone.")
    ] = False
    patch: Annotated[int | None, Option(min=1, metavar="N", help="A patch's side.")] = None
    width: Annotated[int | None, Option(min=1, metavar="N", help="Features of a token.")] = None
    depth: Annotated[int | None, Option(min=1, metavar="N", help="Blocks.")] = None


@dataclass(frozen=True)
class RecipeOptions:
    """The fields of `Recipe`, which refuses any other."""

    section = "Recipe"

    unfreeze: Annotated[
        str, Option(metavar="N|all", help="Fine-tune the last N blocks, or the whole model.")
    ] = "0"
    val_fraction: Annotated[float, Option(help="Share of each class held out.")] = 0.2
    epochs: Annotated[int | None, Option(min=1, metavar="N", help="The most passes.")] = None
    batch_size: options.BatchSize = None
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", help="Adam's peak rate.")
    ] = None
    weight_decay: Annotated[
        float | None, Option(help="Default for a head: chosen on the validation data.")
    ] = None
    l1: Annotated[float, Option(help="L1 penalty on the weights.")] = 0.0
    clip: Annotated[float, Option(help="The largest gradient norm; 0 for no clipping.")] = 1.0
    balance: Annotated[bool, Option(help="Give every class the same weight in the loss.")] = True
    patience: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after N epochs without a better loss.")
    ] = None
    augment: Annotated[
        str, Option(metavar="KINDS", help="Some of these and flip, with commas, or none.")
    ] = "rotate,crop,brightness"
    views: Annotated[
        int, Option(min=0, max=100, metavar="N", help="Augmented copies of a picture for a head.")
    ] = 0
    seed: options.Seed = 0


def train(
    data: options.DataOptions,
    output: options.ModelOutput,
    recipe: RecipeOptions,
    scratch: ScratchOptions,
    overrides: options.OverrideOptions,
    engine: options.ArithmeticOptions,
    weights: Annotated[
        str | None, Option("--weights", "-w", metavar="BACKBONE", help=options.WEIGHTS_HELP)
    ] = None,
    val: Annotated[
        Path | None, Option(metavar="DATA", help="Validate on these instead of a split of DATA.")
    ] = None,
    multi_label: Annotated[
        bool | None,
        Option(help="A picture may have several labels, or none. Default: refuse such data."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint.")] = False,
    format: options.SummaryFormat = options.Summary.TABLE,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a classifier on labelled pictures.

    The default is a new head on a frozen backbone.

    \b
    Examples:
      vitcli train fruit -w facebook/dinov2-small -o fruit.safetensors
      vitcli train labels.csv -w facebook/dinov2-small -o m.safetensors --unfreeze 2
      vitcli train tags.csv -w facebook/dinov2-small -o m.safetensors --multi-label
      vitcli train digits --from-scratch --size 8 --patch 2 --channels 1 -o d.safetensors
    """
    if scratch.from_scratch == (weights is not None):
        raise UsageError(
            "Give either -w BACKBONE, such as facebook/dinov2-small, or --from-scratch."
        )
    if scratch.from_scratch and (overrides.base or overrides.scoring or engine.index):
        raise UsageError(
            "--base, --scoring and --index need a backbone. Drop them or --from-scratch."
        )
    if weights and (scratch.patch or scratch.width or scratch.depth):
        raise UsageError("--patch, --width and --depth are a backbone's own. Add --from-scratch.")
    if recipe.unfreeze != "all" and not recipe.unfreeze.isdecimal():
        raise UsageError(f"--unfreeze is {recipe.unfreeze!r}. Give a number of blocks, or `all`.")

    from vitcli.classifier import Classifier
    from vitcli.cli.models import open_classifier
    from vitcli.cli.terminal import log, print_summary, reporting
    from vitcli.images.label_columns import Columns
    from vitcli.output.summary import as_table
    from vitcli.training import Recipe, Scratch, train

    choices: dict[str, Any] = vars(recipe) | {
        "unfreeze": "all" if recipe.unfreeze == "all" else int(recipe.unfreeze),
        "augment": tuple(k.strip() for k in recipe.augment.split(",") if k not in ("", "none")),
    }
    with reporting(quiet) as progress:
        if weights is None:
            shape: dict[str, Any] = vars(overrides) | {
                "patch": scratch.patch,
                "width": scratch.width,
                "depth": scratch.depth,
            }
            start: Classifier | Scratch = replace(
                Scratch(device=engine.device, threads=engine.threads, max_pixels=engine.max_pixels),
                **{name: value for name, value in shape.items() if value is not None},
            )
        else:
            backbone = options.CheckpointOptions(weights, overrides)
            start = open_classifier(backbone, engine, options.LabelOptions())
        try:
            report = train(
                data.data,
                start,
                output,
                Recipe(**choices),
                validation=val,
                exclude=data.exclude or (),
                columns=Columns(data.path_column, tuple(data.label_column or ())),
                multi_label=multi_label,
                exact=engine.dtype is not None,
                resume=resume,
                overwrite=overwrite,
                progress=progress,
            )
        except KeyboardInterrupt:
            log.warning("Interrupted. Run the same command with --resume to continue.")
            raise
    print_summary(format, report, lambda: as_table({"training": report}))
    log.info(
        "%s of held-out pictures %s (95%% interval: %s to %s).",
        f"{report['accuracy']:.1%}",
        "had every label right" if multi_label else "were right",
        *(f"{end:.1%}" for end in report["accuracy_interval"]),
    )
    log.info(
        "Wrote %s, with its history and suspect labels (%d) beside it.", output, report["suspects"]
    )
