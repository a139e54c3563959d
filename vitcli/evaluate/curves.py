"""What trusting only the higher scores gains and costs."""

import math
from dataclasses import dataclass

import numpy as np

from vitcli.vectors import Array

MIN_SCORES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
PRECISIONS = (0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Threshold:
    min_score: float
    precision: float | None
    """The share of the answers kept that are right; none if none is kept."""
    coverage: float
    """The share of the pictures that keep an answer."""


@dataclass(frozen=True)
class Advice:
    """The lowest `min_score` that reaches a precision; none if no score does."""

    precision: float
    min_score: float | None
    coverage: float


@dataclass(frozen=True)
class Curve:
    scores: Array
    """Of each answer. A picture may have several, or none."""
    right: Array
    best: Array
    """The score of each picture's best answer."""

    def at(self, min_score: float) -> Threshold:
        kept = self.right[self.scores >= min_score]
        precision = float(kept.mean()) if len(kept) else None
        return Threshold(min_score, precision, float((self.best >= min_score).mean()))

    def advice(self, precision: float) -> Advice:
        scores, found, given = _steps(self.scores, self.right)
        reaching = np.flatnonzero(found / given >= precision)
        if not len(reaching):
            return Advice(precision, None, 0.0)
        lowest, *below = scores[reaching[-1] :][:2].tolist()
        # As few digits as still keep the same answers, since people will type it.
        shortened = (math.floor(lowest * 10**digits) / 10**digits for digits in range(2, 16))
        fitting = (s for s in shortened if max(below, default=-math.inf) < s <= lowest)
        min_score = next(fitting, lowest)
        return Advice(precision, min_score, self.at(min_score).coverage)


def average_precision(scores: Array, truths: Array) -> float:
    _, found, given = _steps(scores, truths)
    return float(np.diff(found, prepend=0) @ (found / given) / found[-1])


def _steps(scores: Array, right: Array) -> tuple[Array, Array, Array]:
    """Each distinct score, highest first, with how many right answers and answers reach it."""
    distinct, places, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    return -distinct, np.bincount(places, right).cumsum(), counts.cumsum()
