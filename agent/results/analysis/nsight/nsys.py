"""Reads Nsight Systems' SQLite export as a trace."""

import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from agent.results.analysis.nsight.nsys_stats import kernel_facts
from agent.results.analysis.report import Analysis, Limits, Unreadable, cut_off
from agent.results.analysis.trace.events import HostCall, Kind, Trace, TraceDevice, Work
from agent.results.analysis.trace.summary import analyze_trace

MAGIC = b"SQLite format 3\0"
_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}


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
            trace.devices[key], sms[key] = TraceDevice(name, major), count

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
