"""Which class a picture is, if any, as plain functions of one row of a model's outputs.

Each margin is signed: from zero up the picture passes, and its size says how surely.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitcli.classes.background import DEFAULT_MATCH, Background
from vitcli.classes.novelty import Novelty
from vitcli.classes.scores import Classes, Prediction
from vitcli.classes.words import TextHead
from vitcli.engines import Outputs
from vitcli.vectors import Array


@dataclass(frozen=True)
class Decision:
    classes: Classes
    text_head: TextHead | None = None
    background: Background | None = None
    """With classes in words: gives the score, which then also says what is unknown."""
    novelty: Novelty | None = None
    """With a trained head: says what is unknown."""
    min_score: float | None = None

    def logits(self, row: Outputs) -> Array:
        logits: Array = self.text_head.logits(row.embeddings) if self.text_head else row.logits
        return logits

    def score(self, row: Outputs) -> float:
        """What `min_score` is compared with: the highest match, or else the best class's score."""
        if self.background:
            return float(self.background.matches(row.embeddings).max())
        return float(self.classes.scores(self.logits(row)).max())

    def known_margin(self, row: Outputs) -> float:
        if self.background:
            return self.score(row) - self.least_match
        if self.novelty:
            return self.novelty.similarity(row.embeddings) - self.novelty.min_similarity
        return math.inf

    def verdict(self, row: Outputs) -> Verdict:
        logits = self.logits(row)
        if not self.background:
            return Verdict(self, logits, self.known_margin(row) < 0 if self.novelty else None)
        matches = self.background.matches(row.embeddings)
        passes = matches >= self.least_match
        # Of the classes that fit, the model's own favourite: "a dog" before "an animal".
        best = int(np.argmax(np.where(passes, logits, -np.inf) if passes.any() else matches))
        return Verdict(self, logits, not passes.any(), best, float(matches[best]))

    @property
    def least_match(self) -> float:
        return DEFAULT_MATCH if self.min_score is None else self.min_score


class Verdict(NamedTuple):
    decision: Decision
    logits: Array
    unknown: bool | None
    matched: int | None = None
    """Of classes in words: the one that fits, or else comes closest."""
    match: float | None = None

    def chosen(self) -> list[Prediction]:
        """What the picture is filed and tagged as. It is unsure if there is nothing."""
        if self.unknown:
            return []
        if self.matched is None:
            return self.decision.classes.chosen(self.logits, self.decision.min_score)
        return [self.closest()]

    def closest(self) -> Prediction:
        classes = self.decision.classes
        best = int(classes.by_class(self.logits).argmax()) if self.matched is None else self.matched
        return classes.prediction(self.logits, best)
