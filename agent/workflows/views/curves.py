"""Lines for charts: several runs' series or one run's telemetry, thinned to a screen's width and smoothed."""

import csv
import io
import json
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
from pydantic import Field

from agent.core.errors import LabError
from agent.core.secrets import known_secrets, masked
from agent.core.settings import Strict
from agent.core.store import RunStore
from agent.notes.export import as_text
from agent.results.curves import SERIES_FILE, Points, load_series, points_of, thinned
from agent.results.telemetry import read_telemetry
from agent.runs.live import Followed
from agent.workflows.views.rows import DAMAGED, Row, Rows
from agent.workflows.views.table import labels_of

MAX_RUNS, MAX_CHARTS = 100, 48
WIDEST_WINDOW = 0.2  # The share of a series that the strongest smoothing averages.
_TELEMETRY = {"utilization_pct": "%", "memory_used_mib": "MiB", "power_w": "W", "temperature_c": "°C"}
_TELEMETRY |= {"clock_mhz": "MHz", "cpu_cores": "", "memory_mib": "MiB"}
Floats = numpy.ndarray[Any, numpy.dtype[numpy.float64]]


class Request(Strict):
    runs: list[Annotated[str, Field(pattern=r"^[\w-]+$")]] = Field(min_length=1, max_length=MAX_RUNS)
    telemetry: bool = False
    match: str = ""  # Only the keys that contain this.
    charts: int = Field(default=6, ge=1, le=MAX_CHARTS)
    points: int = Field(default=1000, ge=8, le=10_000)
    x: Literal["step", "time"] = "step"
    smoothing: float = Field(default=0, ge=0, le=1)
    zoom: dict[str, tuple[float, float]] = {}  # By key, a range of x.
    # By key and line, the `revision` and `last` that came before. Then only the points from that one on come.
    have: dict[str, dict[str, tuple[str, Annotated[int, Field(ge=0)]]]] = {}


@dataclass(frozen=True)
class _Source:
    """A run, or one of its GPUs."""

    id: str
    label: str
    row: Row
    series: dict[str, Points] | None  # None for an ended run, whose series are read one at a time.
    keys: list[str]


def curves(store: RunStore, rows: Rows, followed: Followed, request: Request) -> dict[str, Any]:
    """Return the `charts`, and how many keys there are in `total`. This asks no host, and blocks."""
    sources, unread = _sources(store, rows, followed, request)
    known = list(dict.fromkeys(key for source in sources for key in source.keys))
    if request.telemetry:
        known.sort(key=list(_TELEMETRY).index)
    keys = [key for key in known if request.match.casefold() in key.casefold()]
    charts = [
        {"key": key, "lines": [_line(source, points, request) for source, points in _each(store, sources, key)]}
        for key in keys[: request.charts]
    ]
    return {
        "charts": charts,
        "sources": [{"id": source.id, "label": source.label} for source in sources],
        "total": len(known),
        "matching": len(keys),
        "unread": unread,
        "live": any(not row.ended for row in rows.each(request.runs)),
    }


def as_csv(store: RunStore, rows: Rows, followed: Followed, request: Request) -> Iterator[bytes]:
    """Yield every point of the key `match`, a run at a time."""
    secrets = known_secrets(store.workspace)
    yield "run,name,key,step,seconds,value\r\n".encode("utf-8-sig")
    for source, points in _each(store, _sources(store, rows, followed, request)[0], request.match):
        names, text = [as_text(masked(it, secrets)) for it in (source.id, source.label, points.key)], io.StringIO()
        columns = zip(points.steps, points.seconds or [None] * points.count, points.values, strict=True)
        csv.writer(text).writerows([*names, *point] for point in columns)
        yield text.getvalue().encode(errors="replace")


def _sources(store: RunStore, rows: Rows, followed: Followed, request: Request) -> tuple[list[_Source], list[str]]:
    """Return also the ids that could not be read, which cost only their own lines."""
    found, sources, read = [row for row in rows.each(request.runs) if row.state != DAMAGED], [], set()
    for row, label in zip(found, labels_of(found), strict=True):
        folder = store.folder(row.id)
        with suppress(LabError, OSError):
            if request.telemetry:
                sources += _hardware(row, folder)
            elif row.ended:
                sources.append(_Source(row.id, label, row, None, _stored_keys(folder)))
            else:
                series = followed.read(
                    store.load(row.id), folder, lambda it: {key: points_of(key, s) for key, s in it.series.items()}
                )
                sources.append(_Source(row.id, label, row, series, list(series)))
            read.add(row.id)
    return sources, [run_id for run_id in request.runs if run_id not in read]


