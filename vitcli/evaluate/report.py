"""An evaluation as one self-contained HTML page."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from vitcli.errors import ImageError
from vitcli.evaluate.job import Evaluation
from vitcli.images.preprocessing import thumbnail
from vitcli.images.sources import Source
from vitcli.output.text import printable
from vitcli.storage.atomic import write_whole

MAX_THUMBNAILS = 300
MAX_MATRIX_CLASSES = 60
THUMBNAIL_SIDE = 200


def write_report(evaluation: Evaluation, path: Path) -> None:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    matrix, classes = evaluation.confusion, range(len(evaluation.classes))
    errors = [sum(matrix[i]) + sum(row[i] for row in matrix) - 2 * matrix[i][i] for i in classes]
    page = environment.from_string(template).render(
        evaluation=evaluation,
        in_matrix=sorted(sorted(classes, key=lambda index: -errors[index])[:MAX_MATRIX_CLASSES]),
        pictured=[(m, _jpeg(m.path)) for m in evaluation.mistakes[:MAX_THUMBNAILS]],
    )
    write_whole(path, page.encode())


def _jpeg(path: str) -> str | None:
    content = io.BytesIO()
    try:
        small = thumbnail(Source(path), THUMBNAIL_SIDE)
    except ImageError:  # a row of a tensor batch, or a file that has gone since
        return None
    small.info.clear()  # a shared report should not carry a photo's comments or profile
    small.save(content, "JPEG", quality=80)
    return base64.b64encode(content.getvalue()).decode()
