"""Reads Nsight Systems' SQLite export as a trace, and the summaries of `nsys stats` in all their text formats."""

import csv
import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from agent.core.messages import message
from agent.results.analysis.report import (
    MAX_ROWS,
    Analysis,
    AnalysisTable,
    Limits,
    Tip,
    Unreadable,
    cut_off,
    duration,
    labels,
    percent,
    short,
    speedup,
)
from agent.results.analysis.trace.context import HostCall, Kind, Trace, TraceDevice, Work
from agent.results.analysis.trace.rules import TENSOR_CORE_RATIO, is_plain_fp32
from agent.results.analysis.trace.summary import analyze_trace
from agent.results.analysis.trace.timeline import is_communication
from agent.results.numbers import locale_parser

MAGIC = b"SQLite format 3\0"
_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}

_NANOSECONDS = {"us": 1e3, "μs": 1e3, "µs": 1e3, "usec": 1e3, "ms": 1e6, "msec": 1e6, "s": 1e9, "sec": 1e9}
_HEADER = r"^(?=.*Time ?\(%\)).*?\bTotal Time"
_OBJECTS = r'^ *\[\s*\{(?=[^{}]{0,999}"Time ?\(%\)" ?:)[^{}]{0,999}"Total Time'
SUMMARY_MARK = f"{_HEADER}|{_OBJECTS}"
Cells = list[list[str]]


def read_sqlite(path: Path, limits: Limits) -> Analysis:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            trace, totals = _Export(database, limits).read()
    except (sqlite3.Error, TypeError, KeyError, UnicodeDecodeError) as error:
        raise cut_off(f"its tables cannot be read ({error})") from error
    analysis = analyze_trace(trace)
    analysis.kind = "nsys_sqlite"
    top, top_ns = totals.most_common(1)[0] if totals else (None, None)
    analysis.facts |= kernel_facts(analysis.facts["kernel_count"], totals.total(), top, top_ns)
    analysis.remarks = [remark for remark in analysis.remarks if remark.code != "trace.no_stacks"]
    return analysis


class _Export:
    def __init__(self, database: sqlite3.Connection, limits: Limits) -> None:
        self._database = database
        self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self._limits, self._events = limits, 0

    def _rows(self, table: str, columns: str) -> Iterator[Any]:
        """Select the columns. A table is missing if nothing was recorded in it, and columns vary by version."""
        if table not in self._tables:
            return iter(())
        self._events += self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        self._limits.check(events=self._events)
        present = {row[1] for row in self._database.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{column}"' if column in present else "NULL" for column in columns.split())
        return self._database.execute(f"SELECT {chosen} FROM {table}")

    def read(self) -> tuple[Trace, Counter[str]]:
        if "StringIds" not in self._tables:
            hint = "Make one with: nsys export --type sqlite REPORT.nsys-rep"
            raise Unreadable("foreign", "is a SQLite file, but not an export of Nsight Systems", hint)
        names = {key: sys.intern(value) for key, value in self._rows("StringIds", "id value")}
        trace, totals, sms = Trace(), Counter[str](), {}
        for key, name, major, count in self._rows("TARGET_INFO_GPU", "id name computeMajor smCount"):
            trace.devices.append(TraceDevice(key, name, major))
            sms[key] = count

        def add(name: str, kind: Kind, row: list[Any], blocks_per_sm: float | None = None) -> None:
            start, end, device, correlation, process = row
            # A global id holds the process above its low 24 bits, and each process numbers its own launches.
            launch = ((process or 0) >> 24, correlation)
            trace.work.append(Work(name, kind, start / 1e3, end / 1e3, device, launch, blocks_per_sm))

        shared = "start end deviceId correlationId globalPid"
        for *row, name, x, y, z in self._rows(f"{_ACTIVITY}KERNEL", f"{shared} demangledName gridX gridY gridZ"):
            totals[names[name]] += row[1] - row[0]
            add(names[name], Kind.KERNEL, row, x * y * z / sms[row[2]] if x and sms.get(row[2]) else None)
        for *row, direction, source, target in self._rows(f"{_ACTIVITY}MEMCPY", f"{shared} copyKind srcKind dstKind"):
            name = f"Memcpy {_DIRECTIONS.get(direction, '')}"
            add(f"{name} (Pageable)" if 0 in (source, target) else name, Kind.COPY, row)
        for row in self._rows(f"{_ACTIVITY}MEMSET", shared):
            add("Memset", Kind.COPY, row)
        # By default nsys records a graph's run here, and none of its kernels.
        for *row, graph in self._rows(f"{_ACTIVITY}GRAPH_TRACE", f"{shared} graphId"):
            add(sys.intern("CUDA graph" if graph is None else f"CUDA graph {graph}"), Kind.GRAPH, row)
        if all(work.kind is Kind.COPY for work in trace.work):
            hint = "Record with `nsys profile --trace cuda,nvtx`, and check that the program runs on the GPU."
            raise Unreadable("empty", "is an export of Nsight Systems with no CUDA kernels", hint)
        trace.calls.extend(self._calls(names))
        # nsys records from the start of the process, so the window is the GPU's own.
        trace.start, trace.end = min(work.start for work in trace.work), max(work.end for work in trace.work)
        return trace, totals

    def _calls(self, names: dict[int, str]) -> Iterator[HostCall]:
        for start, end, tid, key, name in self._rows(f"{_ACTIVITY}RUNTIME", "start end globalTid correlationId nameId"):
            process = (tid or 0) >> 24
            yield HostCall(names.get(name, ""), Kind.RUNTIME, start / 1e3, end / 1e3, (process, tid), (process, key))
        for start, end, tid, text, key in self._rows("NVTX_EVENTS", "start end globalTid text textId"):
            # emit_nvtx() appends numbers that would make each range unique.
            if end and (name := re.split(r", (?:seq|op_id|sizes) = ", text or names.get(key, ""))[0]):
                kind = Kind.OPERATOR if name.startswith("aten::") else Kind.ANNOTATION
                yield HostCall(name, kind, start / 1e3, end / 1e3, ((tid or 0) >> 24, tid))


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
    table = AnalysisTable(message("nsight.largest_totals"), labels("time", "share", "name"), cells)
    facts = {"top_row": top, "top_row_total_ns": top_ns}
    if not of_kernels:
        facts |= kernel_facts(None, None, None, None)
        return Analysis(
            "nsys_summary", message("nsight.other_summary"), facts, [], [table], [message("nsight.use_kernels")]
        )
    facts = kernel_facts(count, total, top, top_ns) | facts
    headline = message("nsight.kernel_summary", count=count, time=duration(total / 1e3))
    advice = sorted(_summary_tips(rows, total), key=lambda tip: -(tip.saving_us or 0))
    return Analysis("nsys_summary", headline, facts, advice, [table], [message("nsight.only_totals")])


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
