"""Samples the history of a run's reported numbers, and stores it in `curves.json` when the run ends."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Run, Stored
from agent.core.store import read_stored
from agent.results.numbers import is_finite

MAX_POINTS = 1000
# What a curve is drawn against, the finest first.
_AXES = ("step", "steps", "global_step", "_step", "iter", "iteration", "it", "步数", "epoch", "epochs", "轮次")
MAX_CURVES = 64


def axis_among(names: list[str]) -> str | None:
    by_lower = {name.lower(): name for name in names}
    return next((by_lower[axis] for axis in _AXES if axis in by_lower), None)


@dataclass
class Series:
    x: str = ""  # The name of the x axis. Empty if the points are only counted.
    last: int | float = math.nan
    count: int = 0
    points: list[tuple[float, float]] = field(default_factory=list)
    _stride: int = 1
    _provisional: bool = False  # Whether the last point is there only because it is the last.

    def add(self, x: int | float | None, y: int | float) -> None:
        self.last, self.count = y, self.count + 1
        x = x if self.x else self.count
        if x is None or not (is_finite(x) and is_finite(y)):
            return
        if self._provisional:
            self.points.pop()
        if len(self.points) >= MAX_POINTS:
            self.points, self._stride = self.points[::2], self._stride * 2
        self.points.append((x, y))
        self._provisional = len(self.points) > 1 and (self.count - 1) % self._stride != 0


class Curve(Stored):
    key: str
    source: str
    x: str  # Empty where the points are only counted.
    points: list[tuple[float, float]]


class Curves(Stored):
    format: int = FORMAT
    curves: list[Curve] = []


def load_curves(folder: Path) -> list[Curve]:
    with suppress(FileNotFoundError, UsageError):
        return read_stored(folder / "curves.json", Curves).curves
    return []


def _latest_curves(folder: Path | None) -> list[Curve]:
    """Return a run's curves. If it crashed before it had any, return those of the run that it resumed."""
    seen = set()
    with suppress(FileNotFoundError, UsageError):
        while folder and folder not in seen:
            if curves := load_curves(folder):
                return curves
            seen.add(folder)
            earlier = read_stored(folder / "run.json", Run).resumed_from
            folder = folder.with_name(earlier) if earlier else None
    return []


def save_curves(folder: Path, curves: list[Curve], earlier: Path | None) -> None:
    """Write the curves. A resumed run's curves begin with those of the run that it resumed."""
    before = {(curve.key, curve.source, curve.x): curve for curve in _latest_curves(earlier)}
    for curve in curves:
        if past := before.get((curve.key, curve.source, curve.x)):
            head = past.points[:: math.ceil(len(past.points) / MAX_POINTS)]
            if curve.x:
                curve.points = [point for point in head if point[0] < curve.points[0][0]] + curve.points
            elif curve.source == "log.txt":  # A file was carried over, so it has its own past.
                curve.points = head + [(x + past.points[-1][0], y) for x, y in curve.points]
    if curves:
        write_atomically(folder / "curves.json", Curves(curves=curves[:MAX_CURVES]).model_dump_json() + "\n")
