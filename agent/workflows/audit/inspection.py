"""Renders every generated block again from the runs, and reports where the files say otherwise."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from agent.core.errors import UsageError
from agent.core.run import Run, State
from agent.core.store import RunStore, read_stored
from agent.core.text import excerpt
from agent.core.workspace import Workspace
from agent.notes.blocks import END, LOADED_BYTES, LOADED_LINES, STAMP, Block, Render, as_written, read_block
from agent.notes.changes import changed_since
from agent.notes.memory import OPTIMIZATION, Entry, Index
from agent.notes.notebook import Notebook
from agent.notes.render import figure, renderer
from agent.workflows.studies.compare.record import RECORD, Comparison
from agent.workflows.studies.compare.summary import concluded, up_to_date
from agent.workflows.studies.optimize import note as optimization_note
from agent.workflows.studies.optimize.record import Optimization
from agent.workflows.studies.sweep import note as sweep_note

# Fenced blocks, escapes and code spans are matched too, so that what looks like a link inside them is passed over.
_TOKEN = re.compile(
    r"^(?P<fence>`{3,})[^`\n]*\n(?s:.*?)^(?P=fence)`*[ \t]*$|\\.|(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
    r"|!?\[(?P<text>(?:\\.|[^\\\]\n])*)\]\((?P<target>[^()\s]+)\)",
    re.MULTILINE,
)

_MASK = re.compile(r"(?:\\?\*){3}")
_FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?(?:[x%]| (?:[mµn]?s|[KMG]iB)\b)?(?!\w)")
QUOTED_CHARS = 70

PER_FILE = 5
_FIX = "To write these files again from the stored runs: gpu-experiment audit --fix"


def _is_dead(match: re.Match[str], page: Path) -> bool:
    target = (match["target"] or "").partition("#")[0]
    is_local = target and not re.match(r"[a-zA-Z][\w+.-]*:|//", target)
    return bool(is_local) and not os.path.exists(os.path.normpath(page.parent / unquote(target)))


def dead_links(body: str, page: Path) -> Iterator[tuple[int, str]]:
    """Yield each dead link's line in `body`, from 0, and its target."""
    for match in _TOKEN.finditer(body):
        if _is_dead(match, page):
            yield body.count("\n", 0, match.start()), unquote(match["target"])


def without_dead_links(body: str, page: Path) -> str:
    return _TOKEN.sub(lambda match: f"{match['text']} (✗)" if _is_dead(match, page) else match[0], body)


def _lines(body: str) -> dict[int, str]:
    """Return the lines by number, without blank lines and repeated spaces, which editors may change."""
    lines = (" ".join(line.split()) for line in STAMP.sub("", body).split("\n"))
    return {number: line for number, line in enumerate(lines) if line}


def _is_masked(found: str, due: str) -> bool:
    """Whether the lines differ only in a secret that was masked then, and that this shell does not know."""
    parts = _MASK.split(found)
    return 1 < len(parts) < 6 and re.fullmatch(r"\S+".join(map(re.escape, parts)), due) is not None


def differing_lines(body: str, expected: str) -> Iterator[tuple[int, str | None, str | None]]:
    """Yield each wrong line's number from 0, its text, and the right text. None stands for an absent line."""
    numbered, due = _lines(body), list(_lines(expected).values())
    numbers, found = [*numbered, body.count("\n")], list(numbered.values())
    if found == due:
        return
    for tag, start, end, due_start, due_end in SequenceMatcher(None, found, due, autojunk=False).get_opcodes():
        pairs = zip_longest(found[start:end], due[due_start:due_end]) if tag != "equal" else ()
        for at, (line, right) in enumerate(pairs, start):
            if not (line and right and _is_masked(line, right)):
                yield numbers[min(at, end)], line, right


def _figures(text: str) -> list[str]:
    return _FIGURE.findall(re.sub(r"\]\([^()\s]*\)", "]", text))


