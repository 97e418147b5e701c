"""Lines and tables on standard output. Text from a host or a script loses its terminal escapes here."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from agent.core.text import printable

MAX_SHOWN = 30


def say(text: str = "", **style: Any) -> None:
    click.secho(printable(text), **style)


def labelled(label: str, text: str, **style: Any) -> None:
    say(f"{label + ':':<8} {text}", **style)


def caution(text: str) -> None:
    labelled("Caution", text, fg="yellow")


def next_step(text: str) -> None:
    labelled("Next", text, fg="yellow")


def say_omitted(items: Sequence[object]) -> None:
    if len(items) > MAX_SHOWN:
        say(f"... and {len(items) - MAX_SHOWN:,} more; --json lists them all.")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, less any that is None in every row.

    Nothing is wrapped or cut, so that ids can be copied. rich's own table does one or the other in a narrow terminal.
    """
    columns = [column for column in zip(header, *rows, strict=True) if any(cell is not None for cell in column[1:])]
    texts = [[" ".join(printable("–" if cell is None else str(cell)).split()) for cell in column] for column in columns]
    widths = [max(map(cell_len, column)) for column in texts]
    for number, line in enumerate(zip(*texts, strict=True)):
        click.secho("  ".join(map(set_cell_size, line, widths)).rstrip(), bold=number == 0)
