"""Reads a run's telemetry. A reading that is missing, or a line that is malformed, is a gap and never a zero."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.core.messages import Message, message
from agent.core.replies import well_formed

MAX_BYTES, MAX_LINE_BYTES = 64 * 2**20, 2**16
TAIL_BYTES = 2**16
MAX_GPUS, MAX_COLUMNS, MAX_CHANGES = 64, 32, 20_000  # Of a node.
LEAST_ROW_BYTES = 32  # A row counts as at least this much, since a short one still takes memory.
# NVML's reasons for a lowered clock that are faults under load. Idling and the software power cap are normal.
THROTTLE_REASONS = {
    0x8: message("throttle.hardware"),
    0x20: message("throttle.software_thermal"),
    0x40: message("throttle.hardware_thermal"),
    0x80: message("throttle.power_brake"),
}
THERMAL_BITS, POWER_CAP_BIT = 0x60, 0x4


@dataclass
class Part:
    """A node's processes, or one of its GPUs. Times are seconds from the start; a row may span several."""

    times: "array[float]" = field(default_factory=lambda: array("d"))
    spans: "array[float]" = field(default_factory=lambda: array("d"))
    about: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    changes: list[dict[str, Any]] = field(default_factory=list)

    def rows(self, key: str, start_s: float = 0, end_s: float = math.inf) -> Iterator[tuple[float, float, float]]:
        """Yield the time, span and value of each known reading."""
        every = zip(self.times, self.spans, self.columns.get(key, ()), strict=False)
        return (row for row in every if start_s <= row[0] <= end_s and not math.isnan(row[2]))

    def values(self, key: str, start_s: float = 0, end_s: float = math.inf) -> list[float]:
        return [value for _, _, value in self.rows(key, start_s, end_s)]

    def seconds(self, key: str, start_s: float = 0) -> float:
        return sum(span for _, span, _ in self.rows(key, start_s))

    def mean(self, key: str, start_s: float = 0) -> float | None:
        seconds = self.seconds(key, start_s)
        return sum(span * value for _, span, value in self.rows(key, start_s)) / seconds if seconds else None

    def peak(self, key: str) -> float | None:
        return max(self.values(key), default=None)

    def latest(self, key: str) -> float | None:
        column = self.columns.get(key)
        return None if not column or math.isnan(column[-1]) else column[-1]

    def history(self, key: str) -> list[tuple[float, Any]]:
        """Return each value of a rarely changing reading, after the time when it was first seen."""
        return [(change["at_s"], change[key]) for change in self.changes if _is_number(change.get(key))]

    def fact(self, key: str) -> Any:
        return next((value for _, value in reversed(self.history(key))), None)

    def throttled_s(self, bits: int) -> float:
        return sum(span for _, span, mask in self.rows("throttle") if int(mask) & bits)

    def throttle_reasons(self, start_s: float = 0, end_s: float = math.inf) -> list[Message]:
        masks = set(map(int, self.values("throttle", start_s, end_s)))
        return [reason for bit, reason in THROTTLE_REASONS.items() if any(mask & bit for mask in masks)]


class Node(Part):
    def __init__(self, start: dict[str, Any]) -> None:
        if len(start["gpus"]) > MAX_GPUS or max(len(start["columns"]), len(start["gpu_columns"])) > MAX_COLUMNS:
            raise ValueError("too many readings")
        super().__init__(about=start)
        self.name, self.began_at = str(start["node"])[:100], float(start["at"])
        self.cores, self.memory_total_mib = float(start["cores"]), float(start["memory_total_mib"])
        self.gpus = [Part(self.times, self.spans, {**gpu, "index": int(gpu["index"])}) for gpu in start["gpus"]]
        self._slots = [self.columns[str(name)] for name in start["columns"]]
        self._slots += [gpu.columns[str(name)] for gpu in self.gpus for name in start["gpu_columns"]]

        figures = self.began_at, self.cores, self.memory_total_mib
        if len(set(map(id, self._slots))) < len(self._slots) or not all(map(_is_number, figures)):
            raise ValueError("a malformed start")

    def add(self, line: Any) -> None:
        if isinstance(line, dict):
            if _is_number(line["at_s"]):
                changes = (self if line["gpu"] is None else self.gpus[line["gpu"]]).changes
                change = well_formed(line, MAX_COLUMNS, depth=1)
                if len(changes) * (1 + len(self.gpus)) >= MAX_CHANGES:  # The latest value of each still counts.
                    change = well_formed(changes.pop() | change, MAX_COLUMNS)
                changes.append(change)
        elif len(line) == 2 + len(self._slots) and _is_number(line[0]) and _is_number(line[1]) and line[1] > 0:
            for column, value in zip((self.times, self.spans, *self._slots), line, strict=True):
                column.append(value if _is_number(value) else math.nan)

    @property
    def elapsed_s(self) -> float:
        return self.times[-1]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e15


def read_telemetry(folder: Path, only_latest: bool = False) -> list[Node]:
    """Return each node's last attempt, in the order of the job's nodes."""
    paths = [path for path in folder.glob("telemetry/*.jsonl") if re.fullmatch(r"[0-9]{1,4}", path.stem)]
    nodes = (_read(path, MAX_BYTES // len(paths), only_latest) for path in sorted(paths, key=lambda p: int(p.stem)))
    return [node for node in nodes if node is not None and node.times]


def _read(path: Path, max_bytes: int, only_latest: bool) -> Node | None:
    node, skip_to = None, path.stat().st_size - TAIL_BYTES if only_latest else 0
    with path.open("rb") as file:
        while file.tell() < max_bytes and (text := file.readline(MAX_LINE_BYTES)):
            if text.startswith(b"[") and file.tell() < skip_to:
                continue
            try:
                line = json.loads(text)
                if isinstance(line, dict) and line["type"] == "start":
                    node = Node(well_formed(line))
                elif node is not None:
                    node.add(line)
                    max_bytes -= max(LEAST_ROW_BYTES - len(text), 0)
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                continue
    if node is not None and node.fact("partial"):
        node.columns.clear()  # Unknown, rather than far too little.
    return node
