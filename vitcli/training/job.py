"""From labelled pictures to one model file."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vitcli.checkpoints.five_tensor import five_tensor_metadata
from vitcli.checkpoints.native import save_native
from vitcli.checkpoints.settings import for_digest
from vitcli.checkpoints.tensor_files import save_tensors
from vitcli.classifier import Classifier
from vitcli.cores import limit_torch_threads, usable_cores
from vitcli.datasets import read_dataset
from vitcli.engines.devices import resolve_device
from vitcli.engines.eager import true_float32
from vitcli.engines.gpu import reporting_full_gpu
from vitcli.errors import ImageError, TrainingFailedError, UsageError
from vitcli.images.discovery import describe_passed_over
from vitcli.images.exclusion import Globs
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import Source
from vitcli.model.weights import Tensors
from vitcli.novelty import fit_known_region
from vitcli.pipeline import map_batches
from vitcli.progress import SILENT, Progress
from vitcli.spec import ModelSpec, Precision, Scoring
from vitcli.storage import cache
from vitcli.storage.outputs import holds_data
from vitcli.training.features import embed_examples
from vitcli.training.head import Features, HeadTask, choose_schedule, stacked
from vitcli.training.loop import State, Task, fit
from vitcli.training.recipe import Recipe, Schedule
from vitcli.training.records import RunRecords, load_into
from vitcli.training.scratch import Scratch
from vitcli.training.splitting import (
    Example,
    Split,
    distinct_examples,
    report_skipped,
    split_examples,
)
from vitcli.training.tasks import FineTuning, FromScratch, PixelTask
from vitcli.vectors import Vectors

FINE_TUNING = Schedule(5, 16, learning_rate=5e-5, weight_decay=0.05, patience=3)
FROM_SCRATCH = Schedule(
    100, 32, learning_rate=2e-3, weight_decay=0.05, patience=40, label_smoothing=0.1
)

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
    output, recipe = Path(output), recipe or Recipe()
    records, places = RunRecords(output), [data] if validation is None else [data, validation]
    inputs = [
        *map(Path, places),
        *([] if isinstance(start, Scratch) else start.checkpoint.files_and_configs),
    ]
    with records.claimed(inputs, overwrite, resume):
        return _train(places, exclude, start, recipe, records, resume, progress)


def _train(
    places: list[str | os.PathLike[str]],
    exclude: Globs,
    start: Classifier | Scratch,
    recipe: Recipe,
    records: RunRecords,
    resume: bool,
    progress: Progress,
) -> dict[str, Any]:
    output = records.model
    limit_torch_threads(start.options.threads)
    threads = start.options.threads or usable_cores()
    device = resolve_device(start.options.device)
    datasets = [read_dataset(place, exclude) for place in places]
    for dataset in datasets:
        if dataset.passed_over:
            log.info("%s: %s", dataset.name, describe_passed_over(dataset.passed_over))
    examples = distinct_examples(datasets, threads, progress)
    run = _Run(
        [d.name for d in datasets], examples, recipe, records, resume, device, threads, progress
    )

    with true_float32(), torch.enable_grad():
        fitted = run.from_scratch(start) if isinstance(start, Scratch) else run.on_backbone(start)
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
        "left_out": sum(len(d.sources) for d in datasets)
        - len(split.train)
        - len(split.validation),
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
    if isinstance(start, Scratch):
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


@dataclass(frozen=True)
class _Fitted:
    spec: ModelSpec
    tensors: Tensors
    split: Split
    state: State
    train_embeddings: Vectors
    validation_embeddings: Vectors
    details: dict[str, Any]


@dataclass(frozen=True)
class _Run:
    names: list[str]
    examples: list[list[Example]]
    """Of the data, and of the validation set if one is given."""
    recipe: Recipe
    records: RunRecords
    resume: bool
    device: str
    threads: int
    progress: Progress

    def on_backbone(self, backbone: Classifier) -> _Fitted:
        recipe, spec, checkpoint = self.recipe, backbone.spec, backbone.checkpoint
        depth = spec.architecture.encoder.depth
        blocks = depth if recipe.unfreeze == "all" else recipe.unfreeze
        if blocks > depth:
            raise UsageError(
                f"--unfreeze {blocks}: {checkpoint.name} has {depth} blocks. Use `all`."
            )
        if spec.stages and (blocks or len(spec.stages) > 1):
            raise UsageError(
                f"{checkpoint.name}: is optimised, and that was tuned to its old weights. "
                "Train on its source, then optimise the result."
            )
        plain: dict[str, Vectors] = {}
        for name, examples in zip(self.names, self.examples, strict=True):
            plain |= embed_examples(backbone, name, examples, self.progress, recipe)
        split = self._split(set(plain))
        features: Features = [plain]
        readable = [example for example in self.examples[0] if example.digest in plain]
        for view in range(1, recipe.views + 1):
            features.append(
                embed_examples(backbone, self.names[0], readable, self.progress, recipe, view)
            )

        task = HeadTask(split, features, recipe.balance)
        schedule = choose_schedule(
            task, Recipe(seed=recipe.seed) if blocks else recipe, self.progress
        )
        tensors = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in checkpoint.read_tensors().items()
            if not name.startswith("head.")
        }
        details = {
            "backbone": checkpoint.public_name,
            "unfrozen_blocks": blocks,
            "head_penalty": schedule.l2,
        }
        if blocks:
            # Starting from a fitted head keeps its early noise from wrecking the features.
            load_into(task.parameters, fit(task, schedule).best)
            tuning = FineTuning(split, recipe, backbone.loader, self.device, self.threads)
            tuning.start(tensors, task.head, blocks)
            state = self._fit(tuning, FINE_TUNING.following(recipe), split, backbone.fingerprint)
            tensors = tuning.backbone | tuning.head.folded()
            return _Fitted(spec, tensors, split, state, *self._embeddings(tuning), details)
        state = self._fit(task, schedule, split, backbone.fingerprint)
        if len(self.examples) == 1 and not state.diverged:
            # The choices are made, so the held-out pictures may now teach too.
            task = HeadTask(
                replace(split, train=split.train + split.validation), features, recipe.balance
            )
            load_into(task.parameters, fit(task, schedule).best)
            details["refitted_on_all"] = True
        embeddings = stacked(features, split.train), stacked(features, split.validation)
        return _Fitted(spec, tensors | task.head.folded(), split, state, *embeddings, details)

    def from_scratch(self, scratch: Scratch) -> _Fitted:
        if self.recipe.unfreeze or self.recipe.views:
            raise UsageError("--unfreeze and --views need a backbone. Drop them or --from-scratch.")
        loader = scratch.loader()
        split = self._split(self._readable(loader))
        task = FromScratch(split, self.recipe, loader, self.device, self.threads)
        task.start()
        state = self._fit(
            task, FROM_SCRATCH.following(self.recipe), split, cache.key_of(for_digest(loader.spec))
        )
        details = {"backbone": "none: from scratch"}
        return _Fitted(loader.spec, task.parameters, split, state, *self._embeddings(task), details)

    def _split(self, readable: set[str]) -> Split:
        data, *given = ([e for e in examples if e.digest in readable] for examples in self.examples)
        validation = given[0] if given else None
        return split_examples(
            self.names[0], data, validation, self.recipe.val_fraction, self.recipe.seed
        )

    def _readable(self, loader: Loader) -> set[str]:
        def is_readable(source: Source) -> bool:
            try:
                loader.load(source)
            except ImageError as error:
                report_skipped(source, error)
                return False
            return True

        examples = [example for group in self.examples for example in group]
        sources = (example.source for example in examples)
        checks = map_batches(lambda batch: list(map(is_readable, batch)), sources, 64, self.threads)
        tracked = self.progress.track(checks, "Reading", len(examples))
        return {example.digest for good, example in zip(tracked, examples, strict=True) if good}

    def _fit(self, task: Task, schedule: Schedule, split: Split, model: str) -> State:
        """Fit with a checkpoint after every epoch, and leave the best parameters in place."""
        sides = [[(e.digest, e.label) for e in side] for side in (split.train, split.validation)]
        identity = {
            "starting weights": model,
            "options": cache.key_of(self.recipe),
            "pictures": cache.key_of(sides),
        }

        def after_epoch(state: State) -> None:
            self.records.save(task.parameters, state, identity)
            if isinstance(task, PixelTask):
                log.info("%s", state.history[-1])

        if resumed := self.records.restore(task.parameters, identity) if self.resume else None:
            log.info("Resuming after epoch %d.", resumed.history[-1].epoch)
        state = fit(task, schedule, resumed, after_epoch, self.progress)
        load_into(task.parameters, state.best)
        return state

    @torch.no_grad()
    def _embeddings(self, task: PixelTask) -> tuple[Vectors, Vectors]:
        self.progress.start("Mapping the training data")
        train, validation = (
            torch.cat([task.embeddings(images).cpu() for images in task.plain_images(side)]).numpy()
            for side in (task.split.train, task.split.validation)
        )
        return train, validation
