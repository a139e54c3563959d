"""Answers on pictures that a model was not fitted to, and what they say of it and the labels."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vitcli.training.calibration import best_thresholds, calibrate
from vitcli.training.duplicates import Groups
from vitcli.training.examples import Example
from vitcli.training.targets import Objective

Z_95 = 1.96


class Suspect(NamedTuple):
    path: str
    label: str
    suggested: str
    score: float
    """How far the model prefers its suggestion to the label, from 0.5 to 1."""


@dataclass
class HeldOut:
    objective: Objective
    examples: list[Example]
    logits: Tensor
    """Calibrated, once the record is made."""
    has_bias: bool = True

    def __post_init__(self) -> None:
        self.targets = self.objective.targets(self.examples)
        self.calibration = calibrate(self.logits, self.targets, self.has_bias)
        self.logits = self.calibration(self.logits)
        self.loss = self.objective.loss(self.logits, self.targets).item()

    def thresholds(self) -> Tensor:
        """As logits."""
        if self.objective.multi_label:
            return best_thresholds(self.logits, self.targets)
        return torch.zeros(len(self.objective.classes))

    def accuracy(self, groups: Groups) -> tuple[float, list[float]]:
        """With Wilson's 95% interval, in which near-duplicates count for fewer pictures."""
        right = self.objective.right(self.logits - self.thresholds(), self.targets).tolist()
        share, count = sum(right) / len(right), float(len(right))
        surplus: dict[str, float] = defaultdict(float)
        for example, is_right in zip(self.examples, right, strict=True):
            surplus[groups.get(example.digest, example.digest)] += is_right - share
        variance = sum(value**2 for value in surplus.values()) / count**2
        count = min(count, share * (1 - share) / variance) if variance else len(surplus)
        pull = Z_95**2 / count
        centre, reach = share + pull / 2, (pull * (share * (1 - share) + pull / 4)) ** 0.5
        return share, [round((centre + side * reach) / (1 + pull), 4) for side in (-1, 1)]

    def suspects(self) -> list[Suspect]:
        """Those whose labels the model contradicts, worst first."""
        if self.objective.multi_label:
            doubts = torch.where(self.targets, -self.logits, self.logits).amax(1)
            suggested = self.logits > 0
        else:
            best, guesses = self.logits.max(1)
            doubts = best - self.logits.gather(1, self.targets[:, None])[:, 0]
            suggested = guesses[:, None] == torch.arange(self.logits.shape[1])
        names, scores = self.objective.classes, doubts.double().sigmoid().tolist()
        return [
            Suspect(
                self.examples[row].source.name,
                self.examples[row].label,
                ";".join(names[index] for index in suggested[row].nonzero()[:, 0].tolist()),
                round(scores[row], 6),
            )
            for row in doubts.argsort(descending=True, stable=True).tolist()
            if scores[row] > 0.5
        ]
