"""The record of an evaluation, and its form on a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from vitcli.output.text import printable

MAX_MATRIX_CLASSES = 12
MAX_CLASS_ROWS = 40
ROWS_SHOWN = 10


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    support: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Mistake:
    path: str
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class Failure:
    path: str
    error: str


@dataclass(frozen=True)
class Evaluation:
    model: str
    data: str
    evaluated: int
    failed: int
    top1: float
    top5: float
    classes: list[ClassScore]
    """Those that occur in the data or were predicted, by index."""
    confusion: list[list[int]]
    """A row for each true class and a column for each predicted one, as in `classes`."""
    mistakes: list[Mistake]
    """Most confident first."""
    failures: list[Failure]
    skipped_classes: dict[str, int]
    passed_over: dict[str, int]

    def summary(self) -> str:
        text = f"Top-1 {self.top1:.2%}, top-5 {self.top5:.2%} on {self.evaluated} pictures. "
        text += f"{self.failed} failed and are not counted."
        if self.skipped_classes:
            skipped = ", ".join(f"{name} ({count})" for name, count in self.skipped_classes.items())
            text += f" Left out as unknown to the model: {skipped}."
        return text

    def confusions(self) -> list[tuple[int, str, str]]:
        """Count, true label and predicted label of each kind of mistake, commonest first."""
        cells = [
            (count, self.classes[row].label, self.classes[column].label)
            for row, counts in enumerate(self.confusion)
            for column, count in enumerate(counts)
            if count and row != column
        ]
        return sorted(cells, key=lambda cell: -cell[0])


def as_tables(evaluation: Evaluation) -> RenderableType:
    classes, title = evaluation.classes, "Classes"
    if len(classes) > MAX_CLASS_ROWS:
        classes = sorted(classes, key=lambda score: score.f1)[:MAX_CLASS_ROWS]
        title = f"The {MAX_CLASS_ROWS} worst of {len(evaluation.classes)} classes"
    scores = [(c.label, c.support, c.precision, c.recall, c.f1) for c in classes]
    tables = [_table(title, ("class", "pictures", "precision", "recall", "F1"), scores)]
    if len(evaluation.classes) <= MAX_MATRIX_CLASSES:
        labels = [score.label for score in classes]
        rows = [(label, *row) for label, row in zip(labels, evaluation.confusion, strict=True)]
        tables.append(_table("Confusion matrix", ("true \\ predicted", *labels), rows))
    else:
        commonest = evaluation.confusions()[:ROWS_SHOWN]
        tables.append(_table("Commonest confusions", ("pictures", "true", "predicted"), commonest))
    mistakes = [(m.path, m.label, m.predicted, m.score) for m in evaluation.mistakes[:ROWS_SHOWN]]
    title = f"Most confident of {len(evaluation.mistakes)} mistakes"
    tables.append(_table(title, ("picture", "true", "predicted", "score"), mistakes))
    failures = [(failure.path, failure.error) for failure in evaluation.failures[:ROWS_SHOWN]]
    tables.append(_table(f"{evaluation.failed} failed", ("picture", "error"), failures))
    parts = [part for table in tables if table.row_count for part in (table, Text())]
    return Group(*parts, Text(printable(evaluation.summary()), "bold"))


def _table(title: str, names: tuple[str, ...], rows: Sequence[tuple[object, ...]]) -> Table:
    columns = [
        Column(
            Text(printable(name)),
            justify="left" if isinstance(cell, str) else "right",
            overflow="fold",
        )
        for name, cell in zip(names, rows[0] if rows else names, strict=True)
    ]
    table = Table(*columns, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(Text(f"{c:.3f}" if isinstance(c, float) else printable(str(c))) for c in row)
        )
    return table
