"""Keeps an optimisation within its hours and its cost, with room left for the last comparison."""

import math
import time
from collections.abc import Mapping

from agent.core.run import Run, total_cost
from agent.workflows.studies.optimize.record import Limit, Optimization
from agent.workflows.studies.optimize.rules import Rules
from agent.workflows.studies.optimize.search import FIRST, Stage

SPARE = 1.25  # A run may take this much longer than the baseline's slowest.
STOPPING_S = 0.2  # How late a host may notice a time limit.


class Meter:
    """Time counts only while a call is at work on the study, or one of its runs is."""

    def __init__(self, record: Optimization, runs: Mapping[str, Run], price_per_hour: float | None) -> None:
        self._record, self._runs, self._price = record, runs, price_per_hour
        self._read_at = time.monotonic()

    def read(self) -> float:
        """Bring the record up to date, and return the seconds since the last reading."""
        before, self._read_at = self._read_at, time.monotonic()
        running_s = sum(run.wall_s or 0 for run in self._runs.values())
        self._record.elapsed_s = max(self._record.elapsed_s + self._read_at - before, running_s)
        self._record.cost = total_cost(self._runs.values())
        return self._read_at - before

    def _reserved_runs(self) -> int:
        """A gain that took many pairs to find takes many to confirm."""
        record = self._record
        looks = Rules(record.goal, record.margin_pct).last_looks
        needed = min((trial.pairs for trial in record.kept), default=0)
        return 2 * next((look for look in looks if look >= needed), looks[-1]) + bool(record.check)

    @property
    def _run_s(self) -> float:
        baseline, first = self._record.baseline, self._runs.get(FIRST)
        return SPARE * (baseline.wall_s if baseline else (first and first.wall_s) or 0)

    def seconds_left(self, stage: Stage) -> dict[Limit, float]:
        """How long the next run may take, under each limit."""
        record, budget, left = self._record, self._record.budget, dict[Limit, float]()
        reserved = self._reserved_runs() if stage == "search" else 0
        if budget.hours is not None:
            left["hours"] = budget.hours * 3600 - record.elapsed_s - (reserved + 1) * SPARE * record.overhead_s
        if budget.cost is not None and self._price:
            left["cost"] = (budget.cost - (record.cost or 0)) / self._price * 3600
        return {limit: seconds - reserved * self._run_s - STOPPING_S for limit, seconds in left.items()}

    def allowance_s(self, stage: Stage) -> float:
        return min(self.seconds_left(stage).values(), default=math.inf)

    def used_up(self, stage: Stage) -> Limit | None:
        return next((limit for limit, seconds in self.seconds_left(stage).items() if seconds <= self._run_s), None)
