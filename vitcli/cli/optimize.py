"""`vitcli optimize`."""

from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.spec import DEFAULT_AGREEMENT, DEFAULT_MAX_PIXELS, DEFAULT_SAMPLE

NOTICEABLE_SPEED_UP = 1.1


def optimize(
    context: typer.Context,
    inputs: options.Inputs,
    weights: options.Weights,
    output: options.ModelOutput,
    agreement: Annotated[
        float,
        Option(help="Share of pictures that keep their top class; without a head, mean cosine."),
    ] = DEFAULT_AGREEMENT,
    merge: Annotated[bool, Option(help="Merge tokens; --no-merge keeps to int8.")] = True,
    sample: Annotated[
        int, Option(min=1, max=20_000, help="Use at most this many of the pictures.")
    ] = DEFAULT_SAMPLE,
    seed: options.Seed = 0,
    format: options.SummaryFormat = options.Summary.TABLE,
    labels: options.Labels = None,
    exclude: options.Exclude = None,
    null: options.Null = False,
    num_heads: options.NumHeads = None,
    channels: options.Channels = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.ResizeMode = None,
    resample: options.ResampleFilter = None,
    white_level: options.WhiteLevel = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Find the fastest form of a model that keeps its answers on your pictures.

    Half of the pictures guide the search and the other half judge the result. Exit code 1: the
    target could not be met, and nothing was written.

    \b
    Examples:
      vitcli optimize photos -w google/vit-base-patch16-224 -o fast.safetensors
      vitcli classify archive -w fast.safetensors -o results.jsonl
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.models import open_classifier
    from vitcli.cli.terminal import log, print_summary, reporting
    from vitcli.optimize import optimize
    from vitcli.output.description import as_table

    found = Inputs(context.params)
    with reporting(quiet) as progress:
        model = open_classifier(context, dtype="float32")
        settings = options.given(context, ("agreement", "merge", "sample", "seed", "overwrite"))
        report = optimize(model, found.sources(), output, progress=progress, **settings)
    print_summary(format, report, lambda: as_table({"optimization": report}))
    if report["agreement_95_interval"][0] < agreement:
        log.info("The interval reaches below the target; more pictures and --sample narrow it.")
    if report["speed_up"] < NOTICEABLE_SPEED_UP:
        log.warning("This is not noticeably faster than %s on this machine.", weights)
    log.info("Wrote %s. %s", output, found.passed_over())
