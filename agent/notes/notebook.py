"""Writes a run's own page, its experiment's note, and MEMORY.md."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.files import locked
from agent.core.run import Run
from agent.core.settings import Lang
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes import page
from agent.notes.agreement import contradiction
from agent.notes.index import Entry, History, Index, load_index, save_index
from agent.notes.memory import memory_sheets
from agent.notes.render import renderer
from agent.notes.sheets import Render, Sheet, stamp_of

OWN_SECTION = {
    "en": "\n## My notes\n\n<!-- Write here. A rerun rewrites only the marked block above. -->\n",
    "zh": "\n## 我的笔记\n\n<!-- 写在这里。重新运行只会改写上面标记之间的内容。 -->\n",
}


class Notebook:
    """Make one for each task: it keeps the templates as it first found them."""

    def __init__(self, workspace: Workspace, drawing: bool = True) -> None:
        self._workspace, self._store, self.drawing = workspace, RunStore(workspace), drawing

    @cached_property
    def render(self) -> Render:
        return renderer(self._workspace)

    @cached_property
    def stamp(self) -> str:
        return stamp_of(self._workspace)

    def write_note(self, run: Run, lang: Lang | None = None) -> Run:
        """Also MEMORY.md, for a run that is or was in it, so that a later change to the run shows everywhere."""
        if lang:
            run = self._store.update(run.id, lambda stored: setattr(stored, "lang", lang))
        variables = self._variables(run)  # Drawing is the slow part, and needs no lock.
        if run.part_of:
            self.write([own := self.own_sheet(run, variables)])
            return self._store.update(run.id, partial(_noted, self._workspace.relative(own.path)))
        with locked(self._workspace.notebook):
            index = load_index(self._store)
            # Read again: another process may have added commentary meanwhile.
            run = variables["run"] = self._contradicting(self._store.load(run.id), index)
            history = self._record(run, index)
            try:
                name = index.name_of(run, self._workspace.root)
                self.write([self.own_sheet(run, variables), self.note_sheet(name, history, variables, lang)])
                return self._store.update(run.id, partial(_noted, history.note))
            finally:  # A damaged note is no reason to leave a retracted finding in MEMORY.md.
                if run.remembered or run.retracted:
                    self.write(self.memory_sheets(index))

    def update_memory(self, run: Run) -> Run:
        if not run.belongs_in_memory:
            return run
        with locked(self._workspace.notebook):
            index = load_index(self._store)
            self._record(self._store.load(run.id), index)
            self.write(self.memory_sheets(index))
        return self._store.update(run.id, lambda stored: setattr(stored, "remembered", stored.belongs_in_memory))

    def write(self, sheets: Iterable[Sheet]) -> None:
        for sheet in sheets:
            body = sheet.text(self.render)
            sheet.copy_plots()
            sheet.write(body, self.stamp)

    def own_sheet(self, run: Run, variables: dict[str, Any] | None = None) -> Sheet:
        path = self._store.folder(run.id) / "note.md"

        def text(render: Render) -> str:
            shown = variables or self._variables(run)
            return render("note.md.j2", path, run.lang, **shown, latest=None, history=None)

        return Sheet(path, text)

    def note_sheet(
        self, name: str, history: History, at_hand: dict[str, Any] | None = None, lang: Lang | None = None
    ) -> Sheet:
        """`at_hand` are the variables of one of its runs, which also stands in for one that has been deleted."""
        # By name alone: an index that came with a cloned workspace must not aim a write elsewhere.
        path = self._workspace.notebook / "experiments" / Path(history.note).name
        held = at_hand["run"] if at_hand and not at_hand["run"].retracted else None
        leading = self._load(history.leading, held) or held
        if leading is None:
            said = lang or (history.recent[0].lang if history.recent else "en")
            return Sheet(path, lambda render: render("empty.md.j2", path, said, name=name, history=history))
        latest = self._load(history.latest, leading, held) or held or leading
        shown = dict(at_hand) if at_hand and leading is held else self._variables(leading)
        newer = {"run": latest, "log_tail": page.log_tail(self._store.folder(latest.id))}
        shown |= {"latest": None if latest.id == leading.id else newer, "history": history}
        plots, said = self._move_plots(shown, path), lang or latest.lang
        return Sheet(path, lambda render: render("note.md.j2", path, said, **shown), OWN_SECTION[said], plots)

    def memory_sheets(self, index: Index) -> list[Sheet]:
        return memory_sheets(self._workspace, index, self.render)

    def _variables(self, run: Run) -> dict[str, Any]:
        return page.variables(run, self._store.folder(run.id), self.drawing)

    def _record(self, run: Run, index: Index) -> History:
        root = self._workspace.root
        history = index.add(run, root)
        if not run.belongs_in_memory and any(entry.id == run.id for entry in history.by_device.values()):
            # It was retracted, and only the runs know what it had replaced.
            name = index.name_of(run, root)
            history = index.experiments[name] = index.rebuilt(self._store.newest_first(), root).experiments[name]
        save_index(self._store, index)
        return history

    def _contradicting(self, run: Run, index: Index) -> Run:
        """`run`, with a caution if it is about to replace findings that it disagrees with."""
        history = index.experiments.get(index.name_of(run, self._workspace.root))
        entry = history.by_device.get(run.device.name) if history else None
        if (
            not (entry and run.belongs_in_memory)
            or run.note
            or run.contradicts
            or entry.order >= Entry.of(run, "", 0).order
        ):
            return run
        if not (earlier := self._load(entry)) or not (caution := contradiction(earlier, run, self._store)):
            return run

        def mark(stored: Run) -> None:
            stored.contradicts, stored.warnings = earlier.id, [caution, *stored.warnings]

        return self._store.update(run.id, mark)

    def _load(self, entry: Entry | None, *held: Run | None) -> Run | None:
        """None if the user has deleted its folder."""
        if entry is None:
            return None
        try:
            return next((run for run in held if run and run.id == entry.id), None) or self._store.load(entry.id)
        except (FileNotFoundError, UsageError):
            return None

    def _move_plots(self, shown: dict[str, Any], note: Path) -> dict[Path, Path]:
        """Point at copies beside the note, so that it can be sent or committed without the runs."""
        originals: dict[Path, Path] = {}

        def copied(image: str) -> str:
            copy = note.parent / "plots" / note.stem / Path(image).name
            originals[copy] = self._workspace.root / image
            return self._workspace.relative(copy)

        for key in ("tables", "curves", "telemetry", "profiles"):
            shown[key] = [part | {"plots": list(map(copied, part["plots"]))} for part in shown[key]]
        return originals


def _noted(note: str, run: Run) -> None:
    if run.note is None:
        run.seal = run.findings_digest
    run.note = note
