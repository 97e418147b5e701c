"""A trace's events, and their calling context: one tree from Python's functions down to kernels. Times are in µs."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from operator import attrgetter

from msgspec import Struct

NO_LINE = "(0): "
_LINE = re.compile(r"\((\d{1,9})\): ")

MAX_DEPTH = 200  # Deeper calls are counted in their ancestor.
UNATTRIBUTED = "(unattributed)"
_FUNCTION = re.compile(r"(?:.*(?:site|dist)-packages/|.*/lib/python[\d.]+/)?(.*)\(\d+\): ")
# torch cuts sys.path off a file's name, so an installed package can be told from the user's only by its name.
_LIBRARIES = {"PIL", "accelerate", "datasets", "deepspeed", "diffusers", "einops", "gpuexp", "lightning", "numpy"}
_LIBRARIES |= {"pandas", "peft", "pytorch_lightning", "scipy", "sglang", "sklearn", "timm", "torchaudio"}
_LIBRARIES |= {"torchvision", "tqdm", "transformers", "triton", "vllm", *sys.stdlib_module_names}
_CLOSURE = re.compile(r"^nn\.Module|: \w*closure\w*$")
_SYNC = re.compile(r"(cuda|hip|cu)((Stream|Device|Event|Ctx)Synchronize|Memcpy(WithStream|DtoH)?(_|$))")


class Kind(Enum):
    PYTHON = "python"
    ANNOTATION = "annotation"
    OPERATOR = "operator"
    RUNTIME = "runtime"
    KERNEL = "kernel"
    COPY = "copy"
    GRAPH = "graph"  # One run of a CUDA graph whose kernels were not recorded.


ON_GPU = (Kind.KERNEL, Kind.COPY, Kind.GRAPH)


# There are millions of these and none is in a cycle, so the garbage collector need not visit them.
class HostCall(Struct, gc=False):
    """An interval on a thread of the host."""

    name: str
    kind: Kind
    start: float
    end: float
    thread: tuple[Hashable, Hashable]  # Process and thread.
    correlation: Hashable = None
    sequence: int | None = None  # Autograd's number, shared by an operator and its backward.
    backward: bool = False


class Work(Struct, gc=False):
    """An interval on a GPU."""

    name: str
    kind: Kind
    start: float
    end: float
    device: Hashable
    correlation: Hashable = None
    blocks_per_sm: float | None = None
    launch: HostCall | None = None
    frame: "Frame | None" = None


class TraceDevice(Struct, rename="camel"):
    id: int | None = None
    name: str | None = None
    compute_major: int | None = None


@dataclass
class Trace:
    calls: list[HostCall] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    devices: list[TraceDevice] = field(default_factory=list)
    start: float = float("inf")
    end: float = float("-inf")


def fix_line_numbers(calls: list[HostCall]) -> None:
    """Rename the Python frames that were already running when recording began. `calls` are in order, callers first.

    torch names a frame by the line that it is on when first seen. For a call that is the function's first line; for
    these it is wherever they happened to be, which says nothing of where their time went.
    """
    threads: dict[Hashable, list[HostCall]] = defaultdict(list)
    python = Kind.PYTHON
    for call in calls:
        if call.kind is python:
            threads[call.thread].append(call)
    for frames in threads.values():
        # They are recorded first, each inside the one before.
        count = next((n for n in range(1, len(frames)) if frames[n].start >= frames[n - 1].end), len(frames))
        for call, names in zip(frames, _called_again(frames, count), strict=False):
            fitting = [name for name in names if _line(name) <= _line(call.name)]
            call.name = fitting[0] if len(fitting) == 1 else _function(call.name)


def _called_again(frames: list[HostCall], count: int) -> list[set[str]]:
    """Return each running frame's names in later calls from the same callers. A file may define `forward` twice."""
    path = [_function(call.name) for call in frames[:count]]
    names: list[set[str]] = [set() for _ in path]
    ends, skip_until = [call.end for call in frames[:count]], float("-inf")
    for call in frames[count:]:
        if call.start < skip_until:
            continue
        while ends and ends[-1] <= call.start:
            ends.pop()
        if len(ends) < count and _function(call.name) == path[len(ends)]:
            names[len(ends)].add(call.name)
            ends.append(call.end)
        else:
            skip_until = call.end
    return names


def _function(name: str) -> str:
    return _LINE.sub(NO_LINE, name)


def _line(name: str) -> int:
    found = _LINE.search(name)
    return int(found[1]) if found else 0


