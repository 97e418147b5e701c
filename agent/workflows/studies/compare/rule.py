"""Is a difference real? Look after 6 fresh processes and, only if that cannot tell, once more after 18."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

LOOKS = FIRST_LOOK, LAST_LOOK = 6, 18
RISK = 0.05  # That any interval of a comparison misses, at either look.
DEFAULT_MARGIN_PCT = 2.0

Change = Literal["higher", "lower", "same"]


@dataclass(frozen=True)
class Estimate:
    low: float
    high: float
    change: Change | None  # None is "cannot tell".


def estimate(d: Sequence[float], margin: float, findings: int) -> Estimate:
    """`d` has one paired difference for each process or pair of them, at one of the looks.

    The looks and the `findings` share the risk equally (Bonferroni), which holds however they are correlated.
    """
    mean = statistics.fmean(d)
    half = _student_t(RISK / len(LOOKS) / findings, len(d) - 1) * statistics.stdev(d) / math.sqrt(len(d))
    low, high = mean - half, mean + half
    if -margin < low and high < margin:
        return Estimate(low, high, "same")
    if high < 0 and mean <= -margin:
        return Estimate(low, high, "lower")
    return Estimate(low, high, "higher" if low > 0 and mean >= margin else None)


@cache
def _student_t(risk: float, freedom: int) -> float:
    """The t that |T| exceeds with the chance `risk`. For odd degrees of freedom that chance is a finite series."""
    assert freedom % 2
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        series, term = 0.0, math.cos(angle)
        for power in range(1, freedom - 1, 2):
            series, term = series + term, term * math.cos(angle) ** 2 * (power + 1) / (power + 2)
        beyond = 1 - (angle + math.sin(angle) * series) * 2 / math.pi
        low, high = (angle, high) if beyond > risk else (low, angle)
    return math.tan(high) * math.sqrt(freedom)
