"""Checks that a model's commentary cites only figures that its run produced."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.run import Finding, Run
from agent.core.text import decode
from agent.notes.quantities import Quantity, quantities_in
from agent.results.records import Cell, read_records
from gpuexp.units import scale_for, unit_of

LOG_END_BYTES = 2**20  # Of a longer log, this much is searched at each end.
_ANY_UNIT = "any"


def require_grounded(commentary: str, run: Run, folder: Path) -> None:
    missing = list(quantities_in(_without_names(commentary, run)))
    for fact in _facts(run, folder) if missing else ():
        missing = [figure for figure in missing if not _supports(fact, figure)]
        if not missing:
            return
    if missing:
        figures = ", ".join(dict.fromkeys(figure.text for figure in missing))
        message = f"These figures are not in run {run.id}'s findings, tables, parameters or log: {figures}."
        raise UsageError(
            "ungrounded",
            message,
            "Quote only figures that the run produced, and do not calculate new ones. Nothing was written.",
        )


def _without_names(text: str, run: Run) -> str:
    """Remove the digits that are not claims: the run's id, date and versions, GPU names, ">1x", and list numbers."""
    versions = [str(run.environment.get(key) or "").partition("+")[0] for key in ("torch", "cuda", "python", "driver")]
    names = [run.id, run.id[-8:], run.device.name, run.host, f"{run.created_at:%Y-%m-%d}", *versions]
    names = [name for name in names if name and not re.fullmatch(r"\d+\.?\d*", name)]
    for name in sorted(names, key=len, reverse=True):
        text = text.replace(name, " ")
    text = re.sub(r"(?i)\b[RG]TX ?\d+|[<>≥≤] ?1(\.0+)?[x×]", " ", text)
    return re.sub(r"(?m)^\s*\d{1,2}[.)、](?!\d)", " ", text)


def _supports(fact: Quantity, figure: Quantity) -> bool:
    # "It fell by 3" may cite -3, but "+3" may not.
    if figure.sign and figure.value and figure.sign != (fact.sign or 1):
        return False
    if figure.dimension is None:
        readings = [fact.value]
    elif fact.dimension == _ANY_UNIT:
        readings = [fact.value, *([fact.value * 100] if figure.dimension == "share" and fact.value <= 1 else [])]
    else:
        readings = [fact.value * fact.size / figure.size] if fact.dimension == figure.dimension else []
    return any(abs(reading - figure.value) <= figure.slack * (1 + 1e-9) for reading in readings)


def _facts(run: Run, folder: Path) -> Iterator[Quantity]:
    """Yield a run's figures. The kit's have units, so 100 ops does not support "100x". A script's may have any."""
    records = read_records(folder)
    cells = [(key, cell) for table in records.tables.values() for row in table.rows for key, cell in row.items()]
    for finding in run.findings:
        yield from _readings(finding.key, finding, run)
    for key, cell in cells:
        yield from _readings(key, cell, run)
    for name, value in run.parameters.items():
        for number in quantities_in(json.dumps(value)):
            yield Quantity.of(number.value * (number.sign or 1), unit_of(name)[0] or name.rpartition("_")[2])
    yield from map(Quantity, [len(run.gates), sum(gate.passed for gate in run.gates), run.exit_code or 0])
    for value, unit in ((run.wall_s, "s"), (run.timeout_s, "s"), (run.environment.get("memory_bytes"), "bytes")):
        if isinstance(value, int | float):
            yield Quantity.of(value, unit)
    words = [*(remark.text for remark in run.conclusions), *(f.title or "" for f in run.findings)]
    words += [f"{gate.name} {gate.detail}" for gate in run.gates] + [run.device.name, *run.constraints]
    words += [f"{name} {run.environment[name]}" for name in ("torch", "cuda", "python") if run.environment.get(name)]
    for text in (*words, *(table.title.text for table in records.tables.values())):
        yield from quantities_in(text)
    for text in chain(run.arguments, _log_lines(folder / "log.txt")):
        for found in quantities_in(re.sub(r"\d{4}-\d\d-\d\d|\d+:\d\d(:\d\d)?([.,]\d+)?", " ", text)):
            # A bare whole number in a log is most often a count: "epoch 8" does not support "8x".
            is_reading = not run.source.uses_kit and ("." in found.text or found.value >= 1000)
            yield replace(found, dimension=_ANY_UNIT) if is_reading and not found.dimension else found


def _readings(key: str, item: Finding | Cell, run: Run) -> Iterator[Quantity]:
    unit = item.unit or unit_of(key.replace(".", "_"))[0] or key.rpartition("_")[2]
    for value in (item.value, item.low, item.high):
        if isinstance(value, str):
            yield from quantities_in(value)
        elif value is not None and abs(value) < 1e300:
            reading = Quantity.of(value, unit)
            yield reading if reading.dimension or run.source.uses_kit else replace(reading, dimension=_ANY_UNIT)
            yield Quantity.of(value / scale_for(value, item.unit)[0], "")  # As the note shows it.
    if isinstance(item, Finding) and item.n:
        yield Quantity(item.n)


def _log_lines(path: Path) -> Iterator[str]:
    if path.exists():
        with path.open("rb") as log:
            yield from map(decode, log.read(LOG_END_BYTES).splitlines())
            log.seek(max(log.tell(), path.stat().st_size - LOG_END_BYTES))
            yield from map(decode, log.read(LOG_END_BYTES).splitlines())
