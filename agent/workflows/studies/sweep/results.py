"""A sweep's record, and what its runs add up to: the finding that ranks them, the best point, and the scaling."""

import re
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import stdev
from typing import Any

from agent.core.errors import LabError, UsageError, suggest
from agent.core.files import write_atomically
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import FORMAT, Finding, Run, State, Stored, total_cost
from agent.core.settings import Lang
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.results.failures import divergence
from agent.results.findings import Direction, direction, implied_by, is_speed
from agent.results.keys import BEST, Kind, meaning
from agent.results.model import converted
from agent.workflows.studies.sweep import seeds
from agent.workflows.studies.sweep.grid import Point
from gpuexp.signature import as_typed

Done = list[tuple[Point, Run]]  # The points that succeeded.

KNEE = 0.5  # Past the knee, an added GPU brings less than this share of what one brought at the start.
BLOWN_UP = 100  # A loss that ends this many times over its best, and over 1, has diverged.
_DIRECTIONS: dict[str, Direction] = {"max": "higher", "higher": "higher", "min": "lower", "lower": "lower"}


@dataclass(frozen=True)
class Objective:
    key: str
    better: Direction

    def of(self, run: Run) -> Finding | None:
        return finding_of(run, self.key)


@dataclass(frozen=True)
class Ranked:
    point: Point
    run: Run
    finding: Finding


@dataclass(frozen=True)
class Gap:
    point: Point
    key: str
    not_finite: bool
    ran_away: bool = False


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


def finding_of(run: Run, key: str) -> Finding | None:
    return next((finding for finding in run.findings if finding.key == key), None)


def findings(done: Done) -> list[Finding]:
    """One of each key, in the runs' order, less those that only echo a setting."""
    first: dict[str, Finding] = {}
    # The fullest run sets the order: a point that diverged has no loss.
    for point, run in sorted(done, key=lambda one: -len(one[1].findings)):
        for finding in run.findings:
            if finding.basis != "reported" or finding.key.rpartition(".")[2] not in point.axes:
                first.setdefault(finding.key, finding)
    return list(first.values())


def key_and_direction(typed: str, flag: str) -> tuple[str, Direction | None]:
    """Read KEY, KEY:min or KEY:max. A key may have a colon of its own."""
    key, colon, word = (part.strip() for part in typed.replace("：", ":").rpartition(":"))
    if colon and word.lower() in _DIRECTIONS:
        return key, _DIRECTIONS[word.lower()]
    if colon and re.fullmatch(r"(?i)|m[inax]{1,3}|m(in|ax)im\w+|low(est)?|high(est)?", word):
        raise UsageError(
            "best", f"{flag} {typed} ends in no direction.", f"Write {flag} {key}:min or {flag} {key}:max."
        )
    return typed.strip(), None


def objective(done: Done, wanted: str | None) -> Objective | None:
    """`wanted` is KEY, KEY:min or KEY:max. Without it, the first finding that has a direction."""
    if wanted is None or not done:
        last = (one for one in findings(done) if not one.is_best or one.key in done[0][1].keep)
        found = next((Objective(one.key, better) for one in last if (better := direction(one))), None)
        # Where every point diverged, the fastest is no winner.
        return None if found and found.key == "wall_time" and all(_diverged(run) for _, run in done) else found
    key, better = key_and_direction(wanted, "--best")
    known, again = {one.key: one for _, run in done for one in run.findings}, "No finished point is run again."
    if key not in known:
        hint = f"{suggest(key, known)}The findings: {', '.join(list(known)[:20]) or 'none'}. {again}"
        raise UsageError("best", f"No point has a finding {key!r}.", hint)
    if not (better := better or direction(known[key])):
        hint = f"Write --best {key}:max or --best {key}:min. {again}"
        raise UsageError("best", f"It is not known whether more {key} is better.", hint)
    return Objective(key, better)


def _diverged(run: Run) -> bool:
    """Whether a finding that might have ranked it is not finite."""
    return any(skip.not_finite and implied_by(skip.name) for skip in run.skipped)


