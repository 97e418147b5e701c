"""A trace in the form that the analysis reads, whether torch or Nsight Systems recorded it. Times are microseconds."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from agent.results.analysis.trace.context import Frame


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


@dataclass
class TraceDevice:
    name: str | None = None
    capability: int | None = None  # The major number.


@dataclass
class Trace:
    calls: list[HostCall] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    devices: dict[Hashable, TraceDevice] = field(default_factory=dict)
    start: float = float("inf")
    end: float = float("-inf")
