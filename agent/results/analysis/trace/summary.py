"""A trace's facts, views and advice."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from agent.results.analysis.report import (
    MAX_ROWS,
    Analysis,
    AnalysisTable,
    Words,
    duration,
    labels,
    percent,
    short,
    words,
)
from agent.results.analysis.trace import rules
from agent.results.analysis.trace.context import Frame, Kind, Trace, attribute
from agent.results.analysis.trace.timeline import Timeline, covered, cpu_timeline, gpu_timeline

MAX_TREE_ROWS, MIN_TREE_SHARE = 30, 0.05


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
    remarks = [words(code) for code, is_true in applies.items() if is_true]
    hot, outline = _bottom_up(line), list(_top_down(line.root))[:MAX_TREE_ROWS]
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


def _headline(line: Timeline, kernels: int, graphs: int) -> Words:
    span = duration(line.span_us)
    if not line.work:
        return words("trace.on_cpu", span=span)
    work = words("trace.kernels_and_graphs" if graphs else "trace.kernels", kernels=kernels, graphs=graphs)
    idle = percent(line.split["idle"], line.span_us)
    return words("trace.on_gpu", span=span, work=work, device=line.device.name or "GPU", idle=idle)


def _split_table(line: Timeline) -> AnalysisTable:
    parts = [(words(f"trace.part_{part}"), us) for part, us in line.split.items()]
    parts += [(words("trace.idle_because", cause=words(f"trace.part_{part}")), us) for part, us in line.idle.items()]
    rows = [(name, duration(us), percent(us, line.span_us)) for name, us in parts if us > line.span_us / 2000]
    return AnalysisTable(words("trace.split"), labels("part", "time", "share"), rows)


def _top_down(root: Frame) -> Iterator[tuple[int, str, float]]:
    """Yield the depth, name and time of the costliest frames, as an outline."""
    pending = [(0, frame) for frame in reversed(root.heaviest())]
    while pending:
        depth, frame = pending.pop()
        if frame.total_us < MIN_TREE_SHARE * root.total_us:
            continue
        children = frame.heaviest()
        if not frame.is_wrapper:
            yield depth, frame.name, frame.total_us
            depth += 1
        pending += [(depth, child) for child in reversed(children)]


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
        AnalysisTable(words("trace.top_down", device=device), labels("time", "share", "name"), down),
        AnalysisTable(words("trace.bottom_up", device=device), labels("time", "share", "name", "caller"), up),
    ]
