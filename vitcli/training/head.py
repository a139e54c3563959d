"""A linear head on fixed features."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitcli.classes.novelty import SHRINKAGE, within_class_axes
from vitcli.progress import Progress
from vitcli.training.examples import Example, label_sets
from vitcli.training.held_out import HeldOut
from vitcli.training.loop import Task, fit, load_into
from vitcli.training.recipe import Recipe, Schedule
from vitcli.training.splitting import Split
from vitcli.vectors import Array, Tensors

PENALTIES = (1.0, 1e-1, 1e-2, 1e-3)
ENOUGH_TO_CHOOSE = 400
WEIGHTS_PER_THREAD = 100_000
STEPS_PER_EPOCH, MAX_BATCH = 8, 512


class Whitening(NamedTuple):
    weights: tuple[float, ...]
    """Of each pooled token in an embedding. Whitening each by itself generalises better."""
    shrinkage: float


AS_ONE = Whitening((1.0,), SHRINKAGE)
# The patches' mean holds the background too.
CLASS_TOKEN_FIRST = Whitening((1.0, 0.5), 1.0)

Features = list[dict[str, Array]]
"""For each view, embeddings by digest. The first view is not augmented."""


@dataclass(frozen=True)
class Head:
    """Works on whitened embeddings, in which what varies within a class counts for less."""

    mean: Tensor
    whitening: Tensor
    parameters: Tensors

    def whiten(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) @ self.whitening

    def on_whitened(self, whitened: Tensor) -> Tensor:
        return whitened @ self.parameters["head.weight"].T + self.parameters["head.bias"]

    def logits(self, embeddings: Tensor) -> Tensor:
        return self.on_whitened(self.whiten(embeddings))

    def to(self, device: str) -> "Head":
        moved = {name: tensor.detach().to(device) for name, tensor in self.parameters.items()}
        return Head(self.mean.to(device), self.whitening.to(device), moved)

    def folded(self) -> Tensors:
        """The same head as one linear layer on plain embeddings."""
        weight = self.parameters["head.weight"].detach() @ self.whitening.T
        return {
            "head.weight": weight,
            "head.bias": self.parameters["head.bias"].detach() - weight @ self.mean,
        }


class HeadTask(Task):
    def __init__(
        self, split: Split, features: Features, balance: bool, whitening: Whitening
    ) -> None:
        super().__init__(split, balance)
        views = [view for view in features for _ in split.train]
        rows = [
            view.get(e.digest, features[0][e.digest])
            for view, e in zip(views, split.train * len(features), strict=True)
        ]
        inputs = torch.from_numpy(np.stack(rows))
        self.train_targets = torch.cat([self.train_targets] * len(features))
        mean, spread = inputs.mean(0), inputs.std(0).clamp(min=1e-6)
        standard, kinds = inputs.sub_(mean).div_(spread), label_sets(split.train * len(features))
        dampings = []
        for part, weight in zip(
            standard.chunk(len(whitening.weights), 1), whitening.weights, strict=True
        ):
            axes, factors = within_class_axes(part.numpy(), kinds, whitening.shrinkage)
            damping = torch.from_numpy(axes.T * factors @ axes).float()
            part.copy_(part @ damping)
            size = part.square().mean().sqrt().clamp(min=1e-6) / weight
            part.div_(size)
            dampings.append(damping / size)
        self.head = Head(mean, torch.block_diag(*dampings) / spread[:, None], {})
        self._inputs = standard
        self._validation = self.head.whiten(
            torch.from_numpy(stacked(features[0], split.validation))
        )
        self.reset()

    def reset(self) -> None:
        bias = self.objective.guess.clone()
        weight = torch.zeros(len(bias), len(self.head.mean))
        self.parameters = {"head.weight": weight, "head.bias": bias}
        self.head = replace(self.head, parameters=self.parameters)

    @contextmanager
    def on_enough_threads(self) -> Iterator[None]:
        """Threads that meet after every tiny step crawl when the machine has other work."""
        before, weights = torch.get_num_threads(), self.parameters["head.weight"].numel()
        torch.set_num_threads(min(before, 1 + weights // WEIGHTS_PER_THREAD))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def train_logits(self, batches: list[Tensor], epoch: int) -> Iterator[Tensor]:
        return (self.head.on_whitened(self._inputs[batch]) for batch in batches)

    def validation_logits(self) -> Tensor:
        return self.head.on_whitened(self._validation)


def stacked(embeddings: Mapping[str, Array], examples: list[Example]) -> Array:
    return np.stack([embeddings[example.digest] for example in examples])


@dataclass(frozen=True)
class Heads:
    """Fits heads to any split of the same features."""

    features: Features
    recipe: Recipe
    whitening: Whitening
    progress: Progress

    def task(self, split: Split) -> HeadTask:
        return HeadTask(split, self.features, self.recipe.balance, self.whitening)

    def schedule(self, task: HeadTask, penalty: float) -> Schedule:
        batch_size = min(MAX_BATCH, max(2, len(task.train_targets) // STEPS_PER_EPOCH))
        rate = 0.15 / len(task.head.mean) ** 0.5
        usual = Schedule(30, batch_size, rate, weight_decay=0.0, patience=30)
        # A head's weight decay is an L2 term in its loss, as in logistic regression.
        return replace(usual.following(self.recipe), weight_decay=0.0, l2=penalty)

    def fitted(self, task: HeadTask, penalty: float) -> HeadTask:
        """To its last epoch, so that the validation pictures choose nothing."""
        task.reset()
        schedule = self.schedule(task, penalty)
        with task.on_enough_threads():
            state = fit(task, replace(schedule, patience=schedule.epochs))
        if state.diverged:
            load_into(task.parameters, state.best)
        return task

    def cross_validate(
        self, splits: list[Split], penalty: float | None, title: str
    ) -> tuple[float, HeldOut]:
        """The penalty, which is the best one unless given, and its answers on every split."""
        logits: dict[float, list[Tensor]] = {
            option: [] for option in (PENALTIES if penalty is None else [penalty])
        }
        examples: list[Example] = []
        for split in self.progress.track(splits, title, len(splits)):
            task = self.task(split)
            examples += split.validation
            for option, found in logits.items():
                found.append(self.fitted(task, option).validation_logits().detach())
            if split is splits[-1] or (len(examples) > ENOUGH_TO_CHOOSE and len(logits) > 1):
                tried = {
                    option: HeldOut(task.objective, examples, torch.cat(found))
                    for option, found in logits.items()
                }
                best = min(tried, key=lambda option: tried[option].loss)
                logits = {best: logits[best]}
        return best, tried[best]
