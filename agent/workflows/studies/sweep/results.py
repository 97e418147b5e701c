"""A sweep's record, and what its runs add up to."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import stdev
from typing import Any

from agent.core.errors import LabError, UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Finding, Run, State, Stored, total_cost
from agent.core.settings import Lang
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.results.model import converted
from agent.workflows.studies.sweep import seeds
from agent.workflows.studies.sweep.confirm import confirm_command
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.ranking import Done, Objective, Ranked, blown_up, ended_badly, objective
from agent.workflows.studies.sweep.scaling import Scaling, scaling, speed


@dataclass(frozen=True)
class Gap:
    point: Point
    key: str
    not_finite: bool
    ran_away: bool = False


class Record(Stored):
    """`notebook/sweeps/ID/sweep.json`. `runs` is by label, and keeps the points of earlier grids."""

    format: int = FORMAT
    runs: dict[str, str] = {}
    id: str
    experiment: str
    hosts: list[str]
    points: list[Point]
    fixed: dict[str, Any]
    best: str | None  # As it was typed.
    lang: Lang
    command: str
    shared: dict[str, Any] = {}  # The options that its points ran with, and that their runs do not show as typed.
    seeds: list[int] = []  # With these, each point has a run for each, and its key ends in the seed.
    trials: int | None = None  # For a search, whose `points` are those that it has chosen so far.
    space: dict[str, str] = {}  # A search's ranges and lists, as typed.
    stopped: dict[str, float] = {}  # By run id, the step at which it was stopped as hopeless.
    note: str | None = None
    settled: bool = False  # The note was written after the last of its runs had ended.

    def keys(self, point: Point) -> list[str]:
        return [point.key(seed) for seed in self.seeds] or [point.label]

    def was_stopped(self, run: Run) -> bool:
        return run.id in self.stopped and run.state is State.CANCELLED

    def has_answer(self, run: Run | None) -> bool:
        """Whether its point need not run again. To a search, a divergence is an answer."""
        if run is None or run.retracted:
            return False
        diverged = self.trials is not None and run.state is State.INVALID
        return run.state is State.SUCCEEDED or diverged or self.was_stopped(run)

    def path(self, workspace: Workspace) -> Path:
        return workspace.notebook / "sweeps" / self.id / "sweep.json"

    def save(self, workspace: Workspace) -> None:
        """The caller holds the lock of the record's folder."""
        write_atomically(self.path(workspace), self.model_dump_json(indent=1) + "\n")


