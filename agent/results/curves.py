"""Stores a run's series: whole in `series.bin`, and thinned for the note in `curves.json`."""

import json
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Run, Stored
from agent.core.store import read_stored
from agent.results.model import Series
from agent.results.numbers import is_finite

MAX_POINTS = 1000
MAX_CURVES = 64
SERIES_FILE = "series.bin"


class Curve(Stored):
    key: str
    source: str
    x: str  # Empty where the points are only counted.
    points: list[tuple[float, float]]
    unit: str = ""
    not_finite_from: float | None = None  # Where it became NaN or infinite for good.


class Curves(Stored):
    format: int = FORMAT
    curves: list[Curve] = []


@dataclass(frozen=True)
class Points:
    """A stretch of one series. The arrays hold float64, and `numpy.frombuffer` takes them without a copy."""

    key: str
    source: str
    axis: str
    unit: str
    count: int  # Of the whole series.
    offset: int  # How many of its points come before these.
    revision: int  # It changes when points that were there have been replaced.
    steps: "array[float]"
    values: "array[float]"
    seconds: "array[float] | None"

    def as_json(self) -> dict[str, Any]:
        """NaN and infinity become null."""
        return {
            name: [it if math.isfinite(it) else None for it in value] if isinstance(value, array) else value
            for name, value in vars(self).items()
        }


def thinned(values: "array[float]", most: int) -> Sequence[int]:
    """Return the places of at most `most` points: both ends, and each stretch's lowest, highest and first NaN."""
    if len(values) <= most:
        return range(len(values))
    import numpy

    known = numpy.frombuffer(values)
    is_bad = ~numpy.isfinite(known)
    has_bad = bool(is_bad.any())
    width = math.ceil(len(known) / max((most - 2) // (3 if has_bad else 2), 1))

    def extremes(column: Any, choose: str) -> Any:
        whole = len(column) - len(column) % width
        found = getattr(column[:whole].reshape(-1, width), choose)(axis=1) + numpy.arange(0, whole, width)
        return numpy.append(found, whole + getattr(column[whole:], choose)()) if whole < len(column) else found

    places = [[0, len(known) - 1]]
    for choose, filler in (("argmin", math.inf), ("argmax", -math.inf)):
        places.append(extremes(numpy.where(is_bad, filler, known) if has_bad else known, choose))
    places += [extremes(is_bad, "argmax")] if has_bad else []
    return sorted(set(numpy.concatenate(places).tolist()))


def points_of(
    key: str, series: Series, after: int = 0, between: tuple[float, float] | None = None, most: int | None = None
) -> Points:
    """Return the points from the `after`th on whose steps lie `between`, with one more at each end of that range."""
    start, end = min(after, len(series)), len(series)
    if between:
        start = max(start, bisect_left(series.steps, between[0]) - 1)
        end = min(end, bisect_right(series.steps, between[1]) + 1)
    columns = [column[start:end] for column in (series.steps, series.values, series.seconds)]
    if most is not None and end - start > most:
        places = thinned(columns[1], most)
        columns = [array("d", map(column.__getitem__, places)) if column else column for column in columns]
    steps, values, seconds = columns
    about = key, series.source, series.axis, series.unit, len(series), start, series.rewinds
    return Points(*about, steps, values, seconds if series.seconds else None)


def load_curves(folder: Path) -> list[Curve]:
    with suppress(FileNotFoundError, UsageError):
        return read_stored(folder / "curves.json", Curves).curves
    return []


def load_series(folder: Path, wanted: Sequence[str] | None = None) -> dict[str, Series]:
    """Return an ended run's series. Without `series.bin`, they are the thinned ones of `curves.json`."""
    found = {}
    try:
        with (folder / SERIES_FILE).open("rb") as file:
            for entry in json.loads(file.readline())["series"]:
                series = Series(entry["axis"], entry["source"], entry["unit"], rewinds=entry["rewinds"])
                for column in (series.steps, series.values, series.seconds)[: 2 + entry["timed"]]:
                    if wanted is None or entry["key"] in wanted:
                        column.fromfile(file, entry["count"])
                        found[entry["key"]] = series
                    else:
                        file.seek(8 * entry["count"], 1)
        return found
    except (FileNotFoundError, EOFError, ValueError, KeyError, TypeError):
        curves = (curve for curve in load_curves(folder) if curve.points and (wanted is None or curve.key in wanted))
    return {
        curve.key: Series(
            curve.x,
            curve.source,
            curve.unit,
            array("d", (x for x, _ in curve.points)),
            array("d", (y for _, y in curve.points)),
        )
        for curve in curves
    }


def earlier_series(run: Run, folder: Path) -> dict[str, Series]:
    """Return the series of the run that this one resumed. If that crashed before it had any, look further back."""
    seen, earlier = {run.id}, run.resumed_from
    with suppress(FileNotFoundError, UsageError):
        while earlier and earlier not in seen:
            if series := load_series(folder.with_name(earlier)):
                return series
            seen.add(earlier)
            earlier = read_stored(folder.with_name(earlier) / "run.json", Run).resumed_from
    return {}


def resumed(series: Series, past: Series | None, adds_to_past: bool) -> Series:
    """Begin a series with its past. Points that are only counted follow it if their source `adds_to_past`."""
    if not past or past.axis != series.axis or not (series.axis or adds_to_past):
        return series
    if not series.axis:
        series = replace(series, steps=array("d", (step + past.steps[-1] for step in series.steps)))
    if series.seconds and past.seconds:
        series = replace(series, seconds=array("d", (moment + past.seconds[-1] for moment in series.seconds)))
    return replace(past, rewinds=0).followed_by(series)


def _curve(key: str, series: Series) -> Curve:
    pairs = ((series.steps[at], series.values[at]) for at in thinned(series.values, MAX_POINTS))
    end = len(series)
    while end and not is_finite(series.values[end - 1]):
        end -= 1
    return Curve(
        key=key,
        source=series.source,
        x=series.axis,
        unit=series.unit,
        points=[(x, y) for x, y in pairs if is_finite(y)],
        not_finite_from=series.steps[end] if end < len(series) else None,
    )


def save_series(folder: Path, found: Mapping[str, Series]) -> None:
    """Write both files. `curves.json` has the first series only."""
    if not found:
        for name in (SERIES_FILE, "curves.json"):
            (folder / name).unlink(missing_ok=True)
        return
    entries = [
        {"key": key, "count": len(series), "timed": bool(series.seconds)}
        | {name: getattr(series, name) for name in ("axis", "source", "unit", "rewinds")}
        for key, series in found.items()
    ]
    header = json.dumps({"format": FORMAT, "series": entries}).encode() + b"\n"
    columns = [column for series in found.values() for column in (series.steps, series.values, series.seconds)]
    write_atomically(folder / SERIES_FILE, b"".join([header, *columns]))
    curves = [_curve(key, series) for key, series in list(found.items())[:MAX_CURVES]]
    curves = [curve for curve in curves if curve.points]
    write_atomically(folder / "curves.json", Curves(curves=curves).model_dump_json() + "\n")
