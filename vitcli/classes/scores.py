"""From logits to named classes with scores."""

from dataclasses import dataclass, replace

import numpy as np

from vitcli.spec import ModelSpec, Scoring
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
    is_binary: bool = False
    """One logit speaks for the second of two classes, and against the first."""
    thresholds: tuple[float, ...] = ()
    """Only of a multi-label head: the score from which each label applies."""

    @classmethod
    def of(cls, spec: ModelSpec) -> "Classes":
        """Those of a model's own head. Without labels, a class is named by its index."""
        count, names = spec.num_classes, spec.labels
        if count == 1 and spec.scoring != Scoring.RAW:
            return cls(("0", "1"), Scoring.SIGMOID, is_binary=True).named(names or ("0", "1"))
        thresholds = spec.thresholds or (0.5,) * count * (spec.scoring == Scoring.SIGMOID)
        return cls(names or tuple(map(str, range(count))), spec.scoring, thresholds=thresholds)

    def named(self, names: tuple[str, ...]) -> "Classes":
        """With other names. One name for a single logit is that of the positive class."""
        if self.is_binary and len(names) == 1:
            names = (f"not {names[0]}", *names)
        return replace(self, names=names)

    @property
    def outputs(self) -> int:
        """The length of the raw logits."""
        return 1 if self.is_binary else len(self.names)

    def by_class(self, logits: Array) -> Array:
        return np.concatenate([-logits, logits], -1) if self.is_binary else logits

    def scores(self, logits: Array) -> Array:
        values = self.by_class(logits).astype(np.float64)
        if self.scoring == Scoring.SOFTMAX:
            exponentials = np.exp(values - values.max())
            return np.asarray(exponentials / exponentials.sum())
        return np.exp(-np.logaddexp(0, -values)) if self.scoring == Scoring.SIGMOID else values

    def top(self, logits: Array, k: int) -> list[Prediction]:
        """The best classes, best first. Equal logits go by index."""
        scores, values = self.scores(logits), self.by_class(logits)
        best = np.argsort(-values, kind="stable")[:k].tolist()
        return [Prediction(i, self.names[i], float(values[i]), float(scores[i])) for i in best]

    def prediction(self, logits: Array, index: int) -> Prediction:
        logit, score = self.by_class(logits)[index], self.scores(logits)[index]
        return Prediction(index, self.names[index], float(logit), float(score))

    def chosen(self, logits: Array, min_score: float | None = None) -> list[Prediction]:
        """What a picture is filed and tagged as: its best class, or every label that passes."""
        if self.thresholds:
            ranked = self.top(logits, len(self.names))
            passing = [p for p in ranked if p.score >= self.thresholds[p.index]]
        else:
            passing = self.top(logits, 1)
        return [p for p in passing if min_score is None or p.score >= min_score]
