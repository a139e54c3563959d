"""The search: int8, then merging schedules, then stages, then a verdict on unseen pictures."""

import logging
import math
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitcli.checkpoints import Checkpoint
from vitcli.checkpoints.native import save_native
from vitcli.classifier import Classifier
from vitcli.engines import Engine, Outputs, open_engine
from vitcli.engines.engine import Array, joined, usable_cores
from vitcli.errors import TargetMissedError, UsageError
from vitcli.images.discovery import Discovery, Input
from vitcli.model.weights import Tensors
from vitcli.optimize import planning
from vitcli.optimize.calibration import calibrate
from vitcli.optimize.planning import Plan, Trial
from vitcli.optimize.sampling import draw_sample
from vitcli.optimize.schedules import FEWEST_PATCHES, SHAPES, Schedule, schedule_for
from vitcli.output.destination import check_output_path
from vitcli.progress import SILENT, Progress
from vitcli.spec import DEFAULT_AGREEMENT, DEFAULT_SAMPLE, Precision, Stage

SHAPE_PICTURES, SHAPE_COST = 64, 0.5
COSTS = (0.34, 0.42, 0.5, 0.62, 0.78)
# With merging, int8 may use this much of the allowed disagreement. Merging buys more with the rest.
INT8_SHARE = 0.5
# The search aims this many standard errors of the verdict above the target.
CAUTION = 0.6
# Shares of the allowed disagreement to plan for, one after another while the verdict is a miss.
RETREAT = (1.0, 0.7, 0.4, 0.0)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Bench:
    model: Classifier
    progress: Progress

    def run(self, engine: Engine, pixels: Array, description: str) -> tuple[Outputs, float]:
        """The outputs, and the seconds for one picture with every core busy."""
        batches = [
            pixels[at : at + engine.batch_size] for at in range(0, len(pixels), engine.batch_size)
        ]
        self.progress.start(description, len(pixels))
        with ThreadPoolExecutor(engine.threads) as pool:
            list(pool.map(engine.run, batches[:1] * engine.threads))  # first runs are slow
            parts, started = [], time.perf_counter()
            for part in pool.map(engine.run, batches):
                parts.append(part)
                self.progress.advance(len(part.logits))
        return joined(parts), (time.perf_counter() - started) / len(pixels)

    def try_stages(
        self, tensors: Tensors, stages: tuple[Stage, ...], pixels: Array, description: str
    ) -> tuple[Outputs, float]:
        self.progress.start(f"{description}: compiling")
        spec = replace(self.model.spec, stages=stages)
        candidate = Checkpoint(self.model.checkpoint.name, spec, (), lambda: tensors)
        return self.run(open_engine(candidate, self.model.options, True), pixels, description)

    def trial(self, tensors: Tensors, schedule: Schedule, pixels: Array, description: str) -> Trial:
        return Trial(schedule, *self.try_stages(tensors, (Stage(schedule),), pixels, description))


