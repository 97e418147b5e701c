"""Draws a run's telemetry: a panel for each kind of reading, and a line for each node or GPU."""

import math
from typing import Any

from agent.core.figures import figure, png
from agent.notes.plots import COLOURS, MAX_LINES, WIDTH_IN, style_axes
from agent.results.telemetry import THROTTLE_REASONS, Node, Part

MAX_POINTS = 600
_GPU_PANELS = {
    "utilization_pct": ("GPU use (%)", 1),
    "memory_used_mib": ("GPU memory (GiB)", 1024),
    "power_w": ("power (W)", 1),
    "temperature_c": ("temperature (°C)", 1),
    "clock_mhz": ("clock (MHz)", 1),
}
_NODE_PANELS = {"cpu_cores": ("CPU (cores)", 1), "memory_mib": ("RAM (GiB)", 1024)}


def _thinned(part: Part, key: str) -> tuple[list[float], list[float]]:
    """Return at most MAX_POINTS times and means. A stretch with no reading is NaN, which breaks the line."""
    column, step = part.columns[key], math.ceil(len(part.times) / MAX_POINTS)
    starts = range(0, len(column), step)
    known = ([value for value in column[at : at + step] if not math.isnan(value)] for at in starts)
    return [part.times[at] for at in starts], [sum(each) / len(each) if each else math.nan for each in known]


def draw_telemetry(nodes: list[Node]) -> bytes:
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
