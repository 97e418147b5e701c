"""Chooses which part of an unchanged script is recorded.

Whether a script trains is not known ahead. So a timed window opens at its first tensor, and again ever more rarely,
each replacing the last, so that the one left is past the start-up. Once an optimizer has warmed up, one window of
whole steps replaces them all.

A DataLoader's workers fill its queue during the start-up and while the profiler starts, and then deliver in bursts. So
with workers, a last window follows once that queue has had time to drain, and holds whole rounds of them.

torch is not imported until the script imports it, since the script may first set its environment.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

WARM_UP_STEPS = 2
DRAIN_ROUNDS = 4  # By default each worker keeps two batches ready, and makes more while those are used.
_TICK_S = 0.05
# Only the thread that started a profiler can stop it, and a signal is the way into that thread. This one is
# ignored by default, so it does no harm to a script that resets its handlers.
_SIGNAL = signal.SIGURG


class Recorder(Protocol):
    def start(self) -> None: ...
    def can_stop(self) -> bool: ...
    def stop(self) -> None: ...
    def save(self, path: str) -> None: ...


def _inside(frame: FrameType | None, name: str) -> bool:
    while frame and frame.f_code.co_name != name:
        frame = frame.f_back
    return frame is not None


def _importing(frame: FrameType | None) -> bool:
    return _inside(frame, "_find_and_load")


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"[profile] {text}", file=sys.stderr, flush=True)


def output_path(folder: str, name: str) -> str:
    rank = os.environ.get("RANK", "")
    return os.path.join(folder, f"{name}-rank{rank}.json" if rank.isdigit() else f"{name}.json")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `wrapper` stand for a function. It gets that function as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


def after_import(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _AfterImport(module, callback))


class _AfterImport:
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._module:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def then_call_back(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            spec.loader.exec_module = then_call_back
        return spec


class Window:
    def __init__(self, mode: str, folder: str, steps: int, seconds: float) -> None:
        self._mode, self._steps, self._seconds = mode, steps, seconds
        self._path = output_path(folder, "trace" if mode == "torch" else "values")
        self._owner = os.getpid(), _thread.get_ident()
        self._recorder: Recorder | None = None
        self._began = self._opened = 0.0
        self._due = float("inf")  # When the open window must close, or the next one open.
        self._counts: dict[int, int] = {}
        self._followed: int | None = None  # The optimizer whose steps the open window counts.
        self._warm_up, self._workers = WARM_UP_STEPS, 0
        self._saved = ""
        self._done = self._busy = False
        self._nap = _thread.allocate_lock()
        self._nap.acquire()

    def arm(self) -> None:
        after_import("torch", self._attach)

    def _attach(self) -> None:
        if self._owner != (os.getpid(), _thread.get_ident()):
            return
        from torch.autograd.profiler import profile
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(lambda optimizer, *_: self._safely(self._on_step, id(optimizer)))
        signal.signal(_SIGNAL, lambda _, frame: self._safely(self._on_tick, frame))
        signal.siginterrupt(_SIGNAL, False)
        os.register_at_fork(after_in_child=self._leave_child_alone)
        prepare: Any = profile._prepare_trace

        def give_way(profiler: Any) -> None:
            # Two profilers cannot run at once, and the script's own comes first.
            self._safely(self._close, not self._saved or self._followed is not None)
            prepare(profiler)

        profile._prepare_trace = give_way  # type: ignore[method-assign]
        self._began = time.monotonic()
        self._due = self._began + 10 * self._seconds  # Watching for the first tensor slows Python, so not for ever.
        _thread.start_new_thread(self._tick, ())
        sys.setprofile(self._await_tensor)

    def _await_tensor(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__module__", None) == "torch" and not _importing(frame):
            sys.setprofile(None)
            self._due = 0
            if self._mode == "values":
                self._safely(self._on_tick, frame)
            else:  # Started in here, torch's tracer would miss these frames' returns, and nest all later calls wrongly.
                self._nap.release()

    def _tick(self) -> None:
        while not self._done:
            self._nap.acquire(timeout=_TICK_S)
            if time.monotonic() >= self._due and not self._busy:
                signal.pthread_kill(self._owner[1], _SIGNAL)

    def _safely(self, action: Callable[..., None], *arguments: Any) -> None:
        """A fault in profiling must not become the script's."""
        if self._done or self._busy or self._owner != (os.getpid(), _thread.get_ident()):
            return
        self._busy = True
        try:
            action(*arguments)
        except Exception as error:
            self._done = True
            say(f"Profiling failed, and the script goes on without it: {error!r}")
        finally:
            self._busy = False

    def _may_switch(self) -> bool:
        """Not in a backward pass, which restores the thread's state as it ends, nor while a graph is captured."""
        import torch

        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing or torch._C._current_graph_task_id() != -1:
            return False
        return self._recorder.can_stop() if self._recorder else not torch._C._autograd._profiler_enabled()

    def _on_tick(self, frame: FrameType | None) -> None:
        if time.monotonic() < self._due or _inside(frame, "_await_tensor") or not self._may_switch():
            return
        if self._recorder and self._followed is None and _importing(frame):
            self._close(not self._saved)
            self._due = 0  # That was still the start-up, so try again as soon as the import has ended.
        elif self._recorder:
            self._close(True)
        elif not _importing(frame):
            self._open(self._seconds)

    def _on_step(self, optimizer: int) -> None:
        count = self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if not self._may_switch():
            return
        if self._followed is None and self._recorder:
            self._close(not self._saved)
        elif self._followed is None and count >= self._warm_up:
            self._followed, self._counts[optimizer] = optimizer, 0
            self._open(5 * self._seconds)
        elif self._followed == optimizer and self._is_enough(count):
            self._close_steps()

    def _is_enough(self, steps: int) -> bool:
        late = steps > 2 and time.monotonic() - self._opened > self._seconds
        return (steps >= self._steps or late) and steps % (self._workers or 1) == 0

    def _close_steps(self) -> None:
        from multiprocessing import active_children

        workers = len(active_children()) if self._mode == "torch" and not self._workers else 0
        self._close(True, last=not workers)
        if workers:
            self._workers, self._warm_up = workers, DRAIN_ROUNDS * workers
            self._counts, self._followed, self._due = {}, None, float("inf")

    def _open(self, seconds: float) -> None:
        if sys.getprofile() == self._await_tensor:
            sys.setprofile(None)
        if self._mode == "torch":
            from .capture_trace import TraceRecorder as Chosen
        else:
            from .values import ValueRecorder as Chosen  # type: ignore[assignment]
        recorder = Chosen()
        recorder.start()
        self._recorder, self._opened = recorder, time.monotonic()
        self._due = self._opened + seconds

    def _close(self, keep: bool, last: bool = True) -> None:
        recorder, self._recorder, now = self._recorder, None, time.monotonic()
        if recorder is None:
            return
        recorder.stop()
        if keep:
            recorder.save(f"{self._path}.part")
            os.replace(f"{self._path}.part", self._path)
            self._saved = (
                f"{now - self._opened:.2f} s, from {self._opened - self._began:.1f} s after torch was imported"
            )
            if self._followed is not None:
                self._saved += f" (optimizer steps: {self._counts[self._followed]})"
        self._done = last and self._followed is not None
        self._due = self._began + max(4 * (time.monotonic() - self._began), 5 * self._seconds)

    def _leave_child_alone(self) -> None:
        """A DataLoader's worker would inherit the profiler, and record for ever into memory that nobody reads."""
        if self._recorder or sys.getprofile() == self._await_tensor:
            import torch

            sys.setprofile(None)
            torch._C._autograd._enable_record_function(False)

    def finish(self) -> None:
        if os.getpid() != self._owner[0]:
            return
        if sys.getprofile() == self._await_tensor:
            sys.setprofile(None)
        # A window that the script's end cut short is kept only if it has the first whole steps, or there is no other.
        whole = self._followed is not None and self._counts[self._followed] > 0 and not self._workers
        self._safely(self._close, whole or not self._saved)
        self._done = True
        if self._saved:
            say(f"Recorded {self._saved}: {self._path}")
        else:
            say("Nothing was recorded: the script's main thread did no work with torch, or ended at once.")
