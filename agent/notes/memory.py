"""MEMORY.md's block, and `notebook/index.json`: the few runs that it and the notes show, so that no others are read."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from agent.core.catalog import SUFFIXES, shipped_names
from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import FORMAT, Agreed, Device, Finding, Run, State, Stored
from agent.core.settings import Lang
from agent.core.store import RunStore, read_each, read_stored
from agent.core.workspace import Workspace
from agent.notes.blocks import BEGIN, Block, Render
from agent.results.findings import better_bests, headlines, matches_any
from gpuexp.signature import as_typed

RECENT_RUNS = 10
HEADLINES = 8
OPTIMIZATION, MAX_OPTIMIZATIONS = "optimization.json", 10


class VerificationSummary(Stored):
    at: datetime
    verdict: Agreed
    doubted: list[str]  # The first findings that differed; with none, the first that could not be judged.
    doubted_count: int

    @classmethod
    def of(cls, run: Run) -> "VerificationSummary | None":
        if (done := run.verification) is None:
            return None
        doubted = done.keys_with("differs") or done.keys_with("unclear")
        return cls(at=done.at, verdict=done.verdict, doubted=doubted[:3], doubted_count=len(doubted))


class Entry(Stored):
    id: str
    experiment: str
    state: State
    host: str
    device: Device
    started_at: datetime
    lang: Lang
    settings: str  # What set this run apart: its size, overrides or arguments.
    disturbed: bool
    findings: list[Finding]
    finding_count: int
    commentary: str | None = None
    why: str | None = None
    verdict: str | None = None
    verified: VerificationSummary | None = None
    retracted: bool = False
    stale: bool = False

    @classmethod
    def of(cls, run: Run, name: str, findings: int) -> "Entry":
        kept = [finding for finding in run.findings if matches_any(finding.key, run.keep)]
        # With --keep, what was not asked for stays out, even when nothing matches.
        shown = headlines(kept if run.keep else run.findings, run.keep)
        if shown and not run.keep and (best := better_bests(run.findings).get(shown[0].key)):
            shown.insert(1, best)
        shown = shown[:findings]
        if not kept:
            shown += [f for f in run.findings if f.key == "wall_time" and f not in shown]
        return cls(
            **{key: getattr(run, key) for key in ("id", "state", "host", "device", "lang", "disturbed", "verdict")},
            experiment=name,
            started_at=run.started_at or run.created_at,
            settings=_settings(run),
            findings=shown,
            finding_count=len({finding.key for finding in (*headlines(run.findings, run.keep), *shown)}),
            commentary=run.memory_commentary,
            why=None if run.by_model else run.why,  # A model's text may enter MEMORY.md only as checked commentary.
            verified=VerificationSummary.of(run),
            retracted=run.retracted,
            stale=bool(run.stale),
        )

    @property
    def order(self) -> tuple[datetime, str]:
        return self.started_at, self.id

    @property
    def rank(self) -> tuple[bool, datetime, str]:
        """A GPU's result outranks any from a CPU."""
        return self.device.kind != "cpu", *self.order


class History(Stored):
    origin: str
    note: str
    recent: list[Entry] = []  # In any state, newest first.
    by_device: dict[str, Entry] = {}  # The success that started last.

    @property
    def latest(self) -> Entry | None:
        return next((entry for entry in self.recent if not entry.retracted), None)

    @property
    def leading(self) -> Entry | None:
        """The run that the note shows."""
        return max(self.by_device.values(), key=lambda entry: entry.rank, default=self.latest)

    @property
    def entries(self) -> list[Entry]:
        return [*self.by_device.values(), *self.recent]

    def add(self, run: Run, name: str) -> None:
        recent = [Entry.of(run, name, 1), *(entry for entry in self.recent if entry.id != run.id)]
        self.recent = sorted(recent, key=lambda entry: entry.order, reverse=True)[:RECENT_RUNS]
        entry = Entry.of(run, name, HEADLINES)
        if run.belongs_in_memory and self.by_device.get(run.device.name, entry).order <= entry.order:
            self.by_device[run.device.name] = entry


