"""`vitcli classify`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError
from vitcli.spec import DEFAULT_MAX_PIXELS, SortBy


def classify(
    context: typer.Context,
    inputs: options.Inputs,
    weights: options.Weights,
    output: options.Output = None,
    format: options.RecordFormat = None,
    top_k: Annotated[
        int | None, Option("--top-k", "-k", min=1, help="Give the K best classes, not all logits.")
    ] = None,
    labels: options.Labels = None,
    class_: options.Class = None,
    classes: options.ClassesFile = None,
    prompt: options.Prompt = None,
    reject_unknown: Annotated[
        bool, Option("--reject-unknown", help="Mark pictures far from a trained model's data.")
    ] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="File each picture under DIR/<label>/.")
    ] = None,
    sort_by: Annotated[
        SortBy | None, Option(help="Default: copy, which clones where the file system can.")
    ] = None,
    min_score: Annotated[
        float | None, Option(min=0, max=1, help="Sort pictures that score less into unsure/.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the sorting plan only.")] = False,
    resume: options.Resume = False,
    exclude: options.Exclude = None,
    null: options.Null = False,
    shard: options.Shard = None,
    ray: options.Ray = None,
    num_heads: options.NumHeads = None,
    channels: options.Channels = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.ResizeMode = None,
    resample: options.ResampleFilter = None,
    white_level: options.WhiteLevel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    batch_size: options.BatchSize = None,
    threads: options.Threads = None,
    compile: options.Compile = True,
    fast_decode: options.FastDecode = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Print raw logits or the best classes for each picture.

    Exit code 0: all done. 1: some inputs failed. 2: bad usage, weights or device, or no images.

    \b
    Examples:
      vitcli classify photos -w google/vit-base-patch16-224 --top-k 3
      vitcli classify archive -w model.safetensors -o results.csv --resume
      find . -name '*.jpg' | vitcli classify - -w model.safetensors
      vitcli classify photos -w google/siglip-base-patch16-224 \\
        --class "a receipt" --class "a dog" --sort-into sorted
    """
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.streaming import open_for_streaming, stream_records
    from vitcli.cli.terminal import log, reporting
    from vitcli.images.sources import Source
    from vitcli.output.records import Layout
    from vitcli.results import Result

    if sort_into is None and (sort_by or dry_run or min_score is not None):
        raise UsageError(
            "--sort-by, --min-score and --dry-run are for sorting. Add --sort-into DIR."
        )
    found = Inputs(context.params, [sort_into] if sort_into else [])
    with reporting(quiet, bar=not found.is_one_picture) as progress:
        classifier = open_for_streaming(context, found)
        classifier.require_head()
        sorter = None
        if sort_into is not None:
            from vitcli.output.sorting import Sorter

            sorter = Sorter(
                sort_into, classifier.labels, sort_by or SortBy.COPY, min_score, dry_run
            )
        extras = ("unknown",) * reject_unknown + ("destination",) * bool(sorter)
        layout = Layout("logits", len(classifier.labels), classifier.output_dtype, top_k, extras)
        sorting = sort_into and (os.path.abspath(sort_into), min_score, dry_run)

        def run(sources: Iterator[Source]) -> Iterator[Result]:
            results = classifier.classify(sources, reject_unknown=reject_unknown)
            return map(sorter.file, results) if sorter else results

        code = stream_records(
            context,
            found,
            classifier,
            layout,
            run,
            {"sorting": sorting},
            progress,
            None if dry_run else sort_into,
        )
        if sorter and code in (0, 1):
            verb = "Would add" if dry_run else "Added"
            log.info("%s %d to %s; %d were there.", verb, sorter.added, sort_into, sorter.present)
    raise typer.Exit(code)
