"""From a model and pictures to one faster file, judged on pictures that the search never saw."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitcli.checkpoints.native import save_native
from vitcli.classes.criteria import Closeness, criterion_for
from vitcli.classes.scores import Classes
from vitcli.classifier import Classifier
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.network import packed
from vitcli.errors import TargetMissedError, UsageError
from vitcli.images.discovery import Discovery, Input
from vitcli.images.exclusion import Globs
from vitcli.images.sources import Source
from vitcli.optimize.calibration import Calibration
from vitcli.optimize.judging import Judge
from vitcli.optimize.sampling import draw_sample
from vitcli.optimize.schedules import FEWEST_PATCHES
from vitcli.optimize.search import Plan, Search
from vitcli.optimize.trials import Bench, has_bfloat16
from vitcli.optimize.watching import Watcher
from vitcli.progress import SILENT, Progress
from vitcli.spec import DEFAULT_AGREEMENT, DEFAULT_SAMPLE, Form, Precision, Promise, Scoring, Stage
from vitcli.storage.outputs import MODEL_SUFFIXES, claim
from vitcli.vectors import Array

FEWEST_PICTURES = 40
# Close calls are run again, so a classifier's first stage can afford more harm. The
# first of these factors that pays is taken.
NARROWING_FOR_CLASSES, NARROWING_FOR_VALUES = (8, 2), (1,)

log = logging.getLogger(__name__)


def optimize(
    classifier: Classifier,
    inputs: Input | Iterable[Input],
    output: str | os.PathLike[str],
    *,
    agreement: float = DEFAULT_AGREEMENT,
    merge: bool = True,
    sample: int = DEFAULT_SAMPLE,
    seed: int = 0,
    overwrite: bool = False,
    exclude: Globs = (),
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Write the fastest form found whose runs keep `agreement`, and return what was measured.

    Raises:
        TargetMissedError: only the exact model keeps it. Nothing is written.
    """
    model = classifier.model
    _check(classifier, agreement)
    limit_torch_threads(model.options.threads)
    with claim(Path(output), overwrite, model.checkpoint.files_and_configs, MODEL_SUFFIXES):
        found, loader = (
            Discovery(exclude=exclude).sources(inputs),
            replace(model.loader, fast_decode=True),
        )
        sources, pixels = draw_sample(found, loader, sample, seed, model.options.cores, progress)
        if len(sources) < FEWEST_PICTURES:
            raise UsageError(
                f"{len(sources)} distinct readable pictures are too few to search and then judge. "
                f"Give at least {FEWEST_PICTURES}; {DEFAULT_SAMPLE} are better."
            )
        half = len(sources) // 2
        return _optimize(
            classifier, pixels[:half], sources[half:], Path(output), agreement, merge, progress
        )


def _optimize(
    classifier: Classifier,
    seen: Array,
    unseen: list[Source],
    output: Path,
    agreement: float,
    merge: bool,
    progress: Progress,
) -> dict[str, Any]:
    model, classes = classifier.model, classifier.classes
    checkpoint, spec, judge = model.checkpoint, model.spec, Judge(model, unseen, progress)
    is_regression = bool(classes.names) and classes.scoring == Scoring.RAW
    spread = float(judge.exact.logits.std(0).mean()) if is_regression else 0.0
    promise, closeness = Promise(agreement, (1 - agreement) * spread), Closeness(1 - agreement)
    criterion = criterion_for(promise, classifier.decision()) if classes.names else closeness

    floats = {name: tensor.float() for name, tensor in packed(checkpoint.read_tensors()).items()}
    merge = merge and spec.architecture.encoder.depth > 1 and spec.num_patches > 2 * FEWEST_PATCHES
    bfloat16 = has_bfloat16(model)
    watcher = Watcher(spec, bfloat16, progress)
    calibration, bench = Calibration(floats, seen, watcher, merge), Bench(model, floats, progress)
    _, exact_seconds = bench.time(
        model.engine, seen[: 4 * model.engine.workers * model.engine.batch_size], "Timing"
    )
    search = Search(bench, calibration, seen, (criterion, closeness), exact_seconds)
    forms = [Form(), Form(convolutions=False), *[Form(bfloat16=True)] * bfloat16]
    plans = [search.unmerged(forms)]
    factors = NARROWING_FOR_VALUES if isinstance(criterion, Closeness) else NARROWING_FOR_CLASSES
    if merge and (merged := search.merged(plans[0], factors)) is not plans[0]:
        plans.insert(0, merged)

    for number, plan in enumerate(plans, 1):
        holds, report = judge.verdict(plan, criterion)
        if holds:
            report = {"source": checkpoint.public_name, **report, "search_pictures": len(seen)}
            report |= {"plans_judged": number, **_describe(plan, len(calibration.grids))}
            final = replace(
                spec,
                stages=tuple(trial.stage for trial in plan.trials),
                promise=promise,
                precision=Precision.FLOAT32,
                labels=spec.labels if classes == Classes.of(spec) else classes.names,
                history=spec.history | {"optimization": report},
            )
            save_native(output, final, floats | plan.stored, checkpoint.text)
            return report
        log.info("A plan missed: %s %.4g.", criterion.measure, report["agreement"])
    raise TargetMissedError(
        f"No faster form of {checkpoint.name} keeps {agreement:.2%} agreement. Nothing was "
        "written. Lower --agreement, or use the model as it is."
    )


def _check(classifier: Classifier, agreement: float) -> None:
    model = classifier.model
    if not 0 < agreement <= 1:
        raise UsageError(f"--agreement is {agreement}. Give a fraction such as 0.97.")
    if model.spec.stages:
        raise UsageError(f"{model.checkpoint.name}: is optimised already. Start from its source.")
    is_exact = model.options.precision == Precision.FLOAT32 and not model.loader.fast_decode
    if classifier.text_head or not is_exact:
        raise UsageError("optimize compares with exact float32 answers of the model's own head.")


def _describe(plan: Plan, layers: int) -> dict[str, Any]:
    def in_words(stage: Stage) -> str:
        kept = " ".join(map(str, stage.kept_patches))
        return (
            f"patches by block {kept}" if kept else "all patches"
        ) + ", narrowed" * stage.narrowed

    stages = [in_words(trial.stage) for trial in plan.trials]
    return {
        "int8_layers": layers - len(plan.spared),
        "float_layers": sorted(plan.spared),
        "stages": [*stages, "exact"],
    }
