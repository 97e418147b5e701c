"""Draws a note's plots: a table's medians with their quartiles, and a run's telemetry."""

import math
from itertools import pairwise
from typing import Any

from agent.core.figures import figure, png
from agent.results.curves import Curve
from agent.results.records import Cell, Plot, Table
from agent.results.telemetry import THROTTLE_REASONS, Node, Part
from gpuexp.units import digits, scale_for

MAX_LINES = 12
# Okabe and Ito's palette, which readers with colour-blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^Dv"
WIDTH_IN, MAX_TICKS = 7, 10
OFF_SCALE = 20

Points = list[tuple[Any, Cell]]

MAX_POINTS = 600
_GPU_PANELS = {
    "utilization_pct": ("GPU use (%)", 1),
    "memory_used_mib": ("GPU memory (GiB)", 1024),
    "power_w": ("power (W)", 1),
    "temperature_c": ("temperature (°C)", 1),
    "clock_mhz": ("clock (MHz)", 1),
}
_NODE_PANELS = {"cpu_cores": ("CPU (cores)", 1), "memory_mib": ("RAM (GiB)", 1024)}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def lines_of(table: Table, plot: Plot) -> dict[str, Points]:
    """Return the points of each line, by its label."""
    lines: dict[str, Points] = {}
    for row in table.rows:
        for column in plot.y:
            if plot.x in row and row[plot.x].value is not None and column in row and is_number(row[column].value):
                group = f"{plot.by}={row[plot.by].value}" if plot.by in row else ""
                label = group if group and len(plot.y) == 1 else f"{column} {group}".strip()
                lines.setdefault(label, []).append((row[plot.x].value, row[column]))
    return dict(list(lines.items())[:MAX_LINES])


def draw_lines(lines: dict[str, Points], plot: Plot, from_zero: bool = True) -> bytes:
    """Return a PNG. Its title is left to the note, where it needs no font."""
    xs = [x for points in lines.values() for x, _ in points]
    cells = [cell for points in lines.values() for _, cell in points]
    values = [float(cell.value or 0) for cell in cells]
    divisor, unit = scale_for(max(map(abs, values)), cells[0].unit)
    numeric = all(map(is_number, xs))
    with figure(WIDTH_IN, 3.6) as drawn:
        drawn.set_layout_engine("constrained")
        axes = drawn.subplots()
        for number, (label, points) in enumerate(lines.items()):
            if numeric:
                points = sorted(points, key=lambda point: point[0])
            else:
                points = [(str(x)[:30], cell) for x, cell in points]
            _add_line(axes, number, label, points, divisor)
        if numeric:
            _scale_x(axes, sorted(set(xs)), "x" in plot.log)
        _scale_y(axes, min(values), max(values), "y" in plot.log, from_zero)
        if unit == "x":
            axes.axhline(1, color="#888888", linewidth=0.8, linestyle="--")
        name = plot.y[0][:40] if len(plot.y) == 1 and plot.y[0].lower() != unit.lower() else ""
        axes.set(xlabel=plot.x[:40], ylabel=f"{name} ({unit})" if name and unit else name or unit)
        axes.minorticks_off()
        style_axes(axes)
        if len(lines) > 1 or plot.by:
            drawn.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
        return png(drawn)


def off_scale(curves: list[Curve]) -> list[Curve]:
    """Return the curves that ran away so far that the others would look flat beside them."""
    peaks = [max(abs(y) for _, y in curve.points) for curve in curves]
    usual = max(min(peaks), *(abs(curve.points[0][1]) for curve in curves))
    return [curve for curve, peak in zip(curves, peaks, strict=True) if peak > OFF_SCALE * usual > 0]


def draw_curves(curves: list[Curve], x_label: str, y_label: str) -> bytes:
    """Return a PNG of curves that share an axis. The legend names one that leaves the plot or turns NaN."""
    gone = off_scale(curves) if len(curves) > 1 else []
    values = [y for curve in curves for _, y in curve.points[: 1 if curve in gone else None] if is_number(y)] or [0.0]
    low, high, middle = min(values), max(values), sorted(map(abs, values))[len(values) // 2]
    with figure(WIDTH_IN, 3.6) as drawn:
        drawn.set_layout_engine("constrained")
        axes = drawn.subplots()
        if high > OFF_SCALE * middle > 0:  # A spike, or a steep start, would flatten the rest.
            scale: dict[str, Any] = {"value": "log"} if low > 0 else {"value": "symlog", "linthresh": middle}
            axes.set_yscale(**scale)
        for number, curve in enumerate(curves):
            xs, ys = zip(*((x, max(min(y, 1e100), -1e100)) for x, y in curve.points), strict=True)
            colour, label = COLOURS[number % len(COLOURS)], curve.key[:40]
            label += f" (off the scale, to {max(ys, key=abs):.3g})" if curve in gone else ""
            label += "" if curve.not_finite_from is None else f" (NaN from {digits(curve.not_finite_from)})"
            marker = _MARKERS[number % len(_MARKERS)] if len(xs) < 40 else ""
            axes.plot(xs, ys, label=label, color=colour, linewidth=1.3, marker=marker, markersize=4)
            if curve.not_finite_from is not None:
                axes.axvline(curve.not_finite_from, color=colour, linestyle=":")
        if gone:
            room = 0.08 * (high - low or abs(high) or 1)
            axes.set_ylim((low / 1.3, high * 1.3) if axes.get_yscale() == "log" else (low - room, high + room))
        if all(x % 1 == 0 for curve in curves for x, _ in curve.points):
            axes.locator_params(axis="x", integer=True)
        axes.set(xlabel=x_label[:40], ylabel=y_label[:40])
        style_axes(axes)
        if len(curves) > 1 or curves[0].not_finite_from is not None:
            drawn.legend(loc="outside upper center", ncols=2 if gone else 3, frameon=False, fontsize=9)
        return png(drawn)


def style_axes(axes: Any) -> None:
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)


