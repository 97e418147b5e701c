"""A sweep as it is stored in `notebook/sweeps/ID/sweep.json`, and as a caller gets it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from agent.core.errors import LabError, UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Run, State, Stored, total_cost
from agent.core.settings import Lang
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.workflows.studies.sweep import results
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.results import Done, Gap, Objective, Ranked, Scaling, confirm_command


class Record(Stored):
    """With its runs, all that the note is made from. `runs` is by label, and keeps the points of earlier grids."""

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
    note: str | None = None
    settled: bool = False  # The note was written after the last of its runs had ended.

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
        labels = [point.label for point in record.points if point.label in record.runs]
        return cls(record, store.load_each({label: record.runs[label] for label in labels}))

    @property
    def note(self) -> str | None:
        return self.record.note

    @property
    def rows(self) -> list[tuple[Point, Run | None]]:
        return [(point, self.runs.get(point.label)) for point in self.record.points]

    @property
    def done(self) -> Done:
        return [(point, run) for point, run in self.rows if run and run.has_results]

    @property
    def failed(self) -> list[str]:
        ended_badly = [label for label, run in self.runs.items() if run.ended and run.state is not State.SUCCEEDED]
        return list(dict.fromkeys([*ended_badly, *self.errors]))

    @property
    def cost(self) -> float | None:
        return total_cost(self.runs.values())

    @property
    def objective(self) -> Objective | None:
        with suppress(UsageError):  # The caller hears of a wrong --best, once the note is written.
            return results.objective(self.done, self.record.best)
        return None

    @property
    def ranking(self) -> list[Ranked]:
        return results.ranking(self.done, by) if (by := self.objective) else []

    @property
    def gaps(self) -> list[Gap]:
        return results.gaps(self.done, self.objective)

    @property
    def best(self) -> Ranked | None:
        return results.winner(self.ranking)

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
        return results.scaling(self.done, by) if (by := results.speed(self.done, self.objective)) else []

    def as_json(self) -> dict[str, Any]:
        best, by_device, objective = self.best, self.best_by_device, self.objective
        doubts = {"confirmed": False, "confirm": self.confirm, "across_devices": len(by_device) > 1}
        return {
            **self.record.model_dump(include={"id", "experiment", "hosts", "fixed", "note"}),
            "points": [self._point(point, run, objective) for point, run in self.rows],
            "objective": objective and asdict(objective),
            "best": best and _ranked(best) | doubts,
            "best_by_device": list(map(_ranked, by_device.values())),
            "scaling": list(map(_curve, self.scaling)),
            "cost": self.cost,
            "price_per_hour": self.prices,
            "runs": [run.as_json() for _, run in self.rows if run],
        }

    def _point(self, point: Point, run: Run | None, objective: Objective | None) -> dict[str, Any]:
        finding = objective.of(run) if objective and run and run.has_results else None
        error = self.errors.get(point.label)
        return _place(point, run) | {
            "state": run.state if run else "not_run",
            "value": finding and finding.value,
            "host_bound": bool(finding and finding.host_bound),
            "cost": run and run.cost,
            "earlier": point.label in self.earlier,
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
