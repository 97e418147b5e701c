"""What the benchmarks share: rivals timed in turns, and a command's peak memory."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping

# Takes the place of `-m agent`, and prints the peak last.
PEAK = f"""
import agent.interfaces.cli.main, atexit, resource
unit = {1 if sys.platform == "darwin" else 1024}
atexit.register(lambda: print("peak MB", round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)))
agent.interfaces.cli.main.main()
"""


def race(
    title: str,
    rounds: int,
    rivals: Mapping[str, Callable[[], object]],
    reset: Callable[[], object] = lambda: None,
    pairs: list[tuple[str, str]] | None = None,
) -> None:
    """Print median times, and ratios within rounds with their quartiles: of `pairs`, or of each to the first."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            reset()
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    print(f"{title} ({rounds} rounds, load average {os.getloadavg()[0]:.1f})")
    for name, samples in seconds.items():
        print(f"  {name}: {statistics.median(samples):.3f} s")
    first, *others = rivals
    for name, rival in pairs or [(name, first) for name in others]:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(seconds[name], seconds[rival], strict=True)])
        print(f"  {name} / {rival}: {ratio:.2f} ({low:.2f} to {high:.2f})", flush=True)
