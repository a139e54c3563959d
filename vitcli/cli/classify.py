"""`vitcli classify`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError
from vitcli.spec import SortBy


@dataclass(frozen=True)
class SortOptions:
    section = "Sorting"

    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="File each picture under DIR/<label>/.")
    ] = None
    sort_by: Annotated[
        SortBy | None, Option(help="Default: copy, which clones where the file system can.")
    ] = None
    min_score: Annotated[
        float | None, Option(min=0, max=1, metavar="S", help="Sort lower scores into unsure/.")
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Show the sorting plan only.")] = False

    def __post_init__(self) -> None:
        if not self.sort_into and (self.sort_by or self.dry_run or self.min_score is not None):
            raise UsageError(
                "--sort-by, --min-score and --dry-run are for sorting. Add --sort-into DIR."
            )


def classify(
    records: options.RecordOptions,
    classes: options.ClassOptions,
    sorting: SortOptions,
    top_k: Annotated[
        int | None,
        Option(
            "--top-k", "-k", min=1, metavar="K", help="Give the K best classes, not all logits."
        ),
    ] = None,
    reject_unknown: Annotated[
        bool, Option("--reject-unknown", help="Mark pictures far from a trained model's data.")
    ] = False,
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
    from vitcli.cli.records import RecordRun
    from vitcli.cli.terminal import log, reporting
    from vitcli.images.sources import Source
    from vitcli.output.records import Layout
    from vitcli.output.sorting import Sorter
    from vitcli.results import Result

    folder, min_score, dry_run = sorting.sort_into, sorting.min_score, sorting.dry_run
    found = Inputs(records.inputs, records.shard, [folder] if folder else [])
    with reporting(records.output.quiet, bar=not found.is_one_picture) as progress:
        run = RecordRun(records, classes, found, progress)
        run.classifier.require_head()
        labels, sort_by = run.classifier.labels, sorting.sort_by or SortBy.COPY
        sorter = Sorter(folder, labels, sort_by, min_score, dry_run) if folder else None
        extras = ("unknown",) * reject_unknown + ("destination",) * bool(sorter)
        length = len(labels) if top_k else run.classifier.classes.outputs
        layout = Layout("logits", length, top_k=top_k, extras=extras)

        def results(sources: Iterable[Source]) -> Iterator[Result]:
            classified = run.classifier.classify(
                sources, reject_unknown=reject_unknown, min_score=min_score
            )
            return map(sorter.file, classified) if sorter else classified

        settings = folder and (os.path.abspath(folder), min_score, dry_run)
        code = run.write(results, layout, {"sorting": settings}, None if dry_run else folder)
        if sorter and code in (0, 1):
            verb = "Would add" if dry_run else "Added"
            log.info("%s %d to %s; %d were there.", verb, sorter.added, folder, sorter.present)
    raise typer.Exit(code)
