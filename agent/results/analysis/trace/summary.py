"""A trace's facts, views and advice."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from agent.results.analysis.report import MAX_ROWS, SHARE, TIME, Analysis, Table, Words, duration, percent, short
from agent.results.analysis.trace import rules
from agent.results.analysis.trace.context import Frame, attribute
from agent.results.analysis.trace.events import Kind, Trace
from agent.results.analysis.trace.timeline import Timeline, covered, cpu_timeline, gpu_timeline

MAX_TREE_ROWS, MIN_TREE_SHARE = 30, 0.05
_PARTS = {
    "compute": Words("compute", "计算"),
    "communication": Words("communication, not overlapped", "通信（未重叠）"),
    "copies": Words("copies, not overlapped", "拷贝（未重叠）"),
    "idle": Words("idle", "空闲"),
    "input": Words("loading data", "加载数据"),
    "launching": Words("launching operators", "启动算子"),
    "operators": Words("operators", "算子"),
    "host_code": Words("other code on the host", "主机上的其他代码"),
    "synchronisation": Words("blocking calls", "阻塞调用"),
    "allocation": Words("allocating memory", "分配内存"),
    "compiling": Words("compiling", "编译"),
    "profiler": Words("the profiler itself", "性能分析器自身"),
    "between_kernels": Words("between queued kernels", "已排队内核之间的间隙"),
    "other": Words("other streams, or unknown", "等待其他流或原因不明"),
}
_NO_KERNELS = Words(
    "The program used a GPU, but no kernels were recorded, so how busy it was is unknown. Profile with "
    "ProfilerActivity.CUDA, and with no other profiler attached.",
    "程序使用了 GPU，但没有记录到内核，因此无法得知 GPU 的忙闲。"
    "请启用 ProfilerActivity.CUDA，且不要同时使用其他分析器。",
)
NO_STACKS = Words(
    "The trace has no Python frames, so places are operators and annotations. torch records frames with "
    "with_stack=True, in builds that have Kineto.",
    "跟踪中没有 Python 调用栈，因此位置只能给到算子和标注。带 Kineto 的 torch 在 with_stack=True 时才记录调用栈。",
)
_UNEXPLAINED = Words(
    "For much of the idle time the host was waiting or had already queued work. The GPU may have been serving "
    "another process, or running kernels that were not recorded, as those of a graph sometimes are not.",
    "在很大一部分空闲时间里，主机正在等待或早已提交了工作。"
    "GPU 可能在服务其他进程，或在运行未被记录的内核（图中的内核有时如此）。",
)
_WHOLE_GRAPHS = Words(
    "CUDA graphs were recorded whole. Each counts as compute from start to end, and its kernels are neither counted "
    "nor judged. To see them, record with `nsys profile --cuda-graph-trace=node`.",
    "CUDA Graph 是整体记录的：每次运行从头到尾都算作计算，其中的内核不计数，也不参与判断。"
    "要查看这些内核，请用 `nsys profile --cuda-graph-trace=node` 记录。",
)
_SEVERAL = Words("The views and the advice are of the busiest GPU.", "各视图和建议针对最繁忙的那块 GPU。")


def analyze_trace(trace: Trace) -> Analysis:
    facts = _kernel_facts(trace)
    context = attribute(trace)
    graphs = sum(work.kind is Kind.GRAPH for work in trace.work)
    on_gpu = facts["kernel_count"] + graphs > 0
    line = gpu_timeline(trace, context) if on_gpu else cpu_timeline(trace, context)
    unknown = not on_gpu and (
        bool(trace.work) or any("Launch" in f.name for f in line.frames if f.kind is Kind.RUNTIME)
    )
    remarks = [_NO_KERNELS] * unknown + [_SEVERAL] * (len({work.device for work in trace.work}) > 1)
    remarks += [_WHOLE_GRAPHS] if graphs else []
    remarks += [] if any(frame.kind is Kind.PYTHON for frame in line.frames) else [NO_STACKS]
    if line.idle.get("other", 0) + line.idle.get("synchronisation", 0) > rules.STARVED * line.span_us:
        remarks.append(_UNEXPLAINED)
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
        return Words(f"A trace of {span} on the CPU.", f"CPU 上 {span} 的跟踪。")
    device, count = line.device.name or "GPU", f"{kernels:,}"
    idle = percent(line.split["idle"], line.span_us)
    more, more_zh = (f" and {graphs:,} CUDA graph runs", f"和 {graphs:,} 次 CUDA Graph 运行") if graphs else ("", "")
    en = f"A trace of {span} with {count} kernels{more}. The {device} was idle for {idle} of it."
    return Words(en, f"{span} 的跟踪，共 {count} 个内核{more_zh}。{device} 有 {idle} 的时间空闲。")


def _split_table(line: Timeline) -> Table:
    parts = [(_PARTS[part], us) for part, us in line.split.items()]
    parts += [(Words(f"idle: {_PARTS[c].en}", f"空闲：{_PARTS[c].zh}"), us) for c, us in line.idle.items()]
    rows: list[list[str | Words]] = [
        [name, duration(us), percent(us, line.span_us)] for name, us in parts if us > line.span_us / 2000
    ]
    return Table(Words("Where the time went", "时间去向"), [Words("part", "部分"), TIME, SHARE], rows)


def _top_down(root: Frame) -> Iterator[tuple[int, str, float]]:
    """The heavy frames as an outline."""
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
    """What took the most time itself, each with the places that it was called from."""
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


def _views(line: Timeline, hot: list[dict[str, Any]], outline: list[tuple[int, str, float]]) -> list[Table]:
    def timed(us: float) -> list[str | Words]:
        return [duration(us), percent(us, line.root.total_us)]

    en, zh = ("GPU time", "GPU 时间") if line.work else ("CPU time", "CPU 时间")
    name = Words("name", "名称")
    down = [[*timed(us), "· " * depth + short(frame)] for depth, frame, us in outline]
    up = [[*timed(h["us"]), short(h["name"], 48), short(h["callers"][0]["place"] or "–", 90)] for h in hot]
    return [
        Table(Words(f"{en}, top-down", f"{zh}（自顶向下）"), [TIME, SHARE, name], down),
        Table(
            Words(f"{en}, bottom-up", f"{zh}（自底向上）"), [TIME, SHARE, name, Words("mostly from", "主要来自")], up
        ),
    ]
