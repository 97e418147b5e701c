"""Results that are not the same in A and B. A faster program that computes something else has not just got better."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from agent.core.files import list_files
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.text import with_the_end
from agent.notes.agreement import NAMED, ROUNDING, timings_of
from agent.results.findings import matches_any
from agent.workflows.studies.compare.record import CHECKSUM, Judged, Terms, is_checksum
from agent.workflows.studies.compare.seeds import are_seeded

MAX_FILES, MAX_BYTES = 50, 2**20
_SAVED = re.compile(rf'"([\w.-]{{0,60}}(?:{CHECKSUM}))"\s*:\s*"([^"]+)"', re.IGNORECASE)
_PRINTED = re.compile(
    rf"(?<![\w.-])([\w.-]{{0,60}}(?:{CHECKSUM}))[\"' \t:=：]+(-?[a-f]*\d[\da-fx.+-]*)\b", re.IGNORECASE
)
_ANSWER = re.compile(
    r'"([\w.-]{0,60}(?:answer|output|prediction|response|completion|correct|passed|result)s?)"\s*:\s*("[^"]*"|true|false)',
    re.IGNORECASE,
)
_SETTING = re.compile(r"(?<=--)[\w-]+|\w+(?==)")

Value = int | float | tuple[str, ...]


def mark_changes(judged: list[Judged], pairs: Sequence[tuple[Run, Run]], store: RunStore, terms: Terms) -> list[Judged]:
    """`judged` after a row for each result that surely changed, whatever --finding asks for."""
    rows, names = {entry.key: entry for entry in judged}, []
    for key, values, off in _differing(pairs, store):
        entry = rows.get(key) or Judged(key=key, basis=_basis(key, pairs[0][0]), n=len(values))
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


def _basis(key: str, run: Run) -> str:
    return next((finding.basis for finding in run.findings if finding.key == key), "reported")


def _say_how(entry: Judged, off: list[tuple[Value, Value]], count: int) -> None:
    """In all their digits, since two values may look alike when rounded. Text from a file is never quoted."""
    a, b = off[0]
    if not isinstance(a, tuple):
        entry.explain("compare.both_values", a=a, b=b)
    if isinstance(a, tuple) or off != [off[0]] * count:
        entry.explain("compare.differs_in_pairs", count=len(off), total=count)


def _differing(
    pairs: Sequence[tuple[Run, Run]], store: RunStore
) -> Iterator[tuple[str, list[tuple[Value, Value]], list[tuple[Value, Value]]]]:
    """Each result's key, its values in A and B, and those of them that differ."""
    results = [(_results(a, store.folder(a.id)), _results(b, store.folder(b.id))) for a, b in pairs]
    for key in dict.fromkeys(key for ours, _ in results for key in ours):
        values = [(ours[key], theirs[key]) for ours, theirs in results if key in ours and key in theirs]
        if off := [(a, b) for a, b in values if not _is_same(a, b)]:
            yield key, values, off


def _is_nan(value: Value) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_same(a: Value, b: Value) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        rounding = 0 if a.is_integer() and b.is_integer() else ROUNDING
        return math.isclose(a, b, rel_tol=rounding) or (math.isnan(a) and math.isnan(b))
    return a == b


def _results(run: Run, folder: Path) -> dict[str, Value]:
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
        found = found or _PRINTED.findall(_end_of(with_the_end(folder / "log.txt")))
    texts = defaultdict(list)
    answers = [match for text in documents for match in _ANSWER.findall(text) if match[0].lower() not in settings]
    for key, text in [*(match for match in found if is_checksum(match[0])), *answers]:
        texts[key].append(text)
    # Each once and sorted, since the sides may differ in how often and in what order they give them.
    return {key: tuple(sorted(set(each))) for key, each in texts.items()} | results


def _end_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - MAX_BYTES, 0))
        return file.read().decode(errors="replace")
