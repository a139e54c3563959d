"""A linear head on fixed features."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vitcli.classes.novelty import within_class_axes
from vitcli.progress import Progress
from vitcli.training.loop import Task, fit
from vitcli.training.recipe import Recipe, Schedule
from vitcli.training.splitting import Example, Split
from vitcli.vectors import Array, Tensors

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
STEPS_PER_EPOCH, MAX_BATCH = 8, 512

Features = list[Mapping[str, Array]]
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
    def __init__(self, split: Split, features: Features, balance: bool) -> None:
        super().__init__(split, balance)
        views = [view for view in features for _ in split.train]
        rows = [
            view.get(e.digest, features[0][e.digest])
            for view, e in zip(views, split.train * len(features), strict=True)
        ]
        inputs = torch.from_numpy(np.stack(rows))
        self.train_targets = self.train_targets.repeat(len(features))
        mean, spread = inputs.mean(0), inputs.std(0).clamp(min=1e-6)
        standard = inputs.sub_(mean).div_(spread)
        axes, factors = within_class_axes(standard.numpy(), self.train_targets.numpy())
        damping = torch.from_numpy(axes.T * factors @ axes).float()
        whitened = standard @ damping
        size = whitened.square().mean().sqrt().clamp(min=1e-6)
        self.head = Head(mean, damping / spread[:, None] / size, {})
        self._inputs = whitened.div_(size)
        self._validation = self.head.whiten(torch.from_numpy(stacked(features, split.validation)))
        self.reset()

    def reset(self) -> None:
        weight = torch.zeros(self.num_classes, len(self.head.mean))
        self.parameters = {"head.weight": weight, "head.bias": torch.zeros(self.num_classes)}
        self.head = replace(self.head, parameters=self.parameters)

    def train_logits(self, batches: list[Tensor], epoch: int) -> Iterator[Tensor]:
        return (self.head.on_whitened(self._inputs[batch]) for batch in batches)

    def validation_logits(self) -> Tensor:
        return self.head.on_whitened(self._validation)


def stacked(features: Features, examples: list[Example]) -> Array:
    return np.stack([features[0][example.digest] for example in examples])


def choose_schedule(task: HeadTask, recipe: Recipe, progress: Progress) -> Schedule:
    """The recipe's schedule, with the penalty that validates best unless it names one."""
    batch_size = min(MAX_BATCH, max(2, len(task.train_targets) // STEPS_PER_EPOCH))
    rate = 0.15 / len(task.head.mean) ** 0.5
    schedule = Schedule(30, batch_size, rate, weight_decay=0.0, patience=30).following(recipe)
    # A head's weight decay is an L2 term in its loss, as in logistic regression.
    penalties = PENALTIES if recipe.weight_decay is None else (recipe.weight_decay,)
    options = [replace(schedule, weight_decay=0.0, l2=penalty) for penalty in penalties]
    if len(options) == 1:
        return options[0]
    losses = []
    for option in progress.track(options, "Choosing the penalty", len(options)):
        losses.append(fit(task, option).best_epoch.val_loss)
        task.reset()
    return options[losses.index(min(losses))]
