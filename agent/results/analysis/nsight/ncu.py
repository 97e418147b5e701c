"""Reads the metrics of each launch from Nsight Compute's raw and details pages."""

import csv
import io
import re
from collections.abc import Iterator

from agent.results.analysis.nsight.stalls import Launch, analyze_launches
from agent.results.analysis.report import Analysis, Unreadable, cut_off
from agent.results.numbers import locale_parser

SAMPLED_VALUES = 10_000
_MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6, "nsecond": 1e-3, "usecond": 1, "msecond": 1e3, "second": 1e6}
# A field of `Launch`, with its name on the raw page and those that details pages have given it.
_NAMES = {
    "duration_us": ("gpu__time_duration.sum", "Duration"),
    "compute_pct": (
        "sm__throughput.avg.pct_of_peak_sustained_elapsed",
        "Compute (SM) Throughput",
        "SOL SM",
        "SM [%]",
        "Compute (SM) [%]",
    ),
    "memory_pct": (
        "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
        "Memory Throughput",
        "SOL Memory",
        "Memory [%]",
    ),
    "dram_pct": ("gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed", "DRAM Throughput", "SOL DRAM"),
    "occupancy_pct": ("sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy"),
    "possible_occupancy_pct": ("sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"),
    "fp64_pct": ("sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_elapsed",),
    "dram_bytes_per_s": ("dram__bytes.sum.per_second",),
    "blocks": ("launch__grid_size", "Grid Size"),
    "sms": ("device__attribute_multiprocessor_count", "launch__sm_count", "# SMs"),
    "issue_rate": ("smsp__issue_active.avg.per_cycle_active", "Issued Warp Per Scheduler"),
    "warp_latency": ("smsp__average_warp_latency_per_inst_issued.ratio", "Warp Cycles Per Issued Instruction"),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
CSV_HEADER = r'^(?=(?:.*,| *)"?ID"?(?:,|$))(?:.*,)?"?Kernel Name"?(?:,|$)'
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
# A value that fills its column is only one space from its unit.
_BETWEEN_CELLS = re.compile(r" {2,}|(?<=[a-z%]) (?=\d[^a-z]{0,40}$)")
_FIGURE = re.compile(r"\d[\d\W]*")


class _Metrics:
    """A file's values, held as text until all of it has shown how it writes numbers."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Launch, str, str, str]] = []
        self._sample: list[str] = []

    def add(self, launch: Launch, metric: str, unit: str, text: str) -> None:
        if len(self._sample) < SAMPLED_VALUES:
            self._sample.append(text)
        if metric.endswith(")") and "__" in metric:  # --print-metric-name label-name
            metric = metric.rpartition(" (")[0]
        if metric in _FIELDS or _STALL.fullmatch(metric):
            self._wanted.append((launch, metric, unit, text))

    def record(self) -> None:
        read = locale_parser(self._sample)
        for launch, metric, unit, text in self._wanted:
            if (value := read(text)) is not None and value >= 0:
                _record(launch, metric, unit, value)


def _record(launch: Launch, metric: str, unit: str, value: float) -> None:
    field = _FIELDS.get(metric)
    if stall := _STALL.fullmatch(metric):
        launch.stalls[stall[1]] = value
    elif field == "duration_us":
        launch.duration_us = round(value * _MICROSECONDS[unit], 6) if unit in _MICROSECONDS else None
    elif field == "dram_bytes_per_s":
        launch.dram_bytes_per_s = value if unit.startswith("byte/") else None
    elif field and (unit == "%" or not field.endswith("_pct")):  # "Memory Throughput" is also given in bytes.
        setattr(launch, field, value)


def _record_rule(launch: Launch, description: str) -> None:
    """Take the SM count from a rule's text, the only place where older details pages give it."""
    if sms := re.search(r"the GPU's (\d{1,4}) multiprocessors", description):
        launch.sms = int(sms[1])


def rows(text: str, first: str) -> Iterator[list[str]]:
    """Parse CSV from the first line that matches. A live run prints the program's output before its report."""
    start = re.search(first, text, re.MULTILINE)
    if not start:
        return iter(())
    # A line with no comma is a message, unless it is the last and unfinished.
    lines = io.StringIO(text[start.start() :])
    kept = (line.lstrip() for line in lines if ("," in line or line[-1] != "\n") and not line.startswith("=="))
    return csv.reader(kept, strict=True)


def read_csv(text: str) -> Analysis:
    return analyze_launches(*read_launches(text))


def read_launches(text: str) -> tuple[str, list[Launch]]:
    """Return the kind of a CSV page, and its launches."""
    table = rows(text, CSV_HEADER)
    header = next(table, [])
    details, units = "Metric Name" in header, dict[str, str]()
    if "Kernel Name" not in header or (details and "Metric Value" not in header):
        raise cut_off("its header is incomplete")
    launches: dict[tuple[int, str], Launch] = {}
    metrics = _Metrics()
    page = 0  # Each export numbers its launches from 0.
    for row in table:
        if row == header:
            page += 1
            continue
        if len(row) <= (header.index("Metric Value") if details else len(header) - 1):
            raise cut_off("a row is shorter than the header")
        cells = dict(zip(header, row, strict=False))
        if not cells.get("ID"):
            units = cells
            continue
        launch = launches.setdefault((page, cells["ID"]), Launch(cells.get("Kernel Name", "")))
        if details:
            metrics.add(launch, cells.get("Metric Name", ""), cells.get("Metric Unit", ""), cells["Metric Value"])
            _record_rule(launch, cells.get("Rule Description", ""))
        else:
            for metric, value in cells.items():
                if "__" in metric:  # Not the compute capability or a host's address, whose points tell nothing.
                    metrics.add(launch, metric, units.get(metric, ""), value)
    metrics.record()
    return "ncu_details" if details else "ncu_raw", _some(list(launches.values()))


def read_text(text: str) -> Analysis:
    """Read the details page as ncu prints it by default."""
    launches: list[Launch] = []
    metrics, in_table, unclosed = _Metrics(), False, False
    for line in text.splitlines():
        # A rule's words, or a scheduler's footer, may end in a figure too.
        in_table = in_table and line.startswith("  ") and not re.match(r" +(OPT|INF|WRN|ERR) ", line)
        if line.lstrip().startswith("-----"):
            in_table, unclosed = line.startswith("  "), False
        elif line.startswith("  ") and (
            end := re.search(r"( \([\d, ]+\)x\([\d, ]+\)|, \d{4}-\w+-\d+ [\d:]+), Context ", line)
        ):
            launches.append(Launch(line[: end.start()].strip()))
        elif launches and len(cells := _BETWEEN_CELLS.split(line.strip())) in (2, 3):
            metrics.add(launches[-1], cells[0], cells[1] if len(cells) == 3 else "", cells[-1])
            unclosed = unclosed or (in_table and _FIGURE.fullmatch(cells[-1]) is not None)
        elif launches:
            _record_rule(launches[-1], line)
    if unclosed:
        raise cut_off("its last table has no closing dashes")
    metrics.record()
    return analyze_launches("ncu_details", _some(launches))


def _some(launches: list[Launch]) -> list[Launch]:
    if not launches:
        hint = "Export it again: ncu --import REPORT.ncu-rep --page raw --csv"
        raise Unreadable("cut_off", "is a page of Nsight Compute that is cut off before its first kernel", hint)
    return launches
