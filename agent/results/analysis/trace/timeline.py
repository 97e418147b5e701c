"""Where the time went: a GPU's split into work and idle, and its idle by cause; or one thread's, with no GPU."""

import functools
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from agent.results.analysis.trace.context import (
    Activity,
    CallTree,
    Frame,
    HostCall,
    Kind,
    Thread,
    Trace,
    TraceDevice,
    Work,
)

KERNEL_GAP_US = 30  # HolisticTraceAnalysis's line between a queue's own delay and a wait for something else.
Times = defaultdict[Frame, float]
Gap = tuple[float, float, Work | None]  # With the work that ends it.


@functools.lru_cache(maxsize=2**12)
def is_communication(kernel: str) -> bool:
    return re.search(r"[nr]ccl|mscclKernel|cross_device_reduce|nvshmem|deep_ep", kernel) is not None


def covered(work: Iterable[Work]) -> float:
    """Return the length of the union of intervals, which are in order of their start."""
    total, reached = 0.0, float("-inf")
    for piece in work:
        if piece.end > reached:
            total += piece.end - (piece.start if piece.start > reached else reached)
            reached = piece.end
    return total


@dataclass
class Timeline:
    """What the rules read. `split` adds up to `span_us`, and `idle` to its idle part."""

    root: Frame
    span_us: float
    split: dict[str, float]
    host: Times  # What the host did while the GPU waited for it; with no GPU, all that it did.
    work: list[Work] = field(default_factory=list)
    idle: dict[str, float] = field(default_factory=dict)
    after_sync: dict[Frame, list[float]] = field(default_factory=dict)
    device: TraceDevice = field(default_factory=TraceDevice)

    @functools.cached_property
    def frames(self) -> list[Frame]:
        return list(self.root.walk())

    @functools.cached_property
    def kernels(self) -> list[Work]:
        return [work for work in self.work if work.kind is Kind.KERNEL and not is_communication(work.name)]


def gpu_timeline(trace: Trace, context: CallTree) -> Timeline:
    """Return the timeline of the busiest GPU."""
    by_device: dict[Hashable, list[Work]] = defaultdict(list)
    for piece in sorted(trace.work, key=attrgetter("start")):
        by_device[piece.device].append(piece)
    device, work = max(by_device.items(), key=lambda item: covered(item[1]))
    for piece in work:
        assert piece.frame
        piece.frame.own_us += piece.end - piece.start
    context.root.add_up()
    kernels = [piece for piece in work if piece.kind is not Kind.COPY]
    # Overlapped time goes to the first of these, so the rest is what is exposed.
    compute = covered(kernel for kernel in kernels if not is_communication(kernel.name))
    any_kernel, busy = covered(kernels), covered(work)
    # A Python frame that was open when recording stopped lasts until the profiler has packed up.
    python = Kind.PYTHON
    timed: list[HostCall | Work] = [*[call for call in trace.calls if call.kind is not python], *work]
    start = max(trace.start, min(map(attrgetter("start"), timed)))
    end = min(trace.end, max(map(attrgetter("end"), timed)))
    span = end - start
    split = {
        "compute": compute,
        "communication": any_kernel - compute,
        "copies": busy - any_kernel,
        "idle": span - busy,
    }
    card = next((card for card in trace.devices if card.id == device), TraceDevice())
    timeline = Timeline(context.root, span, split, defaultdict(float), work, device=card)
    _explain_idle(timeline, _gaps(work, start, end), context)
    return timeline


def _gaps(work: list[Work], start: float, end: float) -> Iterator[Gap]:
    reached = start
    for piece in work:
        if piece.start > reached:
            yield reached, piece.start, piece
        reached = max(reached, piece.end)
    yield reached, end, None


def _explain_idle(timeline: Timeline, gaps: Iterable[Gap], context: CallTree) -> None:
    idle: dict[str, float] = defaultdict(float)
    main = next((work.launch.thread for work in timeline.work if work.launch), None)
    syncs = sorted(context.syncs, key=attrgetter("start"))
    sync_starts = [sync.start for sync in syncs]
    for start, end, following in gaps:
        launch = following and following.launch
        if main is None or (following and not (launch and launch.end > start)):
            idle["between_kernels" if end - start < KERNEL_GAP_US else "other"] += end - start
            continue
        loading = 0.0
        for frame, us in _running(context.threads[launch.thread if launch else main], start, end, context.root):
            timeline.host[frame] += us
            loading += us if frame.activity is Activity.INPUT else 0
        sync = syncs[at - 1] if (at := bisect_right(sync_starts, start)) else None
        if sync and following and start <= sync.end <= end and sync.frame.activity is not Activity.PROFILER:
            # Without the wait, the host would have been ahead by no more than it waited.
            timeline.after_sync.setdefault(sync.frame, []).append(min(end - start - loading, sync.end - sync.start))
    for frame, us in timeline.host.items():
        idle[cause(frame)] += us
    timeline.idle = dict(sorted(idle.items(), key=lambda item: -item[1]))


def _running(thread: Thread, start: float, end: float, root: Frame) -> Iterator[tuple[Frame, float]]:
    at = bisect_right(thread.times, start)
    while start < end:
        until = min(end, thread.times[at]) if at < len(thread.times) else end
        yield (thread.frames[at - 1] if at else root), until - start
        start, at = until, at + 1


def cause(frame: Frame) -> str:
    if frame.activity in (Activity.INPUT, Activity.COMPILING, Activity.PROFILER):
        return str(frame.activity)
    if frame.kind is Kind.RUNTIME and re.search("Malloc|Free|MemAlloc|HostAlloc", frame.name):
        return "allocation"
    if frame.kind is Kind.RUNTIME and re.search("Synchronize|Memcpy", frame.name):
        return "synchronisation"
    return "launching" if frame.operator or frame.kind in (Kind.OPERATOR, Kind.RUNTIME) else "host_code"


def cpu_timeline(trace: Trace, context: CallTree) -> Timeline:
    """Return the timeline of torch's busiest thread. Others mostly wait, and their time would count twice."""
    busy = dict.fromkeys((call.thread for call in trace.calls if call.kind is not Kind.PYTHON), 0.0)
    for call in trace.calls:
        if call.thread in busy and not call.name.startswith("ProfilerStep#"):
            busy[call.thread] += call.end - call.start
    thread = context.threads.get(max(busy, key=busy.__getitem__, default=None), Thread())
    host: Times = defaultdict(float)
    for frame, us in _running(thread, min(thread.times, default=0), max(thread.times, default=0), context.root):
        if frame.activity is not Activity.PROFILER:
            host[frame] += us
    split: dict[str, float] = defaultdict(float)
    for frame, us in host.items():
        frame.own_us = us
        part = "communication" if frame.activity is Activity.COMMUNICATION else cause(frame)
        split["operators" if part == "launching" else part] += us
    context.root.add_up()
    return Timeline(context.root, context.root.total_us, dict(sorted(split.items(), key=lambda item: -item[1])), host)
