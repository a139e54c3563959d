"""What a model says about one input."""

from dataclasses import dataclass

from vitcli.classes.decision import Verdict
from vitcli.classes.scores import Classes, Prediction
from vitcli.images.sources import Source
from vitcli.vectors import Array

NO_CLASSES = Classes()


@dataclass(eq=False, init=False)
class Result:
    """Either `error` is set, or the values that were asked for are.

    The fields are the columns that a data frame of results gets.
    """

    path: str
    logits: Array | None = None
    embedding: Array | None = None
    error: str | None = None
    unknown: bool | None = None
    """With `reject_unknown`: whether it fits no class in words, or is unlike the training data."""
    label: str | None = None
    """With classes in words and `reject_unknown`: the one that fits, or else comes closest."""
    match: float | None = None
    """How well that class fits, from 0 to 1."""
    keywords: list[str] | None = None
    """What tagging put in its sidecars."""
    destination: str | None = None
    """Where sorting filed the picture; of several labels, under the best."""

    def __init__(
        self, source: Source, classes: Classes = NO_CLASSES, *, error: str | None = None
    ) -> None:
        self.source, self.classes = source, classes
        self.path, self.error = source.name, error
        self.verdict: Verdict | None = None

    @property
    def chosen(self) -> list[Prediction]:
        """What the picture is filed and tagged as. It is unsure if there is nothing."""
        return self.verdict.chosen() if self.verdict else []

    def top(self, k: int = 5) -> list[Prediction]:
        """The best classes, best first. A failed input has none."""
        return [] if self.logits is None else self.classes.top(self.logits, k)


class Found(Result):
    """A picture that a search gives."""

    def __init__(self, source: Source, score: float) -> None:
        super().__init__(source)
        self.score = score

    def __repr__(self) -> str:
        return f"Found(path={self.path!r}, score={self.score!r})"
