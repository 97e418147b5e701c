"""Reads torch.profiler's Chrome trace a piece at a time, so that its text is never in memory at once."""

import io
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from agent.results.analysis.report import Limits, Unreadable, cut_off
from agent.results.analysis.trace.context import HostCall, Kind, Trace, TraceDevice, Work

PIECE_BYTES = 2**20
MAX_PIECE_BYTES = 64 * 2**20
COUNTED_FROM_BYTES = 32 * 2**20
_MAX_US = 1e19
_OPENING = re.compile(
    rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*(\]\s*\Z|\{[^{}]{0,10000}(\{[^{}]*\}[^{}]{0,999})?"ph"\s*:))'
)
_BETWEEN = re.compile(rb"\}\s*,\s*(?=\{)")
# The capitalised categories are those of torch 1.
_KINDS = {
    **dict.fromkeys(("cpu_op", "Operator", ""), Kind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), Kind.RUNTIME),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), Kind.COPY),
    **dict.fromkeys(("kernel", "Kernel"), Kind.KERNEL),
    "python_function": Kind.PYTHON,
    "user_annotation": Kind.ANNOTATION,
}
T = TypeVar("T")


class _Arguments(Struct, gc=False):
    correlation: int | str | None = None
    device: int | str | None = None
    sequence: int | None = field(name="Sequence number", default=None)
    forward_thread: int | None = field(name="Fwd thread id", default=None)
    blocks_per_sm: float | None = field(name="blocks per SM", default=None)


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: _Arguments | None = None


class _Document(Struct, rename="camel"):
    trace_events: list[_Event]
    device_properties: list[TraceDevice] | None = None


def is_trace(head: bytes) -> bool:
    return head.lstrip().startswith((b"{", b"[")) and _OPENING.search(head) is not None


def read_trace(head: bytes, stream: io.BufferedIOBase, limits: Limits) -> Trace:
    trace, absent, origin = Trace(), _Arguments(), None
    threads: dict[tuple[Hashable, Hashable], tuple[Hashable, Hashable]] = {}
    on_device = (Kind.KERNEL, Kind.COPY)
    recordings: list[float] = []
    of_torch = b'"schemaVersion"' in head
    for piece in _pieces(head, stream, trace, limits):
        for event in piece:
            if event.ph != "X" or (ts := event.ts) is None or event.dur is None:
                continue
            if event.cat == "Trace":
                recordings.append(ts + event.dur)
                continue
            if not (-_MAX_US < ts < _MAX_US and event.dur < _MAX_US):
                raise cut_off("an event has an impossible time")
            # Times since 1970 leave a float no room for nanoseconds.
            origin = ts if origin is None else origin
            start = ts - origin
            end = start + event.dur if event.dur > 0 else start
            if start < trace.start:
                trace.start = start
            if end > trace.end:
                trace.end = end
            if (kind := _KINDS.get(event.cat or "")) is None:
                continue
            of_torch = of_torch or bool(event.cat) or event.pid == "CPU functions" or "aten::" in event.name
            name, args = sys.intern(event.name), event.args or absent
            if kind in on_device:
                device = event.pid if args.device is None else args.device
                trace.work.append(Work(name, kind, start, end, device, args.correlation, args.blocks_per_sm))
            else:
                key = event.pid, event.tid
                thread = threads.get(key) or threads.setdefault(key, (event.pid, str(event.tid)))
                backward = bool(args.forward_thread)
                trace.calls.append(HostCall(name, kind, start, end, thread, args.correlation, args.sequence, backward))
        limits.check(events=len(trace.calls) + len(trace.work))
    if origin is None:
        raise Unreadable("empty", "is a trace with no timed events", "Profile a window in which torch does some work.")
    if not of_torch:
        raise Unreadable("foreign", "is a Chrome trace, but not torch.profiler's", "Open it in ui.perfetto.dev.")
    # An annotation that was open when recording stopped lasts until the profiler has packed up.
    stopped = max(recordings, default=float("inf")) - origin
    for call in trace.calls:
        if call.end > stopped > call.start and call.kind is Kind.ANNOTATION:
            call.end = stopped
    return trace


def _pieces(head: bytes, stream: io.BufferedIOBase, trace: Trace, limits: Limits) -> Iterator[list[_Event]]:
    """Yield the events in batches. The devices, which may come before them or after, go into `trace`."""
    opening = _OPENING.search(head)
    assert opening
    before, pending, total = head[: opening.end()], head[opening.end() :], 0
    wanted = PIECE_BYTES
    limits.check(size=len(head))
    while more := stream.read(wanted):
        if total < COUNTED_FROM_BYTES <= total + len(more):
            _count_the_rest(stream, limits, len(trace.calls) + len(trace.work))
        total += len(more)
        limits.check(size=len(head) + total)
        events, pending = _whole_events(pending)
        yield events
        wanted = max(PIECE_BYTES, len(pending))  # Doubling, so that damage is not scanned again and again.
        pending += more
        if len(pending) > MAX_PIECE_BYTES:
            raise cut_off(f"{MAX_PIECE_BYTES >> 20} MiB of it hold no valid event")
    try:
        if before.lstrip().startswith(b"["):
            yield _decode(before + pending, list[_Event])
            return
        document = _decode(before + pending, _Document)
    except msgspec.DecodeError as error:
        reason = str(error).partition(" (byte")[0].partition(" - at")[0]
        raise cut_off("its JSON stops in the middle" if "truncated" in reason else reason) from error
    trace.devices = document.device_properties or []
    yield document.trace_events


def _count_the_rest(stream: io.BufferedIOBase, limits: Limits, events: int) -> None:
    """Check the limits early by counting the remaining events, which is far quicker than parsing them."""
    at = stream.tell()
    while more := stream.read(PIECE_BYTES):
        events += more.count(b'"X"')
        limits.check(stream.tell(), events)
    stream.seek(at)


def _whole_events(text: bytes) -> tuple[list[_Event], bytes]:
    """Return the complete events and the remaining text. A split inside a string or a list fails to parse."""
    cuts = list(_BETWEEN.finditer(text, max(0, len(text) - 2**14))) or list(_BETWEEN.finditer(text))
    for cut in cuts[:-9:-1]:
        with suppress(msgspec.DecodeError):
            return _decode(b"[%b]" % text[: cut.start() + 1], list[_Event]), text[cut.end() :]
    return [], text


def _decode(text: bytes, shape: type[T]) -> T:
    options: dict[str, Any] = {"type": shape, "strict": False}
    try:
        try:
            decoded: T = msgspec.json.decode(text, **options)
        except (msgspec.DecodeError, UnicodeDecodeError):
            decoded = msgspec.json.decode(_repaired(text), **options)
    except RecursionError:
        raise cut_off("its JSON is nested too deeply") from None
    return decoded


def _repaired(text: bytes) -> bytes:
    """Make valid JSON of names and floats that some releases of torch print unescaped."""
    text = text.decode(errors="replace").encode().translate(bytes.maketrans(bytes(range(32)), b" " * 32))
    text = re.sub(rb'\\(["\\/]|u[0-9a-fA-F]{4})|\\', lambda escape: escape[0] if escape[1] else b"/", text)
    return re.sub(rb'": ?-?(inf|nan|Infinity|NaN)\b', b'": null', text)
