"""For each slow script: is the fixed form's gain within the advice's bound, and what does each profile cost?

    python benchmarks/profile_gains.py [SCRIPT...]

On a shared machine the same step can take half as long again from one second to the next. So the bound and the gain
come from neighbouring steps of one process, on the trace's clock, and are compared round by round.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from math import comb
from pathlib import Path
from statistics import median
from typing import Any

import torch

from agent.results.analysis import analyze
from gpuexp.capture_trace import TraceRecorder
from gpuexp.capture_window import Recorder
from gpuexp.values import ValueRecorder

SCRIPTS = Path(__file__).resolve().parents[1] / "tests/data/slow_scripts"
ROUNDS = 21
Step = Callable[[bool], float]


def _load(script: Path) -> Step:
    """Return a function that times one step of the script, with or without its fix."""
    training: Any = __import__("training")
    losses: list[Callable[[], torch.Tensor]] = []
    training.train, training.STEPS = losses.append, 10 * ROUNDS
    names: dict[str, Any] = {}
    exec(compile(script.read_text(), script, "exec"), names)
    optimizer = torch.optim.SGD(training.model.parameters(), lr=0.0)

    def step(fixed: bool) -> float:
        names["MENDED"], started = fixed, time.perf_counter()
        training.step(optimizer, losses[0])
        return time.perf_counter() - started

    return step


def _two_steps(step: Step, recorder: Recorder) -> float:
    recorder.start()
    seconds = step(False) + step(False)
    recorder.stop()
    return seconds


def _round(step: Step, trace: str) -> tuple[str, list[float]]:
    slow, fixed, recorder = step(False), step(True), TraceRecorder()
    traced = _two_steps(step, recorder)
    fixed += step(True)
    slow += step(False)
    watched = _two_steps(step, ValueRecorder())
    recorder.save(trace)
    tip = analyze(Path(trace)).advice[0]
    bound, gain = tip.max_speedup or float("inf"), slow / fixed
    return tip.rule, [bound, gain, gain / bound, traced / slow, watched / slow]


def _median(values: tuple[float, ...]) -> str:
    """Format the median with its 95% interval, from the order of the values."""
    count, ordered = len(values), sorted(values)
    edge = max(k for k in range(count) if sum(comb(count, n) for n in range(k + 1)) <= 0.025 * 2**count)
    return f"{median(values):.2f} ({ordered[edge]:.2f}–{ordered[-1 - edge]:.2f})"


def main(*names: str) -> None:
    torch.set_num_threads(1)
    sys.path.insert(0, str(SCRIPTS))
    print("script, first advice, bound, gain, gain / bound, a step under the torch profile, under the values profile")
    for name in names or sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"training"}):
        step = _load(SCRIPTS / f"{name}.py")
        with tempfile.TemporaryDirectory() as out:
            _, *rounds = (_round(step, os.path.join(out, "trace.json")) for _ in range(1 + ROUNDS))  # One warms up.
        rules, ratios = zip(*rounds, strict=True)
        print(name, "/".join(sorted(set(rules))), *map(_median, zip(*ratios, strict=True)), sep=", ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
