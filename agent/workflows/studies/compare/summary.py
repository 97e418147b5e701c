"""What a comparison's runs give: when it ends, and again for `audit` and `forget`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.catalog import SUFFIXES
from agent.core.errors import UsageError
from agent.core.files import file_digest, list_files
from agent.core.messages import message
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Remark, Run, State, total_cost
from agent.core.store import RunStore, read_each, read_stored
from agent.core.text import read_end, with_the_end
from agent.notes.changes import NAMED, ROUNDING, timings_of
from agent.results.findings import matches_any
from agent.results.records import read_records
from agent.workflows.studies.compare.record import CHECKSUM, RECORD, Comparison, Difference, Judged, Terms, is_checksum
from agent.workflows.studies.compare.statistics import are_seeded, judge_rounds

MAX_FILES, MAX_BYTES = 50, 2**20
_SAVED = re.compile(rf'"([\w.-]{{0,60}}(?:{CHECKSUM}))"\s*:\s*"([^"]+)"', re.IGNORECASE)
PRINTED_CHECKSUM = re.compile(
    rf"(?<![\w.-])([\w.-]{{0,60}}(?:{CHECKSUM}))[\"' \t:=：]+(-?[a-f]*\d[\da-fx.+-]*)\b", re.IGNORECASE
)
_ANSWER = re.compile(
    r'"([\w.-]{0,60}(?:answer|output|prediction|response|completion|correct|passed|result)s?)"\s*:\s*("[^"]*"|true|false)',
    re.IGNORECASE,
)
_SETTING = re.compile(r"(?<=--)[\w-]+|\w+(?==)")

Value = int | float | tuple[str, ...]

MAX_DIFFERENCES = 60
_AS_STORED = {"size", "seed", "host", "gpus", "nodes", "torchrun", "profile"}


def fill(record: Comparison, rounds: Sequence[Sequence[Run]], store: RunStore, state: State) -> None:
    """Every figure of the record. A round is a run of each side."""
    runs, fresh = [run for runs in rounds for run in runs], record.kind != "stored"
    terms, final = Terms.model_validate(record.terms), fresh and state is State.SUCCEEDED
    record.findings, record.joint = judge_rounds(rounds, store, terms, final), True
    if final and record.sides[1:]:
        record.findings = mark_changes(record.findings, [(a, b) for a, b in rounds], store, terms)
    record.cost = total_cost(runs) if fresh else None
    record.differences = differences(store, *rounds[0]) if rounds and record.sides[1:] else []
    for side, run in zip(record.sides, rounds[0] if rounds else (), strict=False):
        side.device = run.device
    _caution(record, runs, deleted=False)


def up_to_date(record: Comparison, runs: Sequence[Run]) -> list[Run]:
    """Those that are meant to match today's files. Of two stored runs, the older is often the one before an edit."""
    meant = sorted(runs, key=lambda run: run.created_at)[-1:] if record.kind == "stored" else runs
    return [run for run in meant if not (run.retracted or run.source.patched)]


def _caution(record: Comparison, runs: Sequence[Run], deleted: bool) -> None:
    applies = {
        "compare.retracted": any(run.retracted for run in runs),
        "compare.stale": any(run.stale for run in up_to_date(record, runs)),
        "compare.deleted": deleted,
    }
    others = [warning for warning in record.warnings if warning.code not in applies]
    record.warnings = [Remark.of(message(code)) for code in applies if applies[code]] + others


def first_process(store: RunStore, run: Run) -> str | None:
    """For a later process of `run --repeat`, the one that wrote the note."""
    with suppress(OSError, UsageError):
        record = read_stored(store.workspace.comparisons / str(run.part_of) / RECORD, Comparison)
        return record.sides[0].runs[0] if record.kind == "repeat" else None
    return None


def concluded(
    store: RunStore, with_run: str | None = None, damaged: Callable[[UsageError], object] = lambda _: None
) -> Iterator[tuple[Comparison, Comparison]]:
    """Each as it is stored, and as its runs give it. One that has lost a run keeps its figures, under a caution."""
    for stored in read_each(store.workspace.comparisons.glob(f"*/{RECORD}"), Comparison, damaged):
        if not stored.note or (with_run and not any(with_run in side.runs for side in stored.sides)):
            continue
        record = stored.model_copy(deep=True)
        ids = [side.runs[: record.n] for side in record.sides]
        runs = store.load_each({run_id: run_id for own in ids for run_id in own})
        try:
            fill(record, [[runs[one] for one in pair] for pair in zip(*ids, strict=True)], store, record.state)
        except (KeyError, ValueError):
            _caution(record, list(runs.values()), deleted=True)
        if not stored.joint:  # It stopped by another rule, so it cannot be judged again by this one.
            record.findings, record.joint = stored.findings, False
        yield stored, record


