"""`Lab`: what an experiment measures and reports with."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from .backend import Backend, is_out_of_memory
from .graphs import new_pool
from .measure import Measure
from .records import Recorder, cell, show
from .timing import MAX_S, Timer, interleave, log_ratio
from .units import unit_of

Work = Callable[[], object]
Clock = Literal["wall", "events"]
_BASES = ("measured", "simulated", "modelled")
_LARGE_GPU_BYTES = 40e9


class Lab:
    """The device, the clock and the record of one run. `@experiment` makes it."""

    def __init__(self, backend: Backend, recorder: Recorder, size: str, seed: int, defaults: Mapping[str, Any]) -> None:
        self.device = backend.device
        self.device_name = backend.name
        self.cuda = backend.kind == "cuda"
        self.size = size
        self.seed = seed
        self.dtype = torch.float16 if size == "full" and backend.kind != "cpu" else torch.float32
        self._backend = backend
        self._recorder = recorder
        self._defaults = defaults
        self._quick: Mapping[str, Any] = {}  # The quick values of the parameters in `defaults`.
        self._cpu_by_design = False
        self._order = random.Random(seed)
        self._point = ""
        self._keys: set[str] = set()
        self._failed_gates = 0

    @property
    def memory_bytes(self) -> int:
        return self._backend.memory_bytes

    def supports(self, precision: str) -> bool:
        """Whether the device computes natively in "fp32", "tf32", "fp16" or "bf16"."""
        return self._backend.supports(precision)

    def _grows(self, parameter: str) -> bool:
        large = self.cuda and self.size == "full" and self.memory_bytes >= _LARGE_GPU_BYTES
        return large and parameter in self._defaults

    def extra_points(self, parameter: str) -> tuple[int, ...]:
        """Two more doublings of a default sweep, at full size on a GPU of 40 GB or more; else none."""
        if not self._grows(parameter):
            return ()
        last = self._defaults[parameter][-1]
        return 2 * last, 4 * last

    def time(
        self,
        work: Work,
        *,
        clock: Clock = "wall",
        cold: bool = False,
        graph: bool = False,
        seconds: float | None = None,
        burst: bool = False,
    ) -> Measure:
        """Seconds per call of `work`, sampled until the spread is stable, or for `seconds`.

        On CUDA, `graph` times replays of the work, which leaves out Python and the launches. `burst` rests the GPU
        before each of a few short samples, so that it stays under its power cap.
        """
        if burst and seconds is not None:
            raise ValueError("burst=True rests the GPU and seconds= keeps it busy. Choose one.")
        timer = Timer(self._backend, work, clock, cold, self._graph_pool(graph))
        if seconds is not None:
            timer.sample_for(seconds)
        elif burst and self.cuda:
            timer.sample_after_rests()
        else:
            timer.sample_until_stable()
        if timer.stopped == "timeout":
            where = self._point or _name(work)
            self.warn(
                en=f"The timing of {where} had not settled after {MAX_S:.0f} s.",
                zh=f"{where} 的计时在 {MAX_S:.0f} 秒后仍未稳定。",
            )
        return self._keep(timer)

    def race(
        self, *rivals: Work, clock: Clock = "wall", cold: bool = False, graph: bool = False
    ) -> tuple[Measure, ...]:
        """Seconds per call of each rival, interleaved so that their ratios are fair."""
        warm_order, pool = self._order.sample(range(len(rivals)), len(rivals)), self._graph_pool(graph)
        warmed = {index: Timer(self._backend, rivals[index], clock, cold, pool) for index in warm_order}
        timers = [warmed[index] for index in range(len(rivals))]
        interleave(timers, self._order)
        d = [log_ratio(timer.samples, timers[0].samples) for timer in timers[1:]]
        self._recorder.write("race", point=self._point, names=[_name(rival) for rival in rivals], d=d)
        return tuple(self._keep(timer) for timer in timers)

    def _graph_pool(self, wanted: bool) -> Any:
        return new_pool() if wanted and self.cuda else None

    def _keep(self, timer: Timer) -> Measure:
        self._recorder.write("timing", point=self._point, name=_name(timer.work), **timer.record())
        return timer.measure()

    @contextlib.contextmanager
    def point(self, name: str) -> Iterator[None]:
        """One point of a sweep. If it runs out of memory, it alone is skipped."""
        outer, self._point, exhausted = self._point, name, False
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            exhausted = True
        finally:
            self._point = outer
        if exhausted:
            self.skip(name, "out of memory", zh="内存不足")
            self._backend.release()

    def finding(
        self,
        key: str,
        value: Measure | float,
        *,
        en: str | None = None,
        zh: str | None = None,
        basis: Literal["measured", "simulated", "modelled"] = "measured",
        unit: str | None = None,
        better: Literal["higher", "lower", "auto"] | None = "auto",
        timings: Iterable[Measure] = (),
    ) -> None:
        """Record a headline figure. The key's ending gives `unit` and `better` unless they are set.

        The figure is marked host-bound if it was computed from such a timing, or chosen by one among `timings`.
        """
        if basis not in _BASES:
            raise ValueError(f"basis must be one of {', '.join(_BASES)}, not {basis!r}.")
        if better not in ("higher", "lower", "auto", None):
            raise ValueError(f'better must be "higher", "lower" or None, not {better!r}.')
        if key in self._keys:
            raise ValueError(f"Finding {key} was already recorded. The points of a sweep belong in lab.row.")
        stored = cell(key, value, unit, timings)
        if stored["value"] is None:
            return self.skip(key, "the value is not a finite number", zh="数值不是有限数")
        if type(stored["value"]) not in (int, float):
            raise TypeError(f"Finding {key} must be a number, not {value!r}.")
        self._keys.add(key)
        direction = unit_of(key, stored["unit"] == "s")[1] if better == "auto" else better
        self._recorder.write("finding", key=key, basis=basis, better=direction, en=en, zh=zh, **stored)
        print(f"{key} = {show(stored)} ({basis})")

    def row(self, table: str, /, **cells: Any) -> None:
        """Add a row to a table, which its first row creates."""
        stored = {key: cell(key, value) for key, value in cells.items()}
        self._recorder.write("row", table=table, cells=stored)
        print(f"{table}:", "  ".join(f"{key}={show(value)}" for key, value in stored.items()))

    def table(self, table: str, *, en: str, zh: str | None = None) -> None:
        """Give a table its title."""
        self._recorder.write("table", table=table, en=en, zh=zh)

    def plot(
        self,
        table: str,
        *,
        x: str,
        y: str | Sequence[str],
        by: str | None = None,
        log: Literal["", "x", "y", "xy"] = "",
    ) -> None:
        """Plot a table's columns in the note: a line for each `y`, and for each value of `by`."""
        self._recorder.write("plot", table=table, x=x, y=[y] if isinstance(y, str) else [*y], by=by, log=log)

    def gate(self, name: str, passed: object, detail: str = "") -> bool:
        """Record a check of correctness. One that fails makes the run invalid."""
        self._recorder.write("gate", name=name, passed=bool(passed), detail=detail)
        if not passed:
            self._failed_gates += 1
            print(f"GATE FAILED: {name} {detail}".rstrip())
        return bool(passed)

    def gate_close(self, name: str, got: Any, expected: Any, tolerance: float | None = None) -> bool:
        """Gate on relative L2 error: by default 1e-4, or 2e-2 if either side is 16-bit. NaN fails."""
        got, expected = torch.as_tensor(got), torch.as_tensor(expected)
        if got.shape != expected.shape or not got.numel():
            return self.gate(name, False, f"shape {tuple(got.shape)}, expected {tuple(expected.shape)}")
        if tolerance is None:
            tolerance = 2e-2 if {got.dtype, expected.dtype} & {torch.float16, torch.bfloat16} else 1e-4
        # MPS has no float64, so the comparison is made on the CPU.
        wide = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
        got, expected = got.detach().cpu().to(wide), expected.detach().cpu().to(wide)
        error = ((got - expected).norm() / expected.norm().clamp_min(1e-300)).item()
        return self.gate(name, error <= tolerance, f"relative error {error:.2g}, limit {tolerance:g}")

    def skip(self, name: str, reason: str, *, zh: str | None = None) -> None:
        """Say that a part was not run, and why."""
        self._recorder.write("skip", name=name, reason=reason, zh=zh)
        print(f"skipped {name}: {reason}")

    def conclude(self, *, en: str, zh: str | None = None) -> None:
        """Add a sentence, computed from the data, to the answer that opens the note."""
        self._recorder.write("conclusion", en=en, zh=zh)

    def explain(self, *, en: str, zh: str | None = None) -> None:
        """Add a paragraph on how to read the result. It states the method, never an outcome."""
        self._recorder.write("explanation", en=en, zh=zh)

    def warn(self, *, en: str, zh: str | None = None) -> None:
        """Put a caution about this run's figures at the top of the note."""
        self._recorder.write("warning", en=en, zh=zh)
        print(f"warning: {en}")


def _name(work: Work) -> str:
    inner = getattr(work, "func", work)
    return str(getattr(inner, "__name__", type(inner).__name__))
