"""A trace's facts, views, flame graph and advice."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from agent.core.figures import figure, png
from agent.core.messages import Message, message
from agent.core.text import printable
from agent.results.analysis.report import MAX_ROWS, Analysis, AnalysisTable, duration, labels, percent, short
from agent.results.analysis.trace import rules
from agent.results.analysis.trace.context import ON_GPU, Frame, Kind, Trace, attribute
from agent.results.analysis.trace.timeline import Timeline, covered, cpu_timeline, gpu_timeline

MAX_TREE_ROWS, MIN_TREE_SHARE = 30, 0.05

MIN_SHARE, MAX_LEVELS = 0.002, 40
_WIDTH_IN, _ROW_IN, _CHARS_ACROSS = 12, 0.22, 200
_COLOURS = {
    "your code": "#9FD3F0",
    "modules and libraries": "#D5DCE3",
    "operators": "#F5CF7A",
    "backward": "#E5B8D1",
    "GPU work": "#8FD6BE",
}


def analyze_trace(trace: Trace) -> Analysis:
    facts = _kernel_facts(trace)
    context = attribute(trace)
    graphs = sum(work.kind is Kind.GRAPH for work in trace.work)
    on_gpu = facts["kernel_count"] + graphs > 0
    line = gpu_timeline(trace, context) if on_gpu else cpu_timeline(trace, context)
    unknown = not on_gpu and (
        bool(trace.work) or any("Launch" in f.name for f in line.frames if f.kind is Kind.RUNTIME)
    )
    applies = {
        "trace.no_kernels": unknown,
        "trace.several_gpus": len({work.device for work in trace.work}) > 1,
        "trace.whole_graphs": graphs > 0,
        "trace.no_stacks": not any(frame.kind is Kind.PYTHON for frame in line.frames),
        "trace.unexplained": line.idle.get("other", 0) + line.idle.get("synchronisation", 0)
        > rules.STARVED * line.span_us,
    }
    remarks = [message(code) for code, is_true in applies.items() if is_true]
    hot, shown = _bottom_up(line), _outline(line.root, MIN_TREE_SHARE * line.root.total_us)
    outline = [(level - 1, frame.name, frame.total_us) for frame, level, _ in shown if level][:MAX_TREE_ROWS]
    facts |= {
        "device": line.device.name,
        "time_split_us": {part: round(us, 3) for part, us in line.split.items()},
        "idle_us": {part: round(us, 3) for part, us in line.idle.items()},
        "top_down": [{"depth": depth, "name": name, "us": round(us, 3)} for depth, name, us in outline],
        "bottom_up": hot,
    }
    advice = [] if unknown else rules.advise(line)
    tables = [_split_table(line), *_views(line, hot, outline)]
    headline = _headline(line, facts["kernel_count"], graphs)
    return Analysis("torch_trace", headline, facts, advice, tables, remarks, line.root)


def _kernel_facts(trace: Trace) -> dict[str, Any]:
    running = sorted((work for work in trace.work if work.kind is not Kind.COPY), key=attrgetter("start"))
    kernels = [work for work in running if work.kind is Kind.KERNEL]
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        totals[kernel.name] += kernel.end - kernel.start
    top = max(totals, key=totals.__getitem__, default=None)
    span, busy = max(k.end for k in running) - running[0].start if running else None, covered(running)
    return {
        "kernel_count": len(kernels),
        "kernel_total_us": round(sum(totals.values()), 3),
        "top_kernel": top,
        "top_kernel_us": None if top is None else round(totals[top], 3),
        "kernel_span_us": span and round(span, 3),
        "gpu_busy_us": round(busy, 3),
        "gpu_busy_share": round(busy / span, 4) if span else None,
        "trace_span_us": round(trace.end - trace.start, 3),
        "nccl_kernel_count": sum("nccl" in kernel.name for kernel in kernels),
        "graph_launch_count": sum("GraphLaunch" in call.name and call.kind is Kind.RUNTIME for call in trace.calls),
    }


def _headline(line: Timeline, kernels: int, graphs: int) -> Message:
    span = duration(line.span_us)
    if not line.work:
        return message("trace.on_cpu", span=span)
    work = message("trace.kernels_and_graphs" if graphs else "trace.kernels", kernels=kernels, graphs=graphs)
    idle = percent(line.split["idle"], line.span_us)
    return message("trace.on_gpu", span=span, work=work, device=line.device.name or "GPU", idle=idle)


def _split_table(line: Timeline) -> AnalysisTable:
    parts = [(message(f"trace.part_{part}"), us) for part, us in line.split.items()]
    parts += [
        (message("trace.idle_because", cause=message(f"trace.part_{part}")), us) for part, us in line.idle.items()
    ]
    rows = [(name, duration(us), percent(us, line.span_us)) for name, us in parts if us > line.span_us / 2000]
    return AnalysisTable(message("trace.split"), labels("part", "time", "share"), rows)


def _outline(frame: Frame, least_us: float, level: int = 0, left_us: float = 0) -> Iterator[tuple[Frame, int, float]]:
    """Yield the frames that are worth showing, costliest first, with their level and their place in a flame graph."""
    if not frame.is_wrapper:
        yield frame, level, left_us
        level += 1
    for child in frame.heaviest():
        if child.total_us >= least_us:
            yield from _outline(child, least_us, level, left_us)
        left_us += child.total_us


def _bottom_up(line: Timeline) -> list[dict[str, Any]]:
    """Return what took the most time itself, each with the places that it was called from."""
    callers: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    calls: Counter[str] = Counter()
    for frame in line.frames:
        if frame.own_us and frame.parent:
            callers[frame.name][frame.parent.place] += frame.own_us
            calls[frame.name] += frame.calls
    return [
        {
            "name": name,
            "us": round(sum(places.values()), 3),
            "calls": calls[name],
            "callers": [{"place": p, "us": round(us, 3)} for p, us in sorted(places.items(), key=lambda i: -i[1])[:3]],
        }
        for name, places in sorted(callers.items(), key=lambda item: -sum(item[1].values()))[:MAX_ROWS]
    ]


def _views(line: Timeline, hot: list[dict[str, Any]], outline: list[tuple[int, str, float]]) -> list[AnalysisTable]:
    def timed(us: float) -> list[str]:
        return [duration(us), percent(us, line.root.total_us)]

    device = "GPU" if line.work else "CPU"
    down = [[*timed(us), "· " * depth + short(frame)] for depth, frame, us in outline]
    up = [[*timed(h["us"]), short(h["name"], 48), short(h["callers"][0]["place"] or "–", 90)] for h in hot]
    return [
        AnalysisTable(message("trace.top_down", device=device), labels("time", "share", "name"), down),
        AnalysisTable(message("trace.bottom_up", device=device), labels("time", "share", "name", "caller"), up),
    ]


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


def flame_graph(root: Frame) -> bytes:
    """Return the calling context as a PNG image, with the callers on top."""
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    whole = root.total_us or 1
    shown = _outline(root, MIN_SHARE * whole)
    drawn = [(frame, level, left / whole, frame.total_us / whole) for frame, level, left in shown if level < MAX_LEVELS]
    levels = max(level for _, level, _, _ in drawn) + 1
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
        axes.legend(handles=keys, loc="lower left", ncols=len(keys), frameon=False, fontsize=8)
        return png(graph)
