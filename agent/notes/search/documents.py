"""The documents that are searched: the notes, and the runs that succeeded and were not retracted.

Runs are decoded with msgspec into only the fields that a search needs. With `Run`, which validates every field and
imports pydantic, a search of 10,000 runs takes over five times as long.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from agent.core.messages import marked
from agent.core.placeholders import without_secrets
from agent.core.text import UTF16_BOMS, decode
from agent.core.workspace import Workspace
from agent.notes.search.query import Query, fold
from gpuexp.signature import as_typed
from gpuexp.units import quantity

MAX_NOTE_BYTES = 8 * 2**20
_READ_BYTES = 2**16
MAX_FINDINGS, MAX_LINES, LINE_CHARS = 4, 2, 200
_SHOWN_OF_A_FINDING = ("key", "value", "unit", "basis", "host_bound")
# A title says what a thing is about, and the user's own words are rarer than generated ones.
_TITLE, _OWN, _GENERATED = 3.0, 2.0, 1.0
_BLOCK = re.compile(r"<!-- gpu-experiment:begin -->.*?<!-- gpu-experiment:end -->", re.DOTALL)
_STALE = "The experiment has changed since this result, so it may be out of date."
_RUN_LINK = re.compile(r"runs/([\w-]+)/")
# Not words of the note. Each pattern starts with a literal, which keeps it fast.
_TARGET, _COMMENT = re.compile(r"\]\([^()\s]{0,500}\)"), re.compile(r"<!--[^\n>]{0,200}-->")
_MARKUP = re.compile(r"!?\[([^\[\]]{0,200})\]\(\)|\\(?=\W|_)|(?<!\*)\*\*(?!\*)|`")


class Hit(msgspec.Struct):
    kind: str
    title: str
    text: str
    path: str
    caution: str | None
    missing: list[str]  # The words of the search that it lacks.


class NoteHit(Hit):
    line: int


class RunHit(Hit):
    run_id: str
    experiment: str
    device: str
    created_at: str
    part_of: str | None
    runs: int
    findings: list[dict[str, Any]]


class _Finding(msgspec.Struct, gc=False):
    key: str
    value: int | float
    unit: str = ""
    basis: str = ""
    title: str | None = None
    title_zh: str | None = None
    host_bound: bool = False

    @property
    def words(self) -> str:
        return f"{self.key} {self.title or ''} {self.title_zh or ''}"


class _Device(msgspec.Struct, gc=False):
    name: str


class _Source(msgspec.Struct, gc=False):
    command: str | None = None


class _Verification(msgspec.Struct, gc=False):
    device: _Device
    verdict: str


class _Run(msgspec.Struct, gc=False):
    id: str
    experiment: str
    state: str
    device: _Device
    source: _Source
    created_at: str = ""
    host: str = ""
    findings: list[_Finding] = []
    question: str = ""
    question_zh: str | None = None
    parameters: dict[str, Any] = {}
    overrides: list[str] = []
    arguments: list[str] = []
    env: dict[str, str] = {}
    gpus: int = 1
    nodes: int = 1
    size: str | None = None
    why: str | None = None
    commentary: str | None = None
    memory_commentary: str | None = None
    disturbed: bool = False
    profile: str | None = None
    part_of: str | None = None
    note: str | None = None
    retracted: bool | None = False
    stale: list[str] = []
    verifications: list[_Verification] = []

    @property
    def repeats(self) -> str | None:
        """For a rerun by `verify`, the run that it repeats."""
        return self.part_of[len("verify:") :] if self.part_of and self.part_of.startswith("verify:") else None

    @property
    def caution(self) -> str | None:
        refuted = any(done.verdict == "differs" and done.device == self.device for done in self.verifications)
        cautions = {
            "A rerun did not reproduce this result.": refuted,
            _STALE: self.stale,
            "Its timings were disturbed.": self.disturbed,
        }
        return " ".join(text for text, holds in cautions.items() if holds) or None

    @property
    def settings(self) -> list[str]:
        """The settings that tell it from its experiment's other runs. They may contain a secret."""
        words = [f"{name}={as_typed(self.parameters.get(name))}" for name in self.overrides]
        if self.gpus * self.nodes > 1:
            words.append(f"gpus={self.gpus * self.nodes}")
        words += [f"{name}={value}" for name, value in self.env.items()]
        return words + (self.source.command.split() if self.source.command else self.arguments)