def mark_changes(judged: list[Judged], pairs: Sequence[tuple[Run, Run]], store: RunStore, terms: Terms) -> list[Judged]:
    """Add a row for each result that surely changed, whatever --finding asks for.

    A faster program that computes something else has not just got better.
    """
    rows, names = {entry.key: entry for entry in judged}, []
    bases = {finding.key: finding.basis for finding in pairs[0][0].findings}
    results = [(results_of(a, store.folder(a.id)), results_of(b, store.folder(b.id))) for a, b in pairs]
    for key in dict.fromkeys(key for ours, _ in results for key in ours):
        values = [(ours[key], theirs[key]) for ours, theirs in results if key in ours and key in theirs]
        if not (off := [(a, b) for a, b in values if not is_same_value(a, b)]):
            continue
        entry = rows.get(key) or Judged(key=key, basis=bases.get(key, "reported"), n=len(values))
        moved = entry.change in ("higher", "lower")
        if (moved and entry.better) or (matches_any(key, list(terms.margins)) and not moved):
            continue  # It has a verdict of its own, or the user allows for it.
        # A value that varies by itself differs between any two runs, equal sides too.
        is_sure = is_checksum(key) or len(set(values)) == 1 or _is_nan(off[0][1])
        if is_sure and (is_checksum(key) or not entry.better):
            rows[key], entry.verdict = entry, "changed"
            _say_how(entry, off, len(values))
        if is_sure or moved or (entry.verdict == "unclear" and are_seeded(pairs)):
            names.append(key)
    names.sort(key=lambda key: not is_checksum(key))
    listed = ", ".join(names[:NAMED]) + (f" +{len(names) - NAMED}" if len(names) > NAMED else "")
    for entry in (entry for entry in judged if names and entry.verdict == "better"):
        entry.explain("compare.results_differ", keys=listed)
    return sorted(rows.values(), key=lambda entry: (entry.verdict != "changed", not entry.is_other_checksum))


def _say_how(entry: Judged, off: list[tuple[Value, Value]], count: int) -> None:
    """In all their digits, since two values may look alike when rounded. Text from a file is never quoted."""
    a, b = off[0]
    if not isinstance(a, tuple):
        entry.explain("compare.both_values", a=a, b=b)
    if isinstance(a, tuple) or off != [off[0]] * count:
        entry.explain("compare.differs_in_pairs", count=len(off), total=count)


def _is_nan(value: Value) -> bool:
    return isinstance(value, float) and math.isnan(value)


def is_same_value(a: Value, b: Value) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        rounding = 0 if a.is_integer() and b.is_integer() else ROUNDING
        return math.isclose(a, b, rel_tol=rounding) or (math.isnan(a) and math.isnan(b))
    return a == b


def results_of(run: Run, folder: Path) -> dict[str, Value]:
    """Its findings but for timings and echoes of its settings, and the checksums and answers that it gave as text."""
    typed = _SETTING.findall(" ".join([*run.arguments, run.source.command or ""]))
    settings = {name.lower().replace("-", "_") for name in (*typed, *run.parameters, *run.env)}
    timings = timings_of(run)
    numbers = {skip.name: math.nan for skip in run.skipped if skip.not_finite} | {f.key: f.value for f in run.findings}
    results: dict[str, Value] = {
        key: value
        for key, value in numbers.items()
        if is_checksum(key) or not (key in timings or key.rpartition(".")[2].lower() in settings)
    }
    saved = islice((path for _, path in list_files(folder / "files") if path.suffix in (".json", ".jsonl")), MAX_FILES)
    documents = list(map(_end_of, saved))
    found = [match for text in documents for match in _SAVED.findall(text)]
    if not any(map(is_checksum, results)):  # Or it is the same one again.
        found = found or PRINTED_CHECKSUM.findall(_end_of(with_the_end(folder / "log.txt")))
    texts = defaultdict(list)
    answers = [match for text in documents for match in _ANSWER.findall(text) if match[0].lower() not in settings]
    for key, text in [*(match for match in found if is_checksum(match[0])), *answers]:
        texts[key].append(text)
    # Each once and sorted, since the sides may differ in how often and in what order they give them.
    return {key: tuple(sorted(set(each))) for key, each in texts.items()} | results


def _end_of(path: Path) -> str:
    return read_end(path, MAX_BYTES).decode(errors="replace")


def differences(store: RunStore, a: Run, b: Run) -> list[Difference]:
    """Return what differed between two runs, apart from their results."""
    ours, theirs = (_facts(run, store.folder(run.id)) for run in (a, b))
    values = {what: (ours.get(what), theirs.get(what)) for what in ours | theirs}
    # A file on one side only is not listed: a script cannot have used it there and run the same.
    ours, theirs = (_code(run, store.folder(run.id)) for run in (a, b))
    values |= {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    return [Difference(what=what, a=x, b=y) for what, (x, y) in values.items() if x != y][:MAX_DIFFERENCES]


def _facts(run: Run, folder: Path) -> dict[str, Any]:
    variables = (word.partition("=") for word in without_secrets([f"{k}={v}" for k, v in run.env.items()]))
    return {
        "experiment": run.experiment,
        "source": run.source.sha256[:12],
        "command": run.source.command and line_without_secrets(run.source.command),
        **{f"parameters.{name}": value for name, value in run.parameters.items()},
        "arguments": " ".join(without_secrets(run.arguments)) or None,
        "device": run.device.name,
        **run.model_dump(include=_AS_STORED),
        **run.environment,
        "clock": ", ".join(sorted(read_records(folder).clocks)) or None,
        **{f"env.{name}": value for name, _, value in variables},
        "setup": run.setup and line_without_secrets(run.setup),
        **{f"data.{data.name}": (data.digest or "")[:12] or data.path for data in run.data},
        "git_commit": run.source.git_commit and run.source.git_commit[:12],
    }


def _code(run: Run, folder: Path) -> dict[str, str]:
    """The digests of the modules beside the script, and of the kit."""
    files = {f"{part}/{name}": path for part in ("source", "kit") for name, path in list_files(folder / part)}
    files.pop(f"source/{run.source.script}", None)
    return {name: file_digest(path)[:12] for name, path in files.items() if path.suffix in SUFFIXES}