class Activity(StrEnum):
    INPUT = "input"
    OPTIMIZER = "optimizer"
    COMMUNICATION = "communication"
    COMPILING = "compiling"
    PROFILER = "profiler"


_ACTIVITIES = {
    Activity.INPUT: re.compile(
        r"enumerate\(DataLoader\)|enumerate\(DataPipe\)|.*dataloader\.py\(\d+\): __(next|iter)__"
    ),
    Activity.OPTIMIZER: re.compile(r"Optimizer\.step#"),
    Activity.COMMUNICATION: re.compile(r"(gloo|nccl|c10d):"),
    Activity.COMPILING: re.compile(r".*(\(dynamo_timed\)|convert_frame\.py\(\d+\): _compile$)"),
    Activity.PROFILER: re.compile(r".*(gpuexp/capture_\w+|torch/profiler/profiler)\.py\(\d+\): (start|stop|_close)$"),
}


@dataclass(eq=False, slots=True)
class Frame:
    """All the calls that have one name and one chain of callers."""

    name: str
    kind: Kind
    parent: "Frame | None" = None
    depth: int = 0
    source: str | None = None  # The nearest function of the user's.
    scope: str | None = None  # The nearest module, annotation or library function.
    operator: "Frame | None" = None  # The outermost one, which is the one that was called.
    activity: Activity | None = None
    backward: bool = False
    calls: int = 0
    events: int = 0  # Its calls, and those of the plumbing that is folded into it.
    own_us: float = 0  # GPU time; in a trace of the CPU, the host's time.
    total_us: float = 0
    children: dict[str, "Frame"] = field(default_factory=dict)
    _steps: dict[str, "Frame"] = field(default_factory=dict)

    @property
    def caller(self) -> str | None:
        return self.source or self.scope

    @property
    def place(self) -> str | None:
        operator = self.operator.name if self.operator else None
        if operator and self.backward:
            operator += " (backward)"
        return " → ".join(filter(None, (self.caller, operator))) or None

    @property
    def is_wrapper(self) -> bool:
        """Whether to hide it: one child has nearly all its time, and it is not a module or a call worth naming."""
        main = next((child for child in self.children.values() if child.total_us >= 0.98 * self.total_us), None)
        if main is None or self.parent is None or self.operator is self or "nn.Module" in self.name:
            return False
        if self.backward and not self.parent.backward:
            return False  # Without it, backward work would pass for its forward operator's.
        if self.kind is Kind.PYTHON and self.total_us < 0.9 * self.parent.total_us:
            return False  # It tells this branch from its siblings.
        return self.name != self.source or main.name == main.source

    def enter(self, name: str, kind: Kind) -> "Frame":
        """Return the frame of a call made from this one. torch's internal calls get none of their own."""
        if name not in self._steps:
            self._steps[name] = self._new_step(name, kind)
        return self._steps[name]

    def _new_step(self, raw_name: str, kind: Kind) -> "Frame":
        name, origin, activity = _classify(raw_name, kind)
        # An optimizer that is given a closure, as under Lightning, runs the whole model inside its step.
        is_model = self.activity is Activity.OPTIMIZER and _CLOSURE.search(name)
        activity = None if is_model else self.activity or activity
        if self.parent and self.name.startswith("<built-in") and kind is not Kind.PYTHON:
            return self.parent.enter(raw_name, kind)  # It was only the operator's binding.
        if (origin == "plumbing" and activity is self.activity) or (self.depth >= MAX_DEPTH and origin != "device"):
            return self
        if name not in self.children:
            source, scope = (name if origin == "user" else self.source), (name if origin == "scope" else self.scope)
            child = Frame(name, kind, self, self.depth + 1, source, scope, self.operator, activity)
            child.backward = self.backward or name.startswith("autograd::engine")
            if child.operator is None and name.startswith("aten::"):
                child.operator = child
            self.children[name] = child
        return self.children[name]

    def walk(self) -> Iterator["Frame"]:
        """Yield every frame, callers first."""
        pending = [self]
        while pending:
            yield (frame := pending.pop())
            pending.extend(frame.children.values())

    def add_up(self) -> None:
        for frame in reversed(list(self.walk())):
            frame.total_us = frame.own_us + sum(child.total_us for child in frame.children.values())

    def heaviest(self) -> list["Frame"]:
        return sorted((child for child in self.children.values() if child.total_us), key=lambda f: -f.total_us)