class Index(Stored):
    format: int = FORMAT
    experiments: dict[str, History] = {}

    def add(self, run: Run, root: Path) -> History:
        name = self.name_of(run, root)
        if name not in self.experiments:
            self.experiments[name] = History(origin=_origin(run), note=run.note or self._free_note(name))
        history = self.experiments[name]
        if run.note is None or not history.recent or history.recent[0].order <= order_of(run):
            history.origin = _origin(run)  # The script may have moved.
        history.add(run, name)
        return history

    def rebuilt(self, runs: Iterable[Run], root: Path) -> "Index":
        """Return an index made from the runs alone, keeping this one's experiment names and note paths."""
        listed = {entry.id for history in self.experiments.values() for entry in history.entries}
        index = Index(experiments={n: History(origin=h.origin, note=h.note) for n, h in self.experiments.items()})
        noted = (run for run in runs if not run.part_of and (run.note or run.remembered or run.id in listed))
        for run in sorted(noted, key=lambda run: run.created_at):  # The oldest script keeps the short name.
            index.add(run, root)
        return index

    def name_of(self, run: Run, root: Path) -> str:
        """Return the script's name; or its path, if another script that still exists has that name."""
        origin = _origin(run)
        for name, history in self.experiments.items():
            if history.note == run.note if run.note else history.origin == origin:
                return name
        wanted = run.experiment + {None: "", "torch": "-profile"}.get(run.profile, f"-profile-{run.profile}")
        holder = self.experiments.get(wanted)
        moved = holder and holder.origin.endswith(tuple(SUFFIXES)) and not (root / holder.origin).exists()
        if holder is None or (moved and not run.note):
            return wanted
        return origin if origin not in self.experiments else f"experiments/{origin}"

    def _free_note(self, name: str) -> str:
        """Return an unused path for a note. `train` and `gpu_train` both give gpu-train.md, so one gets a number."""
        slug = _slug("/".join(Path(name).parts[-2:]).removesuffix(".py"))
        taken = {history.note for history in self.experiments.values()}
        taken |= {f"notebook/experiments/gpu-{_slug(other)}.md" for other in shipped_names() if other != name}
        suffixes = ["", *(f"-{number}" for number in range(2, len(taken) + 2))]
        return next(note for s in suffixes if (note := f"notebook/experiments/gpu-{slug}{s}.md") not in taken)


class _Gain(Stored):
    a: float
    b: float
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


class Optimised(Stored):
    """The fields of an optimisation's record that its line shows. None of them is a model's text."""

    id: str
    experiment: str
    script: str
    state: State
    device: Device
    goal: dict[str, Any]
    baseline: dict[str, Any] | None
    trials: list[dict[str, Any]]
    gain: _Gain | None
    patch: str | None
    note: str | None
    lang: Lang
    created_at: datetime


def _optimisations(workspace: Workspace) -> list[Optimised]:
    """The latest finished one of each script and goal on each device, newest first. A gain outranks a later blank."""
    stored = read_each(workspace.optimizations.glob(f"*/{OPTIMIZATION}"), Optimised, damaged=lambda _: None)
    done = [one for one in stored if one.state is State.SUCCEEDED and one.trials and one.note]
    done.sort(key=lambda one: (one.gain is not None, one.created_at))
    latest = {(one.script, one.experiment, one.goal.get("key"), one.device.name): one for one in done}
    return sorted(latest.values(), key=lambda one: one.created_at, reverse=True)[:MAX_OPTIMIZATIONS]


def order_of(run: Run) -> tuple[datetime, str]:
    return run.started_at or run.created_at, run.id


def _settings(run: Run) -> str:
    words = [run.size, f"gpus={run.total_gpus}" if run.total_gpus > 1 else None]
    words += [f"{key}={as_typed(run.parameters[key])}" for key in run.overrides]
    words += without_secrets([f"{name}={value}" for name, value in run.env.items()])
    words += without_secrets(run.arguments)
    words += [line_without_secrets(run.source.command or ""), "resumed" if run.resumed_from else None]
    return " ".join(filter(None, words))[:120]


