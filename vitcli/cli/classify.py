"""`vitcli classify`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vitcli.cli import options
from vitcli.errors import UsageError
from vitcli.spec import SortBy

REJECT_HELP = (
    "Mark pictures that match no class in words, or are far from a trained model's data. "
    "Default: with classes in words, for --sort-into, --xmp and --report."
)


@dataclass(frozen=True)
class SortOptions:
    section = "Sorting and tagging"

    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="File each picture under DIR/<label>/.")
    ] = None
    sort_by: Annotated[
        SortBy | None, Option(help="Default: copy, which clones where the file system can.")
    ] = None
    xmp: Annotated[bool, Option("--xmp", help="Write labels as keywords into XMP sidecars.")] = (
        False
    )
    report: options.Report = None
    reject_unknown: Annotated[bool | None, Option(help=REJECT_HELP)] = None
    min_score: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="S",
            help="Lower scores are unsure. For classes in words it is the match; default 0.5.",
        ),
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Copy and tag nothing; show the plan.")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.sort_by and not self.sort_into:
            raise UsageError("--sort-by is for sorting. Add --sort-into DIR.")
        if self.dry_run and not (self.sort_into or self.xmp):
            raise UsageError("--dry-run is for sorting and tagging. Add --sort-into DIR or --xmp.")

    @property
    def uses_verdicts(self) -> bool:
        return bool(self.sort_into or self.xmp or self.report)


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
) -> None:
    """Print raw logits or the best classes for each picture.

    Exit code 0: all done. 1: some inputs failed. 2: bad usage, weights or device, or no images.

    \b
    Examples:
      vitcli classify photos -w google/vit-base-patch16-224 --top-k 3
      vitcli classify archive -w model.safetensors -o results.csv --resume
      find . -name '*.jpg' | vitcli classify - -w model.safetensors
      vitcli classify photos -w google/siglip-base-patch16-224 --index photos.db \\
        --class "a receipt" --class "a dog" --sort-into sorted
    """
    from vitcli.classes.background import VERSION
    from vitcli.cli.inputs import Inputs
    from vitcli.cli.records import RecordRun
    from vitcli.cli.terminal import log, reporting
    from vitcli.images.sources import Source
    from vitcli.output.records import Layout
    from vitcli.output.sorting import Sorter
    from vitcli.output.tagging import Tagger
    from vitcli.results import Result

    folder, min_score, dry_run = sorting.sort_into, sorting.min_score, sorting.dry_run
    output, report = records.output, sorting.report
    in_words, rejects = bool(classes.class_ or classes.classes), sorting.reject_unknown
    rejects = in_words and sorting.uses_verdicts if rejects is None else rejects
    if min_score is not None and not (sorting.uses_verdicts or (in_words and rejects)):
        raise UsageError(
            "--min-score would change nothing. Add --sort-into DIR, --xmp or --report."
        )
    if report and output.resume:
        raise UsageError("--report would lack what --resume skips. Use --index FILE in its place.")

    found = Inputs(records.inputs, records.shard, [folder] if folder else [])
    with reporting(output.quiet, bar=not found.is_one_picture) as progress, ExitStack() as claims:
        run = RecordRun(records, classes, found, progress)
        classifier = run.classifier
        classifier.require_head()
        tagger = Tagger(dry_run) if sorting.xmp else None
        sort_by = sorting.sort_by or SortBy.COPY
        sorter = Sorter(folder, classifier.labels, sort_by, dry_run) if folder else None
        gallery = None
        if report:
            from vitcli.output.gallery import Gallery
            from vitcli.output.pages import claim_page

            claims.enter_context(claim_page(report, output.overwrite, run.read, output.path))
            gallery = Gallery(classifier.labels)

        def results(sources: Iterable[Source]) -> Iterator[Result]:
            stream = classifier.classify(sources, reject_unknown=rejects, min_score=min_score)
            stream = map(tagger.tag, stream) if tagger else stream  # first, so copies have tags
            stream = map(sorter.file, stream) if sorter else stream
            return map(gallery.add, stream) if gallery else stream

        matches = in_words and (rejects or min_score is not None)
        wanted = {
            "unknown": rejects or matches,
            "label": matches,
            "match": matches,
            "keywords": tagger,
            "destination": sorter,
        }
        length = len(classifier.labels) if top_k else classifier.classes.outputs
        layout = Layout("logits", length, top_k=top_k, extras=tuple(filter(wanted.get, wanted)))
        settings: dict[str, object] = {
            "sorting": folder and (os.path.abspath(folder), min_score, dry_run),
            "--min-score or --dry-run": (min_score, dry_run),
            "way of matching words": matches and VERSION,
        }
        code = run.write(results, layout, settings, None if dry_run else folder)
        if code not in (0, 1):
            raise typer.Exit(code)
        if sorter:
            verb = "Would add" if dry_run else "Added"
            log.info("%s %d to %s; %d were there.", verb, sorter.added, folder, sorter.present)
            log.info("%s", sorter.summary())
        if tagger:
            verb = "Would tag" if dry_run else "Tagged"
            log.info("%s %d; %d had their keywords.", verb, tagger.changed, tagger.present)
        if report and gallery:
            title = f"{classifier.model.checkpoint.name} on {', '.join(found.names[:3])}"
            gallery.write(
                report, title + ", ..." * (len(found.names) > 3), records.engine.max_pixels
            )
            log.info("Wrote %s.", report)
    raise typer.Exit(code)
