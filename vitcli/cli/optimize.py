"""`vitcli optimize`."""

from typing import Annotated

from typer import Option

from vitcli.cli import options
from vitcli.spec import DEFAULT_AGREEMENT, DEFAULT_SAMPLE, Precision

NOTICEABLE_SPEED_UP, FEWEST_FOR_TIMING = 1.1, 100


def optimize(
    inputs: options.InputOptions,
    checkpoint: options.CheckpointOptions,
    labels: options.LabelOptions,
    device: options.DeviceOptions,
    output: options.ModelOutput,
    agreement: Annotated[
        float, Option(metavar="SHARE", help="Pictures that keep their class, or mean cosine.")
    ] = DEFAULT_AGREEMENT,
    merge: Annotated[bool, Option(help="Merge tokens; --no-merge keeps to int8.")] = True,
    sample: Annotated[
        int, Option(min=1, max=20_000, metavar="N", help="Use at most this many of the pictures.")
    ] = DEFAULT_SAMPLE,
    seed: options.Seed = 0,
    format: options.SummaryFormat = options.Summary.TABLE,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Find the fastest form of a model that keeps its answers.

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
    from vitcli.output.summary import as_table

    found, exact = Inputs(inputs), options.EngineOptions(**vars(device), dtype=Precision.FLOAT32)
    with reporting(quiet) as progress:
        report = optimize(
            open_classifier(checkpoint, exact, labels),
            found.sources(),
            output,
            agreement=agreement,
            merge=merge,
            sample=sample,
            seed=seed,
            overwrite=overwrite,
            progress=progress,
        )
    print_summary(format, report, lambda: as_table({"optimization": report}))
    if report["agreement_95_interval"][0] < agreement:
        log.info("The interval reaches below the target; more pictures and --sample narrow it.")
    if report["unseen_pictures"] < FEWEST_FOR_TIMING:
        log.info(
            "The speed is that of only %d pictures. Checks are dense at first, so a long run is "
            "faster.",
            report["unseen_pictures"],
        )
    elif report["speed_up"] < NOTICEABLE_SPEED_UP:
        log.warning("This is not noticeably faster than %s on this machine.", checkpoint.weights)
    log.info("Wrote %s. %s", output, found.passed_over())
