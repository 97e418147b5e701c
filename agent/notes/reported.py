"""The parts of a note that show what a plain script reported: its findings, curves, tables and settings."""

import re
import shlex
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.run import Remark, Run
from agent.notes.plots import MAX_LINES, draw_curves, draw_lines, lines_of
from agent.results import keys, records
from agent.results.curves import Curve, load_curves
from agent.results.findings import better_bests, headlines
from agent.results.model import Figure, Setting, Table, converted, number_in
from agent.results.stored import load_results
from gpuexp.units import digits

MAX_CURVE_PLOTS, MAX_TABLE_PLOTS = 6, 6
MAX_SAVED_TABLES, MAX_SAVED_ROWS = 30, 60  # A printed table is shown whole.
MAX_CELL_CHARS = 60
_LEADING = re.compile(r"(\blr|learning_rate|(\b|train_)batch_size|epochs|max_steps|\bseed)$")

Plotter = Callable[[str, Callable[[], bytes]], list[str]]


def reported_variables(run: Run, folder: Path, plotted: Plotter) -> dict[str, Any]:
    stored = load_results(folder)
    saved = list(islice((table for table in stored.tables if not table.line), MAX_SAVED_TABLES))
    tables = [table for table in stored.tables if table.line] + saved
    command = f"gpu-experiment reread {run.id[-8:]} --metric"
    return {
        "findings": headlines(run.findings, run.keep),
        "bests": better_bests(run.findings),
        "curves": _curves(folder, plotted),
        "read_tables": [_table(table, number, folder, plotted) for number, table in enumerate(tables, 1)],
        "unread": "\n".join(f"# {it.line}: {it.text}\n{command} {shlex.quote(it.metric)}" for it in stored.unread),
        "settings": [] if run.source.uses_kit else _settings(stored.settings),
    }


def _settings(settings: dict[str, Setting]) -> list[tuple[str, str]]:
    """Put the hyperparameters first, since a library saves a hundred options of its own."""
    named = sorted(
        settings.items(), key=lambda it: (it[1] is None, not _LEADING.search(it[0]), not keys.is_setting(it[0]))
    )
    return [(name[:MAX_CELL_CHARS], str(value)[:MAX_CELL_CHARS]) for name, value in named]


def _curves(folder: Path, plotted: Plotter) -> list[dict[str, Any]]:
    """Return the curve plots. Curves of one thing on one axis, like train/loss and val_loss, share one."""
    groups: dict[tuple[str, str, str], list[Curve]] = {}
    for curve in (curve for curve in load_curves(folder) if not keys.is_aside(curve.key)):
        groups.setdefault((keys.without_phase(curve.key), curve.x, curve.unit), []).append(curve)

    def moves(curve: Curve) -> bool:
        return len({x for x, _ in curve.points}) > 1 and len({y for _, y in curve.points}) > 1

    moving = [(about, curves) for about, curves in groups.items() if any(map(moves, curves))]
    drawn = []
    for number, ((name, x, unit), curves) in enumerate(moving[:MAX_CURVE_PLOTS], 1):
        # The Trainer's one `train_loss` is the mean of the whole run, and not a point of the curve.
        curves = [it for it in curves if len(it.points) > 1 or keys.phase_of(it.key) != "train"][:MAX_LINES]
        name = name if curves[1:] else curves[0].key
        picture = partial(draw_curves, curves, x or "value no.", f"{name} ({unit})" if unit else name)
        sources = ", ".join(dict.fromkeys(curve.source for curve in curves))
        names = [curve.key for curve in curves]
        drawn.append({"names": names, "source": sources, "plots": plotted(f"series-{number}.png", picture)})
    return drawn


def _table(table: Table, number: int, folder: Path, plotted: Plotter) -> dict[str, Any]:
    rows, half = table.rows, MAX_SAVED_ROWS // 2
    if not table.line and len(rows) > MAX_SAVED_ROWS:
        rows = rows[:half] + rows[-half:]
    picture = _picture(table) if number <= MAX_TABLE_PLOTS else None
    limit = None if table.line else MAX_CELL_CHARS
    return table.model_dump(include={"title", "source", "line", "labels"}) | {
        "columns": [name[:limit] for name in table.columns],
        "rows": [[_shown(cell)[:limit] for cell in row] for row in rows],
        "omitted": table.omitted + len(table.rows) - len(rows),
        "is_linked": (folder / table.source).is_file() or (folder / "files" / table.source).is_file(),
        "plots": plotted(f"table-{number}.png", picture) if picture else [],
    }


def _shown(cell: int | float | str | None) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else digits(cell)


def _picture(table: Table) -> Callable[[], bytes] | None:
    """Plot the columns that measure the same thing as the headline's over the table's first size."""
    if not table.sizes or table.sizes[0] not in table.columns:
        return None
    from agent.results.cells import parse_cell

    rows, units = [], dict[str, str]()
    for cells in table.rows:
        row = {}
        for name, text in zip(table.columns, cells, strict=False):
            cell = parse_cell(text) if isinstance(text, str) else text
            unit = cell.unit if isinstance(cell, Figure) else ""
            if name in table.labels:
                row[name] = records.Cell(value=text)
            elif (value := number_in(cell)) is not None:
                row[name] = records.Cell(value=converted(value, unit, units.setdefault(name, unit)), unit=units[name])
        rows.append(row)
    x, others = table.sizes[0], (*table.sizes, "")
    measured = [name for name in units if name not in others and not keys.is_counter(name)]
    sizes = {float(row[x].value or 0) for row in rows if x in row}
    if len(sizes) < 3 or not measured or (len(sizes) < len(rows) and not table.labels):
        return None
    kinds = {name: (keys.meaning(name, units[name]), units[name], name.partition("(")[2]) for name in measured}
    first = max(measured, key=lambda name: list(kinds.values()).count(kinds[name]))
    is_wide = 0 < 10 * min(sizes) <= max(sizes)
    alike = [name for name in measured if kinds[name] == kinds[first]]
    plot = records.Plot(x=x, y=alike, by=next(iter(table.labels), None), log="x" if is_wide else "")
    lines = lines_of(records.Table(Remark(text=""), rows), plot)
    return partial(draw_lines, lines, plot) if lines else None