def _add_line(axes: Any, number: int, label: str, points: Points, divisor: float) -> None:
    xs = [x for x, _ in points]
    middle = [float(cell.value or 0) / divisor for _, cell in points]
    low = [float((cell.value if cell.low is None else cell.low) or 0) / divisor for _, cell in points]
    high = [float((cell.value if cell.high is None else cell.high) or 0) / divisor for _, cell in points]
    colour, marker = COLOURS[number % len(COLOURS)], _MARKERS[number % len(_MARKERS)]
    axes.plot(xs, middle, label=label[:40], color=colour, marker=marker if len(xs) < 40 else "", markersize=5)
    axes.fill_between(xs, low, high, color=colour, alpha=0.18, linewidth=0)


def _scale_x(axes: Any, values: list[float], log: bool) -> None:
    """Put ticks at the measured values, unless their labels would overlap on a linear axis."""
    from matplotlib.ticker import FixedLocator

    closest = min((right - left for left, right in pairwise(values)), default=0)
    if log and values[0] > 0:
        axes.set_xscale("log")
    elif closest < (values[-1] - values[0]) / MAX_TICKS:
        return
    axes.xaxis.set_major_locator(FixedLocator(values, nbins=MAX_TICKS))
    axes.xaxis.set_major_formatter(lambda value, _: digits(value))


def _scale_y(axes: Any, lowest: float, highest: float, log: bool, from_zero: bool) -> None:
    from matplotlib.ticker import LogLocator

    if log and highest > 5 * lowest > 0:  # A narrower range would have no ticks.
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 500 * lowest else (1,)))
        axes.yaxis.set_major_formatter(lambda value, _: digits(value))
    elif lowest >= 0 and from_zero:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _thinned(part: Part, key: str) -> tuple[list[float], list[float]]:
    """Return at most MAX_POINTS times and means. A stretch with no reading is NaN, which breaks the line."""
    column, step = part.columns[key], math.ceil(len(part.times) / MAX_POINTS)
    starts = range(0, len(column), step)
    known = ([value for value in column[at : at + step] if not math.isnan(value)] for at in starts)
    return [part.times[at] for at in starts], [sum(each) / len(each) if each else math.nan for each in known]


def draw_telemetry(nodes: list[Node]) -> bytes:
    """Return a PNG with a panel for each kind of reading, and a line for each node or GPU."""
    hosts: list[tuple[str, Part]] = [(node.name, node) for node in nodes]
    gpus: list[tuple[str, Part]] = []
    for node in nodes:
        prefix = f"{node.name} " if len(nodes) > 1 else ""
        gpus += [(f"{prefix}GPU {gpu.about['index']}", gpu) for gpu in node.gpus]
    sources = dict.fromkeys(_GPU_PANELS, gpus) | dict.fromkeys(_NODE_PANELS, hosts)
    panels = {key: parts for key, parts in sources.items() if any(part.values(key) for _, part in parts)}
    longest_s = max(node.elapsed_s for node in nodes)
    unit_s, unit = (3600, "hours") if longest_s > 3 * 3600 else (60, "minutes") if longest_s > 300 else (1, "seconds")
    with figure(WIDTH_IN, 0.8 + 1.1 * len(panels)) as drawn:
        drawn.set_layout_engine("constrained")
        rows = drawn.subplots(max(len(panels), 1), sharex=True, squeeze=False)[:, 0]
        for axes, (key, parts) in zip(rows, panels.items(), strict=False):
            _draw_panel(axes, key, parts[:MAX_LINES], unit_s)
        rows[-1].set_xlabel(unit)
        lines, labels = rows[0].get_legend_handles_labels()
        if len(lines) > 1:
            drawn.legend(lines, labels, loc="outside upper right", ncols=4, frameon=False)
        return png(drawn)


def _draw_panel(axes: Any, key: str, parts: list[tuple[str, Part]], unit_s: int) -> None:
    title, divisor = (_GPU_PANELS | _NODE_PANELS)[key]
    for number, (label, part) in enumerate(parts):
        times, values = _thinned(part, key)
        style = {"color": COLOURS[number % len(COLOURS)], "linestyle": "-" if number < len(COLOURS) else "--"}
        axes.plot([at / unit_s for at in times], [value / divisor for value in values], label=label[:30], **style)
        if key == "clock_mhz":
            throttled = [at / unit_s for at, _, mask in part.rows("throttle") if int(mask) & sum(THROTTLE_REASONS)]
            axes.plot(throttled, [0] * len(throttled), "|", color="red", markersize=14)
    axes.set_ylim(0, 105 if key == "utilization_pct" else max(axes.get_ylim()[1] * 1.1, 1e-3))
    axes.set_title(title, loc="left", fontsize=9, pad=2)
    style_axes(axes)
