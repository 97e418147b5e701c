"""Reads the records that the kit wrote. A line that is cut off or malformed is skipped."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.core.replies import well_formed
from agent.core.run import Finding, Gate, Remark, Skip, Stored
from agent.core.settings import settings_of_run
from agent.worker.protocol import most_values

MAX_LINE_BYTES = 4 * 2**20
LINES_PER_MIB = 250_000  # How far the file is searched for findings and gates, once the rows are over their limit.
VALUE_BYTES = 12  # A value counts as at least this much, since a short one still takes memory.
_BULK_KINDS = {"row", "race", "observation"}
_REMARK_KINDS = ("conclusion", "explanation", "warning")
_KINDS = {*_BULK_KINDS, *_REMARK_KINDS, "timing", "finding", "gate", "skip", "table", "plot", "environment"}


class Cell(Stored):
    value: bool | int | float | str | None
    unit: str = ""
    low: float | None = None
    high: float | None = None
    host_bound: bool = False


class Plot(Stored):
    x: str
    y: list[str]
    by: str | None
    log: str


class Race(Stored):
    point: str
    names: list[str]
    d: list[float | None]  # For each rival after the first, the median of ln(its time / the first's).
    host_bound: bool = False  # Whether any rival was.


class Observation(Stored):
    """What a validation's part measured on one GPU."""

    part: str
    card: int
    at: float
    device: str
    facts: dict[str, Any]


@dataclass
class Table:
    title: Remark
    rows: list[dict[str, Cell]] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)


@dataclass
class Records:
    findings: list[Finding] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    remarks: dict[str, list[Remark]] = field(default_factory=lambda: {kind: [] for kind in _REMARK_KINDS})
    tables: dict[str, Table] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    observations: list[Observation] = field(default_factory=list)
    races: list[Race] = field(default_factory=list)
    clocks: set[str] = field(default_factory=set)
    unreadable: int = 0
    left_out: int = 0

    def _table(self, name: str) -> Table:
        return self.tables.setdefault(name, Table(Remark(text=name)))

    def add(self, record: dict[str, Any]) -> None:
        kind, _, en, zh = (record.pop(key, None) for key in ("type", "format", "en", "zh"))
        if kind == "finding":
            self.findings.append(Finding.model_validate(record | {"title": en, "title_zh": zh}, strict=True))
        elif kind == "gate":
            self.gates.append(Gate(**record))
        elif kind == "skip":
            self.skipped.append(Skip(**record, reason_zh=zh))
        elif kind in self.remarks:
            self.remarks[kind].append(Remark(text=en, text_zh=zh))
        elif kind == "row":
            cells = {key: Cell.model_validate(cell, strict=True) for key, cell in record["cells"].items()}
            self._table(record["table"]).rows.append(cells)
        elif kind == "table":
            self._table(record["table"]).title = Remark(text=en, text_zh=zh)
        elif kind == "plot":
            self._table(record.pop("table")).plots.append(Plot(**record))
        elif kind == "environment":
            self.environment |= dict(record["facts"])
        elif kind == "observation":
            self.observations.append(Observation(**record))
        elif kind == "race":
            self.races.append(Race(**record))
        elif kind == "timing":
            self.clocks.add(str(record["clock"]))


def read_records(folder: Path) -> Records:
    """Read `records.jsonl`. Each type of record has its own limit, so rows cannot crowd out a finding or a gate."""
    mib = settings_of_run(folder).max_records_mib
    records, used = Records(), Counter[tuple[str, bool]]()
    for number, line in enumerate(_lines(folder / "records.jsonl")):
        if number == mib * LINES_PER_MIB:
            records.left_out += 1
            break
        try:
            record = json.loads(line)
            kind = record["type"] if record["type"] in _KINDS else ""
            if kind == "environment" and "torch" in record["facts"]:  # Each attempt of a job starts with this.
                records, used = Records(), Counter()
            group = kind, kind == "gate" and record.get("passed") is False  # Failed gates have a limit of their own.
            used[group] += max(len(line), VALUE_BYTES * most_values(line))
            if used[group] > mib * 2**20 // (1 if kind in _BULK_KINDS else 16):
                records.left_out += 1
            else:
                records.add(well_formed(record, most_items=None))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            records.unreadable += 1
    return records


def _lines(path: Path) -> Iterator[bytes]:
    """Yield the lines. A line that is too long comes in pieces, which then count as unreadable."""
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                yield line
