"""What a model says about one input."""

from dataclasses import dataclass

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
    """With `reject_unknown`: whether the picture is far from the training data."""
    destination: str | None = None
    """Where sorting filed the picture."""

    def __init__(
        self, source: Source, classes: Classes = NO_CLASSES, *, error: str | None = None
    ) -> None:
        self.source, self.classes = source, classes
        self.path, self.error = source.name, error

    def top(self, k: int = 5) -> list[Prediction]:
        """The best classes, best first. A failed input has none."""
        return [] if self.logits is None else self.classes.top(self.logits, k)
