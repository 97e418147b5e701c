"""Asks Optuna for the next point. It is told the whole history each time, so a resumed search needs no other state."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from agent.results.findings import Direction
from agent.workflows.studies.sweep.ranges import Range

Sampler = Literal["tpe", "random"]
Space = Mapping[str, Range | list[Any]]
ATTEMPTS = 10  # Of each sampler, at a point that has not been tried.


@dataclass(frozen=True)
class Tried:
    settings: dict[str, Any]
    ended: bool
    value: float | None  # None once it has ended is a failure, from which the search should keep away.


def next_point(
    space: Space, tried: Sequence[Tried], better: Direction, sampler: Sampler, seed: int
) -> dict[str, Any] | None:
    """Return None when every point has been tried."""
    import optuna
    from optuna.samplers import RandomSampler, TPESampler
    from optuna.trial import TrialState, create_trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {name: axis if isinstance(axis, Range) else _in_order(axis) for name, axis in space.items()}
    distributions = {name: _distribution(axis) for name, axis in space.items()}
    known = [{name: _place(axis, one.settings[name]) for name, axis in space.items()} for one in tried]
    study, seed = optuna.create_study(direction="minimize"), (seed * 1009 + len(tried)) % 2**32
    for one, places in zip(tried, known, strict=True):
        loss = math.inf if one.value is None else one.value if better == "lower" else -one.value
        outcome: dict[str, Any] = {"value": loss} if one.ended else {"state": TrialState.RUNNING}
        study.add_trial(create_trial(params=places, distributions=distributions, **outcome))
    first = [TPESampler(seed=seed, constant_liar=True)] if sampler == "tpe" else []
    for study.sampler in (*first, RandomSampler(seed=seed)):
        for _ in range(ATTEMPTS):
            asked = study.ask(distributions).params
            places = {name: _rounded(axis, asked[name]) for name, axis in space.items()}
            if places not in known:
                return _settings(space, places)
    # Little of the space is left, so it is small.
    axes = [range(len(it)) if isinstance(it, list) else range(int(it.low), int(it.high) + 1) for it in space.values()]
    if any(isinstance(axis, Range) and not axis.is_whole for axis in space.values()):
        return None
    left = (places for each in product(*axes) if (places := dict(zip(space, each, strict=True))) not in known)
    return next((_settings(space, places) for places in left), None)


def _are_numbers(values: list[Any]) -> bool:
    return all(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", str(value)) for value in values)


def _in_order(values: list[Any]) -> list[Any]:
    return sorted(values, key=float) if _are_numbers(values) else values


def _distribution(axis: Range | list[Any]) -> Any:
    """A list is drawn by position. Neighbours in a list of numbers are alike, and those in any other are not."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(axis, list):
        return IntDistribution(0, len(axis) - 1) if _are_numbers(axis) else CategoricalDistribution(range(len(axis)))
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.is_log)
    return FloatDistribution(axis.low, axis.high, log=axis.is_log)


def _place(axis: Range | list[Any], value: Any) -> float:
    return axis.index(value) if isinstance(axis, list) else int(float(value)) if axis.is_whole else float(value)


def _rounded(axis: Range | list[Any], place: float) -> float:
    return place if isinstance(axis, list) else axis.rounded(place)


def _settings(space: Space, places: Mapping[str, Any]) -> dict[str, Any]:
    return {name: axis[places[name]] if isinstance(axis, list) else places[name] for name, axis in space.items()}