def _stored_keys(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError), (folder / SERIES_FILE).open("rb") as file:
        return [str(entry["key"]) for entry in json.loads(file.readline())["series"]]
    return list(load_series(folder))


def _each(store: RunStore, sources: Sequence[_Source], key: str) -> Iterator[tuple[_Source, Points]]:
    for source in (source for source in sources if key in source.keys):
        if source.series is not None:
            points = source.series[key]
        elif series := load_series(store.folder(source.id), [key]).get(key):
            points = points_of(key, series)
        else:
            continue
        if points.count:
            yield source, points


def _hardware(row: Row, folder: Path) -> list[_Source]:
    size = sum(path.stat().st_size for path in folder.glob("telemetry/*.jsonl"))
    coarse = max(size.bit_length() - 12, 0)  # A long file is read again only when it has grown by a share.
    parts = _telemetry(folder, size if row.ended else size >> coarse << coarse)
    return [_Source(f"{row.id} {label}", label, row, series, list(series)) for label, series in parts.items()]


@lru_cache(2)
def _telemetry(folder: Path, size: int) -> dict[str, dict[str, Points]]:
    found, nodes = {}, read_telemetry(folder)
    for node in nodes:
        prefix = f"{node.name} " if len(nodes) > 1 else ""
        for label, part in [*((f"GPU {gpu.about['index']}", gpu) for gpu in node.gpus), ("CPU", node)]:
            found[prefix + label] = {
                key: Points(key, "telemetry", "seconds", unit, len(part.times), 0, 0, part.times, values, part.times)
                for key, unit in _TELEMETRY.items()
                if (values := part.columns.get(key)) and not all(map(math.isnan, values))
            }
    return found


def _line(source: _Source, points: Points, request: Request) -> dict[str, Any]:
    xs, is_estimated = _positions(source.row, points, request)
    start, end = 0, len(xs)
    if zoom := request.zoom.get(points.key):  # With one more point at each end, so that the line reaches the edges.
        start = min(max(int(xs.searchsorted(zoom[0])) - 1, 0), end - 1)
        end = max(min(int(xs.searchsorted(zoom[1], "right")) + 1, end), start + 1)
    revision = f"{points.source} {points.axis} {points.unit} {points.revision} {source.row.ended}"
    revision += f" {points.count}" if is_estimated else ""  # Each new point moves the others.
    had, last = request.have.get(points.key, {}).get(source.id, ("", 0))
    continues = had == revision and start <= last < end
    start = last if continues else start
    places = start + numpy.array(thinned(points.values[start:end], request.points), dtype=numpy.intp)
    values = numpy.frombuffer(points.values)
    window = 1 + round(WIDEST_WINDOW * request.smoothing**2 * len(values))
    return {
        "id": source.id,
        "axis": "seconds" if request.x == "time" else points.axis,
        "unit": points.unit,
        "estimated": is_estimated,
        "revision": revision,
        "last": end - 1,
        "continues": continues,  # Then its first point replaces the last one that came before.
        "x": array("d", xs[places].tobytes()),
        "y": array("d", values[places].tobytes()),
        "smooth": array("d", _means(values, places, window).tobytes()) if request.smoothing else None,
    }


def _positions(row: Row, points: Points, request: Request) -> tuple[Floats, bool]:
    """Return each point's x, and whether it is a guess: a source with no clock is spread evenly over the run."""
    steps = numpy.frombuffer(points.steps)
    if request.x == "step":
        return steps, False
    if points.seconds:
        return numpy.nan_to_num(numpy.fmax.accumulate(numpy.frombuffer(points.seconds))), False
    return numpy.linspace(0, row.duration or 0, len(steps) + 1, dtype=numpy.float64)[1:], True


def _means(values: Floats, places: Any, window: int) -> Floats:
    """Average the `window` points up to each place. It takes the whole series, since thinning favours extremes."""
    is_finite = numpy.isfinite(values)
    edges = numpy.column_stack([numpy.maximum(places + 1 - window, 0), places + 1]).ravel()
    # Each window is summed on its own: after a spike of 1e30, a running sum would have lost all small values.
    sums, counts = (
        numpy.add.reduceat(numpy.append(column, 0.0), edges)[::2]
        for column in (numpy.where(is_finite, values, 0), is_finite)
    )
    return numpy.where(is_finite[places], sums / numpy.maximum(counts, 1), math.nan)