def _origin(run: Run) -> str:
    """Return the key that puts runs in the same note. A named command keeps its note when it is edited."""
    origin = run.source.origin
    if run.source.command and run.source.root:
        origin = os.path.normpath(os.path.join(run.source.root, run.source.cwd, origin))
    if run.name is not None:
        origin = f"{run.name} ({'command' if run.source.command else origin})"
    return f"{origin} (profiled by {run.profile})" if run.profile else origin


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", name.lower()))[:60].removeprefix("gpu-") or "script"


def load_index(store: RunStore) -> Index:
    """Read the index, or rebuild it from the runs if it is missing or damaged."""
    try:
        return read_stored(store.workspace.index, Index)
    except (FileNotFoundError, UsageError) as error:
        if isinstance(error, UsageError) and error.kind != "damaged":
            raise
    return Index().rebuilt(store.newest_first(), store.workspace.root)


def save_index(store: RunStore, index: Index) -> None:
    path, text = store.workspace.index, (index.model_dump_json(exclude_none=True) + "\n").encode()
    if not path.is_file() or path.read_bytes() != text:  # The note and MEMORY.md both save it.
        write_atomically(path, text)


# An agent reads the block in every conversation.
# Under 100 lines and 12 KB, with room for the markers, the templates' stamp and CRLF.
MAX_LINES, MAX_BYTES = 96, 11_800
# How many findings each line shows. The first of these that fits is used.
_DETAIL = (HEADLINES, 4, 2, 1)
# An escape or a code span, which stay; or an @ that Claude Code would take for the import of a file.
_IMPORT = re.compile(r"\\.|(`+).*?(?<!`)\1(?!`)|(?P<at>(?<![A-Za-z0-9])@(?=\S))")


def memory_blocks(workspace: Workspace, index: Index, render: Render) -> list[Block]:
    """Return the blocks of notebook/index.md, if it is needed, and of MEMORY.md, unless there never was a finding."""
    found = [(entry, history.note) for history in index.experiments.values() for entry in history.by_device.values()]
    found.sort(key=lambda pair: pair[0].rank, reverse=True)
    optimised = _optimisations(workspace)
    if not found and not optimised and not (workspace.memory.is_file() and BEGIN in workspace.memory.read_bytes()):
        return []
    entries = [entry for entry, _ in found] or [e for history in index.experiments.values() for e in history.recent]
    lang = max(entries, key=lambda entry: entry.order).lang if entries else next((o.lang for o in optimised), "en")
    overflow = workspace.notebook / "index.md"

    def text(count: int, detail: int, render: Render = render, page: Path = workspace.memory) -> str:
        lines: list[dict[str, Any]] = [
            {
                **dict(entry),
                "findings": [f for at, f in enumerate(entry.findings) if at < detail or f.key == "wall_time"],
                "note": note,
                "dir": f"notebook/runs/{entry.id}",
            }
            for entry, note in found[:count]
        ]
        complete = count == len(found) and detail == HEADLINES
        shown = {"omitted": len(found) - count, "complete": complete, "optimizations": optimised}
        body = render("memory.md.j2", page, lang, lines=lines, **shown)
        return _IMPORT.sub(lambda match: r"\@" if match["at"] else match[0], body)

    def too_long(body: str) -> bool:
        return body.count("\n") >= MAX_LINES or len(body.encode(errors="replace")) > MAX_BYTES

    most = min(len(found), MAX_LINES)
    detail = next((detail for detail in _DETAIL if most == len(found) and not too_long(text(most, detail))), None)
    if detail is None:
        most = bisect_left(range(most + 1), True, key=lambda count: too_long(text(count, 1))) - 1
    if most < 0:
        message = "The template memory.md.j2 is too long for MEMORY.md, even with no findings."
        raise UsageError("template", message, "Keep it under 100 lines and 12 KB.")
    fits = [partial(text, len(found), shown) for shown in _DETAIL]
    fits += [partial(text, count, 1) for count in range(min(len(found), MAX_LINES) + 1)]
    whole = Block(overflow, partial(text, len(found), HEADLINES, page=overflow))
    fitted = Block(workspace.memory, partial(text, most, detail or 1), at_start=True, other_fits=fits)
    return [whole, fitted] if detail != HEADLINES or overflow.exists() else [fitted]
