"""Draws a table's plots: the median as a line, the quartiles as a band."""

from itertools import pairwise
from typing import Any

from agent.core.figures import figure, png
from agent.results.records import Cell, Plot, Table
from gpuexp.units import digits, scale_for

MAX_LINES = 12
# Okabe and Ito's palette, which readers with colour-blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^Dv"
WIDTH_IN, MAX_TICKS = 7, 10

Points = list[tuple[Any, Cell]]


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


def draw(table: Table, plot: Plot, from_zero: bool = True) -> bytes:
    return draw_lines(lines_of(table, plot), plot, from_zero)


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
