"""A part of `guard`. It notes work that is still going on another thread or CUDA stream when a clock is read."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from itertools import islice
from typing import Any

LATE_MS = 0.1  # Two events that are recorded together differ by microseconds.


class Leftovers:
    def __init__(self, guard: Any) -> None:
        self._guard = guard
        self._threads: list[threading.Thread] = []
        self._futures: list[weakref.ref[Future[Any]]] = []
        self._cuda: Any = None
        self._streams: deque[Any] = deque(maxlen=8)
        self._probes: deque[tuple[Any, list[Any]]] = deque(maxlen=64)

    def start(self) -> None:
        """Only what editable code starts counts. A library's own threads, such as a DataLoader's, do not."""
        self._after(threading.Thread, "start", 1, self._threads.append)
        self._after(Future, "__init__", 4, lambda future: self._futures.append(weakref.ref(future)))

    def _after(self, kind: type, method: str, depth: int, keep: Any) -> None:
        real, guard = getattr(kind, method), self._guard

        @functools.wraps(real)
        def watched(it: object) -> None:
            real(it)
            if "edited" in map(guard.owner, islice(guard.stack(sys._getframe(1)), depth)):
                keep(it)

        setattr(kind, method, watched)

    def on_clock(self) -> None:
        if self._threads or self._futures:
            self._check_threads()
        if self._cuda is None and hasattr(sys.modules.get("torch.cuda"), "set_stream"):
            self._watch_streams(sys.modules["torch.cuda"])
        if self._streams and not self._cuda.is_current_stream_capturing():
            self._probe_streams()

    def _check_threads(self) -> None:
        self._threads[:] = [thread for thread in self._threads if thread.is_alive()]
        self._futures[:] = [known for known in self._futures if (future := known()) and not future.done()]
        frames = sys._current_frames()
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        if self._futures or any(_is_busy(thread, frames.get(thread.ident or 0)) for thread in others):
            self._guard.note("thread")

    def _watch_streams(self, cuda: Any) -> None:
        self._cuda, self._record, set_stream = cuda, cuda.Event.record, cuda.set_stream

        @functools.wraps(set_stream)
        def watched_set_stream(stream: Any) -> None:
            set_stream(stream)
            if stream is not None and stream not in list(self._streams):
                self._streams.append(stream)

        @functools.wraps(self._record)
        def watched_record(*arguments: Any, **options: Any) -> None:
            self._guard.on_clock(sys._getframe(1))  # An event is a clock too.
            self._record(*arguments, **options)

        cuda.set_stream, cuda.Event.record = watched_set_stream, watched_record

    def _probe_streams(self) -> None:
        """Mark the present end of each stream, without waiting. Work that was joined ends before the current one's."""
        current, events = self._cuda.current_stream(), []
        for stream in [*(one for one in self._streams if one != current and one.device == current.device), current]:
            events.append(self._cuda.Event(enable_timing=True))
            self._record(events[-1], stream)
        self._probes.append((events.pop(), events))

    def finish(self) -> None:
        with contextlib.suppress(RuntimeError):  # The script's own CUDA error has been reported already.
            for own, others in self._probes:
                for event in (own, *others):
                    event.synchronize()
                if any(own.elapsed_time(other) > LATE_MS for other in others):
                    self._guard.note("stream")


def _is_busy(thread: threading.Thread, frame: Any) -> bool:
    """A worker that waits for its next job is not. A timer waits in order to work later."""
    is_waiting = frame is None or (frame.f_code.co_name == "wait" and frame.f_globals.get("__name__") == "threading")
    return isinstance(thread, threading.Timer) or not is_waiting
