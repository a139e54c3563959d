"""What a model says about one input."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitcli.images.sources import Source
from vitcli.spec import Scoring

Vector = NDArray[Any]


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

    def scores(self, logits: Vector) -> Vector:
        values = logits.astype(np.float64)
        if self.scoring == Scoring.SOFTMAX:
            exponentials = np.exp(values - values.max())
            return np.asarray(exponentials / exponentials.sum())
        return np.exp(-np.logaddexp(0, -values)) if self.scoring == Scoring.SIGMOID else values


@dataclass(frozen=True, eq=False)
class Result:
    """Either `error` is set, or the values that were asked for are."""

    source: Source = field(repr=False)
    logits: Vector | None = None
    embedding: Vector | None = None
    error: str | None = None
    unknown: bool | None = None
    """With `reject_unknown`: whether the picture is far from the training data."""
    destination: str | None = None
    """Where sorting filed the picture."""
    classes: Classes = field(default=Classes(), repr=False)

    @property
    def path(self) -> str:
        return self.source.name

    def top(self, k: int = 5) -> list[Prediction]:
        """The best classes, best first. Equal logits go by index; a failed input has none."""
        if self.logits is None:
            return []
        scores = self.classes.scores(self.logits)
        best = np.argsort(-self.logits, kind="stable")[:k].tolist()
        names = self.classes.names
        return [Prediction(i, names[i], float(self.logits[i]), float(scores[i])) for i in best]
