"""`runs --csv`: rows that a spreadsheet opens without running or converting any text."""

import csv
import io
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import chain

from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.secrets import known_secrets, masked
from agent.core.text import printable
from agent.core.workspace import Workspace
from gpuexp.signature import as_typed

_OF_A_FINDING = ("key", "value", "unit", "low", "high", "n", "basis", "better", "host_bound")
_COLUMNS = ("id", "experiment", "host", "device", "state", *_OF_A_FINDING, "started_utc", "size", "gpus", "seed")
_MORE = ("arguments", "disturbed", "retracted", "profile", "part_of", "run_wall_s", "run_cost")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet takes for a formula, an error, a truth value, a number, a date or a time.
_CONVERTED = re.compile(
    rf"[-=+@'#].*|true|false|[$€£¥(]?[.,]?\d([\d\s.,:/%)年月日+-]|e(?=[\d+-])|t(?=\d))*([ap]m)?"
    rf"|{_MONTH}[\s/-]?\d[\d\s,/-]*|\d+[\s/-]?{_MONTH}[\d\s,/-]*",
    re.IGNORECASE | re.DOTALL,
)


def as_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would convert, or that starts with an apostrophe."""
    text = printable(text)
    return f"'{text}" if _CONVERTED.fullmatch(unicodedata.normalize("NFKC", text).strip()) else text


def findings_csv(runs: Sequence[Run], workspace: Workspace) -> bytes:
    settings = sorted({f"set.{name}" for run in runs for name in (*run.overrides, *run.point)})
    return records_csv([*_COLUMNS, *_MORE, *settings], chain.from_iterable(map(_rows, runs)), workspace)


def records_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]], workspace: Workspace) -> bytes:
    """Return UTF-8 with a byte-order mark, without which Excel garbles Chinese.

    The columns' names come from scripts, so they too stay text. Only a `datetime` is meant to become a date.
    """
    secrets, text = known_secrets(workspace), io.StringIO()

    @cache
    def safe(value: str) -> str:
        return as_text(masked(value, secrets))

    def cell(value: object) -> object:
        if isinstance(value, datetime):
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
        return safe(value) if isinstance(value, str) else value

    rows = ([record.get(column) for column in columns] for record in records)
    csv.writer(text).writerows(map(cell, row) for row in chain([columns], rows))
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _as_number(typed: str) -> float | str:
    """Convert a plain script's setting to a number, unless that loses something, as with 007 or 1.10."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", typed):
        return int(typed)
    return float(typed) if re.fullmatch(r"-?(0|[1-9][0-9]{0,6})(\.[0-9]{0,7}[1-9])?(e-[0-9]{1,2})?", typed) else typed


def _rows(run: Run) -> Iterator[dict[str, object]]:
    """Yield a row for each finding, or one row for a run that has no valid findings."""
    about: dict[str, object] = run.model_dump(
        include={"id", "experiment", "host", "state", "size", "seed", "disturbed", "retracted", "profile", "part_of"}
    )
    about |= {"device": run.device.name, "gpus": run.total_gpus, "run_wall_s": run.wall_s, "run_cost": run.cost}
    about["started_utc"] = run.started_at
    about["arguments"] = line_without_secrets(run.source.command or "") or shlex.join(without_secrets(run.arguments))
    typed = {name: _as_number(value) if isinstance(value, str) else value for name, value in run.point.items()}
    for name, value in (typed | {name: run.parameters[name] for name in run.overrides}).items():
        about[f"set.{name}"] = as_typed(value) if isinstance(value, list) else value
    findings = run.findings if run.has_results else []
    for finding in findings:
        yield about | {key: getattr(finding, key) for key in _OF_A_FINDING}
    if not findings:
        yield about
