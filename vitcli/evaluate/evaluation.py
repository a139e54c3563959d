"""What an evaluation found."""

from dataclasses import dataclass

from vitcli.evaluate.curves import Advice, Threshold


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    support: int
    precision: float
    recall: float
    f1: float
    average_precision: float | None
    """With several labels to a picture, for a label that occurs."""


@dataclass(frozen=True)
class Mistake:
    path: str
    label: str
    predicted: str
    score: float
    """Of the wrong answer. For a label that was missed, 1 less its score."""


@dataclass(frozen=True)
class Failure:
    path: str
    error: str


@dataclass(frozen=True)
class Totals:
    evaluated: int
    top1: float
    """With several labels, the share of labelled pictures whose best label is one of theirs."""
    top5: float
    mean_ap: float | None

    def __str__(self) -> str:
        if self.mean_ap is not None:
            return (
                f"Mean AP {self.mean_ap:.2%}, top-1 {self.top1:.2%} on {self.evaluated} pictures."
            )
        return f"Top-1 {self.top1:.2%}, top-5 {self.top5:.2%} on {self.evaluated} pictures."


@dataclass(frozen=True)
class Evaluation(Totals):
    model: str
    data: str
    failed: int
    multi_label: bool
    trained_on: int | None
    """How many of the pictures taught the model; none if it does not say which did."""
    unseen: Totals | None
    """Of the other pictures, where there are both kinds."""
    thresholds: list[Threshold]
    """Like `min_scores`, without the pictures that taught the model, if there are others."""
    min_scores: list[Advice]
    classes: list[ClassScore]
    """Those that occur in the data or were predicted, by index."""
    confusion: list[list[int]]
    """A row for each true class and a column for each predicted one, as in `classes`.

    With several labels, a label that was missed counts against each one wrongly given.
    """
    mistakes: list[Mistake]
    """Most confident first."""
    failures: list[Failure]
    skipped_classes: dict[str, int]
    passed_over: dict[str, int]

    def summary(self) -> str:
        text = f"{self} {self.failed} failed and are not counted."
        if self.skipped_classes:
            skipped = ", ".join(f"{name} ({count})" for name, count in self.skipped_classes.items())
            text += f" Left out as unknown to the model: {skipped}."
        return f"{text} {self.remark()}".rstrip()

    def remark(self) -> str:
        if not self.trained_on:
            return ""
        rest = f"The others: {self.unseen}" if self.unseen else "That is all of them: try new ones."
        return f"The model was trained on {self.trained_on} of the pictures. {rest}"

    def confusions(self) -> list[tuple[int, str, str]]:
        """Count, true label and predicted label of each kind of mistake, commonest first."""
        cells = [
            (count, self.classes[row].label, self.classes[column].label)
            for row, counts in enumerate(self.confusion)
            for column, count in enumerate(counts)
            if count and row != column
        ]
        return sorted(cells, key=lambda cell: -cell[0])
