"""An optimisation's note, its plot and its line in MEMORY.md, made from its record and its runs alone."""

import re
import shlex
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.figures import figure, png
from agent.core.files import locked, write_atomically
from agent.core.run import Run, State, money
from agent.core.store import RunStore, read_each
from agent.core.text import duration
from agent.core.workspace import Workspace
from agent.notes.blocks import Block, Render, write_block
from agent.notes.memory import OPTIMIZATION, load_index
from agent.notes.notebook import OWN_SECTION, Notebook
from agent.notes.plots import COLOURS, WIDTH_IN, style_axes
from agent.results.model import converted
from agent.workflows.studies.axes import set_log_scale
from agent.workflows.studies.optimize.record import Optimization
from agent.workflows.studies.optimize.rules import Rules
from agent.workflows.studies.optimize.search import last_key

PATCH = "best.patch"
_GONE = "optimize.last_retracted"


def as_its_runs_give(stored: Optimization, store: RunStore) -> Optimization:
    """Take the gain from the last comparison's runs again. If one was retracted or deleted, there is none."""
    record, goal = stored.model_copy(deep=True), stored.goal
    doubts = {warning.code for warning in record.warnings if (warning.code or "").startswith("optimize.last_")}
    if record.last and record.state is State.SUCCEEDED and doubts <= {_GONE}:
        keys = [last_key(record.best, number, side) for number in range(record.last.n) for side in (0, 1)]
        runs = store.load_each({key: record.runs.get(key, "-") for key in keys}).values()
        found = [one for run in runs if run.has_results for one in run.findings if one.key == goal.key]
        values = [converted(one.value, one.unit, goal.unit) for one in found]
        record.withdraw(_GONE)
        if len(values) == len(keys):
            record.last = Rules(goal, record.margin_pct).judge_last(list(zip(values[::2], values[1::2], strict=True)))
        else:
            record.warn(_GONE)
        record.gain = record.last if len(values) == len(keys) and record.last.verdict == "better" else None
    record.patch = f"{record.dir}/{PATCH}" if record.gain else None
    return record


def write(workspace: Workspace, record: Optimization) -> None:
    notebook, store = Notebook(workspace), RunStore(workspace)
    record.patch = f"{record.dir}/{PATCH}" if record.gain else None
    workspace.create_notebook()
    with locked(workspace.notebook):
        note = _path(workspace, record)
        record.note = workspace.relative(note)
        record.save(workspace)
        if not note.exists():  # Claims the name, so that drawing needs no lock.
            write_block(note, "", after_new=OWN_SECTION[record.lang])
    notebook.write([block(workspace, record)])
    if record.state is State.SUCCEEDED or workspace.memory.exists():
        with locked(workspace.notebook):
            notebook.write(notebook.memory_blocks(load_index(store)))


def stored(workspace: Workspace, damaged: Callable[[UsageError], object]) -> Iterator[Optimization]:
    return read_each(workspace.optimizations.glob(f"*/{OPTIMIZATION}"), Optimization, damaged)


def renew(store: RunStore, run: Run) -> None:
    """After one of its runs was retracted or restored. A study that is still going writes its own note."""
    for record in stored(store.workspace, lambda _: None) if run.part_of else ():
        if record.id == run.part_of and record.state is State.SUCCEEDED:
            write(store.workspace, as_its_runs_give(record, store))


def apply_command(record: Optimization, seen_from: Callable[[str], str] = str) -> str:
    """In a folder below the top, git would pass over the patch's other files in silence."""
    top, patch = seen_from(record.apply_in), seen_from(f"{record.dir}/{PATCH}")
    if top == ".":
        return shlex.join(["git", "apply", patch])
    return f"git -C {shlex.quote(top)} apply < {shlex.quote(patch)}"


def _path(workspace: Workspace, record: Optimization) -> Path:
    folder = workspace.notebook / "experiments"
    if record.note:  # By name alone: a record that came with a cloned workspace must not aim a write elsewhere.
        return folder / Path(record.note).name
    words = re.findall(r"[^\W_]+", f"{record.experiment} {record.goal.key}".lower())
    stem = f"optimize-{'-'.join(words)[:60]}".rstrip("-")
    paths = (folder / (f"{stem}-{number}.md" if number > 1 else f"{stem}.md") for number in count(1))
    return next(path for path in paths if not path.exists())


def block(workspace: Workspace, record: Optimization, drawing: bool = True) -> Block:
    note = _path(workspace, record)
    plot = note.parent / "plots" / note.stem / "progress.png"
    has_plot = any(trial.measured and trial.measured.ratio for trial in record.trials)

    def text(render: Render) -> str:
        if has_plot and drawing:
            write_atomically(plot, _draw_progress(record))
        shown = {
            "plot": workspace.relative(plot) if has_plot else None,
            "rules": Rules(record.goal, record.margin_pct),
            "apply": apply_command(record),
            "last_runs": [run_id for key, run_id in record.runs.items() if key.startswith(f"last/{record.best}/")],
        }
        return render("optimization.md.j2", note, record.lang, study=record, money=money, duration=duration, **shown)

    return Block(note, text, OWN_SECTION[record.lang])


def _draw_progress(record: Optimization) -> bytes:
    """Each trial was measured against its parent, so its place is the product of the ratios that lead to it."""
    levels, best, end = {0: 1.0}, [(0, 1.0)], len(record.trials) + 1
    for trial in record.trials:
        if trial.measured and trial.measured.ratio and trial.verdict in ("kept", "dropped"):
            levels[trial.number] = levels.get(trial.parent, 1) * trial.measured.ratio
            best += [(trial.number, levels[trial.number])] if trial.kept else []
    with figure(WIDTH_IN, 3.6) as drawn:
        drawn.set_layout_engine("constrained")
        axes = drawn.subplots()
        axes.step(*zip(*best, (end, best[-1][1]), strict=True), where="post", color=COLOURS[0], label="best so far")
        marks = {"kept": ("o", COLOURS[0]), "dropped": ("o", "#999999")}
        for verdict, (marker, colour) in marks.items():
            if numbers := [one.number for one in record.trials if one.verdict == verdict and one.number in levels]:
                axes.plot(numbers, [levels[at] for at in numbers], marker, color=colour, label=verdict, markersize=6)
        # These have no figure that counts, so they go along the top edge.
        for verdict, marker, colour in (("rejected", "x", COLOURS[1]), ("failed", "v", COLOURS[4])):
            if numbers := [trial.number for trial in record.trials if trial.verdict == verdict]:
                edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(numbers, [1] * len(numbers), marker, color=colour, label=verdict, **edge)
        if (last := record.last) and last.ratio and last.low and last.high:
            bars = [[max(last.ratio - last.low, 0)], [max(last.high - last.ratio, 0)]]
            axes.errorbar([end], [last.ratio], bars, fmt="D", color=COLOURS[2], capsize=4, label="last comparison")
        if max(levels.values()) > 8 * min(levels.values()):
            set_log_scale(axes, "y")
        axes.margins(y=0.12)
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="trial", ylabel=f"{record.goal.key[:40]} / original")
        style_axes(axes)
        drawn.legend(loc="outside upper center", ncols=6, frameon=False, fontsize=9, columnspacing=1)
        return png(drawn)
