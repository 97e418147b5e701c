"""`curves.json`: the course of a run's reported numbers, read once when it ends."""

from contextlib import suppress
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Run, Stored
from agent.core.store import read_stored
from agent.results.series import MAX_POINTS

MAX_CURVES = 64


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
    """A run that crashed as it started has none, and the story goes on from the one that it resumed."""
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
    """A resumed run's curves begin with those of the run that it resumed."""
    before = {(curve.key, curve.source, curve.x): curve for curve in _latest_curves(earlier)}
    for curve in curves:
        if past := before.get((curve.key, curve.source, curve.x)):
            head = past.points[:: -(-len(past.points) // MAX_POINTS)]
            if curve.x:
                curve.points = [point for point in head if point[0] < curve.points[0][0]] + curve.points
            elif curve.source == "log.txt":  # A file was carried over, so it has its own past.
                curve.points = head + [(x + past.points[-1][0], y) for x, y in curve.points]
    if curves:
        write_atomically(folder / "curves.json", Curves(curves=curves[:MAX_CURVES]).model_dump_json() + "\n")
