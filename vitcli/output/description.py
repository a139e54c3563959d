"""A checkpoint as `inspect` shows it."""

from dataclasses import asdict
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from vitcli.checkpoints import Checkpoint
from vitcli.output.text import printable

ITEMS_SHOWN = 12


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    spec = checkpoint.spec
    architecture = asdict(spec.architecture)
    architecture = architecture.pop("encoder") | architecture
    del architecture["causal"]
    return {
        "model": {
            "weights": checkpoint.name,
            "family": spec.family,
            "parameters": checkpoint.parameters,
            "megabytes": round(sum(file.path.stat().st_size for file in checkpoint.files) / 1e6, 2),
            "computes_in": "int8 and float32" if spec.stages else spec.precision,
        },
        "architecture": architecture | {"patches": spec.num_patches},
        "preprocessing": asdict(spec.preprocessing),
        "outputs": {
            "embedding_width": spec.embedding_width,
            "num_classes": spec.num_classes,
            "scoring": spec.scoring if spec.num_classes else spec.text and spec.text.scoring,
            "classes_in_words": spec.text is not None,
            "labels": spec.labels,
        },
        **spec.history,
        "origins": checkpoint.origins,
    }


def as_table(description: dict[str, Any]) -> Table:
    origins = description.get("origins", {})
    table = Table("", Column(overflow="fold"), Column(style="dim"), box=None, show_header=False)
    for section, values in description.items():
        if section == "origins":
            continue
        table.add_row(Text(printable(section).capitalize(), "bold"))
        is_from_file = section in ("architecture", "preprocessing", "outputs")
        for name, value in values.items():
            origin = (
                origins.get("resize" if name == "resize_to" else name) if is_from_file else None
            )
            cells = f"  {name}", _shown(name, value), f"from {origin}" if origin and value else ""
            table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _shown(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        if name in ("size", "resize_to"):
            return "x".join(map(str, value))
        more = f" and {len(value) - ITEMS_SHOWN} more" if len(value) > ITEMS_SHOWN else ""
        separator = "; " if value and isinstance(value[0], str) else ", "
        return separator.join(_shown("", item) for item in value[:ITEMS_SHOWN]) + more or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else "none" if value is None else str(value)
