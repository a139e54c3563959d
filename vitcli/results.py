"""What a model says about one input."""

from dataclasses import dataclass, field

from vitcli.classes.scores import Classes, Prediction
from vitcli.images.sources import Source
from vitcli.vectors import Array


@dataclass(frozen=True, eq=False)
class Result:
    """Either `error` is set, or the values that were asked for are."""

    source: Source = field(repr=False)
    logits: Array | None = None
    embedding: Array | None = None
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
        """The best classes, best first. A failed input has none."""
        return [] if self.logits is None else self.classes.top(self.logits, k)
