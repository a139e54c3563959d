"""Self-contained HTML pages, with thumbnails. Each template extends page.html."""

import base64
import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vitcli.errors import ImageError, UsageError
from vitcli.images.preprocessing import thumbnail
from vitcli.images.sources import Source
from vitcli.output.text import printable, significant
from vitcli.spec import DEFAULT_MAX_PIXELS
from vitcli.storage.atomic import write_whole
from vitcli.storage.outputs import claim

THUMBNAIL_SIDE = 200
DECODED_AT_ONCE = 8


def claim_page(
    path: Path, overwrite: bool, inputs: Iterable[str | Path | int], records: Path | None
) -> AbstractContextManager[None]:
    if records and os.path.realpath(records) == os.path.realpath(path):
        raise UsageError(f"{path}: is named for both --report and -o. Give each its own file.")
    return claim(path, overwrite, inputs, (".html", ".htm"))


def write_page(template: Path, path: Path, **values: object) -> None:
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=_as_text,
    )
    environment.filters["significant"] = significant
    write_whole(path, environment.get_template(template.name).render(values).encode())


def thumbnails(sources: Iterable[Source], max_pixels: int = DEFAULT_MAX_PIXELS) -> dict[str, str]:
    """JPEGs in Base64 by name, and nothing for a tensor or a file that has gone since."""
    distinct = {source.name: source for source in sources}
    with ThreadPoolExecutor(DECODED_AT_ONCE) as pool:
        jpegs = pool.map(partial(_jpeg, max_pixels=max_pixels), distinct.values())
        return dict(zip(distinct, jpegs, strict=True))


def _jpeg(source: Source, max_pixels: int) -> str:
    content = io.BytesIO()
    try:
        small = thumbnail(source, THUMBNAIL_SIDE, max_pixels)
    except ImageError:
        return ""
    small.info.clear()  # a shared report should not carry a photo's comments or profile
    small.save(content, "JPEG", quality=80)
    return base64.b64encode(content.getvalue()).decode()


def _as_text(value: object) -> object:
    # What a macro returns is a subclass: markup whose texts have been through here already.
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value
