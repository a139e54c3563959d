"""An evaluation on a terminal."""

from collections.abc import Sequence
from dataclasses import astuple

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from vitcli.evaluate.evaluation import Evaluation
from vitcli.output.text import printable

MAX_MATRIX_CLASSES = 12
MAX_CLASS_ROWS = 40
ROWS_SHOWN = 10


def as_tables(evaluation: Evaluation) -> RenderableType:
    classes, title = evaluation.classes, "Classes"
    if len(classes) > MAX_CLASS_ROWS:
        classes = sorted(classes, key=lambda score: score.f1)[:MAX_CLASS_ROWS]
        title = f"The {MAX_CLASS_ROWS} worst of {len(evaluation.classes)} classes"
    names = ("class", "pictures", "precision", "recall", "F1", *["AP"] * evaluation.multi_label)
    tables = [_table(title, names, [astuple(score)[1:][: len(names)] for score in classes])]
    if len(evaluation.classes) <= MAX_MATRIX_CLASSES:
        labels = [score.label for score in classes]
        rows = [(label, *row) for label, row in zip(labels, evaluation.confusion, strict=True)]
        tables.append(_table("Confusion matrix", ("true \\ predicted", *labels), rows))
    else:
        commonest = evaluation.confusions()[:ROWS_SHOWN]
        tables.append(_table("Commonest confusions", ("pictures", "true", "predicted"), commonest))
    kept = list(map(astuple, evaluation.thresholds))
    tables.append(_table("By threshold", ("--min-score", "precision", "coverage"), kept))
    advice = [
        (
            f"{a.precision:.0%}",
            "out of reach" if a.min_score is None else str(a.min_score),
            a.coverage,
        )
        for a in evaluation.min_scores
    ]
    tables.append(_table("For a precision", ("precision", "--min-score", "coverage"), advice))
    parts: list[RenderableType] = [
        p for table in tables if table.row_count for p in (table, Text())
    ]
    mistakes = [
        f"{m.score:.3f}  {m.path}: {m.label}, taken for {m.predicted}"
        for m in evaluation.mistakes[:ROWS_SHOWN]
    ]
    parts += _lines(f"Most confident of {len(evaluation.mistakes)} mistakes", mistakes)
    failures = [f"{failure.path}: {failure.error}" for failure in evaluation.failures[:ROWS_SHOWN]]
    parts += _lines(f"{evaluation.failed} failed", failures)
    return Group(*parts, Text(printable(evaluation.summary()), "bold"))


def _lines(title: str, lines: list[str]) -> list[Text]:
    """Not a table, which would break the paths."""
    whole = [Text(printable(line), no_wrap=True, overflow="ignore") for line in lines]
    return [Text(title, "italic"), *whole, Text()] if lines else []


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
        shown = ("-" if c is None else f"{c:.3f}" if isinstance(c, float) else str(c) for c in row)
        table.add_row(*(Text(printable(cell)) for cell in shown))
    return table
