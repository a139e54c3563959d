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
from vitcli.classes.novelty import fit_known_region
from vitcli.classifier import Classifier
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.devices import resolve_device
from vitcli.engines.eager import true_float32
from vitcli.engines.gpu import reporting_full_gpu
from vitcli.errors import TrainingFailedError
from vitcli.images.discovery import describe_passed_over
from vitcli.images.exclusion import Globs
from vitcli.images.labelled import read_dataset
from vitcli.progress import SILENT, Progress
from vitcli.spec import Precision, Scoring
from vitcli.storage.outputs import holds_data
from vitcli.training.loop import State
from vitcli.training.recipe import Recipe
from vitcli.training.records import RunRecords
from vitcli.training.run import Fitted, Run
from vitcli.training.scratch import Scratch
from vitcli.training.splitting import distinct_examples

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
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Train from a backbone or from scratch, write the model, and return what was measured.

    Raises:
        TrainingFailedError: the run diverged or learnt nothing. No existing model is replaced.
    """
    from_scratch, recipe = isinstance(start, Scratch), recipe or Recipe()
    model = start.load() if isinstance(start, Scratch) else start.model
    records, places = RunRecords(Path(output)), [data] if validation is None else [data, validation]
    with records.claimed(
        [*map(Path, places), *model.checkpoint.files_and_configs], overwrite, resume
    ):
        limit_torch_threads(model.options.threads)
        device = resolve_device(model.options.device)
        datasets = [read_dataset(place, exclude) for place in places]
        for dataset in datasets:
            if dataset.passed_over:
                log.info("%s: %s", dataset.name, describe_passed_over(dataset.passed_over))
        examples = distinct_examples(datasets, model.options.cores, progress)
        run = Run(
            model, [d.name for d in datasets], examples, recipe, records, resume, device, progress
        )
        with true_float32(), torch.enable_grad():
            fitted = run.from_scratch() if from_scratch else run.on_backbone()
        return _finish(fitted, sum(len(d.sources) for d in datasets), recipe, records, from_scratch)


def _finish(
    fitted: Fitted, pictures: int, recipe: Recipe, records: RunRecords, from_scratch: bool
) -> dict[str, Any]:
    """Write the model, unless the run has failed."""
    output = records.model
    split, best = fitted.split, fitted.state.best_epoch
    failure = _failure(fitted.state)
    # Fine-tuning starts from a fitted head, which is a model already.
    has_learnt = fitted.state.beats_guessing and bool(best.epoch or recipe.unfreeze)
    if failure and (holds_data(output) or not has_learnt):
        records.checkpoint.unlink(missing_ok=True)
        outcome = f"{output} is as it was" if holds_data(output) else "Nothing was written"
        raise TrainingFailedError(f"{failure} {outcome}. {ADVICE}")
    report = {
        **fitted.details,
        "classes": len(split.classes),
        "train_pictures": len(split.train),
        "val_pictures": len(split.validation),
        "left_out": pictures - len(split.train) - len(split.validation),
        "epochs": len(fitted.state.history) - 1,
        "best_epoch": best.epoch,
        "val_accuracy": best.val_accuracy,
        "val_loss": best.val_loss,
        "seed": recipe.seed,
    }
    targets = torch.tensor([split.classes.index(example.label) for example in split.train])
    spec = replace(
        fitted.spec,
        num_classes=len(split.classes),
        labels=split.classes,
        scoring=Scoring.SOFTMAX,
        precision=Precision.FLOAT32,
        text=None,
        known=fit_known_region(
            fitted.train_embeddings, targets.numpy(), fitted.validation_embeddings
        ),
        history={"training": report},
    )
    if from_scratch:
        save_tensors(output, fitted.tensors, five_tensor_metadata(spec))
    else:
        save_native(output, spec, fitted.tensors, None)
    records.write_csv(fitted.state.history)
    records.write_plot(fitted.state.history)
    records.checkpoint.unlink(missing_ok=True)
    if fitted.state.diverged:
        raise TrainingFailedError(
            f"{failure} {output} holds the best model so far, from epoch {best.epoch}. {ADVICE}"
        )
    if failure:
        log.info("No epoch beat the new head alone, so the blocks stay as they were.")
    return report


def _failure(state: State) -> str | None:
    if state.diverged:
        return f"The loss was no longer finite in epoch {len(state.history)}, so training stopped."
    if not state.beats_guessing:
        return "No epoch did better on the validation pictures than guessing."
    return None if state.best_epoch.epoch else "No epoch did better than the run's start."
