"""Writes a run's own page, its experiment's note, and MEMORY.md."""

import shlex
import tomllib
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.files import list_files, locked, write_atomically
from agent.core.messages import message
from agent.core.run import Run
from agent.core.settings import Lang
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.text import tail
from agent.core.workspace import Workspace, asset
from agent.notes.blocks import Block, Render, stamp_of, write_block
from agent.notes.changes import contradiction
from agent.notes.memory import Entry, History, Index, load_index, memory_blocks, order_of, save_index
from agent.notes.plots import draw_lines, draw_telemetry, lines_of
from agent.notes.render import renderer
from agent.notes.reported import Plotter, reported_variables
from agent.results.profiling import analyses
from agent.results.records import Records, Table, read_records
from agent.results.telemetry import read_telemetry

MAX_TABLES, MAX_PLOTS, MAX_ROWS, MAX_FILES, LOG_LINES = 30, 4, 60, 30, 50
PLOTTED_FROM_S = 3

OWN_SECTION = {lang: message("notes.own_section").in_lang(lang) for lang in ("en", "zh")}


@cache
def _references() -> dict[str, Any]:
    return tomllib.loads(asset("experiments/references.toml").read_text("utf-8"))


def note_variables(run: Run, folder: Path, drawing: bool = True) -> dict[str, Any]:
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
        **reported_variables(run, folder, plotted),
        "telemetry": _telemetry(run, folder, plotted),
        "profiles": _profiles(run, folder, plotted),
        "clocks": sorted(records.clocks),
        "files": [
            {"name": name, "bytes": path.stat().st_size}
            for name, path in islice(list_files(folder / "files"), MAX_FILES)
        ],
        "log_tail": log_tail(folder),
        "command": repeat_command(run),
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
            from agent.results.analysis.trace.summary import flame_graph

            plots = plotted("flame.png", partial(flame_graph, tree))
        shown.append({"analysis": analysis, "plots": plots})
    return shown


def log_tail(folder: Path) -> str:
    return "\n".join(tail(folder / "log.txt", LOG_LINES))


def _table(table: Table, number: int, plotted: Plotter) -> dict[str, Any]:
    images = []
    for position, plot in enumerate(table.plots[:MAX_PLOTS], 1):
        if lines := lines_of(table, plot):
            images += plotted(f"{number}-{position}.png", partial(draw_lines, lines, plot))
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


def repeat_command(run: Run) -> str:
    """Return the command that repeats a run."""
    source = run.source
    if source.patched:  # Only its stored source has the patch.
        return f"gpu-experiment verify {run.id}"
    spec = RunSpec.from_run(run).model_dump(exclude_unset=True, exclude={"why", "allow_busy"})
    is_at_top = not source.cwd and (source.command or (source.in_project and source.origin == source.script))
    implied = {"lang": "en", "seed": 0 if source.uses_kit else None, "root": "." if is_at_top else None}
    needed = {name: value for name, value in spec.items() if (name, value) not in implied.items()}
    words = RunSpec.model_construct(**needed).command_line()
    at = 2 if source.command else 0  # After --command and its text.
    program = words[:at] or [source.origin]
    return shlex.join(["gpu-experiment", "run", *program, "--host", run.host, *words[at:]])


