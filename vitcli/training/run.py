"""The three kinds of training, each from examples to fitted tensors."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vitcli.classes.novelty import Novelty, bounded, fit_known_region
from vitcli.engines import LoadedModel
from vitcli.engines.network import packed
from vitcli.engines.pipeline import map_readable
from vitcli.errors import UsageError
from vitcli.images.sources import Source
from vitcli.progress import SILENT, Progress
from vitcli.spec import KnownRegion, Pooling
from vitcli.storage import cache
from vitcli.storage.outputs import refuse_other_run
from vitcli.training.duplicates import Groups, near_duplicates
from vitcli.training.examples import Example, rarest_labels
from vitcli.training.features import embed_examples
from vitcli.training.head import AS_ONE, CLASS_TOKEN_FIRST, Features, Heads, stacked
from vitcli.training.held_out import HeldOut, Suspect
from vitcli.training.loop import State, Task, fit, load_into
from vitcli.training.lossy_forms import CHECKED_PICTURES, Sample, is_faithful, lossy_forms
from vitcli.training.recipe import Recipe, Schedule
from vitcli.training.records import Begun, RunRecords
from vitcli.training.splitting import Split, folds, hold_out, split_examples
from vitcli.training.tasks import FineTuning, FromScratch, PixelTask
from vitcli.vectors import Array, Tensors

# Validation loss rises before it falls, so every epoch is run. More blocks take smaller steps.
FINE_TUNING = Schedule(5, 16, learning_rate=3e-4, weight_decay=0.05, patience=5)
FIRST_FORMAT_TUNING = replace(FINE_TUNING, learning_rate=5e-5, patience=3)
# Changing every picture would tune the blocks to pictures unlike those that they are used on.
TUNING_AUGMENTED_SHARE = 0.5
FROM_SCRATCH = Schedule(
    100, 32, learning_rate=2e-3, weight_decay=0.05, patience=40, label_smoothing=0.1
)
THUMBNAIL_SIDE = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    tensors: Tensors
    """Not calibrated yet."""
    split: Split
    groups: Groups
    state: State
    held_out: HeldOut
    taught: list[Example]
    known: KnownRegion
    suspects: list[Suspect]
    details: dict[str, Any]
    has_improved: bool
    """On what the epochs started from."""


@dataclass(frozen=True)
class Run:
    model: LoadedModel
    names: list[str]
    examples: list[list[Example]]
    """Of the data, and of the validation set if one is given."""
    multi_label: bool
    recipe: Recipe
    records: RunRecords
    begun: Begun | None
    """Of the unfinished run that this one continues."""
    device: str
    progress: Progress

    def on_backbone(self, exact: bool) -> Fitted:
        recipe, blocks = self.recipe, self._unfrozen_blocks()
        backbone, features = self._features(exact)
        split, groups = self._split(features[0])
        head_recipe = Recipe(seed=recipe.seed, balance=recipe.balance) if blocks else recipe
        pools_twice = backbone.spec.architecture.pooling == Pooling.CLASS_TOKEN_AND_MEAN
        whitening = CLASS_TOKEN_FIRST if pools_twice and not self._is_first_format else AS_ONE
        heads = Heads(features, head_recipe, whitening, self.progress)
        whole = self._whole(split)
        trials = list(folds(whole, groups, recipe.seed)) if whole is not split else [split]
        penalty, held_out = heads.cross_validate(trials, head_recipe.weight_decay, "Validating")
        # A wrong label shows best beside its near-duplicates, so these folds part them.
        loose = list(folds(whole, {}, recipe.seed))
        suspects = (
            heads.cross_validate(loose, penalty, "Checking labels")[1].suspects() if loose else []
        )
        tensors = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in packed(self.model.checkpoint.read_tensors()).items()
            if not name.startswith("head.")
        }
        task, has_improved = heads.task(split), True
        if blocks:
            # Starting from a fitted head keeps its early noise from wrecking the features.
            tuning = FineTuning(split, recipe, backbone, self.device)
            tuning.start(tensors, heads.fitted(task, penalty).head, blocks)
            schedule = FIRST_FORMAT_TUNING
            if not self._is_first_format:
                rate = FINE_TUNING.learning_rate * min(1, 2 / blocks)
                schedule = replace(FINE_TUNING, learning_rate=rate)
                tuning.augmented_share = TUNING_AUGMENTED_SHARE
            state = self._fit(tuning, schedule.following(recipe))
            # The head lags behind the moving blocks, so each side is judged with a fresh one.
            tuned = replace(heads, features=[tuning.embedded(self.progress)])
            before, after = (h.cross_validate([split], None, "Comparing") for h in (heads, tuned))
            if has_improved := len(state.history) > 1 and after[1].loss < before[1].loss:
                tensors, trials, heads, (penalty, held_out) = tuning.backbone, [split], tuned, after
        else:
            with task.on_enough_threads():
                state = self._fit(task, heads.schedule(task, penalty))
        state.beats_guessing = task.objective.beats_guessing(held_out.loss, held_out.targets)
        # The choices are made, so the held-out pictures may now teach too.
        head = heads.fitted(heads.task(whole), penalty).head
        details = {
            "backbone": backbone.checkpoint.public_name,
            "unfrozen_blocks": blocks * has_improved,
            "head_penalty": penalty,
            "refitted_on_all": whole is not split,
            "folds": len(trials),
        }
        known = _known_region(heads.features[0], whole.train, trials)
        tensors = tensors | head.folded()
        return Fitted(
            tensors,
            split,
            groups,
            state,
            held_out,
            whole.train,
            known,
            suspects,
            details,
            has_improved,
        )

    def from_scratch(self) -> Fitted:
        if self.recipe.unfreeze or self.recipe.views:
            raise UsageError("--unfreeze and --views need a backbone. Drop them or --from-scratch.")
        split, groups = self._split(self._thumbnails())
        task = FromScratch(split, self.recipe, self.model, self.device)
        task.start()
        state = self._fit(task, FROM_SCRATCH.following(self.recipe))
        with torch.no_grad():
            logits = task.validation_logits().cpu()
        held_out = HeldOut(task.objective, split.validation, logits, has_bias=False)
        known = _known_region(task.embedded(self.progress), split.train, [split])
        details = {"backbone": "none: from scratch", "folds": 1}
        suspects = held_out.suspects()
        has_improved = state.best_epoch.epoch > 0
        return Fitted(
            task.parameters,
            split,
            groups,
            state,
            held_out,
            split.train,
            known,
            suspects,
            details,
            has_improved,
        )

    @property
    def _is_first_format(self) -> bool:
        return self.begun is not None and self.begun.is_first_format

    def _unfrozen_blocks(self) -> int:
        spec, name = self.model.spec, self.model.checkpoint.name
        depth = spec.architecture.encoder.depth
        blocks = depth if self.recipe.unfreeze == "all" else self.recipe.unfreeze
        if blocks > depth:
            raise UsageError(f"--unfreeze {blocks}: {name} has {depth} blocks. Use `all`.")
        if spec.stages and (blocks or len(spec.stages) > 1):
            raise UsageError(
                f"{name}: is optimised, and that was tuned to its old weights. "
                "Train on its source, then optimise the result."
            )
        return blocks

    def _features(self, exact: bool) -> tuple[LoadedModel, Features]:
        """With the form of the backbone that gave them."""

        def embed(model: LoadedModel, examples: list[Example], view: int = 0) -> dict[str, Array]:
            return embed_examples(model, self.names[0], examples, self.progress, self.recipe, view)

        backbone = self.model if exact or self._is_first_format else self._fastest_faithful()
        plain = embed(backbone, self.examples[0])
        readable = [example for example in self.examples[0] if example.digest in plain]
        for name, examples in zip(self.names[1:], self.examples[1:], strict=True):
            plain |= embed_examples(backbone, name, examples, self.progress, self.recipe)
        views = [embed(backbone, readable, view + 1) for view in range(self.recipe.views)]
        return backbone, [plain, *views]

    def _fastest_faithful(self) -> LoadedModel:
        def embed(model: LoadedModel, examples: list[Example]) -> dict[str, Array]:
            return embed_examples(model, self.names[0], examples, SILENT, self.recipe)

        self.progress.start("Choosing the precision")
        model = self.model
        compared, calibrating = Sample.of(model, self.examples[0])
        # Tuned blocks read every token, and an index is for other runs too.
        if self.recipe.unfreeze or model.index:
            calibrating = []
        if compared and (forms := lossy_forms(model, self.device, calibrating)):
            # So few pictures do not repay compiling.
            uncompiled = replace(model, options=replace(model.options, compile=False, batch_size=1))
            with ThreadPoolExecutor(1) as pool:  # compiling keeps only one core busy
                exact = pool.submit(embed, uncompiled, compared[:CHECKED_PICTURES])
                for form in forms:
                    if is_faithful(embed(form, compared), exact.result()):
                        return form
            log.info("These pictures differ too little for lossy features, so float32 is used.")
        return model

    def _thumbnails(self) -> dict[str, Array]:
        """Of the readable pictures, to find near-duplicates where there are no features."""

        def thumbnail(source: Source) -> Array:
            pixels = torch.tensor(self.model.loader.load(source)).permute(2, 0, 1).float()
            return torch.nn.functional.adaptive_avg_pool2d(pixels, THUMBNAIL_SIDE).flatten().numpy()

        examples = [example for group in self.examples for example in group]
        loaded = map_readable(thumbnail, (e.source for e in examples), self.model.options.cores)
        tracked = self.progress.track(loaded, "Reading", len(examples))
        return {e.digest: row for row, e in zip(tracked, examples, strict=True) if row is not None}

    def _split(self, vectors: dict[str, Array]) -> tuple[Split, Groups]:
        data, *given = ([e for e in examples if e.digest in vectors] for examples in self.examples)
        groups, recipe = near_duplicates(data, vectors), self.recipe
        held = self.begun and self.begun.held_out
        held = held or hold_out(
            data, {} if self._is_first_format else groups, recipe.val_fraction, recipe.seed
        )
        validation = given[0] if given else held
        split = split_examples(self.names[0], data, validation, recipe.seed, self.multi_label)
        if self.begun:
            refuse_other_run(self.records.checkpoint, self.begun.identity, self._identity(split))
        return split, groups

    def _whole(self, split: Split) -> Split:
        """With all of the data on the training side, where --val has not put it there."""
        if len(self.examples) > 1:
            return split
        return replace(split, train=split.train + split.validation)

    def _identity(self, split: Split) -> dict[str, str]:
        sides = [[(e.digest, e.label) for e in side] for side in (split.train, split.validation)]
        return {
            "starting weights": self.model.fingerprint(),
            "options": cache.key_of(self.recipe, *["multi-label"] * self.multi_label),
            "pictures": cache.key_of(sides),
        }

    def _fit(self, task: Task, schedule: Schedule) -> State:
        """Fit with a checkpoint after every epoch, and leave the best parameters in place.

        Tuned blocks stay at their last epoch, since their loss on the way is mostly the head's.
        """
        held = {example.digest for example in task.split.validation}
        begun = self.begun or Begun(self._identity(task.split), held)

        def after_epoch(state: State) -> None:
            self.records.save(task.parameters, state, begun)
            if isinstance(task, PixelTask):
                log.info("%s", state.history[-1])

        if resumed := self.records.restore(task.parameters) if self.begun else None:
            log.info("Resuming after epoch %d.", resumed.history[-1].epoch)
        state = fit(task, schedule, resumed, after_epoch, self.progress)
        if state.diverged or not isinstance(task, FineTuning):
            load_into(task.parameters, state.best)
        return state


def _known_region(
    embeddings: dict[str, Array], taught: list[Example], trials: list[Split]
) -> KnownRegion:
    def region(examples: list[Example]) -> KnownRegion:
        classes = np.unique(rarest_labels(examples), return_inverse=True)[1]
        return fit_known_region(stacked(embeddings, examples), classes)

    similarities: list[float] = []
    for trial in trials:
        novelty = Novelty(region(trial.train))
        similarities += (novelty.similarity(embeddings[e.digest]) for e in trial.validation)
    return bounded(region(taught), similarities)
