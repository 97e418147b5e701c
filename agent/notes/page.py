"""The variables of a note's template."""

import re
import shlex
import tomllib
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.files import list_files, write_atomically
from agent.core.run import Remark, Run
from agent.core.spec import RunSpec
from agent.core.text import tail
from agent.core.workspace import asset
from agent.notes.plots import draw, lines_of
from agent.notes.timeline import draw_telemetry
from agent.results.curves import Curve, load_curves
from agent.results.profiling import analyses
from agent.results.records import Cell, Plot, Records, Table, read_records
from agent.results.telemetry import read_telemetry

MAX_TABLES, MAX_PLOTS, MAX_ROWS, MAX_FILES, LOG_LINES = 30, 4, 60, 30, 50
MAX_CURVE_PLOTS = 6
PLOTTED_FROM_S = 3

Plotter = Callable[[str, Callable[[], bytes]], list[str]]


@cache
def _references() -> dict[str, Any]:
    return tomllib.loads(asset("experiments/references.toml").read_text("utf-8"))


def variables(run: Run, folder: Path, drawing: bool = True) -> dict[str, Any]:
    """Return the variables of note.md.j2. With `drawing`, also draw any plot that the run's folder lacks."""

    def plotted(name: str, picture: Callable[[], bytes]) -> list[str]:
        if drawing and not (folder / "plots" / name).exists():
            write_atomically(folder / "plots" / name, picture())
        return [f"{run.dir}/plots/{name}"]

    records = read_records(folder) if run.source.uses_kit else Records()
    tables = islice((table for table in records.tables.values() if table.rows), MAX_TABLES)
    return {
        "run": run,
        "references": _references().get(run.experiment, {}) if run.source.uses_kit else {},
        "explanations": records.remarks["explanation"],
        "tables": [_table(table, number, plotted) for number, table in enumerate(tables, 1)],
        "curves": _curves(folder, plotted),
        "telemetry": _telemetry(run, folder, plotted),
        "profiles": _profiles(run, folder, plotted),
        "clocks": sorted(records.clocks),
        "files": [
            {"name": name, "bytes": path.stat().st_size}
            for name, path in islice(list_files(folder / "files"), MAX_FILES)
        ],
        "log_tail": log_tail(folder),
        "command": command(run),
    }


def _telemetry(run: Run, folder: Path, plotted: Plotter) -> list[dict[str, Any]]:
    """Return the telemetry plot, if the run was long enough to have one."""
    is_long = any(node["seconds"] >= PLOTTED_FROM_S for node in run.usage)
    if (folder / "plots/telemetry.png").exists() or (is_long and read_telemetry(folder)):
        return [{"plots": plotted("telemetry.png", lambda: draw_telemetry(read_telemetry(folder)))}]
    return []


def _profiles(run: Run, folder: Path, plotted: Plotter) -> list[dict[str, Any]]:
    shown = []
    for analysis in analyses(run, folder)[0]:
        plots = []
        if (tree := analysis.tree) and tree.total_us:
            from agent.results.analysis.trace.flame import flame_graph

            plots = plotted("flame.png", partial(flame_graph, tree))
        shown.append({"analysis": analysis, "plots": plots})
    return shown


def log_tail(folder: Path) -> str:
    return "\n".join(tail(folder / "log.txt", LOG_LINES))


def _table(table: Table, number: int, plotted: Plotter) -> dict[str, Any]:
    images = []
    for position, plot in enumerate(table.plots[:MAX_PLOTS], 1):
        if lines_of(table, plot):
            images += plotted(f"{number}-{position}.png", partial(draw, table, plot))
    rows = table.rows if len(table.rows) <= MAX_ROWS else table.rows[: MAX_ROWS // 2] + table.rows[-MAX_ROWS // 2 :]
    return {
        "title": table.title,
        "columns": list(dict.fromkeys(column for row in rows for column in row)),
        "rows": rows,
        "omitted": len(table.rows) - len(rows),
        "host_bound": any(cell.host_bound for row in rows for cell in row.values()),
        "plots": images,
        "empty_plots": [plot for plot in table.plots if not lines_of(table, plot)],
    }


def _curves(folder: Path, plotted: Plotter) -> list[dict[str, Any]]:
    """Return the curve plots. Curves with the same source and last word, like train_loss and val_loss, share one."""
    groups: dict[tuple[str, str, str], list[Curve]] = {}
    for curve in load_curves(folder):
        if len({y for _, y in curve.points}) > 1 and len({x for x, _ in curve.points}) > 1:
            groups.setdefault((curve.source, curve.x, re.split(r"[_./ ]", curve.key)[-1]), []).append(curve)
    drawn = []
    for number, ((source, x, _), curves) in enumerate(islice(groups.items(), MAX_CURVE_PLOTS), 1):
        keys, x = [curve.key for curve in curves], x or ("match" if source == "log.txt" else "row")
        rows = [{x: Cell(value=at), c.key: Cell(value=y)} for c in curves for at, y in c.points]
        table, plot = Table(Remark(text=""), rows), Plot(x=x, y=keys, by=None, log="")
        if lines_of(table, plot):
            plots = plotted(f"curve-{number}.png", partial(draw, table, plot, from_zero=False))
            drawn.append({"names": keys, "source": source, "plots": plots})
    return drawn


def command(run: Run) -> str:
    """Return the command that repeats a run."""
    source = run.source
    spec = RunSpec.from_run(run).model_dump(exclude_unset=True, exclude={"why", "allow_busy"})
    implied = {"lang": "en", "seed": 0 if source.uses_kit else None, "root": "." if source.command else None}
    needed = {name: value for name, value in spec.items() if (name, value) not in implied.items()}
    words = RunSpec.model_construct(**needed).command_line()
    at = 2 if source.command else 0  # After --command and its text.
    program = words[:at] or [source.origin]
    return shlex.join(["gpu-experiment", "run", *program, "--host", run.host, *words[at:]])
