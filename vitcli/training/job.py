"""From labelled pictures to one model file."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vitcli.checkpoints.five_tensor import five_tensor_metadata
from vitcli.checkpoints.native import save_native
from vitcli.checkpoints.tensor_files import save_tensors
from vitcli.classes.novelty import TrainedOn
from vitcli.classifier import Classifier
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.devices import resolve_device
from vitcli.engines.eager import true_float32
from vitcli.engines.gpu import reporting_full_gpu
from vitcli.errors import TrainingFailedError
from vitcli.images.discovery import describe_passed_over
from vitcli.images.exclusion import Globs
from vitcli.images.label_columns import Columns
from vitcli.images.labelled import read_dataset
from vitcli.progress import SILENT, Progress
from vitcli.spec import Precision, Scoring
from vitcli.storage.cache import key_of
from vitcli.storage.outputs import holds_data
from vitcli.training.backbone import seeing_whole_pictures
from vitcli.training.examples import distinct_examples
from vitcli.training.loop import State
from vitcli.training.recipe import AUGMENTATIONS, USUAL_AUGMENTATIONS, Recipe
from vitcli.training.records import RunRecords
from vitcli.training.run import Fitted, Run
from vitcli.training.scratch import Scratch

ADVICE = "Lower --learning-rate, or check the labels."

log = logging.getLogger(__name__)


@reporting_full_gpu("Training", "Lower --batch-size or --unfreeze, or use --device cpu.")
def train(
    data: str | os.PathLike[str],
    start: Classifier | Scratch,
    output: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    validation: str | os.PathLike[str] | None = None,
    exclude: Globs = (),
    columns: Columns | None = None,
    multi_label: bool | None = None,
    exact: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Train from a backbone or from scratch, write the model, and return what was measured.

    With `exact`, the backbone keeps its precision where int8 or bfloat16 would be faster.

    Raises:
        TrainingFailedError: the run diverged or learnt nothing. No existing model is replaced.
    """
    from_scratch, recipe = isinstance(start, Scratch), recipe or Recipe()
    model = start.load() if isinstance(start, Scratch) else start.model.exact()
    records, places = RunRecords(Path(output)), [data] if validation is None else [data, validation]
    with records.claimed(
        [*map(Path, places), *model.checkpoint.files_and_configs], overwrite, resume
    ):
        limit_torch_threads(model.options.threads)
        device = resolve_device(model.options.device)
        begun = records.begun() if resume else None
        if begun and begun.is_first_format:  # it ends with the defaults that it began with
            flipping = replace(recipe, augment=AUGMENTATIONS)
            if (
                recipe.augment == USUAL_AUGMENTATIONS
                and key_of(flipping) == begun.identity["options"]
            ):
                recipe = flipping
        elif not from_scratch:
            model = seeing_whole_pictures(model, may_grow=not recipe.unfreeze)
        # The columns are those of whichever of the two are lists.
        lists = [place for place in places if not os.path.isdir(place)] or places
        datasets = [
            read_dataset(place, exclude, columns if place in lists else None, multi_label)
            for place in places
        ]
        for dataset in datasets:
            if dataset.passed_over:
                log.info("%s: %s", dataset.name, describe_passed_over(dataset.passed_over))
        examples = distinct_examples(datasets, multi_label, model.options.cores, progress)
        names = [dataset.name for dataset in datasets]
        run = Run(
            model, names, examples, bool(multi_label), recipe, records, begun, device, progress
        )
        with true_float32(), torch.enable_grad():
            fitted = run.from_scratch() if from_scratch else run.on_backbone(exact)
        return _finish(fitted, run, sum(len(d.pictures()) for d in datasets), from_scratch)


def _finish(fitted: Fitted, run: Run, pictures: int, from_scratch: bool) -> dict[str, Any]:
    """Write the model, unless the run has failed."""
    records, recipe, output = run.records, run.recipe, run.records.model
    split, best, held_out = fitted.split, fitted.state.best_epoch, fitted.held_out
    if recipe.unfreeze and fitted.has_improved and not fitted.state.diverged:
        best = fitted.state.history[-1]
    failure = _failure(fitted.state, fitted.has_improved)
    # Fine-tuning starts from a fitted head, which is a model already.
    has_learnt = fitted.state.beats_guessing and bool(best.epoch or recipe.unfreeze)
    if failure and (holds_data(output) or not has_learnt):
        records.checkpoint.unlink(missing_ok=True)
        outcome = f"{output} is as it was" if holds_data(output) else "Nothing was written"
        raise TrainingFailedError(f"{failure} {outcome}. {ADVICE}")
    accuracy, interval = held_out.accuracy(fitted.groups)
    report = {
        **fitted.details,
        "classes": len(split.classes),
        "multi_label": split.multi_label,
        "accuracy": accuracy,
        "accuracy_interval": interval,
        "suspects": len(fitted.suspects),
        "train_pictures": len(split.train),
        "val_pictures": len(split.validation),
        "left_out": pictures - len(split.train) - len(split.validation),
        "epochs": len(fitted.state.history) - 1,
        "best_epoch": best.epoch,
        "val_accuracy": best.val_accuracy,
        "val_loss": best.val_loss,
        "seed": recipe.seed,
    }
    spec = replace(
        run.model.spec,
        num_classes=len(split.classes),
        labels=split.classes,
        scoring=Scoring.SIGMOID if split.multi_label else Scoring.SOFTMAX,
        thresholds=tuple(held_out.thresholds().double().sigmoid().tolist()) * split.multi_label,
        precision=Precision.FLOAT32,
        text=None,
        known=fitted.known,
        trained_on=TrainedOn(run.model.spec.trained_on).with_also(e.digest for e in fitted.taught),
        history={"training": report},
    )
    tensors = held_out.calibration.folded_into(fitted.tensors)
    if from_scratch:
        save_tensors(output, tensors, five_tensor_metadata(spec))
    else:
        save_native(output, spec, tensors, None)
    records.write_suspects(fitted.suspects)
    records.write_csv(fitted.state.history)
    records.write_plot(fitted.state.history)
    records.checkpoint.unlink(missing_ok=True)
    if fitted.state.diverged:
        raise TrainingFailedError(
            f"{failure} {output} holds the best model so far, from epoch {best.epoch}. {ADVICE}"
        )
    if failure:
        log.info("Tuning did not beat the new head alone, so the blocks stay as they were.")
    return report


def _failure(state: State, has_improved: bool) -> str | None:
    if state.diverged:
        return f"The loss was no longer finite in epoch {len(state.history)}, so training stopped."
    if not state.beats_guessing:
        return "No epoch did better on the validation pictures than guessing."
    return None if has_improved else "No epoch did better than the run's start."
