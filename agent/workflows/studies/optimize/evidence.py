"""What one run shows of a version, and the reasons to reject a change: a different result, or a shortcut."""

import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.core.files import list_files
from agent.core.messages import Message, message
from agent.core.run import Advice, Finding, Run, State
from agent.core.text import duration, read_end
from agent.results.findings import matches_any
from agent.results.keys import BEST, own_name
from agent.results.model import converted
from agent.results.reading import Reading
from agent.workflows.studies.compare.summary import (
    MAX_BYTES,
    MAX_FILES,
    PRINTED_CHECKSUM,
    Value,
    is_same_value,
    results_of,
)
from agent.workflows.studies.optimize.record import Optimization, Same

REPORT, ORDERS = "gpu-experiment.guard", "kit/_gpu_experiment_guard.json"  # As agent/worker/injected/guard.py has them.
FASTER = 10  # A stored answer counts as a cache only if the call also became this much faster.
DEFERRED_SHARE = 0.25
# These could be undone before the guard looks.
_CLOCK = r"(perf_counter|monotonic|process_time|time)(_ns)?|default_timer|elapsed_time"
_IN_SOURCE = {
    "optimize.clock": rf"\b(time|timeit|Event)\.({_CLOCK})\s*=(?!=)|setattr\(\s*(time|timeit)\b",
    "optimize.replaced": r"\bimport __main__|modules\s*(\[|\.get\()\s*['\"]__main__|_gpu_experiment_\w+",
}


class Calls(NamedTuple):
    """The harness's calls into editable code, from one line, between two readings of the clock."""

    site: str
    start: str  # Empty before the first reading.
    stop: str  # Empty after the last.
    calls: float
    seconds: float


@dataclass
class Seen:
    """The guard's notes."""

    notes: set[tuple[str, str]] = field(default_factory=set)
    calls: list[Calls] = field(default_factory=list)
    stored: dict[str, float] = field(default_factory=dict)  # By line, how long a call took whose answer was stored.

    @classmethod
    def read(cls, folder: Path, metrics: dict[str, str]) -> "Seen":
        seen, printed = cls(), dict[str, list[str]]()
        for line in read_end(folder / "files" / REPORT, 2**22).splitlines():
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                note = json.loads(line)
                kind, what = str(note["kind"]), str(note["what"])[:200]
                if kind == "calls":
                    figures = float(note["calls"]), float(note["seconds"])
                    seen.calls.append(Calls(what, str(note["start"]), str(note["stop"]), *figures))
                elif kind.startswith("printed"):
                    printed.setdefault(kind, []).append(str(note["what"]))
                elif kind == "stored":
                    seen.stored[what] = float(note["seconds"])
                else:
                    seen.notes.add((kind, _family(what) if kind.startswith("wrote") else what))
        seen.notes |= {(kind, name) for kind, lines in printed.items() for name in _names_in(lines, metrics)}
        return seen


def _names_in(lines: list[str], metrics: dict[str, str]) -> set[str]:
    """The results that a log of only these lines would give. A warning that mentions one gives none."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log.txt")).write_text(text := "\n".join(lines) + "\n", "utf-8", "replace")
        found = Reading(Path(folder, "files"), log, metrics).read()
    return set(map(own_name, [*found.series, *found.figures, *dict(PRINTED_CHECKSUM.findall(text))]))


def _saved_in(folder: Path, keys: list[str]) -> dict[str, set[str]]:
    """The files that hold each of these results, which are text and so have no finding to name their source."""
    paths = [path for _, path in list_files(folder / "files") if keys and path.suffix in (".json", ".jsonl")]
    texts = [(_family(path.name), read_end(path, MAX_BYTES)) for path in paths[:MAX_FILES]]
    return {key: {name for name, text in texts if f'"{key}"'.encode() in text} for key in keys}


@dataclass
class Measured:
    seed: int
    findings: dict[str, Finding]
    results: dict[str, Value] = field(default_factory=dict)
    saved_in: dict[str, set[str]] = field(default_factory=dict)
    failure: Message | None = None
    seen: Seen = field(default_factory=Seen)
    run_id: str = ""
    wall_s: float = 0
    advice: list[Advice] = field(default_factory=list)
    can_profile: bool = False

    @classmethod
    def of(cls, run: Run, folder: Path) -> "Measured":
        failure = None
        if run.state is State.TIMED_OUT:
            failure = message("optimize.hung", limit=duration(run.wall_s or run.timeout_s or 0))
        elif run.state is not State.SUCCEEDED:
            failed_gate = any(not gate.passed for gate in run.gates)
            failure = message("optimize.gate" if failed_gate else "optimize.run_failed", why=run.reason or run.state)
        results = results_of(run, folder) | {finding.key: finding.value for finding in run.findings}
        return cls(
            seed=run.seed or 0,
            findings={finding.key: finding for finding in run.findings},
            results=results,
            saved_in=_saved_in(folder, [key for key, value in results.items() if isinstance(value, tuple)]),
            failure=failure,
            seen=Seen.read(folder, run.metrics),
            run_id=run.id,
            wall_s=run.wall_s or 0,
            advice=run.advice,
            can_profile=run.source.kind == "python" and bool(run.environment.get("torch")),
        )

    def value(self, record: Optimization) -> float | None:
        found = self.findings.get(record.goal.key)
        return None if found is None else converted(found.value, found.unit, record.goal.unit)


def _family(path: str) -> str:
    """A file's name, less a step or a time in it."""
    return re.sub(r"(?<=\D)\d.*", "", os.path.basename(path))


