"""What a model should answer, and the loss of its answers: one class a picture, or several."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from vitcli.training.examples import Example
from vitcli.training.splitting import Split


class Objective:
    """Targets are class indices, (N,), or with several labels a truth for each, (N, classes)."""

    def __init__(self, split: Split, balance: bool) -> None:
        self.classes, self.multi_label = split.classes, split.multi_label
        targets, count = self.targets(split.train), len(split.classes)
        self.class_weights: Tensor | None = None
        self.guess = torch.zeros(count)
        """The logits of a model that looks at no picture."""
        if self.multi_label:  # a rare label gets its say from its threshold
            self.guess = ((targets.sum(0) + 0.5) / (len(targets) + 1)).logit()
        elif balance:
            counts = targets.bincount(minlength=count)
            self.class_weights = counts.sum() / (count * counts)

    def targets(self, examples: list[Example]) -> Tensor:
        indices = {label: index for index, label in enumerate(self.classes)}
        columns = torch.tensor([indices[n] for e in examples for n in e.labels], dtype=torch.long)
        if not self.multi_label:
            return columns
        truths = torch.zeros(len(examples), len(indices), dtype=torch.bool)
        truths[[row for row, e in enumerate(examples) for _ in e.labels], columns] = True
        return truths

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.multi_label:
            smooth = targets * (1 - smoothing) + smoothing / len(self.classes)
            return binary_cross_entropy_with_logits(logits, smooth) * len(self.classes)
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        if self.class_weights is not None:
            losses = losses * self.class_weights.to(logits.device)[targets]
        return losses.mean()

    def right(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For each picture. With several labels, all must be right."""
        return ((logits > 0) == targets).all(1) if self.multi_label else logits.argmax(1) == targets

    def beats_guessing(self, loss: float, targets: Tensor) -> bool:
        return loss < self.loss(self.guess.expand(len(targets), -1), targets).item() * (1 - 1e-4)
