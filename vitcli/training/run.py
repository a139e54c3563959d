"""The three kinds of training, each from examples to fitted tensors."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from vitcli.engines import LoadedModel
from vitcli.engines.network import packed
from vitcli.engines.pipeline import map_readable
from vitcli.errors import UsageError
from vitcli.progress import Progress
from vitcli.spec import ModelSpec
from vitcli.storage import cache
from vitcli.training.features import embed_examples
from vitcli.training.head import Features, HeadTask, choose_schedule, stacked
from vitcli.training.loop import State, Task, fit
from vitcli.training.recipe import Recipe, Schedule
from vitcli.training.records import RunRecords, load_into
from vitcli.training.splitting import Example, Split, split_examples
from vitcli.training.tasks import FineTuning, FromScratch, PixelTask
from vitcli.vectors import Array, Tensors

FINE_TUNING = Schedule(5, 16, learning_rate=5e-5, weight_decay=0.05, patience=3)
FROM_SCRATCH = Schedule(
    100, 32, learning_rate=2e-3, weight_decay=0.05, patience=40, label_smoothing=0.1
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    spec: ModelSpec
    tensors: Tensors
    split: Split
    state: State
    train_embeddings: Array
    validation_embeddings: Array
    details: dict[str, Any]


@dataclass(frozen=True)
class Run:
    model: LoadedModel
    names: list[str]
    examples: list[list[Example]]
    """Of the data, and of the validation set if one is given."""
    recipe: Recipe
    records: RunRecords
    resume: bool
    device: str
    progress: Progress

    def on_backbone(self) -> Fitted:
        backbone = self.model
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
        plain: dict[str, Array] = {}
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
            for name, tensor in packed(checkpoint.read_tensors()).items()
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
            tuning = FineTuning(split, recipe, backbone, self.device)
            tuning.start(tensors, task.head, blocks)
            state = self._fit(tuning, FINE_TUNING.following(recipe), split)
            tensors = tuning.backbone | tuning.head.folded()
            return Fitted(spec, tensors, split, state, *self._embeddings(tuning), details)
        state = self._fit(task, schedule, split)
        if len(self.examples) == 1 and not state.diverged:
            # The choices are made, so the held-out pictures may now teach too.
            task = HeadTask(
                replace(split, train=split.train + split.validation), features, recipe.balance
            )
            load_into(task.parameters, fit(task, schedule).best)
            details["refitted_on_all"] = True
        embeddings = stacked(features, split.train), stacked(features, split.validation)
        return Fitted(spec, tensors | task.head.folded(), split, state, *embeddings, details)

    def from_scratch(self) -> Fitted:
        if self.recipe.unfreeze or self.recipe.views:
            raise UsageError("--unfreeze and --views need a backbone. Drop them or --from-scratch.")
        split = self._split(self._readable())
        task = FromScratch(split, self.recipe, self.model, self.device)
        task.start()
        state = self._fit(task, FROM_SCRATCH.following(self.recipe), split)
        details = {"backbone": "none: from scratch"}
        return Fitted(
            self.model.spec, task.parameters, split, state, *self._embeddings(task), details
        )

    def _split(self, readable: set[str]) -> Split:
        data, *given = ([e for e in examples if e.digest in readable] for examples in self.examples)
        validation = given[0] if given else None
        return split_examples(
            self.names[0], data, validation, self.recipe.val_fraction, self.recipe.seed
        )

    def _readable(self) -> set[str]:
        examples = [example for group in self.examples for example in group]
        loaded = map_readable(
            self.model.loader.load, (e.source for e in examples), self.model.options.cores
        )
        tracked = self.progress.track(loaded, "Reading", len(examples))
        return {e.digest for pixels, e in zip(tracked, examples, strict=True) if pixels is not None}

    def _fit(self, task: Task, schedule: Schedule, split: Split) -> State:
        """Fit with a checkpoint after every epoch, and leave the best parameters in place."""
        sides = [[(e.digest, e.label) for e in side] for side in (split.train, split.validation)]
        identity = {
            "starting weights": self.model.fingerprint(),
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
    def _embeddings(self, task: PixelTask) -> tuple[Array, Array]:
        self.progress.start("Mapping the training data")
        train, validation = (
            torch.cat([task.embeddings(images).cpu() for images in task.plain_images(side)]).numpy()
            for side in (task.split.train, task.split.validation)
        )
        return train, validation
