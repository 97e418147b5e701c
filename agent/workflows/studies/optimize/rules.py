"""When a change is kept, and when it is given up. docs/explanation/optimize.md gives the reasoning.

Only `judge` can keep a change, and only from fresh pairs. `outlook` merely saves runs, so no error in it, or in the
noise that it is told, can raise the chance of keeping a useless change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from agent.workflows.studies.compare.record import DEFAULT_MARGIN_PCT, Judged, Terms
from agent.workflows.studies.compare.statistics import LOOKS, RISK, judge_values
from agent.workflows.studies.optimize.record import Goal

Pair = tuple[float, float]  # The goal's value without a change, and with it.
HALF_SPENT = 15  # So many changes use up half of the study's risk.
EVIDENCE = 1.7  # The log-likelihood ratio at which a change is given up, or is worth checking.
FEW_PAIRS = 10  # Fewer may agree by chance, where a timing is rounded or has two usual values.


@dataclass(frozen=True)
class _Plan:
    looks: tuple[int, ...]
    last_looks: tuple[int, ...]
    margin_pct: float
    aim: float  # The smallest gain that is pursued, in standard deviations of a pair.


_SPEED = _Plan((4, 6, 10, 18), LOOKS, DEFAULT_MARGIN_PCT, 1.0)
# A gain in quality that matters is no larger than what the seed does, so it takes more pairs.
_QUALITY = _Plan((4, 10, 18, 30, 48), (*LOOKS, 48), 0.2, 0.6)


def risk_of(attempt: int) -> float:
    """The chance of keeping the nth confirmed change if it does nothing. All of them add up to `RISK`."""
    return RISK * HALF_SPENT / ((attempt + HALF_SPENT - 1) * (attempt + HALF_SPENT))


def deviation(values: Sequence[float]) -> float:
    centre = fmean(values)
    return math.sqrt(sum((value - centre) ** 2 for value in values) / max(len(values) - 1, 1))


def noise_of(values: Sequence[float]) -> float:
    """The relative standard deviation of single runs."""
    if len(set(values)) < 2:
        return 0
    size = max(map(abs, values))
    return deviation([math.log(value) for value in values] if min(values) > 0 else [value / size for value in values])


class Rules:
    def __init__(self, goal: Goal, margin_pct: float | None) -> None:
        self._goal, self._plan = goal, _SPEED if goal.is_speed else _QUALITY
        self.looks, self.last_looks = self._plan.looks, self._plan.last_looks
        self.terms = Terms(margin_pct=margin_pct or self._plan.margin_pct)
        self._margin = math.log1p(self.terms.margin_pct / 100)

    def gain(self, before: float, after: float) -> float:
        """The relative improvement. Zero and negative values have no logarithm."""
        if min(before, after) > 0:
            change = math.log(after) - math.log(before)
        else:
            size = max(abs(before), abs(after)) or 1
            change = after / size - before / size
        return change if self._goal.better == "higher" else -change

    def outlook(self, gains: Sequence[float], noise: float) -> Literal["hopeless", "open", "promising"]:
        """Wald's sequential test of no gain against the smallest that is pursued. `noise` is that of single runs."""
        # A shared seed may cancel most of the noise, and a host may have got busier.
        spread = deviation(gains) if len(gains) > 3 else noise * math.sqrt(2)
        if len(gains) > 1 and not any(gains):
            return "hopeless"
        aim, may_hiccup = max(2 * self._margin, self._plan.aim * spread), self._goal.is_speed and noise > 0
        # One slow moment of the host must not cost a good change its chance.
        evidence = sum((max(gain, -spread) if may_hiccup else gain) - aim / 2 for gain in gains)
        bound = EVIDENCE * spread**2 / aim
        if evidence < -bound and (len(gains) > 1 or not may_hiccup):
            return "hopeless"
        return "promising" if evidence > bound else "open"

    def is_loss(self, gains: Sequence[float], noise: float) -> bool:
        return fmean(gains) < -max(self._margin, 2 * noise * math.sqrt(2 / len(gains)))

    def measure(self, pairs: Sequence[Pair], risk: float | None = None) -> Judged:
        goal = self._goal
        entry = Judged(key=goal.key, unit=goal.unit, basis=goal.basis, better=goal.better)
        return judge_values(entry, pairs, self.terms, risk)

    def judge(self, pairs: Sequence[Pair], attempt: int, noise: float) -> Judged | None:
        """Return the verdict, if these pairs reach a look that gives one."""
        if len(pairs) not in self.looks:
            return None
        # An interval misses on either side, and only one side keeps a change.
        entry = self.measure(pairs, 2 * risk_of(attempt) / len(self.looks))
        is_plain = len(pairs) >= FEW_PAIRS or fmean(self.gain(*pair) for pair in pairs) >= 2 * math.sqrt(2) * noise
        is_decided = entry.change is not None and (is_plain or entry.verdict != "better")
        return entry if is_decided or len(pairs) == self.looks[-1] else None

    def judge_last(self, pairs: Sequence[Pair]) -> Judged:
        """The last comparison, at one of its looks. For a speed this is `compare`'s own rule."""
        entry = self.measure(pairs, RISK / len(self.last_looks))
        if len(set(pairs)) == 1:  # Nothing varied, so the interval is a point.
            entry.low = entry.high = entry.ratio
        return entry
