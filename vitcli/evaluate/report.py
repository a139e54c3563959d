"""An evaluation as one self-contained HTML page."""

from pathlib import Path

from vitcli.evaluate.job import Evaluation
from vitcli.images.sources import Source
from vitcli.output.pages import thumbnails, write_page

MAX_THUMBNAILS = 300
MAX_MATRIX_CLASSES = 60


def write_report(evaluation: Evaluation, path: Path) -> None:
    matrix, classes = evaluation.confusion, range(len(evaluation.classes))
    errors = [sum(matrix[i]) + sum(row[i] for row in matrix) - 2 * matrix[i][i] for i in classes]
    pictured = evaluation.mistakes[:MAX_THUMBNAILS]
    write_page(
        Path(__file__).with_name("report.html"),
        path,
        title=f"{evaluation.model} on {evaluation.data}",
        evaluation=evaluation,
        in_matrix=sorted(sorted(classes, key=lambda index: -errors[index])[:MAX_MATRIX_CLASSES]),
        pictured=pictured,
        jpegs=thumbnails(Source(mistake.path) for mistake in pictured),
    )
