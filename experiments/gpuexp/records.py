"""The run's records: one JSON object a line, written as they happen so that a crash keeps them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from typing import Any

from .measure import Measure, Seconds, is_host_bound
from .units import PER_SECOND, quantity, unit_of

FORMAT = 1


class Recorder:
    def __init__(self, path: str | None) -> None:
        self.path = path and os.path.abspath(path)  # The experiment may change directory.

    def write(self, kind: str, **fields: Any) -> None:
        if self.path:
            line = json.dumps({"format": FORMAT, "type": kind, **fields}, allow_nan=False)
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(line + "\n")


def cell(key: str, value: Any, unit: str | None = None, timings: Iterable[Measure] = ()) -> dict[str, Any]:
    """A value as stored: in its key's unit, with its quartiles if it has any. NaN becomes null."""
    return _figure(key, value, unit) | ({"host_bound": True} if is_host_bound(value, *timings) else {})


def _figure(key: str, value: Any, unit: str | None) -> dict[str, Any]:
    is_time = isinstance(value.median if isinstance(value, Measure) else value, Seconds)
    unit = unit_of(key, is_time)[0] if unit is None else unit
    factor = 1.0
    if is_time:
        unit = unit or "s"
        if unit.partition("/")[0] not in PER_SECOND:
            raise ValueError(f"{key} is in {unit}, but its value is a time.")
        factor = PER_SECOND[unit.partition("/")[0]]
    if isinstance(value, Measure):
        median, low, high = (_finite(v * factor) for v in (value.median, value.low, value.high))
        return {"value": median, "low": low, "high": high, "n": len(value.samples), "unit": unit or value.unit}
    if hasattr(value, "item"):  # A tensor or a NumPy scalar.
        value = value.item()
    if value is None or isinstance(value, (int, float)):
        return {"value": _finite(value * factor) if isinstance(value, float) else value, "unit": unit}
    return {"value": str(value), "unit": ""}


def show(stored: dict[str, Any]) -> str:
    value = stored["value"]
    shown = quantity(value, stored["unit"]) if type(value) in (int, float) else str(value)
    return f"{shown} [host-bound]" if stored.get("host_bound") else shown


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