_DECODER = msgspec.json.Decoder(_Run)


def _read(path: str) -> bytes:
    """Read a file with half the system calls of `open`, which makes a search over 5% faster."""
    file = os.open(path, os.O_RDONLY)
    try:
        data = os.read(file, _READ_BYTES)
        while len(data) % _READ_BYTES == 0 and (more := os.read(file, _READ_BYTES)):
            data += more
        return data
    finally:
        os.close(file)


def _load(root: str, name: str, query: Query | None = None) -> _Run | None:
    """Return a run, unless it cannot match `query` or is damaged. The `runs` command reports damage."""
    try:
        data = _read(f"{root}/{name}/run.json")
        run = _DECODER.decode(data) if query is None or query.may_match(data) else None
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None
    return run if run and run.id == name else None


def _hidden(text: str, secrets: Sequence[str]) -> str:
    if not secrets:
        return text
    from agent.core.secrets import masked  # It loads pydantic, which a caller that has secrets has done already.

    return str(masked(text, list(secrets)))


@dataclass(slots=True)
class RunGroup:
    """Runs that differ only in their figures. `run` is the latest."""

    run: _Run
    path: str
    group: str
    fields: list[tuple[float, str]]
    secrets: Sequence[str]
    count: int = 1

    def hit(self, query: Query, missing: list[str]) -> RunHit:
        """Texts are masked before they are cut, or half of a secret could be left."""
        run = self.run
        settings = _hidden(" ".join(without_secrets(run.settings)), self.secrets)[:LINE_CHARS]
        findings = sorted(run.findings, key=lambda finding: -query.fit(finding.words))[:MAX_FINDINGS]
        figures = [f"{f.key} {marked(quantity(f.value, f.unit), f.host_bound)} ({f.basis})" for f in findings]
        if findings and findings[0].title:  # It may say that the figure is a stand-in's.
            title = max(findings[0].title, findings[0].title_zh or "", key=query.fit)
            figures[0] += f" – {_hidden(title, self.secrets)[:LINE_CHARS]}"
        comments = (text for text in (run.why, run.memory_commentary, run.commentary) if text and query.fit(text))
        comment = " ".join(_hidden(next(comments, ""), self.secrets).split())
        return RunHit(
            kind="run",
            title=" · ".join(filter(None, [run.experiment, run.size, settings])),
            text=f"{'; '.join(figures)}\n{query.excerpt(comment, LINE_CHARS)}".strip(),
            path=self.path,
            caution=run.caution,
            missing=missing,
            run_id=run.id,
            experiment=run.experiment,
            device=run.device.name,
            created_at=run.created_at,
            part_of=run.part_of,
            runs=self.count,
            findings=[{key: getattr(f, key) for key in _SHOWN_OF_A_FINDING} for f in findings],
        )


def runs(workspace: Workspace, query: Query, secrets: Sequence[str]) -> list[RunGroup]:
    root = str(workspace.runs)
    loaded = (_load(root, name, query) for name in (os.listdir(root) if os.path.isdir(root) else ()))
    valid = [run for run in loaded if run and run.state == "succeeded" and not (run.profile or run.retracted)]
    # A rerun is listed only if its original run is valid, and ran on another device.
    devices = {run.id: run.device for run in valid}
    valid = [run for run in valid if not run.repeats or devices.get(run.repeats, run.device) != run.device]
    # A single run comes before those of a comparison or sweep, so that a hit agrees with MEMORY.md.
    valid.sort(key=lambda run: (run.part_of is None, run.created_at, run.id), reverse=True)
    alike: dict[tuple[str, ...], RunGroup] = {}
    folded = cache(lambda text: fold(_hidden(text, secrets)))  # Most texts recur in every run of an experiment.
    for run in valid:
        texts = title, findings, setting, comments = (
            f"{run.experiment}\n{run.question}\n{run.question_zh or ''}",
            "\n".join([finding.words for finding in run.findings]),
            f"{run.device.name}\n{run.host}\n{run.size or ''}\n{' '.join(run.settings)}\n{run.why or ''}",
            f"{run.commentary or ''}\n{run.memory_commentary or ''}",
        )
        if texts in alike:
            alike[texts].count += 1
            continue
        fields = [(_TITLE, folded(title)), (_OWN, folded(findings)), (_OWN, folded(setting))]
        page = f"notebook/runs/{run.id}/{'note.md' if run.note else 'run.json'}"
        alike[texts] = RunGroup(run, page, run.experiment, [*fields, (_GENERATED, folded(comments))], secrets)
    return list(alike.values())