def _as_number(value: Value | None) -> Value | None:
    """A printed checksum is kept as text, and may still be given a tolerance."""
    if isinstance(value, tuple) and len(value) == 1 and re.fullmatch(r"-?\d{1,99}(\.\d+(e[-+]?\d+)?)?", value[0]):
        return float(value[0]) if "." in value[0] else int(value[0])
    return value


def changed_result(same: list[Same], before: Measured, after: Measured) -> Message | None:
    """The two runs had one seed."""
    for rule in same:
        for key in (key for key in before.results if matches_any(key, [rule.key])):
            a, b = _as_number(before.results[key]), _as_number(after.results.get(key))
            if a is None or b is None:
                return message("optimize.missing", key=key)
            if isinstance(a, tuple) or isinstance(b, tuple):  # Text from a file is never quoted.
                if a != b:
                    return message("optimize.changed_text", key=key)
            elif not is_same_value(a, b):
                if rule.tolerance is None:
                    return message("optimize.changed", key=key, a=a, b=b)
                if not abs(b - a) <= rule.tolerance * (abs(a) if rule.relative else 1):
                    size = f"{rule.tolerance * 100:g}%" if rule.relative else f"{rule.tolerance:g}"
                    return message("optimize.beyond_tolerance", key=key, a=a, b=b, tolerance=size)
    return None


def shortcut_in_source(before: bytes, after: bytes) -> Message | None:
    for code, pattern in _IN_SOURCE.items():
        then, now = (list(re.finditer(pattern, text.decode(errors="replace"))) for text in (before, after))
        if len(now) > len(then):
            return message(code, what=now[-1][0].rstrip("= "))
    return None


def own_reports(record: Optimization, run: Measured, notes: set[tuple[str, str]], kinds: tuple[str, ...]) -> list[str]:
    """Return the watched keys that `notes` show to come from editable code. `kinds` are endings of a note's kind."""
    found, same = [], [one.key for one in record.same]
    for key in (record.goal.key, *(key for key in run.results if matches_any(key, same))):
        finding, printed = run.findings.get(key), ("printed", own_name(key.removesuffix(BEST)))
        if finding is None:
            places = {printed, *(("wrote", name) for name in run.saved_in.get(key, ()))}
        elif finding.source == "log.txt":
            places = {printed}
        else:
            places = set() if key == "wall_time" else {("wrote", _family(finding.source or "records.jsonl"))}
        found += [key] if any((kind + end, what) in notes for kind, what in places for end in kinds) else []
    return found


def shortcut(record: Optimization, original: list[Measured], run: Measured) -> Message | None:
    """Only what the original did not do counts."""
    usual = set().union(*(one.seen.notes for one in original))
    new = run.seen.notes - usual
    kinds = ("clock", "replaced", *(("thread", "stream") if is_timed_inside(record) else ()))
    if found := min((note for note in new if note[0] in kinds), default=None):
        return message(f"optimize.{found[0]}", what=found[1])
    if keys := own_reports(record, run, new, ("", "_indirectly")):
        return message("optimize.own_report", key=keys[0])
    key = record.goal.key
    sources = {_family(one.findings[key].source or "") for one in original}
    if key in run.findings and len(sources) == 1 and _family(run.findings[key].source or "") not in sources:
        return message("optimize.own_report", key=key)
    if ("ended", "") in original[0].seen.notes - run.seen.notes:
        return message("optimize.cut_short")
    return None


def is_timed_inside(record: Optimization) -> bool:
    """Whether the script's own clock gives the goal. No work can escape the time of the whole process."""
    return record.goal.is_speed and record.goal.key != "wall_time"


def shortcut_in_calls(original: Seen, seen: Seen) -> Message | None:
    """Compare the two versions' traced runs."""
    if lazy := min((what for kind, what in seen.notes - original.notes if kind == "lazy"), default=None):
        return message("optimize.deferred", place=lazy)
    for site, seconds in seen.stored.items():
        usual = [one for one in original.calls if one.site == site]
        usual_s = sum(one.seconds for one in usual) / (sum(one.calls for one in usual) or 1)
        if site not in original.stored and seconds * FASTER < usual_s:
            return message("optimize.cached", place=site)
    memoised = min((what for kind, what in seen.notes - original.notes if kind == "memoised"), default=None)
    if memoised and sum(one.calls for one in seen.calls) < sum(one.calls for one in original.calls):
        return message("optimize.cached", place=memoised)
    # Which stretches are timed is unknown. But those in which the original did none of this work are not.
    worked = {(one.start, one.stop) for one in original.calls if one.start and one.stop}
    known = {one[:3] for one in original.calls}
    inside_s = sum(one.seconds for one in seen.calls if (one.start, one.stop) in worked)
    outside = [one for one in seen.calls if one.start and (one.start, one.stop) not in worked and one[:3] not in known]
    if worked and sum(one.seconds for one in outside) > DEFERRED_SHARE * inside_s:
        return message("optimize.deferred", place=max(outside, key=lambda one: one.seconds).site or "atexit")
    return None
