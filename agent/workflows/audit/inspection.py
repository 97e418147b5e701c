"""Renders every generated block again from the runs, and reports where the files say otherwise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from agent.core.errors import UsageError
from agent.core.store import RunStore, read_stored
from agent.core.workspace import Workspace
from agent.notes import Notebook
from agent.notes.blocks import END, LOADED_BYTES, LOADED_LINES, as_written, read_block
from agent.notes.changes import changed_since
from agent.notes.figures import figure
from agent.notes.index import Entry, Index, index_path
from agent.notes.render import renderer
from agent.notes.sheets import STAMP, Render, Sheet
from agent.workflows.audit.links import dead_links, without_dead_links
from agent.workflows.audit.mismatch import departures, described, unknown_figures
from agent.workflows.studies.compare.record import RECORD, Comparison
from agent.workflows.studies.compare.summary import concluded, up_to_date
from agent.workflows.studies.sweep import note as sweep_note

PER_FILE = 5
FIX = "`gpu-experiment audit --fix` writes it again from the runs."


@dataclass(frozen=True)
class Problem:
    kind: str
    file: str
    line: int | None
    message: str
    hint: str = FIX


def beside_the_runs(workspace: Workspace, pattern: str) -> list[Path]:
    folders = (folder for folder in workspace.notebook.glob("*/") if folder.name not in ("runs", "templates"))
    return [path for folder in folders for path in folder.rglob(pattern)]


class Inspection:
    """One look at the whole notebook. It writes nothing and takes no lock, so it holds up no run."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.store = workspace, RunStore(workspace)
        self._notebook = Notebook(workspace, drawing=False)
        self.problems: list[Problem] = []
        self.checked: set[Path] = set()
        self.outdated: list[Path] = []  # Right in their figures, but written from other templates.
        self.links_only: list[Path] = []
        self.runs = {run.id: run for run in self.store.newest_first(self._unreadable("runs"))}
        self._sweeps = list(sweep_note.settled(self.store, damaged=self._unreadable("sweeps")))
        self.comparisons: dict[Path, Comparison] = {}  # As their runs give them, by the file of each.
        for stored, due in concluded(self.store, damaged=self._unreadable("comparisons")):
            self.comparisons[path := workspace.comparisons / due.id / RECORD] = due
            if not stored.agrees_with(due):
                self.problems.append(Problem("mismatch", workspace.relative(path), None, "Its runs say otherwise."))
        self.edited = [r for r in self.runs.values() if r.seal not in (None, r.findings_digest) and not r.retracted]
        for run in self.edited:
            hint = f"Try `gpu-experiment audit --fix`. If that leaves it, restore the file, or: forget {run.id}"
            message = "Its findings were changed after its note was written."
            self.problems.append(Problem("edited_run", f"{run.dir}/run.json", None, message, hint))
        self.index = self._check_index()

    def of_blocks(self) -> Self:
        """The slow part, after the runs and the index."""
        for sheet in self.sheets(self._notebook):
            self._check(sheet.path, sheet)
        others = sorted(set(beside_the_runs(self.workspace, "*.md")) - self.checked)
        self.links_only = [path for path in others if self._check(path, None)]
        return self

    def sheets(self, notebook: Notebook) -> Iterator[Sheet]:
        """Every block that can be rendered again, each after those that it links to."""
        listed = {entry.id for history in self.index.experiments.values() for entry in history.entries}
        yield from (notebook.own_sheet(run) for run in self.runs.values() if run.note or run.id in listed)
        for name, history in self.index.experiments.items():
            sheet = notebook.note_sheet(name, history)
            if history.entries or sheet.path.exists():  # A note may be deleted along with its runs.
                yield sheet
        yield from notebook.memory_sheets(self.index)
        yield from (sweep_note.sheet(self.workspace, sweep, notebook.drawing) for sweep in self._sweeps)
        sheets = (comparison.sheet(self.workspace) for comparison in self.comparisons.values())
        yield from (sheet for sheet in sheets if sheet.path.exists())

    def staleness(self) -> dict[str, list[str]]:
        """The changed files of each run that is in MEMORY.md, ranked in a sweep's note, or compared."""
        ids = [entry.id for history in self.index.experiments.values() for entry in history.by_device.values()]
        ids += [run.id for sweep in self._sweeps for _, run in sweep.done]
        for comparison in self.comparisons.values():
            runs = [self.runs[run_id] for side in comparison.sides for run_id in side.runs if run_id in self.runs]
            ids += [run.id for run in up_to_date(comparison, runs)]
        return {run_id: changed_since(self.runs[run_id], self.workspace) for run_id in ids if run_id in self.runs}

    def _unreadable(self, folder: str) -> Callable[[UsageError], None]:
        return lambda error: self.problems.append(
            Problem(error.kind, f"notebook/{folder}", None, error.message, error.hint)
        )

    def _check_index(self) -> Index:
        """Returns the index that the runs give."""
        path = index_path(self.store)
        where, stored = self.workspace.relative(path), None
        try:
            stored = read_stored(path, Index)
        except FileNotFoundError:
            pass
        except UsageError as error:
            if error.kind != "damaged":
                raise
            self.problems.append(Problem("damaged", where, None, "It cannot be read."))
        index = (stored or Index()).rebuilt(self.runs.values(), self.workspace.root)
        if stored is None:
            return index
        for name, history in index.experiments.items():
            had = stored.experiments[name].entries if name in stored.experiments else []
            wrong = [e for e in had if e not in history.entries] or [e for e in history.entries if e not in had]
            if wrong:
                self.problems.append(Problem("mismatch", where, None, self._about_entry(wrong[0], wrong[0] in had)))
        return index

    def _about_entry(self, entry: Entry, listed: bool) -> str:
        if entry.id not in self.runs:
            return f"It lists run {entry.id}, which is gone."
        due = {finding.key: finding for finding in self.runs[entry.id].findings}
        for finding in entry.findings:
            if finding.key in due and finding.value != due[finding.key].value:
                return f"It has {finding.key} {figure(finding)}, but run {entry.id} has {figure(due[finding.key])}."
        return f"Its entry for run {entry.id} does not match the run." if listed else f"It lacks run {entry.id}."

    def _check(self, path: Path, sheet: Sheet | None) -> bool:
        """Whether the file has a block."""
        where = self.workspace.relative(path)
        try:
            block = read_block(path, where)
        except UsageError as error:
            self.checked.add(path)
            self.problems.append(Problem(error.kind, where, None, error.message, error.hint))
            return False
        if block is None:
            self.problems += [Problem("missing", where, None, "Its generated block is missing.")] * bool(sheet)
            return False
        self.checked.add(path)
        body, first = block
        if path == self.workspace.memory:
            upto = path.read_bytes().partition(END)[0]
            if upto.count(b"\n") >= LOADED_LINES or len(upto) > LOADED_BYTES:
                self.problems.append(Problem("misplaced", where, first - 1, "Agents do not read as far as its block."))
        found = [("mismatch", first + at, said) for at, said in (self._departures(body, sheet) if sheet else ())]
        dead = [("dead_link", first + at, f"The link to {target} is dead.") for at, target in dead_links(body, path)]
        for kind, line, message in found[:PER_FILE] + dead[:PER_FILE]:
            self.problems.append(Problem(kind, where, line, message))
        for copy, image in sheet.plots.items() if sheet else ():
            if copy.is_file() and image.is_file() and copy.read_bytes() != image.read_bytes():
                self.problems.append(Problem("mismatch", where, None, f"The plot {copy.name} is not its run's."))
        return True

    def _departures(self, body: str, sheet: Sheet) -> list[tuple[int, str]]:
        def rendered(render: Render, lang: str | None = None) -> str:
            text = sheet.text(lambda name, page, own, /, **variables: render(name, page, lang or own, **variables))
            return without_dead_links(as_written(text), sheet.path)

        render, body = self._notebook.render, without_dead_links(body, sheet.path)
        if not (found := list(departures(body, rendered(render)))):
            return []
        # `write_note` can give a note another language than its latest run's.
        today = [rendered(render, lang) for lang in ("en", "zh")]
        found = min(found, *(list(departures(body, text)) for text in today), key=len)
        if not found or self._notebook.stamp in STAMP.findall(body):
            return [(at, described(line, due)) for at, line, due in found]
        unknown = list(unknown_figures(body, [*today, rendered(self._shipped)]))
        self.outdated += [] if unknown else [sheet.path]
        return [(at, f"No run gives the figure {text}.") for at, text in unknown]

    @cached_property
    def _shipped(self) -> Render:
        return renderer(self.workspace, own_templates=False)
