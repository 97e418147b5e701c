"""A sweep's note and its plots, made from its record and its runs alone."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.files import locked, write_atomically
from agent.core.run import Finding, Run, money
from agent.core.store import RunStore, read_each, read_stored
from agent.core.workspace import Workspace
from agent.notes.blocks import Block, Render, write_block
from agent.notes.memory import History
from agent.notes.notebook import OWN_SECTION, Notebook
from agent.notes.plots import MAX_LINES, OFF_SCALE, Points, draw_lines, is_number
from agent.results.records import Cell, Plot
from agent.workflows.studies import inputs
from agent.workflows.studies.sweep import plots
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.ranking import Done, finding_of, findings
from agent.workflows.studies.sweep.results import Record, Sweep, already_running
from agent.workflows.studies.sweep.scaling import Scaling
from gpuexp.signature import as_typed

_SCALING, _CURVES, _SEARCH = "scaling.png", "curves.png", "search.png"
MAX_COLUMNS, MAX_PLOTS = 5, 3


def write_note(workspace: Workspace, record: Record) -> None:
    sweep = Sweep.of(record, RunStore(workspace))
    if not record.settled:  # Points that were queued before an edit may have been downloaded only now.
        for label in inputs.superseded(sweep.runs, RunStore(workspace)):
            del sweep.runs[label], record.runs[label]
    with locked(workspace.notebook):
        note = _path(workspace, record)
        record.note = workspace.relative(note)
        record.save(workspace)
        if not note.exists():  # Claims the name, so that drawing needs no lock.
            write_block(note, "", after_new=OWN_SECTION[record.lang])
    Notebook(workspace).write([block(workspace, sweep)])
    record.settled = all(run.ended for run in sweep.runs.values())
    record.save(workspace)


def renew(store: RunStore, runs: Iterable[Run], unless: Callable[[Sweep], bool] = lambda _: False) -> None:
    """Write again the notes of the sweeps that rank any of `runs`. A note that was deleted stays so."""
    ids, workspace = {run.id for run in runs if run.part_of}, store.workspace
    for found in read_each(_records(store) if ids else (), Record, damaged=lambda _: None):
        if ids.isdisjoint(found.runs.values()) or (found.note and not _path(workspace, found).exists()):
            continue
        if unless(Sweep.of(found, store)):  # Before the lock, which would turn away a sweep that starts just now.
            continue
        try:
            with locked(found.path(workspace).parent, instead_of_waiting=(running := already_running())):
                write_note(workspace, read_stored(found.path(workspace), Record))
        except UsageError as error:
            if error is not running:  # The process that runs it writes the note at its end.
                raise


def settle(store: RunStore, runs: Iterable[Run]) -> None:
    """For a sweep that was detached or cut off, and whose last point something else has brought home."""
    renew(
        store, runs, unless=lambda sweep: sweep.record.settled or not all(r.is_published for r in sweep.runs.values())
    )


def _records(store: RunStore) -> Iterator[Path]:
    return store.workspace.notebook.glob("sweeps/*/sweep.json")


def settled(store: RunStore, damaged: Callable[[UsageError], object]) -> Iterator[Sweep]:
    """Those whose note their runs should give again as it stands. A note may be deleted."""
    for record in read_each(_records(store), Record, damaged):
        if record.settled and _path(store.workspace, record).exists():
            yield Sweep.of(record, store)


def block(workspace: Workspace, sweep: Sweep, drawing: bool = True) -> Block:
    note, lang = _path(workspace, sweep.record), sweep.record.lang

    def text(render: Render) -> str:
        if not sweep.runs:
            return render("empty.md.j2", note, lang, name=note.stem, history=History(origin="", note=""))
        for name, (lines, plot) in _drawings(sweep).items() if drawing else ():
            image = draw_lines(dict(list(lines.items())[:MAX_LINES]), plot, from_zero=name == _SCALING)
            write_atomically(note.parent / "plots" / note.stem / name, image)
        folder, own = note.parent / "plots" / note.stem, {}
        if curves := plots.curves_of(sweep, RunStore(workspace)):
            own[_CURVES] = partial(plots.draw_curves, curves, len(sweep.ranking))
        if sweep.record.trials and sweep.best:
            own[_SEARCH] = partial(plots.draw_search, sweep)
        for name, draw in own.items() if drawing else ():
            write_atomically(folder / name, draw())
        paths = {name.removesuffix(".png"): workspace.relative(folder / name) for name in own}
        return render("sweep.md.j2", note, lang, **_variables(workspace, sweep), own_plots=paths)

    return Block(note, text, OWN_SECTION[lang])


def _variables(workspace: Workspace, sweep: Sweep) -> dict[str, Any]:
    note = _path(workspace, sweep.record)
    drawn = {
        name: {
            "key": plot.y[0],
            "path": workspace.relative(note.parent / "plots" / note.stem / name),
            "lines": len(lines),
        }
        for name, (lines, plot) in _drawings(sweep).items()
    }
    # A command's source is its text, which differs from point to point.
    versions = {
        (run.source.command is None and run.source.sha256, *(d.digest for d in run.data)) for _, run in sweep.done
    }
    shown = {f.key for f in columns(sweep)} | {curve.steps[0].finding.key for curve in sweep.scaling}
    return {
        "sweep": sweep,
        "columns": columns(sweep),
        "scaling_plot": drawn.pop(_SCALING, None),
        "plots": list(drawn.values()),
        "max_lines": MAX_LINES,
        "host_bound": any(f.host_bound and f.key in shown for _, run in sweep.done for f in run.findings),
        "mixed_sources": len(versions) > 1,
        "stale": sorted({name for _, run in sweep.done for name in run.stale}),
        "finding_of": finding_of,
        "money": money,
    }


def columns(sweep: Sweep) -> list[Finding]:
    """The findings for the table: the one that ranks the points, then those that differ between them."""
    done, key = sweep.done, sweep.objective and sweep.objective.key
    values: dict[str, set[float]] = {}
    for finding in (finding for _, run in done for finding in run.findings):
        values.setdefault(finding.key, set()).add(finding.value)
    shown = [one for one in findings(done) if not one.is_best or one.key == key]
    return sorted(shown, key=lambda one: (one.key != key, len(values[one.key]) < 2))[:MAX_COLUMNS]


def _path(workspace: Workspace, record: Record) -> Path:
    """An experiment's note starts with gpu-, so the two never meet."""
    folder = workspace.notebook / "experiments"
    if record.note:  # By name alone: a record that came with a cloned workspace must not aim a write elsewhere.
        return folder / Path(record.note).name
    words = re.findall(r"[^\W_]+", " ".join([record.experiment.removeprefix("gpu_"), *record.points[0].axes]).lower())
    stem = f"sweep-{'-'.join(words)[:60]}".rstrip("-")
    paths = (folder / (f"{stem}-{number}.md" if number > 1 else f"{stem}.md") for number in count(1))
    return next(path for path in paths if not path.exists())


