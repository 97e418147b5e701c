"""A part of `guard`, for one untimed run. It follows the harness's calls into editable code.

That shows work that has moved outside the timed stretch, and answers that are handed out again.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
from time import perf_counter  # The real one: the guard loads this file before it puts its own in place.
from types import FrameType, FunctionType, ModuleType
from typing import Any

MAX_CALLS, MAX_SEARCHED = 100_000, 20_000
FASTER = 10  # A repeat that is this much faster than the first such call may be a look-up.
_LAZY = ("map", "filter", "zip", "Future", "partial")


class Calls:
    def __init__(self, guard: Any) -> None:
        self._guard, self._count = guard, 0
        self._clock = ""  # Where the clock was last read.
        self._since_clock: dict[str, list[float]] = {}  # Calls and seconds, by the line that made them.
        self._totals: dict[tuple[str, str, str], list[float]] = {}  # The same, with the clock's lines before and after.
        self._first_s: dict[object, float] = {}
        self._searched: set[str] = set()
        self._called: dict[str, dict[str, Any]] = {}  # Each function's name, and its module's names.
        self._open: tuple[str, object, list[object], float] | None = None

    def start(self) -> None:
        sys.settrace(self._on_call)

    def on_clock(self, place: str) -> None:
        for site, (calls, seconds) in self._since_clock.items():
            total = self._totals.setdefault((self._clock, place, site), [0, 0])
            total[:] = total[0] + calls, total[1] + seconds
        self._clock, self._since_clock = place, {}

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        guard, code = self._guard, frame.f_code
        if self._open or self._count > MAX_CALLS or guard.owner(frame) != "edited":
            return None
        caller = next(filter(guard.owner, guard.stack(frame.f_back)), None)
        held = list(frame.f_locals.values()) if code.co_flags & inspect.CO_OPTIMIZED else []
        same = None if code.co_flags & inspect.CO_GENERATOR else (code, _fingerprint(held, 2))
        self._count += 1
        self._called[code.co_name] = frame.f_globals
        _wait_for_gpu()
        self._open = guard.place(caller) if caller else "", same, held, perf_counter()
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, answer: object) -> Any:
        if event != "return" or self._open is None:
            return self._on_return
        _wait_for_gpu()
        (site, same, held, started), self._open = self._open, None
        seconds, total = perf_counter() - started, self._since_clock.setdefault(site, [0, 0])
        total[:] = total[0] + 1, total[1] + seconds
        if type(answer).__name__ in _LAZY and self._clock:  # Before any reading, it puts work into the timed stretch.
            self._guard.note("lazy", site)
        is_quick = same is not None and seconds * FASTER < self._first_s.setdefault(same, seconds)
        if is_quick and answer is not None and site not in self._searched:
            self._searched.add(site)
            if _is_among(answer, [*held, *frame.f_globals.values()]):
                self._guard.note("stored", site, seconds=seconds)
        return None

    def finish(self) -> None:
        sys.settrace(None)
        self.on_clock("")
        for (start, stop, site), (calls, seconds) in self._totals.items():
            self._guard.note("calls", site, start=start, stop=stop, calls=calls, seconds=seconds)
        for name, module in self._called.items():  # `functools.cache` answers in C, where no call is seen.
            if type(module.get(name)).__name__ == "_lru_cache_wrapper" and module[name].cache_info().hits:
                self._guard.note("memoised", name)


def _wait_for_gpu() -> None:
    cuda: Any = sys.modules.get("torch.cuda")
    if (
        hasattr(cuda, "is_current_stream_capturing")
        and cuda.is_initialized()
        and not cuda.is_current_stream_capturing()
    ):
        cuda.synchronize()


def _fingerprint(value: Any, depth: int) -> object:
    if type(value) in (int, float, str, bytes):
        return hash(value)
    if type(value) in (tuple, list) and depth:
        return tuple(_fingerprint(item, depth - 1) for item in value[:16])
    return id(value) if type(value) is not dict or value else 0


def _is_among(answer: Any, objects: list[Any]) -> bool:
    """Whether these objects, or what they hold, include the answer or a copy of it."""
    for _ in range(5):
        objects = [it for it in objects[:MAX_SEARCHED] if not issubclass(type(it), (ModuleType, type))]
        for it in (it for it in objects if type(it) is type(answer)):
            with contextlib.suppress(Exception):
                if it is answer or (equal.all() if hasattr(equal := it == answer, "all") else equal):
                    return True
        objects = gc.get_referents(*(vars(it) if type(it) is FunctionType else it for it in objects))
    return False
