"""Draws the calling context as a flame graph, with the callers on top."""

import re
from collections.abc import Iterator

from agent.core.figures import figure, png
from agent.core.text import printable
from agent.results.analysis.report import duration, short
from agent.results.analysis.trace.context import ON_GPU, Frame, Kind

MIN_SHARE, MAX_LEVELS = 0.002, 40
_WIDTH_IN, _ROW_IN, _CHARS_ACROSS = 12, 0.22, 200
_COLOURS = {
    "your code": "#9FD3F0",
    "modules and libraries": "#D5DCE3",
    "operators": "#F5CF7A",
    "backward": "#E5B8D1",
    "GPU work": "#8FD6BE",
}


def _group(frame: Frame) -> str:
    if frame.kind in ON_GPU:
        return "GPU work"
    if frame.name == frame.source:
        return "your code"
    return "backward" if frame.backward else "operators" if frame.kind is Kind.OPERATOR else "modules and libraries"


def _label(frame: Frame, room: int) -> str:
    name = re.sub(r"^(nn\.Module: |aten::|autograd::engine::evaluate_function: )", "", printable(frame.name))
    name = short(" ".join(name.split()), 150)
    if len(name) + 10 < room:
        return f"{name}  {duration(frame.total_us)}"
    return short(name.rpartition("/")[2] if frame.kind is Kind.PYTHON else name, room)


def _visible_frames(root: Frame) -> Iterator[tuple[Frame, int, float, float]]:
    """Yield each frame that is wide enough to see, with its level, its left edge and its width, as shares."""
    pending = [(root, 0, 0.0)] if root.total_us else []
    while pending:
        frame, level, left = pending.pop()
        children = frame.heaviest()
        if not frame.is_wrapper:
            yield frame, level, left, frame.total_us / root.total_us
            level += 1
        for child in children if level < MAX_LEVELS else ():
            if child.total_us >= MIN_SHARE * root.total_us:
                pending.append((child, level, left))
            left += child.total_us / root.total_us


def flame_graph(root: Frame) -> bytes:
    """Return the graph as a PNG image."""
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    drawn = list(_visible_frames(root))
    levels = max((level for _, level, _, _ in drawn), default=0) + 1
    shapes = [Rectangle((left, level), width, 1) for _, level, left, width in drawn]
    colours = [_COLOURS[_group(frame)] for frame, *_ in drawn]
    with figure(_WIDTH_IN, _ROW_IN * (levels + 2), font="DejaVu Sans Mono") as graph:
        axes = graph.add_axes((0.005, 0, 0.99, 1), xlim=(0, 1), ylim=(levels + 1.8, -0.2))
        axes.axis("off")
        axes.add_collection(PatchCollection(shapes, facecolors=colours, edgecolors="white", linewidths=0.5))
        for frame, level, left, width in drawn:
            if (room := int(width * _CHARS_ACROSS) - 1) >= 4:
                axes.text(left + 0.002, level + 0.55, _label(frame, room), size=7, va="center")
        keys = [Rectangle((0, 0), 1, 1, color=c, label=group) for group, c in _COLOURS.items() if c in colours]
        if keys:
            axes.legend(handles=keys, loc="lower left", ncols=len(keys), frameon=False, fontsize=8)
        return png(graph)
