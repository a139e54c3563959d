"""Sections of named values, such as a model's description or a job's report, as a table."""

from typing import Any

from rich.table import Column, Table
from rich.text import Text

from vitcli.output.text import printable

ITEMS_SHOWN = 12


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
