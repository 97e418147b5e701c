"""Analyses the summaries of `nsys stats`, in its formats column, table, csv, tsv and json."""

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from agent.core.messages import message
from agent.results.analysis.report import (
    MAX_ROWS,
    Analysis,
    AnalysisTable,
    Tip,
    cut_off,
    duration,
    labels,
    percent,
    short,
    speedup,
    words,
)
from agent.results.analysis.trace.rules import TENSOR_CORE_RATIO, is_plain_fp32
from agent.results.analysis.trace.timeline import is_communication
from agent.results.numbers import locale_parser

_NANOSECONDS = {"us": 1e3, "μs": 1e3, "µs": 1e3, "usec": 1e3, "ms": 1e6, "msec": 1e6, "s": 1e9, "sec": 1e9}
_HEADER = r"^(?=.*Time ?\(%\)).*?\bTotal Time"
_OBJECTS = r'^ *\[\s*\{(?=[^{}]{0,999}"Time ?\(%\)" ?:)[^{}]{0,999}"Total Time'
MARK = f"{_HEADER}|{_OBJECTS}"
Cells = list[list[str]]


class _Row(NamedTuple):
    name: str
    total_ns: int
    instances: int


def kernel_facts(count: int | None, total_ns: int | None, top: str | None, top_ns: int | None) -> dict[str, Any]:
    return {"kernel_count": count, "kernel_total_ns": total_ns, "top_kernel": top, "top_kernel_total_ns": top_ns}


def read_summary(text: str) -> Analysis:
    """Analyse the kernel summary, or else the first one; `nsys stats` prints several."""
    summaries = list(_summaries(text))
    if not summaries:
        raise cut_off("its summary has no rows")
    of_kernels, rows = max(summaries, key=lambda summary: summary[0])
    # Rows are not merged by name, since the column format cuts different names to the same text.
    rows.sort(key=lambda row: -row.total_ns)
    (top, top_ns, _), total, count = rows[0], sum(row.total_ns for row in rows), sum(row.instances for row in rows)
    cells = [[duration(ns / 1e3), percent(ns, total), short(name, 100)] for name, ns, _ in rows[:MAX_ROWS]]
    table = AnalysisTable(words("nsight.largest_totals"), labels("time", "share", "name"), cells)
    facts = {"top_row": top, "top_row_total_ns": top_ns}
    if not of_kernels:
        facts |= kernel_facts(None, None, None, None)
        return Analysis(
            "nsys_summary", words("nsight.other_summary"), facts, [], [table], [words("nsight.use_kernels")]
        )
    facts = kernel_facts(count, total, top, top_ns) | facts
    headline = words("nsight.kernel_summary", count=count, time=duration(total / 1e3))
    advice = sorted(_summary_tips(rows, total), key=lambda tip: -(tip.saving_us or 0))
    return Analysis("nsys_summary", headline, facts, advice, [table], [words("nsight.only_totals")])


def _summaries(text: str) -> Iterator[tuple[bool, list[_Row]]]:
    for title, (header, *body) in _tables(text):
        share, timed = _column(header, r"Time ?\(%\)", 0), _column(header, "Total Time.*", 1)
        counted = _column(header, "Instances|Num Calls|Count|Operations", 2)
        named = _column(header, "(Kernel )?Name|Operation|Range", -1)
        unit = re.search(r"Total Time ?\((\w+)\)", " ".join(header))
        scale, rows, shares = _NANOSECONDS.get(unit[1] if unit else "ns", 1), [], []
        number = locale_parser(cell for cells in body for cell in cells)
        for cells in body:
            if all(number(cell) is None for cell in cells):
                break  # A message follows the table.
            total, count = (number(cells[n]) if n < len(cells) == len(header) else None for n in (timed, counted))
            if total is None or count is None or not cells[named]:
                raise cut_off("a row of its summary is incomplete")
            rows.append(_Row(cells[named], round(total * scale), int(count)))
            shares.append(number(cells[share]) or 0.0)
        # Each share is rounded to a tenth; but under a decimal comma, nsys drops its fraction.
        lost = 1 if all(part.is_integer() for part in shares) else 0.05
        if rows and sum(shares) < 99 - lost * len(rows):
            raise cut_off("the shares in its summary do not add up to 100%")
        if rows:
            yield "Instances" in header and "Name" in header[named] and "nvtx" not in title.lower(), rows


def _column(header: list[str], names: str, usual: int) -> int:
    return next((n for n, name in enumerate(header) if re.fullmatch(names, name.strip())), usual)


def _summary_tips(rows: list[_Row], total: int) -> Iterator[Tip]:
    # Each rule with its kernels, the share of the time from which it applies, and the part of it that would remain.
    rules = (
        ("tensor_cores", is_plain_fp32, 0.3, 1 / TENSOR_CORE_RATIO),
        ("exposed_communication", is_communication, 0.2, 0),
        ("fusion", lambda name: "elementwise_kernel" in name, 0.3, 0),
    )
    for rule, matches, least, kept in rules:
        chosen = [row for row in rows if matches(row.name)]
        if (ns := sum(row.total_ns for row in chosen)) > max(least * total, 0):
            why, saving = message(f"nsight.{rule}", share=percent(ns, total)), ns * (1 - kept)
            place = short(max(chosen, key=lambda row: row.total_ns).name)
            yield Tip(rule, why, place, round(saving / 1e3, 3), speedup(total, saving))


def _tables(text: str) -> Iterator[tuple[str, Cells]]:
    """Yield each summary's title, and its rows with the header first."""
    for report in re.split(r"^(?= *(?:\*\*|Processing|Running) )", text, flags=re.MULTILINE):
        title, lines = report.partition("\n")[0], report.split("\n")
        if starts := [found.start() for found in re.finditer(_OBJECTS, report, re.MULTILINE)]:
            for start, end in zip(starts, [*starts[1:], None], strict=True):
                yield title, _objects(report[start:end])
            continue
        for at in (at for at, line in enumerate(lines) if re.match(_HEADER, line)):
            after = (n for n in range(at + 1, len(lines)) if not lines[n].strip() or "Total Time" in lines[n])
            yield title, _cells(lines[at : next(after, len(lines))])


def _objects(text: str) -> Cells:
    end = re.search(r"\}\s*\] *$", text, re.MULTILINE)
    try:
        rows = msgspec.json.decode(text[: end and end.end()], type=list[dict[str, str | int | float | None]])
    except msgspec.DecodeError as error:
        raise cut_off(f"its JSON is not valid ({error})") from error
    return [list(rows[0]), *([str(row.get(column, "")) for column in rows[0]] for row in rows)]


def _cells(lines: list[str]) -> Cells:
    if "," in lines[0]:
        return list(csv.reader(lines, strict=True))
    if "\t" in lines[0]:
        return [line.split("\t") for line in lines]
    # The dashes under the header show where each column is. A name may hold a `|` of its own.
    starts = [dashes.start() for dashes in re.finditer("-+", "".join(lines[1:2]))] or [0]
    cuts = list(zip(starts, [*starts[1:], None], strict=True))
    return [[line[start:end].strip().rstrip(" |") for start, end in cuts] for line in (lines[0], *lines[2:])]