class Notebook:
    """Writes notes. Make a new one for each task, since it caches the templates."""

    def __init__(self, workspace: Workspace, drawing: bool = True, store: RunStore | None = None) -> None:
        self._workspace, self._store, self.drawing = workspace, store or RunStore(workspace), drawing

    @cached_property
    def render(self) -> Render:
        return renderer(self._workspace)

    @cached_property
    def stamp(self) -> str:
        return stamp_of(self._workspace)

    def write_note(self, run: Run, lang: Lang | None = None) -> Run:
        """Write the run's page and its experiment's note, and update MEMORY.md if the run is or was in it."""
        if lang:
            run = self._store.update(run.id, lambda stored: setattr(stored, "lang", lang))
        variables = self._variables(run)  # Drawing is the slow part, and needs no lock.
        if run.part_of:
            self.write([own := self.run_block(run, variables)])
            return self._store.update(run.id, partial(_set_note, self._workspace.relative(own.path)))
        with locked(self._workspace.notebook):
            index = load_index(self._store)
            # Read again: another process may have added commentary meanwhile.
            run = variables["run"] = self._with_contradiction(self._store.load(run.id), index)
            history = self._record(run, index)
            try:
                name = index.name_of(run, self._workspace.root)
                self.write([self.run_block(run, variables), self.note_block(name, history, variables, lang)])
                return self._store.update(run.id, partial(_set_note, history.note))
            finally:  # A damaged note is no reason to leave a retracted finding in MEMORY.md.
                if run.remembered or run.retracted:
                    self.write(self.memory_blocks(index))

    def update_memory(self, run: Run) -> Run:
        if not run.belongs_in_memory:
            return run
        with locked(self._workspace.notebook):
            index = load_index(self._store)
            self._record(self._store.load(run.id), index)
            self.write(self.memory_blocks(index))
        return self._store.update(run.id, lambda stored: setattr(stored, "remembered", stored.belongs_in_memory))

    def write(self, blocks: Iterable[Block], edit: Callable[[str, Path], str] = lambda body, _: body) -> None:
        """Render and write each block. `edit` may change a body once its plots are in place."""
        for block in blocks:
            body = block.text(self.render)
            for copy, image in block.plots.items():
                write_atomically(copy, image.read_bytes())
            write_block(block.path, f"{edit(body, block.path).rstrip()}\n{self.stamp}", block.after_new, block.at_start)

    def run_block(self, run: Run, variables: dict[str, Any] | None = None) -> Block:
        path = self._store.folder(run.id) / "note.md"

        def text(render: Render) -> str:
            shown = variables or self._variables(run)
            return render("note.md.j2", path, run.lang, **shown, latest=None, history=None)

        return Block(path, text)

    def note_block(
        self, name: str, history: History, current: dict[str, Any] | None = None, lang: Lang | None = None
    ) -> Block:
        """Return an experiment's note. `current` are the variables of a run that is being written.

        That run is shown in place of one whose folder has been deleted.
        """
        # Use only the file name, so that an index from a cloned workspace cannot direct a write elsewhere.
        path = self._workspace.notebook / "experiments" / Path(history.note).name
        held = current["run"] if current and not current["run"].retracted else None
        leading = self._load(history.leading, held) or held
        if leading is None:
            language = lang or (history.recent[0].lang if history.recent else "en")
            return Block(path, lambda render: render("empty.md.j2", path, language, name=name, history=history))
        latest = self._load(history.latest, leading, held) or held or leading
        shown = dict(current) if current and leading is held else self._variables(leading)
        newer = {"run": latest, "log_tail": log_tail(self._store.folder(latest.id))}
        shown |= {"latest": None if latest.id == leading.id else newer, "history": history}
        plots, language = self._move_plots(shown, path), lang or latest.lang
        return Block(path, lambda render: render("note.md.j2", path, language, **shown), OWN_SECTION[language], plots)

    def memory_blocks(self, index: Index) -> list[Block]:
        return memory_blocks(self._workspace, index, self.render)

    def _variables(self, run: Run) -> dict[str, Any]:
        return note_variables(run, self._store.folder(run.id), self.drawing)

    def _record(self, run: Run, index: Index) -> History:
        root = self._workspace.root
        history = index.add(run, root)
        if not run.belongs_in_memory and any(entry.id == run.id for entry in history.by_device.values()):
            # It was retracted. Search all runs for the result that it had replaced.
            name = index.name_of(run, root)
            history = index.experiments[name] = index.rebuilt(self._store.newest_first(), root).experiments[name]
        save_index(self._store, index)
        return history

    def _with_contradiction(self, run: Run, index: Index) -> Run:
        """Return `run`, with a warning if it is about to replace findings that it disagrees with."""
        history = index.experiments.get(index.name_of(run, self._workspace.root))
        entry = history.by_device.get(run.device.name) if history else None
        is_new = run.belongs_in_memory and not run.note and not run.contradicts
        if not (is_new and entry and entry.order < order_of(run)):
            return run
        if not (earlier := self._load(entry)) or not (warning := contradiction(earlier, run, self._store)):
            return run

        def mark(stored: Run) -> None:
            stored.contradicts, stored.warnings = earlier.id, [warning, *stored.warnings]

        return self._store.update(run.id, mark)

    def _load(self, entry: Entry | None, *held: Run | None) -> Run | None:
        """Return the entry's run, from `held` if it is there; or None if its folder was deleted."""
        if entry is None:
            return None
        try:
            return next((run for run in held if run and run.id == entry.id), None) or self._store.load(entry.id)
        except (FileNotFoundError, UsageError):
            return None

    def _move_plots(self, shown: dict[str, Any], note: Path) -> dict[Path, Path]:
        """Link to copies of the plots beside the note, so that it can be shared without the runs."""
        originals: dict[Path, Path] = {}

        def copied(image: str) -> str:
            copy = note.parent / "plots" / note.stem / Path(image).name
            originals[copy] = self._workspace.root / image
            return self._workspace.relative(copy)

        for key in ("tables", "read_tables", "curves", "telemetry", "profiles"):
            shown[key] = [part | {"plots": list(map(copied, part["plots"]))} for part in shown[key]]
        return originals


def _set_note(note: str, run: Run) -> None:
    if run.note is None:
        run.seal = run.findings_digest
    run.note = note
