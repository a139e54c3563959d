"""Scores that mean what they say, and each label's threshold, from held-out logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitcli.vectors import Tensors

MAX_ROWS = 5000
LOG_SCALES, SHIFTS = (-7.0, 5.0), (-60.0, 60.0)
HALVINGS = 16


@dataclass(frozen=True)
class Calibration:
    scale: float
    shift: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.shift

    def folded_into(self, tensors: Tensors) -> Tensors:
        if "w_head" in tensors:
            return tensors | {"w_head": tensors["w_head"] * self.scale}
        weight, bias = tensors["head.weight"], tensors["head.bias"]
        return tensors | {"head.weight": weight * self.scale, "head.bias": self(bias)}


def calibrate(logits: Tensor, targets: Tensor, has_bias: bool = True) -> Calibration:
    """Either way one made-up picture joins in, so that a few right answers prove no certainty."""
    every = math.ceil(len(logits) / MAX_ROWS)
    logits, targets = logits[::every], targets[::every]
    count, classes = logits.shape
    if targets.dim() == 1:  # the temperature at which the mean score is the accuracy
        accuracy = ((logits.argmax(1) == targets).sum() + 1 / classes) / (count + 1)
        log = _root(lambda x: (logits * x.exp()).softmax(1).amax(1).mean() - accuracy, *LOG_SCALES)
        return Calibration(log.exp().item(), torch.zeros(classes))

    # Platt's scaling, with one slope for all labels since a rare one could not fit its own.
    positives = targets.sum(0)
    smooth = torch.where(targets, 1 - 0.5 / (positives + 1), 0.5 / (count - positives + 1))

    def at(log: Tensor) -> Calibration:
        scaled, shift = logits * log.exp(), torch.zeros(classes)
        if has_bias:
            shift = _root(lambda x: ((scaled + x).sigmoid() - smooth).mean(0), *SHIFTS)
        return Calibration(log.exp().item(), shift)

    return at(_root(lambda x: ((at(x)(logits).sigmoid() - smooth) * logits).mean(), *LOG_SCALES))


def best_thresholds(logits: Tensor, targets: Tensor) -> Tensor:
    """For each label, the logit that gives the best F1, halfway between two pictures."""
    ranked, order = logits.sort(0, descending=True)
    found, given = targets.gather(0, order).cumsum(0), torch.arange(1, len(logits) + 1)[:, None]
    following = torch.cat([ranked[1:], ranked[-1:] - 1])
    f1 = 2 * found / (given + found[-1]) * (ranked > following)
    between = ((ranked + following) / 2).gather(0, f1.argmax(0, keepdim=True))[0]
    return between * (found[-1] > 0)


def _root(rising: Callable[[Tensor], Tensor], low: float, high: float) -> Tensor:
    """Where a rising function, or each of several, crosses zero."""
    middle, step = torch.tensor((low + high) / 2), (high - low) / 4
    for _ in range(HALVINGS):
        middle, step = middle - step * rising(middle).sign(), step / 2
    return middle