def _ended_badly(one: Ranked) -> bool:
    """Whether its loss turned NaN, or its quality is from before that series itself turned NaN."""
    if divergence(one.run, []):
        return True
    if one.finding.source is None or meaning(one.finding.key)[0] not in (Kind.QUALITY, Kind.LOSS):
        return False
    lost = [skip.name for skip in one.run.skipped if skip.not_finite]
    return one.finding.key.removesuffix(BEST) in lost


def blown_up(run: Run) -> str | None:
    """Return a loss that ran away without reaching infinity."""
    last = {finding.key: finding.value for finding in run.findings}
    bests = {f.key.removesuffix(BEST): f.value for f in run.findings if f.is_best and meaning(f.key)[0] is Kind.LOSS}
    return next((key for key, best in bests.items() if last.get(key, 0) > BLOWN_UP * max(abs(best), 1)), None)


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


def confirm_command(ranking: list[Ranked], by: Objective, typed: dict[str, Any]) -> str | None:
    """Return the `compare` that would confirm the winner. Its rival must have the same GPUs and seed, as sides do."""
    best, *others = ranking
    run = best.run
    rival = next((one for one in others if (one.run.gpus, one.run.seed) == (run.gpus, run.seed)), None)
    if rival is None:
        return None
    words = ["gpu-experiment", "compare", *(["--commands"] if run.source.command else []), _side(rival.run), _side(run)]
    hosts_differ = rival.point.host != best.point.host
    words += ["--host-a", rival.run.host, "--host-b", run.host] if hosts_differ else ["--host", run.host]
    words += ["--finding", by.key]
    if direction(best.finding) != by.better:
        words += ["--better", f"{by.key}={by.better}"]
    for flag, side in (("--env-a", rival.run), ("--env-b", run)):
        own = [f"{name}={value}" for name, value in side.env.items() if rival.run.env.get(name) != run.env.get(name)]
        words += [word for pair in without_secrets(own) for word in (flag, pair)]
    shared = run.model_dump(include={"size", "torchrun", "setup", "metrics", "packages", "install", "no_send"}) | {
        "cwd": run.source.cwd or None,
        "gpus": run.gpus if run.gpus != 1 else None,
        "env": {name: value for name, value in run.env.items() if rival.run.env.get(name) == value},
        "data": [data.origin for data in run.data],
        "root": None if run.source.command and run.source.root == "." and not run.source.cwd else run.source.root,
    }
    if run.seed:
        shared["seed"] = run.seed
    return shlex.join(words + RunSpec.model_validate(typed | shared).command_line())


def _side(run: Run) -> str:
    if run.source.command:
        return line_without_secrets(run.source.command)
    settings = [f"{name}={as_typed(run.parameters[name])}" for name in run.overrides]
    return " ".join(map(_within_a_side, [run.source.origin, *settings, *without_secrets(run.arguments)]))


def _within_a_side(word: str) -> str:
    """`compare` parts a side at its spaces and expands nothing, so few words need quotes inside the shell's own."""
    if re.fullmatch(r"""[^\s'"\\]+""", word):
        return word
    return shlex.quote(word) if re.search(r'["\\]', word) else f'"{word}"'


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
        ended_badly = [label for label, run in ended.items() if not self.record.has_answer(run)]
        return list(dict.fromkeys([*ended_badly, *self.errors]))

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
        ranked = [one for one in ranked if not (_ended_badly(one) or self._blown_up(one.point))]
        unit = ranked[0].finding.unit if ranked else ""
        return sorted(
            ranked, key=lambda one: converted(one.finding.value, one.finding.unit, unit), reverse=by.better == "higher"
        )

    def _blown_up(self, point: Point) -> str | None:
        """At any of its seeds, since their mean could hide it."""
        return next(filter(None, map(blown_up, self.runs_of(point))), None)

    @property
    def gaps(self) -> list[Gap]:
        """The points that succeeded, but lack the finding that ranks them or have one that is not finite."""
        found, by = [], self.objective
        for point, run in self.done:
            if keys := [skip.name for skip in run.skipped if skip.not_finite]:
                found.append(Gap(point, keys[0] if by is None or by.key not in keys else by.key, not_finite=True))
            elif key := self._blown_up(point):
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
