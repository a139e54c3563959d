"""From logits to named classes with scores."""

from dataclasses import dataclass

import numpy as np

from vitcli.spec import Scoring
from vitcli.vectors import Array


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    logit: float
    score: float


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    scoring: Scoring = Scoring.SOFTMAX

    def scores(self, logits: Array) -> Array:
        values = logits.astype(np.float64)
        if self.scoring == Scoring.SOFTMAX:
            exponentials = np.exp(values - values.max())
            return np.asarray(exponentials / exponentials.sum())
        return np.exp(-np.logaddexp(0, -values)) if self.scoring == Scoring.SIGMOID else values

    def top(self, logits: Array, k: int) -> list[Prediction]:
        """The best classes, best first. Equal logits go by index."""
        scores, best = self.scores(logits), np.argsort(-logits, kind="stable")[:k].tolist()
        return [Prediction(i, self.names[i], float(logits[i]), float(scores[i])) for i in best]
