"""Checks that a model's commentary cites only figures that its run produced."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.run import Finding, Run
from agent.core.text import decode
from agent.results.cells import parse_cell
from agent.results.model import number_in
from agent.results.records import Cell, read_records
from agent.results.stored import load_results
from gpuexp.units import scale_for, unit_of

# For each dimension, its units by their size in the first one.
_DIMENSIONS: dict[str, dict[str, float]] = {
    "time": {"s sec secs second seconds 秒": 1, "ms millisecond milliseconds 毫秒": 1e-3}
    | {"us μs microsecond microseconds 微秒": 1e-6, "ns nanosecond nanoseconds 纳秒": 1e-9}
    | {"min mins minute minutes 分钟": 60, "h hour hours 小时": 3600},
    "ratio": {"x × times fold 倍": 1},
    "share": {"% percent": 1},
    "bytes": {"byte bytes 字节": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    "bandwidth": {"mb/s": 1e6, "gb/s": 1e9, "tb/s": 1e12, "mib/s": 2**20, "gib/s": 2**30},
    "flops": {f"{p}flops {p}flop/s {p}f/s": 1000.0**power for power, p in enumerate("mgtp", 2)},
    "power": {"w watt watts 瓦": 1, "kw": 1e3},
    "frequency": {"mhz": 1e6, "ghz": 1e9},
    "rate": {"samples/s images/s img/s it/s steps/s req/s fps qps": 1},
    "tokens": {"tok/s token/s tokens/s": 1},
}
_UNITS = {
    name: (dimension, size)
    for dimension, units in _DIMENSIONS.items()
    for names, size in units.items()
    for name in names.split()
}
_MAGNITUDES = {"k": 1e3, "K": 1e3, "thousand": 1e3, "千": 1e3, "万": 1e4, "M": 1e6, "million": 1e6, "亿": 1e8}
_MAGNITUDES |= {"B": 1e9, "billion": 1e9}
_NUMERALS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_NUMERALS |= {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "hundred": 100}
_HANZI = dict(zip("零一二两三四五六七八九十百千", [0, 1, 2, *range(2, 11), 100, 1000], strict=True))
_SIGNS = {"": 0, "+": 1, "-": -1, "−": -1, "负": -1}
_SIGN = re.compile(r"(?<![A-Za-z0-9_/+)正-])(?<!\d[\u4e00-\u9fff])[-+−负]")  # 8卡-16卡 is a range.
_RANGE = re.compile(r" ?(?:[-–—~]|to|到|至) ?")

LOG_END_BYTES = 2**20  # Of a longer log, this much is searched at each end.
_ANY_UNIT = "any"


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


# Digits that follow a Latin letter are part of a name, such as A16 or fp16; but x8 is a ratio.
_FIGURE = re.compile(
    rf"""(?<![A-Za-z0-9_])(?<!\d\.)(?:(?P<prefix>[x×])?
    (?P<digits>(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d{{1,30}})(?:\.\d{{1,30}})?|\.\d{{1,30}})
    (?:[eE](?P<exponent>[-+]?\d{{1,2}}))?
    (?:\ ?(?P<magnitude>{_any_of(_MAGNITUDES)})(?![A-Za-z]))?
    |(?P<numeral>(?i:{_any_of(_NUMERALS)}))(?=[ -]?(?:times|fold)))
    (?:[ -]?(?P<unit>(?i:{_any_of(_UNITS)}))(?![A-Za-z]))?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Quantity:
    """A figure in English or Chinese text, with its unit and how finely it was written."""

    value: float  # As written, before `size`.
    dimension: str | None = None
    size: float = 1
    slack: float = 0  # How far rounding may have moved `value`.
    text: str = ""
    sign: int = 0  # 0 if none was written.

    @classmethod
    def of(cls, value: float, unit: str) -> "Quantity":
        known = _UNITS.get(unit.lower()) or _UNITS.get(unit.lower().partition("/")[0])
        dimension, size = known or (None, 1)
        return cls(abs(value), dimension, size, sign=-1 if value < 0 else 1)


def _from_hanzi(numeral: re.Match[str]) -> str:
    total = digit = 0
    for value in map(_HANZI.__getitem__, numeral[0]):
        total, digit = (total, value) if value < 10 else (total + (digit or 1) * value, 0)
    return str(total + digit)


def quantities_in(text: str) -> Iterator[Quantity]:
    text = re.sub(r"[*`]", "", unicodedata.normalize("NFKC", text))
    numeral = f"[{''.join(_HANZI)}]{{1,9}}"
    text = re.sub(rf"(?<=百分之){numeral}|{numeral}(?=倍)", _from_hanzi, text)
    text = re.sub(r"百分之([\d.]+)", r"\1%", text)
    matches = list(_FIGURE.finditer(text))
    ends = {match.end() for match in matches}
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        # In 0.27-0.28 ms, the unit is both figures'.
        in_range = following and _RANGE.fullmatch(text, match.end(), following.start())
        unit = match["unit"] or match["prefix"] or (following["unit"] if following and in_range else None)
        digits = (match["digits"] or str(_NUMERALS[match["numeral"].lower()])).replace(",", "")
        scale = 10.0 ** int(match["exponent"] or 0) * _MAGNITUDES.get(match["magnitude"], 1)
        whole, point, decimals = digits.partition(".")
        slack = 0.5 * 10.0 ** -len(decimals)
        if not point:  # 13,000 may be 13,190 rounded; but 100 is not 149.
            slack = max(slack, min(0.5 * 10.0 ** (len(whole) - len(whole.rstrip("0"))), 0.025 * float(whole)))
        dimension, size = _UNITS.get((unit or "").lower(), (None, 1))
        # Straight after a figure, a dash makes a range.
        signed = match.start() - 1 not in ends and _SIGN.match(text, max(match.start() - 1, 0), match.start())
        sign = signed[0] if signed else ""
        yield Quantity(float(digits) * scale, dimension, size, slack * scale, sign + match[0], _SIGNS[sign])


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
    stored = load_results(folder)
    for read in stored.tables:
        for column, written in (pair for row in read.rows for pair in zip(read.columns, row, strict=False)):
            bare = parse_cell(written) if isinstance(written, str) else written
            if isinstance(bare, int | float) and number_in(bare) is not None and column not in read.sizes:
                yield from _readings(column, Cell(value=bare), run)
            elif written is not None:
                yield from quantities_in(str(written))
    yield from (Quantity(finding.step) for finding in run.findings if finding.step is not None)
    for name, value in (stored.settings | run.parameters).items():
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