def unknown_figures(body: str, renderings: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the figures that no rendering has. This checks a block from other templates, whose wording differs."""
    left: Counter[str] = Counter()
    for rendering in renderings:
        left |= Counter(_figures(rendering))
    for number, line in _lines(body).items():
        for text in _figures(line):
            left[text] -= 1
            if left[text] < 0:
                yield number, text


def described(found: str | None, due: str | None) -> str:
    alike = next((at for at, pair in enumerate(zip_longest(found or "", due or "")) if pair[0] != pair[1]), 0)
    start = max(alike - QUOTED_CHARS // 2, 0)

    def quoted(line: str) -> str:
        return f"“{excerpt(line, start, QUOTED_CHARS)}”"

    if found and due:
        return f"This line says {quoted(found)}, but the stored runs give {quoted(due)}."
    return (
        f"This line comes from no stored run: {quoted(found)}." if found else f"A line is missing: {quoted(due or '')}."
    )


@dataclass(frozen=True)
class AuditProblem:
    kind: str
    file: str
    line: int | None
    message: str
    hint: str


class CachingStore(RunStore):
    """Parses each run once, and again only if its file changes. Callers must not modify the runs that they get."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._loaded: dict[tuple[object, ...], Run] = {}

    def load(self, run_id: str) -> Run:
        file = (self.folder(run_id) / "run.json").stat()
        version = run_id, file.st_ino, file.st_size, file.st_mtime_ns
        if version not in self._loaded:
            self._loaded[version] = super().load(run_id)
        return self._loaded[version]


def notebook_files(workspace: Workspace, pattern: str) -> list[Path]:
    """Return the matching files in the notebook's folders, other than runs, templates and copies of code."""
    others = ("runs", "templates", workspace.optimizations.name)
    folders = (folder for folder in workspace.notebook.glob("*/") if folder.name not in others)
    return [
        *(path for folder in folders for path in folder.rglob(pattern)),
        *workspace.optimizations.glob(f"*/{pattern}"),
    ]


class Inspection:
    """The problems of a whole notebook. Finding them writes nothing and takes no lock, so no run has to wait."""

    def __init__(self, store: RunStore) -> None:
        self.workspace, self.store = store.workspace, store
        self._notebook = Notebook(self.workspace, drawing=False, store=store)
        self.problems: list[AuditProblem] = []
        self.fixable: set[Path] = set()  # The files whose problems go away when they are written again.
        self.checked: set[Path] = set()
        self.outdated: list[Path] = []  # Their figures are right, but they were written from other templates.
        self.links_only: list[Path] = []
        self.runs = {run.id: run for run in store.newest_first(partial(self._error, "notebook/runs"))}
        self._sweeps = list(sweep_note.settled(store, damaged=partial(self._error, "notebook/sweeps")))
        self.comparisons: dict[Path, Comparison] = {}  # What each comparison.json should hold.
        for stored, due in concluded(store, damaged=partial(self._error, "notebook/comparisons")):
            self.comparisons[path := self.workspace.comparisons / due.id / RECORD] = due
            if not stored.agrees_with(due):
                self._wrong("mismatch", path, "This comparison does not match its stored runs.")
        self.optimizations: dict[Path, Optimization] = {}  # The same, for those that are not being written to.
        for had in optimization_note.stored(self.workspace, partial(self._error, "notebook/optimizations")):
            if had.note and had.state is not State.RUNNING:
                path = had.folder(self.workspace) / OPTIMIZATION
                gain = self.optimizations.setdefault(path, optimization_note.as_its_runs_give(had, store)).gain
                if (gain and gain.cells) != (had.gain and had.gain.cells):
                    self._wrong("mismatch", path, "This optimisation's gain does not match its stored runs.")
        self.edited = [r for r in self.runs.values() if r.seal not in (None, r.findings_digest) and not r.retracted]
        for run in self.edited:
            hint = f"Try `gpu-experiment audit --fix`. If that fails, restore the file, or use `forget {run.id}`."
            message = "This run's findings were edited after its note was written."
            self.problems.append(AuditProblem("edited_run", f"{run.dir}/run.json", None, message, hint))
        self.index = self._check_index()
        self._written_elsewhere: set[Path] = set()

    def with_blocks(self) -> Self:
        """Check the generated blocks too, which is the slow part."""
        for block in self.blocks(self._notebook):
            self._check(block.path, block)
        others = sorted(set(notebook_files(self.workspace, "*.md")) - self.checked - self._written_elsewhere)
        self.links_only = [path for path in others if self._check(path, None)]
        return self

    def blocks(self, notebook: Notebook) -> Iterator[Block]:
        """Yield every block that can be rendered again, each after those that it links to."""
        listed = {entry.id for history in self.index.experiments.values() for entry in history.entries}
        # In a clone of the workspace, a run has its record, but not the log and files that its note was written from.
        cloned = {run_id for run_id in self.runs if self._has_only_its_record(run_id)}
        shown = (run for run in self.runs.values() if run.note or run.id in listed)
        yield from (notebook.run_block(run) for run in shown if run.id not in cloned)
        for name, history in self.index.experiments.items():
            block = notebook.note_block(name, history)
            if block.path.exists() and any(entry.id in cloned for entry in history.by_device.values()):
                self._written_elsewhere.add(block.path)
            elif history.entries or block.path.exists():  # A note may be deleted along with its runs.
                yield block
        yield from notebook.memory_blocks(self.index)
        yield from (sweep_note.block(self.workspace, sweep, notebook.drawing) for sweep in self._sweeps)
        blocks = [comparison.block(self.workspace) for comparison in self.comparisons.values()]
        blocks += [
            optimization_note.block(self.workspace, one, notebook.drawing) for one in self.optimizations.values()
        ]
        yield from (block for block in blocks if block.path.exists())

    def _has_only_its_record(self, run_id: str) -> bool:
        return not any((self.store.folder(run_id) / name).exists() for name in ("log.txt", "source"))

    def staleness(self) -> dict[str, list[str]]:
        """Return the changed files of each run that is in MEMORY.md, ranked in a sweep's note, or compared."""
        ids = [entry.id for history in self.index.experiments.values() for entry in history.by_device.values()]
        ids += [run.id for sweep in self._sweeps for _, run in sweep.done]
        for comparison in self.comparisons.values():
            runs = [self.runs[run_id] for side in comparison.sides for run_id in side.runs if run_id in self.runs]
            ids += [run.id for run in up_to_date(comparison, runs)]
        return {run_id: changed_since(self.runs[run_id], self.workspace) for run_id in ids if run_id in self.runs}

    def _error(self, where: str, error: UsageError) -> None:
        self.problems.append(AuditProblem(error.kind, where, None, error.message, error.hint))

    def _wrong(self, kind: str, path: Path, message: str, line: int | None = None) -> None:
        self.fixable.add(path)
        self.problems.append(AuditProblem(kind, self.workspace.relative(path), line, message, _FIX))

    def _check_index(self) -> Index:
        """Check the stored index, and return the one that the runs give."""
        path, stored = self.workspace.index, None
        try:
            stored = read_stored(path, Index)
        except FileNotFoundError:
            pass
        except UsageError as error:
            if error.kind != "damaged":
                raise
            self._wrong("damaged", path, "This file cannot be read.")
        index = (stored or Index()).rebuilt(self.runs.values(), self.workspace.root)
        if stored is None:
            return index
        for name, history in index.experiments.items():
            had = stored.experiments[name].entries if name in stored.experiments else []
            if wrong := [entry for entry in had if entry not in history.entries]:
                self._wrong("mismatch", path, self._about_entry(wrong[0]))
            elif missing := [entry for entry in history.entries if entry not in had]:
                self._wrong("mismatch", path, f"Run {missing[0].id} is missing from the index.")
        return index

    def _about_entry(self, entry: Entry) -> str:
        if entry.id not in self.runs:
            return f"The index lists run {entry.id}, which no longer exists."
        due = {finding.key: finding for finding in self.runs[entry.id].findings}
        for one in entry.findings:
            if one.key in due and one.value != due[one.key].value:
                return f"The index has {one.key} {figure(one)}, but run {entry.id} has {figure(due[one.key])}."
        return f"The entry for run {entry.id} does not match that run."

    def _check(self, path: Path, block: Block | None) -> bool:
        """Check a file against `block`, or only its links if that is None. Return whether the file has a block."""
        where = self.workspace.relative(path)
        try:
            written = read_block(path, where)
        except UsageError as error:
            self.checked.add(path)
            self._error(where, error)
            return False
        if written is None:
            if block and path == self.workspace.notebook / "index.md" and self._memory_is_outdated():
                self.outdated.append(path)  # With the earlier templates, MEMORY.md had room for everything.
            elif block:
                self._wrong("missing", path, "This file, or its generated block, is missing.")
            return False
        self.checked.add(path)
        body, first = written
        if path == self.workspace.memory:
            upto = path.read_bytes().partition(END)[0]
            if upto.count(b"\n") >= LOADED_LINES or len(upto) > LOADED_BYTES:
                self._wrong("misplaced", path, "The findings are too far down for agents to load them.", first - 1)
        for at, message in self._mismatches(body, block)[:PER_FILE] if block else ():
            self._wrong("mismatch", path, message, first + at)
        for at, target in islice(dead_links(body, path), PER_FILE):
            self._wrong("dead_link", path, f"This line links to {target}, which does not exist.", first + at)
        for copy, image in block.plots.items() if block else ():
            if copy.is_file() and image.is_file() and copy.read_bytes() != image.read_bytes():
                self._wrong("mismatch", path, f"The plot {copy.name} differs from the one stored with its run.")
        return True

    def _memory_is_outdated(self) -> bool:
        memory = self.workspace.memory
        return memory.is_file() and self._notebook.stamp.encode() not in memory.read_bytes()

    def _mismatches(self, body: str, block: Block) -> list[tuple[int, str]]:
        def rendered(render: Render, lang: str | None = None) -> str:
            text = block.text(lambda name, page, own, /, **variables: render(name, page, lang or own, **variables))
            return without_dead_links(as_written(text), block.path)

        render, body = self._notebook.render, without_dead_links(body, block.path)
        if not (found := list(differing_lines(body, rendered(render)))):
            return []
        # `write_note` can give a note another language than its latest run's.
        today = [rendered(render, lang) for lang in ("en", "zh")]
        found = min(found, *(list(differing_lines(body, text)) for text in today), key=len)
        if not found or self._notebook.stamp in STAMP.findall(body):
            return [(at, described(line, due)) for at, line, due in found]
        today.append(rendered(self._shipped))
        if any(unknown_figures(body, today)):
            today += [text(one) for text in block.other_fits for one in (render, self._shipped)]
        unknown = list(unknown_figures(body, today))
        if not unknown:
            self.outdated.append(block.path)
        return [(at, f"The figure {text} does not come from any stored run.") for at, text in unknown]

    @cached_property
    def _shipped(self) -> Render:
        return renderer(self.workspace, own_templates=False)