def _drawings(sweep: Sweep) -> dict[str, tuple[dict[str, Points], Plot]]:
    """By file name."""
    # A search's points lie on no lines, and a point whose loss ran away would flatten the rest.
    done = [] if sweep.record.trials else [(point, run) for point, run in sweep.done if not sweep.blown_up_at(point)]
    drawn = {}
    spans = {name: [_position(point.axes[name]) for point, _ in done] for name in sweep.record.points[0].axes}
    x = max(spans, key=lambda name: _as_an_axis(spans[name]), default=None)
    for number, finding in enumerate(columns(sweep)[:MAX_PLOTS], 1):
        lines = _lines(done, x, finding.key) if x else {}
        if x and len({cell.value for line in lines.values() for _, cell in line}) > 1:
            sizes = [float(cell.value or 0) for line in lines.values() for _, cell in line]
            log = "x" * _is_wide(spans[x]) + "y" * (0 < OFF_SCALE * min(sizes) < max(sizes))  # A point may diverge.
            drawn[f"{number}.png"] = lines, Plot(x=x, y=[finding.key], by=None, log=log)
    if curves := sweep.scaling:
        drawn[_SCALING] = _scaling_lines(curves), Plot(x="gpus", y=["speedup"], by="gpus", log="")
    return drawn


def _position(value: Any) -> Any:
    """A number where the value reads as one, as a script's 3e-4 or a tuple of one item does."""
    with suppress(ValueError, OverflowError):
        if is_number(number := float(as_typed(value).removeprefix("[").removesuffix("]"))):
            return number
    return as_typed(value)


def _as_an_axis(positions: list[Any]) -> tuple[bool, bool, int]:
    """Sorts higher the better it suits a plot's x: it varies, is numeric, and has many values."""
    return len(set(positions)) > 1, all(map(is_number, positions)), len(set(positions))


def _is_wide(positions: list[Any]) -> bool:
    return all(map(is_number, positions)) and 0 < 10 * min(positions) <= max(positions)


def _lines(done: Done, x: str, key: str) -> dict[str, Points]:
    """No line joins two kinds of device, unless the hosts are what is compared."""
    lines: dict[str, Points] = {}
    mixed = x != "host" and len({run.device.name for _, run in done}) > 1
    for point, run in done:
        if (finding := finding_of(run, key)) and is_number(finding.value):
            others = Point(settings={name: value for name, value in point.axes.items() if name != x}).label
            cell = Cell(**finding.model_dump(include={"value", "unit", "low", "high"}))
            label = f"{others} {run.device.name}".strip() if mixed else others
            lines.setdefault(label, []).append((_position(point.axes[x]), cell))
    return lines


def _scaling_lines(curves: list[Scaling]) -> dict[str, Points]:
    mixed = len({curve.device for curve in curves}) > 1
    counts = sorted({step.run.total_gpus for curve in curves for step in curve.steps})
    lines = {"ideal": [(gpus, Cell(value=gpus / counts[0], unit="x")) for gpus in counts]}
    for curve in curves:
        label = (f"{curve.series} {curve.device}".strip() if mixed else curve.series) or curve.steps[0].finding.key
        lines[label] = [(step.run.total_gpus, Cell(value=step.speedup, unit="x")) for step in curve.steps]
    return lines
