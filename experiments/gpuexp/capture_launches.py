"""Chooses which programs of each Triton launch are recorded, and which run at all.

A sample of the programs is recorded. The others run too, so that the script's results are right, until that has used
up the time allowed. From then on only the sample runs.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .capture_window import say
from .values_accesses import Counts

SAMPLED_PROGRAMS = 32
LAUNCHES_OF_A_SHAPE, LAUNCHES_OF_A_KERNEL = 3, 12


@dataclass(eq=False)
class Site:
    """One load or store in the source, with one tensor."""

    calls: list[tuple[str, int]]  # From the kernel's own line to this one.
    access: str
    tensor: str
    dtype: str
    element_bytes: int
    counts: Counts = field(default_factory=Counts)


@dataclass
class Kernel:
    name: str
    caller: str
    launches: int = 0
    programs: int = 0
    recorded: int = 0
    skipped: int = 0
    error: tuple[str, str] | None = None  # The place, and what went wrong.
    sites: dict[object, Site] = field(default_factory=dict)
    shapes: Counter[str] = field(default_factory=Counter)  # Recorded launches.

    def launch(self, grid: tuple[int, ...], constants: dict[str, Any]) -> set[int]:
        """Return the programs to record, by their position in the order in which they run."""
        count, shape = math.prod(grid), repr((grid, constants))
        self.launches += 1
        self.programs += count
        if self.shapes[shape] >= LAUNCHES_OF_A_SHAPE or sum(self.shapes.values()) >= LAUNCHES_OF_A_KERNEL:
            return set()
        self.shapes[shape] += 1
        if count <= SAMPLED_PROGRAMS:
            return set(range(count))
        # Both ends, where masks and bounds matter, and a spread that no period of the grid falls in step with.
        golden = (math.sqrt(5) - 1) / 2
        return {count - 1, *(int(n * golden % 1 * count) for n in range(SAMPLED_PROGRAMS - 1))}


class Allowance:
    """The time for programs that are not recorded."""

    def __init__(self, seconds: float) -> None:
        self._left_s = seconds
        self.spent_in: str | None = None  # The kernel in which the first program was left out.

    def run(self, kernel: Kernel, program: Any, arguments: dict[str, Any]) -> None:
        if self._left_s > 0:
            started = time.monotonic()
            program(**arguments)
            self._left_s -= time.monotonic() - started
            return
        kernel.skipped += 1
        if self.spent_in is None:
            self.spent_in = kernel.name
            say("The interpreter's time is used up. From here only sampled programs run, so the results are wrong.")