@functools.lru_cache(maxsize=2**14)
def _classify(name: str, kind: Kind) -> tuple[str, str, Activity | None]:
    """Return the name to show, whose code it is, and the activity that it starts."""
    if kind in ON_GPU:
        return name, "device", None
    name = name[:500]
    activity = next((activity for activity, mark in _ACTIVITIES.items() if mark.match(name)), None)
    if kind is not Kind.PYTHON:
        is_scope = kind is Kind.ANNOTATION or activity in (Activity.INPUT, Activity.OPTIMIZER)
        return name, "scope" if is_scope else "other", activity
    name = name.replace("\\", "/")
    if function := _FUNCTION.match(name):
        package = function[1].partition("/")[0].removesuffix(".py")
        shown = name[function.start(1) :].replace(NO_LINE, ": ")
        # A comprehension is part of its function, as it is from Python 3.12 on.
        hidden = package.startswith("<") or name.endswith(("comp>", "<genexpr>")) or "gpuexp/capture" in name
        if hidden or package in ("torch", "contextlib", "runpy"):
            return shown, "plumbing", activity
        return shown, "scope" if package in _LIBRARIES or function.start(1) or "gpuexp/" in name else "user", activity
    return re.sub(r" at 0x\w+", "", name), "scope" if name.startswith("nn.Module") else "other", activity


@dataclass
class Thread:
    """Which frame was running when: `frames[i]` from `times[i]` until the next time."""

    times: list[float] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    open: list[tuple[float, HostCall, Frame]] = field(default_factory=list)  # With its end, innermost last.

    def close_until(self, time: float, root: Frame) -> None:
        while self.open and self.open[-1][0] <= time:
            self.times.append(self.open.pop()[0])
            self.frames.append(self.open[-1][2] if self.open else root)

    def leave_opener(self, annotation: HostCall) -> None:
        """Close the `__enter__` frames of `with record_function(...)`, which begins inside them and outlasts them."""
        while self.open and self.open[-1][1].kind is Kind.PYTHON and self.open[-1][0] < annotation.end:
            self.open.pop()


@dataclass
class Sync:
    """The host waited for the GPU. `start` is its operator's, since a copy before the wait may block too."""

    start: float
    end: float
    frame: Frame


@dataclass
class CallTree:
    root: Frame
    threads: dict[Hashable, Thread]
    syncs: list[Sync]


def attribute(trace: Trace) -> CallTree:
    """Nest the host's calls, and give each piece of GPU work the frame in which it was launched."""
    root = Frame("all", Kind.ANNOTATION)
    context = CallTree(root, {}, [])
    launches: dict[Hashable, tuple[HostCall, Frame]] = {}
    forward: dict[tuple[Hashable, int], Frame] = {}
    wanted = {work.correlation for work in trace.work} - {None}
    trace.calls.sort(key=attrgetter("end"), reverse=True)
    trace.calls.sort(key=attrgetter("start"))
    fix_line_numbers(trace.calls)
    annotation, runtime = Kind.ANNOTATION, Kind.RUNTIME  # Looking a member up is slow in Python 3.11.
    for call in trace.calls:
        if call.name.startswith("ProfilerStep#"):  # It begins and ends inside other calls.
            continue
        thread = context.threads.get(call.thread) or context.threads.setdefault(call.thread, Thread())
        thread.close_until(call.start, root)
        if call.kind is annotation:
            thread.leave_opener(call)
        end, outer, parent = thread.open[-1] if thread.open else (call.end, call, root)
        if call.backward and call.sequence is not None and not (outer is not call and outer.backward):
            # Backward runs without the model's frames, so it is filed under its forward operator.
            frame = forward.get((call.thread[0], call.sequence), parent).enter(call.name, call.kind)
            frame.backward = True
        else:
            frame = parent.enter(call.name, call.kind)
            if call.sequence is not None and not call.backward:
                forward[call.thread[0], call.sequence] = frame  # The last to see a number is the one that took it.
        frame.calls += frame is not parent
        frame.events += 1
        if call.kind is runtime:
            if call.correlation in wanted:
                launches[call.correlation] = call, parent
            if _SYNC.match(call.name):
                context.syncs.append(Sync(outer.start if outer.kind is Kind.OPERATOR else call.start, call.end, parent))
        thread.open.append((end if end < call.end else call.end, call, frame))
        thread.times.append(call.start)
        thread.frames.append(frame)
    for thread in context.threads.values():
        thread.close_until(float("inf"), root)
    for work in trace.work:
        work.launch, parent = launches.get(work.correlation) or (None, root.enter(UNATTRIBUTED, Kind.OPERATOR))
        work.frame = parent.enter(work.name, work.kind)
        work.frame.calls += 1
    return context