@dataclass
class Sweep:
    record: Record
    runs: dict[str, Run] = field(default_factory=dict)  # By label, like the next two.
    errors: dict[str, LabError] = field(default_factory=dict)  # Why one has no run, or no page.
    earlier: list[str] = field(default_factory=list)  # Those that had succeeded before this call.
    prices: dict[str, float] = field(default_factory=dict)  # An hour of each host that has a price.

    @classmethod
    def of(cls, record: Record, store: RunStore) -> "Sweep":
        labels = [key for point in record.points for key in record.keys(point) if key in record.runs]
        return cls(record, store.load_each({label: record.runs[label] for label in labels}))

    @property
    def note(self) -> str | None:
        return self.record.note

    @property
    def rows(self) -> list[tuple[Point, Run | None]]:
        """With several seeds, a point's run has the means of their findings."""
        if self.record.seeds:
            return [(p, seeds.averaged(list(map(self.runs.get, self.record.keys(p))))) for p in self.record.points]
        return [(point, self.runs.get(point.label)) for point in self.record.points]

    @property
    def sorted_rows(self) -> list[tuple[Point, Run | None]]:
        """Best first, and then the points that are not ranked."""
        places = self.places
        return sorted(self.rows, key=lambda row: places.get(row[0].label, len(places) + 1))

    @property
    def places(self) -> dict[str, int]:
        return {one.point.label: place for place, one in enumerate(self.ranking, 1)}

    def runs_of(self, point: Point) -> list[Run]:
        return [self.runs[key] for key in self.record.keys(point) if key in self.runs]

    def spread(self, point: Point, finding: Finding) -> float | None:
        """The standard deviation over its seeds."""
        values = seeds.values_of(self.runs_of(point), finding)
        return stdev(values) if values[1:] else None

    @property
    def ignores_seed(self) -> bool:
        ranked = self.ranking if self.record.seeds else []
        return bool(ranked) and all(one.finding.low == one.finding.high for one in ranked)

    @property
    def points_left(self) -> int:
        """Those that have not ended, with any that a search has yet to choose."""
        ended = sum(bool(run and run.ended) for _, run in self.rows)
        return max(self.record.trials or 0, len(self.record.points)) - ended

    @property
    def is_complete(self) -> bool:
        """A search is complete with its failures, which a grid would try again."""
        answered = self.record.trials or all(self.record.has_answer(run) for _, run in self.rows)
        return bool(answered) and not self.points_left

    def state_of(self, run: Run | None) -> str:
        return "not_run" if run is None else "stopped" if self.record.was_stopped(run) else run.state

    @property
    def done(self) -> Done:
        return [(point, run) for point, run in self.rows if run and run.has_results]

    @property
    def failed(self) -> list[str]:
        ended = {label: run for label, run in self.runs.items() if run.ended and run.state is not State.SUCCEEDED}
        unanswered = [label for label, run in ended.items() if not self.record.has_answer(run)]
        return list(dict.fromkeys([*unanswered, *self.errors]))

    @property
    def cost(self) -> float | None:
        return total_cost(self.runs.values())

    @property
    def objective(self) -> Objective | None:
        with suppress(UsageError):  # The caller hears of a wrong --best, once the note is written.
            return objective(self.done, self.record.best)
        return None

    @property
    def ranking(self) -> list[Ranked]:
        """Best first."""
        if not (by := self.objective):
            return []
        ranked = [Ranked(point, run, finding) for point, run in self.done if (finding := by.of(run))]
        ranked = [one for one in ranked if not (ended_badly(one) or self.blown_up_at(one.point))]
        unit = ranked[0].finding.unit if ranked else ""
        return sorted(
            ranked, key=lambda one: converted(one.finding.value, one.finding.unit, unit), reverse=by.better == "higher"
        )

    def blown_up_at(self, point: Point) -> str | None:
        """Return a loss that ran away at any of the point's seeds, since their mean could hide it."""
        return next(filter(None, map(blown_up, self.runs_of(point))), None)

    @property
    def gaps(self) -> list[Gap]:
        """The points that succeeded, but lack the finding that ranks them or have one that is not finite."""
        found, by = [], self.objective
        for point, run in self.done:
            if keys := [skip.name for skip in run.skipped if skip.not_finite]:
                found.append(Gap(point, keys[0] if by is None or by.key not in keys else by.key, not_finite=True))
            elif key := self.blown_up_at(point):
                found.append(Gap(point, key, not_finite=False, ran_away=True))
            elif by and not by.of(run):
                found.append(Gap(point, by.key, not_finite=False))
        return found

    @property
    def best(self) -> Ranked | None:
        """None where nothing was beaten."""
        ranked = self.ranking
        return ranked[0] if len({one.finding.value for one in ranked}) > 1 else None

    @property
    def best_by_device(self) -> dict[str, Ranked]:
        leaders: dict[str, Ranked] = {}
        for one in self.ranking:
            leaders.setdefault(one.run.device.name, one)
        return leaders

    @property
    def confirm(self) -> str | None:
        return confirm_command(self.ranking, by, self.record.shared) if self.best and (by := self.objective) else None

    @property
    def scaling(self) -> list[Scaling]:
        return scaling(self.done, by) if (by := speed(self.done, self.objective)) else []

    def as_json(self) -> dict[str, Any]:
        best, by_device, objective = self.best, self.best_by_device, self.objective
        doubts = {"confirmed": False, "confirm": self.confirm, "across_devices": len(by_device) > 1}
        places, spread = self.places, {"spread": best and self.spread(best.point, best.finding)}
        return {
            **self.record.model_dump(
                include={"id", "experiment", "hosts", "fixed", "note", "seeds", "trials", "space"}
            ),
            "points": [
                self._point(point, run, objective) | {"rank": places.get(point.label)} for point, run in self.rows
            ],
            "objective": objective and asdict(objective),
            "best": best and _ranked(best) | spread | doubts,
            "best_by_device": list(map(_ranked, by_device.values())),
            "scaling": list(map(_curve, self.scaling)),
            "cost": self.cost,
            "price_per_hour": self.prices,
            "runs": [run.as_json() for point in self.record.points for run in self.runs_of(point)],
        }

    def _point(self, point: Point, run: Run | None, objective: Objective | None) -> dict[str, Any]:
        finding = objective.of(run) if objective and run and run.has_results else None
        keys = self.record.keys(point)
        error = next(filter(None, map(self.errors.get, keys)), None)
        return _place(point, run) | {
            "state": self.state_of(run),
            "value": finding and finding.value,
            "spread": finding and self.spread(point, finding),
            "values": seeds.values_of(self.runs_of(point), finding) if finding else [],
            "host_bound": bool(finding and finding.host_bound),
            "cost": run and run.cost,
            "earlier": all(key in self.earlier for key in keys),
            "error": error and error.as_json()["error"],
        }


def already_running() -> UsageError:
    return UsageError("sweep_running", "Another process is running this sweep.", "Let it finish, or end it.")


def _place(point: Point, run: Run | None) -> dict[str, Any]:
    where = {"run": run.id, "host": run.host, "device": run.device.name, "gpus": run.gpus} if run else {}
    return {"label": point.label, **point.model_dump(), "run": None, "device": None} | where


def _ranked(one: Ranked) -> dict[str, Any]:
    return _place(one.point, one.run) | one.finding.model_dump(include={"key", "value", "unit", "basis", "host_bound"})


def _curve(curve: Scaling) -> dict[str, Any]:
    steps = [
        _ranked(step)
        | {
            "gpus": step.run.total_gpus,
            "speedup": step.speedup,
            "efficiency": step.efficiency,
            "host_bound": step.host_bound,
        }
        for step in curve.steps
    ]
    return {"settings": curve.steps[0].point.settings, "device": curve.device, "knee": curve.knee, "steps": steps}
