"""A table in the terminal: aligned and coloured on a screen, and never cut short in a pipe."""

import sys
from collections.abc import Collection, Sequence

from retold.reports.inert import inert

Cell = str | tuple[str, str]
"""Text, or text and its style."""


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[Cell]], right: Collection[str] = ()
) -> None:
    """`right` names the columns of figures."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    if sys.stdout.isatty():
        _print_styled(headers, cells, right)
        return
    texts = [list(headers), *([text for text, _ in row] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        padded = (
            text.rjust(width) if header in right else text.ljust(width)
            for text, width, header in zip(row, widths, headers, strict=True)
        )
        print("  ".join(padded).rstrip())


def _cell(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return inert(text).replace("\n", " ").replace("\t", " "), style


def _print_styled(
    headers: Sequence[str], rows: list[list[tuple[str, str]]], right: Collection[str]
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        figures = header in right
        table.add_column(
            Text(inert(header)),
            justify="right" if figures else "left",
            no_wrap=figures,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(text, style) for text, style in row))
    Console(highlight=False).print(table)