def _plain(line: str) -> str:
    return " ".join(_MARKUP.sub(r"\1", line).split()).strip("|#> ")


class Note:
    def __init__(self, path: str, text: str, root: str) -> None:
        self.path = self.group = path
        block = _BLOCK.search(text) if text.count("gpu-experiment:begin") < 100 else None
        start, end = block.span() if block else (0, 0)
        generated, self._caution = self._without_retracted(text[start:end], root)
        before, generated, after = (
            _COMMENT.sub("", _TARGET.sub("]()", part)) for part in (text[:start], generated, text[end:])
        )
        self._text = before + generated + after
        heading = re.search(r"^# +(.+)", self._text, re.MULTILINE)
        self._title = _plain(heading[1])[:LINE_CHARS] if heading else Path(path).name
        name = "" if path.startswith("notebook/comparisons/") else Path(path).stem
        texts = {_TITLE: f"{self._title}\n{name}", _OWN: f"{before}\n{after}", _GENERATED: generated}
        self.fields = [(weight, fold(text)) for weight, text in texts.items()]

    def _without_retracted(self, block: str, root: str) -> tuple[str, str | None]:
        """Return the generated block with its retracted lines blanked, and a caution if the note needs one."""
        if self.path == "MEMORY.md":  # Its generated lines are found as runs.
            return "\n" * block.count("\n"), None
        linked = [run for name in dict.fromkeys(_RUN_LINK.findall(block)) if (run := _load(root, name))]
        # An experiment's note is based on the first run that it links, a comparison's on all, and a sweep's on none.
        is_comparison = self.path.startswith("notebook/comparisons/")
        is_sweep = self.path.startswith("notebook/experiments/sweep-")
        basis = linked if is_comparison else [] if is_sweep else linked[:1]
        if any(run.retracted for run in basis):
            return "\n" * block.count("\n"), "This note is based on a run that was retracted."
        if retracted := {run.id for run in linked if run.retracted}:
            lines = block.split("\n")
            block = "\n".join(line if retracted.isdisjoint(_RUN_LINK.findall(line)) else "" for line in lines)
        if any(run.state != "succeeded" for run in basis):
            return block, "This note is based on a run that did not succeed."
        if is_sweep or is_comparison:
            return block, _STALE if any(run.stale and not run.retracted for run in linked) else None
        return block, basis[0].caution if basis else None

    def hit(self, query: Query, missing: list[str]) -> NoteHit:
        lines = [_plain(line) for line in self._text.split("\n")]
        fits = {at: fit for at, line in enumerate(lines) if line != self._title and (fit := query.fit(line))}
        best = sorted(fits, key=lambda at: -fits[at])[:MAX_LINES]
        best = best or [at for at, line in enumerate(lines) if line and line != self._title][:1]
        text = "\n".join(query.excerpt(lines[at], LINE_CHARS) for at in best)
        return NoteHit("note", self._title, text, self.path, self._caution, missing, best[0] + 1 if best else 1)


def notes(workspace: Workspace, query: Query, secrets: Sequence[str]) -> Iterator[Note]:
    own = [path for path in workspace.notebook.glob("*.md") if path.name != "index.md"]
    comparisons = sorted(workspace.comparisons.glob("*/note.md"), reverse=True)
    for path in [*sorted(workspace.notebook.glob("experiments/**/*.md")), *own, workspace.memory, *comparisons]:
        with suppress(OSError):
            if path.is_file() and not path.name.startswith("."):
                with path.open("rb") as file:
                    text = _hidden(_text_of(file.read(MAX_NOTE_BYTES)), secrets)
                if query.score([(1, fold(f"{path.stem} {text}"))]):  # Before its runs are looked up.
                    yield Note(workspace.relative(path), text, str(workspace.runs))


def _text_of(data: bytes) -> str:
    """Decode a note. The user's own lines may be in another encoding than the generated ones."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return decode(data) if data.startswith(UTF16_BOMS) else "\n".join(map(decode, data.split(b"\n")))