def optimize(
    model: Classifier,
    inputs: Input | Iterable[Input],
    output: str | os.PathLike[str],
    *,
    agreement: float = DEFAULT_AGREEMENT,
    merge: bool = True,
    sample: int = DEFAULT_SAMPLE,
    seed: int = 0,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Write the fastest form found that keeps `agreement`, and return what was measured.

    Raises:
        TargetMissedError: no form kept it on the unseen half. Nothing is written.
    """
    checkpoint, spec, output = model.checkpoint, model.spec, Path(output)
    _check(model, agreement, output)
    threads = model.options.threads or usable_cores()
    pictures = draw_sample(
        Discovery().sources(inputs), model.loader, sample, seed, threads, progress
    )
    by_class = spec.num_classes > 1
    # A verdict needs enough pictures to see the allowed number of disagreements.
    fewest = 2 * min(max(20, round(1.5 / max(1 - agreement, 1e-9))), 200) if by_class else 40
    if len(pictures.exact) < fewest:
        raise UsageError(
            f"{len(pictures.exact)} distinct readable pictures are too few to search and then show "
            f"{agreement:.1%} agreement. Give at least {fewest}; 1,000 are better."
        )
    bench, half = _Bench(model, progress), len(pictures.exact) // 2
    exact, exact_seconds = bench.run(model.engine(embeddings=True), pictures.exact, "Exact answers")
    exact_search, exact_unseen = (
        Outputs(*(a[part] for a in exact)) for part in (slice(half), slice(half, None))
    )
    search, unseen = pictures.fast[:half], pictures.fast[half:]
    floats = {name: tensor.float() for name, tensor in checkpoint.read_tensors().items()}
    quantised = calibrate(floats, spec, search, progress)

    allowed = 1 - agreement
    error = math.sqrt(allowed * agreement) if by_class else allowed
    budget = max(allowed - CAUTION * error / math.sqrt(len(unseen)), allowed / 3)
    merge = merge and spec.architecture.encoder.depth > 1 and spec.num_patches > 2 * FEWEST_PATCHES
    levels, verdicts, best = list(quantised.levels()), 0, 0.0
    for spared in levels:
        tensors = quantised.tensors(spared)
        trials = [bench.trial(tensors, (), search, f"int8, {len(spared)} layers spared")]
        (unmerged,) = planning.plans(trials, exact_search)
        if unmerged.loss > budget * (INT8_SHARE if merge else 1) and spared is not levels[-1]:
            continue
        if merge and unmerged.loss <= budget:
            trials += _merging_trials(bench, tensors, search, exact_search)
        for plan in _retreating(list(planning.plans(trials, exact_search)), budget, unmerged):
            outputs, seconds = bench.try_stages(tensors, plan.stages, unseen, "Unseen pictures")
            agreements = planning.agreement_by_picture(outputs, exact_unseen)
            verdicts, best = verdicts + 1, max(best, float(agreements.mean()))
            if agreements.mean() < agreement:
                log.info(
                    "A plan agreed on only %.1f%%; trying a safer one.", 100 * agreements.mean()
                )
                continue
            report = {
                "source": checkpoint.public_name,
                "speed_up": round(exact_seconds / seconds, 2),
                "pictures_per_second": round(1 / seconds, 1),
                **_accuracy(agreement, agreements, outputs, exact_unseen),
                "search_pictures": half,
                "plans_judged": verdicts,
                "int8_layers": len(quantised.layers) - len(spared),
                "float_layers": sorted(spared),
                "stages": [_describe(stage) for stage in plan.stages],
            }
            history = spec.history | {"optimization": report}
            final = replace(spec, stages=plan.stages, precision=Precision.FLOAT32, history=history)
            if model.labels != spec.class_names:
                final = replace(final, labels=model.labels)
            save_native(output, final, tensors, checkpoint.text)
            return report
        merge = False  # merging has had its chance, and trying it again takes minutes
    raise TargetMissedError(
        f"No faster form of {checkpoint.name} kept {agreement:.2%} agreement on {len(unseen)} "
        f"unseen pictures; the best kept {best:.2%}. Nothing was written. Lower --agreement, or "
        "use the model as it is."
    )


def _check(model: Classifier, agreement: float, output: Path) -> None:
    if not 0 < agreement <= 1:
        raise UsageError(f"--agreement is {agreement}. Give a fraction such as 0.97.")
    if model.spec.stages:
        raise UsageError(f"{model.checkpoint.name}: is optimised already. Start from its source.")
    if model.options.precision != Precision.FLOAT32 or model.text_head or model.loader.fast_decode:
        raise UsageError("optimize compares with exact float32 answers of the model's own head.")
    check_output_path(output, model.checkpoint.files_and_configs, is_model=True)


def _merging_trials(bench: _Bench, tensors: Tensors, pixels: Array, exact: Outputs) -> list[Trial]:
    spec, few = bench.model.spec, Outputs(*(values[:SHAPE_PICTURES] for values in exact))
    shapes = {schedule_for(shape, SHAPE_COST, spec): shape for shape in SHAPES}
    tried = (
        bench.trial(tensors, schedule, pixels[:SHAPE_PICTURES], f"Shape {number}/{len(shapes)}")
        for number, schedule in enumerate(shapes, 1)
    )
    shape = shapes[min(tried, key=lambda trial: planning.distortion(trial.outputs, few)).schedule]
    schedules = dict.fromkeys(schedule_for(shape, cost, spec) for cost in COSTS)
    return [
        bench.trial(tensors, schedule, pixels, f"Schedule {number}/{len(schedules)}")
        for number, schedule in enumerate(schedules, 1)
    ]


def _retreating(plans: list[Plan], budget: float, safest: Plan) -> list[Plan]:
    """The fastest plan within each of a series of tighter budgets."""
    chosen = (
        min((p for p in plans if p.loss <= share * budget), key=lambda p: p.cost, default=safest)
        for share in RETREAT
    )
    return list({plan.stages: plan for plan in (*chosen, safest)}.values())


def _accuracy(target: float, agreements: Array, outputs: Outputs, exact: Outputs) -> dict[str, Any]:
    by_class = planning.has_classes(exact)
    report = {
        "measure": "same top class" if by_class else "mean cosine of embeddings",
        "target": target,
        "agreement": float(agreements.mean()),
        "agreement_95_interval": [round(end, 4) for end in planning.interval(agreements, by_class)],
        "unseen_pictures": len(agreements),
    }
    if not by_class:
        report["least_cosine"] = float(agreements.min())
    if exact.logits.size:
        errors = np.abs(np.nan_to_num(outputs.logits) - exact.logits)
        report |= {"mean_logit_error": float(errors.mean()), "max_logit_error": float(errors.max())}
    return report


def _describe(stage: Stage) -> str:
    kept = (
        "patches by block " + " ".join(map(str, stage.kept_patches))
        if stage.kept_patches
        else "all patches"
    )
    return (
        f"{kept}, on to the next under margin {stage.min_margin:.2f}" if stage.min_margin else kept
    )
