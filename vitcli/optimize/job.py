"""From a model and pictures to one faster file, judged on pictures that the search never saw."""

import logging
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitcli.checkpoints.native import save_native
from vitcli.classes.scores import Classes
from vitcli.classifier import Classifier
from vitcli.engines import Outputs
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.network import packed
from vitcli.errors import TargetMissedError, UsageError
from vitcli.images.discovery import Discovery, Input
from vitcli.images.exclusion import Globs
from vitcli.optimize import planning
from vitcli.optimize.calibration import calibrate
from vitcli.optimize.sampling import draw_sample
from vitcli.optimize.schedules import FEWEST_PATCHES
from vitcli.optimize.search import Bench, Search
from vitcli.progress import SILENT, Progress
from vitcli.spec import DEFAULT_AGREEMENT, DEFAULT_SAMPLE, Precision, Stage
from vitcli.storage.outputs import MODEL_SUFFIXES, claim
from vitcli.vectors import Array

# The search aims this many standard errors of the verdict above the target.
CAUTION = 0.6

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
    """Write the fastest form found that keeps `agreement`, and return what was measured.

    Raises:
        TargetMissedError: no form kept it on the unseen half. Nothing is written.
    """
    model = classifier.model
    _check(classifier, agreement)
    limit_torch_threads(model.options.threads)
    labels, output = classifier.labels, Path(output)
    with claim(output, overwrite, model.checkpoint.files_and_configs, MODEL_SUFFIXES):
        checkpoint, spec, threads = model.checkpoint, model.spec, model.options.cores
        pictures = draw_sample(
            Discovery(exclude=exclude).sources(inputs),
            model.loader,
            sample,
            seed,
            threads,
            progress,
        )
        by_class = spec.num_classes > 1
        # A verdict needs enough pictures to see the allowed number of disagreements.
        fewest = 2 * min(max(20, round(1.5 / max(1 - agreement, 1e-9))), 200) if by_class else 40
        if len(pictures.exact) < fewest:
            raise UsageError(
                f"{len(pictures.exact)} distinct readable pictures are too few to show "
                f"{agreement:.1%} agreement. Give at least {fewest}; 1,000 are better."
            )
        bench, half = Bench(model, progress), len(pictures.exact) // 2
        exact, exact_seconds = bench.run(model.engine, pictures.exact, "Exact answers")
        seen, unseen = pictures.fast[:half], pictures.fast[half:]
        exact_unseen = exact.rows(slice(half, None))
        floats = {
            name: tensor.float() for name, tensor in packed(checkpoint.read_tensors()).items()
        }
        quantised = calibrate(floats, spec, seen, progress)

        allowed = 1 - agreement
        spread = math.sqrt(allowed * agreement) if by_class else allowed
        budget = max(allowed - CAUTION * spread / math.sqrt(len(unseen)), allowed / 3)
        merge = (
            merge and spec.architecture.encoder.depth > 1 and spec.num_patches > 2 * FEWEST_PATCHES
        )
        proposals = Search(bench, seen, exact.rows(slice(half))).proposals(quantised, budget, merge)
        best = 0.0
        for verdicts, (spared, plan) in enumerate(proposals, 1):
            tensors = quantised.tensors(spared)
            outputs, seconds = bench.try_stages(tensors, plan.stages, unseen, "Unseen pictures")
            agreements = planning.agreement_by_picture(outputs, exact_unseen)
            best = max(best, float(agreements.mean()))
            if best < agreement:
                log.info(
                    "A plan agreed on only %.2f%% of the unseen pictures.", 100 * agreements.mean()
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
            final = replace(
                spec,
                stages=plan.stages,
                precision=Precision.FLOAT32,
                labels=spec.labels if labels == Classes.of(spec).names else labels,
                history=spec.history | {"optimization": report},
            )
            save_native(output, final, tensors, checkpoint.text)
            return report
        raise TargetMissedError(
            f"No faster form of {checkpoint.name} kept {agreement:.2%} agreement; the best kept "
            f"{best:.2%}. Nothing was written. Lower --agreement, or use the model as it is."
        )


def _check(classifier: Classifier, agreement: float) -> None:
    model = classifier.model
    if not 0 < agreement <= 1:
        raise UsageError(f"--agreement is {agreement}. Give a fraction such as 0.97.")
    if model.spec.stages:
        raise UsageError(f"{model.checkpoint.name}: is optimised already. Start from its source.")
    if (
        model.options.precision != Precision.FLOAT32
        or classifier.text_head
        or model.loader.fast_decode
    ):
        raise UsageError("optimize compares with exact float32 answers of the model's own head.")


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
