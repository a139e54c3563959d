"""What a user takes from a row of outputs, and how likely a lossy row is to change that."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vitcli.classes.decision import Decision
from vitcli.engines import Outputs
from vitcli.engines.checks import Criterion, Sizes
from vitcli.spec import Promise, Scoring
from vitcli.vectors import Array, unit_length

# Errors have heavier tails than Laplace's, which an infinite shape would give.
TAIL_SHAPE = 5
# The boundaries that put an answer at risk. Their mean error is steadier than that of one.
NEAREST = 3
# A lossy stage tends to understate margins, which does no harm, so that side counts for less.
HARMLESS_SIDE = 0.2
# The rival explanation: of the answers that look sure, this share is wrong all the same.
LOOKS_SURE, UNFORESEEN = 0.15, 0.1
LEAST_WEIGHT, TINY = 0.05, 1e-9

Margins = Callable[[Outputs, Outputs], Array]
"""How far the second row is on the first one's side of each boundary; below zero, on the other."""


@dataclass
class Choice(Criterion):
    """Is kept while every margin stays above zero."""

    allowed: float
    margins: dict[str, Margins]
    measure: str = "agreement"
    surprise, scatter = 10, 8

    def loss(self, answer: Outputs, exact: Outputs) -> float:
        return float(not all(of(answer, exact).min() >= 0 for of in self.margins.values()))

    def errors(self, answer: Outputs, better: Outputs) -> Sizes:
        return {k: _error(of(answer, answer), of(answer, better)) for k, of in self.margins.items()}

    def expected_loss(self, answer: Outputs, usual: Sizes) -> float:
        if self.margins.keys() - usual.keys():
            return math.inf
        distances = (
            margin / (usual[k] + TINY)
            for k, of in self.margins.items()
            for margin in np.sort(of(answer, answer))[:NEAREST].tolist()
        )
        chances = ((1 + far / TAIL_SHAPE) ** -(TAIL_SHAPE + 1) / 2 for far in distances)
        return 1 - math.prod(1 - chance for chance in chances)

    def evidence(self, expected_loss: float, loss: float) -> float:
        if expected_loss > LOOKS_SURE:
            return 0.0
        return math.log(1 + UNFORESEEN / (expected_loss + TINY) if loss else 1 - UNFORESEEN)

    def weight(self, expected_loss: float) -> float:
        # The closest calls are the touchiest pictures, so their errors overstate the others'.
        return max(LEAST_WEIGHT, 1 - 2 * expected_loss) if math.isfinite(expected_loss) else 1.0


@dataclass
class Closeness(Criterion):
    """Keeps the mean cosine of the embeddings."""

    allowed: float
    measure: str = "mean cosine"
    surprise, scatter = 1, 1

    def loss(self, answer: Outputs, exact: Outputs) -> float:
        return max(0.0, 1 - float(unit_length(answer.embeddings) @ unit_length(exact.embeddings)))

    def errors(self, answer: Outputs, better: Outputs) -> Sizes:
        return {self.measure: self.loss(answer, better)}

    def expected_loss(self, answer: Outputs, usual: Sizes) -> float:
        return usual.get(self.measure, math.inf)

    @staticmethod
    def combined(first: float, second: float) -> float:
        return first + second


@dataclass
class Regression(Closeness):
    """Keeps the mean absolute error of the logits."""

    measure: str = "mean error"

    def loss(self, answer: Outputs, exact: Outputs) -> float:
        return float(np.abs(answer.logits - exact.logits).mean())

    def stated(self, loss: float) -> float:
        return loss


@dataclass(frozen=True)
class BestClass:
    values: Callable[[Outputs], Array]

    def __call__(self, answer: Outputs, row: Outputs) -> Array:
        best, values = self.values(answer).argmax(), self.values(row)
        return np.asarray(values[best] - np.delete(values, best))


@dataclass(frozen=True)
class Sides:
    """Of zero, for each of a row's values."""

    values: Callable[[Outputs], Array | float]

    def __call__(self, answer: Outputs, row: Outputs) -> Array:
        return np.atleast_1d(np.copysign(1, self.values(answer)) * self.values(row))


def criterion_for(promise: Promise, decision: Decision) -> Criterion:
    """All that the user takes from a classified picture. Each margin has errors of its own size."""
    classes, logits, background = decision.classes, decision.logits, decision.background
    if classes.scoring == Scoring.RAW:
        return Regression(promise.mean_error)
    margins: dict[str, Margins] = {}
    if classes.thresholds:
        least = _log_odds(np.maximum(classes.thresholds, decision.min_score or 0))
        margins["labels"] = Sides(lambda row: logits(row) - least)
    elif len(classes.names) > 1:
        # The stored errors are those of the model's own head, so words go by another name.
        name = "words" if decision.text_head else "class"
        margins[name] = BestClass(lambda row: classes.by_class(logits(row)))
    if background:
        even = _log_odds(decision.least_match)
        margins["match"] = Sides(lambda row: _log_odds(background.matches(row.embeddings)) - even)
    elif decision.min_score and not classes.thresholds:
        even = _log_odds(decision.min_score)
        margins["score"] = Sides(lambda row: _log_odds(decision.score(row)) - even)
    if decision.novelty:
        margins["known"] = Sides(decision.known_margin)
    return Choice(1 - promise.agreement, margins)


def _error(margins: Array, better: Array) -> float:
    """The mean drop of the nearest margins, among which is one that was crossed from afar."""
    nearest = margins.argsort(kind="stable")[:NEAREST]
    if better.min() < 0 and better.argmin() not in nearest:
        nearest[-1] = better.argmin()
    drops = margins[nearest] - better[nearest]
    return float(np.maximum((2 - HARMLESS_SIDE) * drops, -HARMLESS_SIDE * drops).mean())


def _log_odds(score: Array | float) -> Array:
    score = np.clip(score, TINY, 1 - TINY)
    return np.asarray(np.log(score / (1 - score)))
