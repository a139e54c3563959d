"""Results as a table for people, printed picture by picture."""

import io
import shutil
from typing import BinaryIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vitcli.output.records import Layout
from vitcli.output.text import printable, significant
from vitcli.output.writer import Writer
from vitcli.results import Found, Result

DEFAULT_TOP_K = 3
MAX_WIDTH = 120
NUMBERS_SHOWN = 4


class TableWriter(Writer):
    def __init__(self, stream: BinaryIO, layout: Layout, is_continued: bool = False) -> None:
        super().__init__(stream, layout, is_continued)
        width = min(shutil.get_terminal_size().columns, MAX_WIDTH) if stream.isatty() else MAX_WIDTH
        self.console = Console(file=io.StringIO(), force_terminal=stream.isatty(), width=width)

    def encode(self, result: Result) -> bytes:
        if isinstance(result, Found):
            line = f"{significant(result.score):>9}  {printable(result.path)}\n"
            return (f"{'score':>9}  picture\n" * self.is_first + line).encode()
        of_classes, path = self.layout.vector == "logits", Text(printable(result.path), "cyan")
        # Fixed widths keep the columns of separately printed rows in line.
        path_width = (self.console.width - 22 * of_classes) // 2
        table = Table(
            Column("picture", width=path_width),
            Column("class" if of_classes else "embedding", ratio=1, overflow="fold"),
            *(Column(name, width=8, justify="right") for name in ("logit", "score") if of_classes),
            box=None,
            expand=True,
            pad_edge=False,
        )
        with self.console.capture() as captured:
            if self.is_first:
                self.console.print(table)
            if path.cell_len > path_width:  # on a line of its own, a path stays in one piece
                self.console.print(path, soft_wrap=True)
                path = Text()
            for index, cells in enumerate(self._rows(result)):
                table.add_row("" if index else path, *cells)
            table.show_header = False
            self.console.print(table)
        return captured.get().encode()

    def _rows(self, result: Result) -> list[list[Text]]:
        if result.error is not None:
            return [[Text(printable(result.error), "red")]]
        if result.embedding is not None:
            start = " ".join(f"{value:.3f}" for value in result.embedding[:NUMBERS_SHOWN])
            return [[Text(f"{start} ... ({len(result.embedding)} values)")]]
        rows = [[Text("unknown: unlike the training data", "yellow")]] if result.unknown else []
        if result.match is not None:
            fit = f"{printable(result.label or '')}, match {significant(result.match)}"
            rows = [[Text(f"unsure ({fit})", "yellow") if result.unknown else Text(fit, "green")]]
        for rank, best in enumerate(result.top(self.layout.top_k or DEFAULT_TOP_K)):
            cells = printable(best.label), f"{best.logit:.3f}", significant(best.score)
            rows.append([Text(cell, "dim" if rank else "bold") for cell in cells])
        if result.keywords:
            rows.append([Text(f"keywords: {'; '.join(result.keywords)}", "green")])
        if result.destination:
            rows.append([Text(f"-> {printable(result.destination)}", "green")])
        return rows
