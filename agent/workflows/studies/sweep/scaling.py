"""The speed-up over GPU counts, and the count past which another GPU brings little."""

from dataclasses import dataclass
from itertools import pairwise

from agent.results.findings import Direction, direction, is_speed
from agent.workflows.studies.sweep.ranking import Done, Objective, Ranked, findings

KNEE = 0.5  # Past the knee, an added GPU brings less than this share of what one brought at the start.


@dataclass(frozen=True)
class Step(Ranked):
    speedup: float  # Over the fewest GPUs.
    efficiency: float
    host_bound: bool  # Its own figure, or the one that the speed-up is over.


@dataclass(frozen=True)
class Scaling:
    series: str
    device: str
    steps: list[Step]
    knee: int | None  # None if it lies beyond the counts that were tried.


def speed(done: Done, chosen: Objective | None) -> Objective | None:
    """The finding that scaling is judged by, which must be a time or a rate: a loss does not halve on two GPUs."""
    for finding in sorted(findings(done), key=lambda one: not (chosen and one.key == chosen.key)):
        better = chosen.better if chosen and finding.key == chosen.key else direction(finding)
        if better and is_speed(finding):
            return Objective(finding.key, better)
    return None


def scaling(done: Done, by: Objective) -> list[Scaling]:
    """One curve for each setting on each kind of device."""
    curves: dict[tuple[str, str], list[Ranked]] = {}
    for point, run in done:
        if point.gpus and (finding := by.of(run)) and finding.value > 0:
            curves.setdefault((point.series, run.device.name), []).append(Ranked(point, run, finding))
    return [Scaling(*name, *_steps(curve, by.better)) for name, curve in curves.items() if len(curve) > 1]


def _steps(curve: list[Ranked], better: Direction) -> tuple[list[Step], int | None]:
    """`curve` is in the grid's order, fewest GPUs first."""
    base, steps = curve[0], []
    for one in curve:
        ratio = one.finding.value / base.finding.value
        speedup = ratio if better == "higher" else 1 / ratio
        efficiency = speedup * base.run.total_gpus / one.run.total_gpus
        host_bound = one.finding.host_bound or base.finding.host_bound
        steps.append(Step(one.point, one.run, one.finding, speedup, efficiency, host_bound))
    for before, after in pairwise(steps):
        ideal_gain = (after.run.total_gpus - before.run.total_gpus) / base.run.total_gpus
        if after.speedup - before.speedup < KNEE * ideal_gain:
            return steps, before.run.total_gpus
    return steps, None
