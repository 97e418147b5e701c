"""`sweep`: checks a grid, runs or searches the points that have no answer yet, and writes the note."""

import asyncio
import os
import re
import shlex
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from pydantic import Field

from agent.core.errors import UsageError, suggest
from agent.core.files import locked
from agent.core.profile import Profile
from agent.core.run import State
from agent.core.secrets import forwarded, refuse_in_clear
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec
from agent.core.store import read_stored
from agent.results.keys import BEST
from agent.results.model import converted
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.runs.prepare import Prepared, Program, find_script, slurm_request
from agent.workflows.studies.inputs import Edits, superseded
from agent.workflows.studies.runner import cancel_study, run_study
from agent.workflows.studies.study import FOLDER_OPTIONS, Checklist, StudyStopped, Trial, folder_key
from agent.workflows.studies.sweep.grid import MAX_POINTS, Grid, Point, values_of
from agent.workflows.studies.sweep.note import write_note
from agent.workflows.studies.sweep.ranges import Range
from agent.workflows.studies.sweep.ranking import key_and_direction, objective
from agent.workflows.studies.sweep.results import Record, Sweep, already_running
from agent.workflows.studies.sweep.sampler import Sampler, Tried, next_point
from agent.workflows.studies.sweep.stopping import Watcher
from gpuexp.signature import as_typed

AT_ONCE = 4  # On a cluster, for a search and until --best is known to name a finding.
FAILURES_AT_FIRST = 5  # A search whose first points all fail is broken, and not unlucky.
_FOLDER_OPTIONS = FOLDER_OPTIONS | {"arguments", "command", "root", "data", "metrics", "name"}


_SHARED = {"timeout_s", "allow_busy", "allow_crashes", "lang", "nodes", "gpu_type", "cpus", "memory", "time", "modules"}


class Request(Strict):
    """What a sweep takes beside the options of `run`."""

    gpus: Any = None
    best: str | None = Field(default=None, min_length=1, max_length=300)
    each_host: bool = False
    fresh: bool = False
    detach: bool = False
    cancel: bool = False
    dry_run: bool = False
    trials: int | None = Field(default=None, ge=1, le=MAX_POINTS)
    sampler: Sampler | None = None
    seeds: int | None = Field(default=None, ge=2, le=100)
    stop_early: bool = False
    at_once: int | None = Field(default=None, ge=1)
    wait_s: float | None = Field(default=None, ge=0)


async def sweep(
    context: Context,
    program: Program,
    host: str | Sequence[str] | None,
    parameters: Mapping[str, Any],
    options: dict[str, Any],
) -> Sweep:
    own = {key: value for key, value in options.items() if key in Request.model_fields}
    request = validate(Request, own, "usage", "sweep")
    base = validate(RunSpec, {key: value for key, value in options.items() if key not in own}, "usage", "sweep")
    profiles = list(map(context.profile, [None] if host is None else dict.fromkeys(values_of("--host", host))))
    grid = _checked_grid(context, program, parameters, base, request, profiles)
    study = (_SearchStudy if request.trials else _SweepStudy)(context, program, grid, request, profiles)
    if request.dry_run:
        await study.load(request.fresh)
        return study.result
    deadline = None if request.wait_s is None else asyncio.get_running_loop().time() + request.wait_s
    with suppress(TimeoutError):
        running = partial(run_study, study, fresh=request.fresh, detach=request.detach, deadline=deadline)
        await (study.cancel if request.cancel else running)()
    found = study.result
    if found.runs and found.note:
        context.progress.step("note", str(found.note))
    if study.stopped:
        raise StudyStopped(study.stopped, found) if found.runs else study.stopped
    try:
        objective(found.done, request.best)
    except UsageError as error:
        error.context = found.as_json()
        raise
    return found


class _SweepStudy(Checklist):
    parallel = True

    def __init__(
        self, context: Context, program: Program, grid: Grid, request: Request, profiles: list[Profile]
    ) -> None:
        hosts = [profile.name for profile in profiles]
        super().__init__(context, [])
        self._program, self._grid, self._request = program, grid, request
        self._record = _new_record(context, grid, request, hosts)
        self._path = self._record.path(context.workspace)
        self._settings: dict[str, dict[str, Any]] = {}
        self._watcher = Watcher(
            context, lambda: (self.result.objective, list(filter(self._record.has_answer, self.runs.values())))
        )
        self._saving = threading.Lock()
        self._knows_best = request.best is None or request.detach
        self._set_points(grid.points)
        self._prices = {one.name: one.price_per_hour for one in profiles if one.price_per_hour is not None}

    @property
    def result(self) -> Sweep:
        return Sweep(self._record, self.runs, self.errors, self.earlier, self._prices)

    def _set_points(self, points: list[Point]) -> None:
        self._record.points, self.trials = [], []
        for point in points:
            self._add(point, max(len(points), self._request.trials or 0))

    def _add(self, point: Point, total: int) -> list[Trial]:
        record, grid, count = self._record, self._grid, len(self.trials)
        record.points.append(point)
        hosts, series = (point.host,) if point.host else tuple(record.hosts), point.series if point.gpus else None
        seeds: list[int | None] = [*grid.seeds] or [None]
        for key, seed in zip(record.keys(point), seeds, strict=True):
            title = f"{len(record.points)}/{total} {key}"
            self.trials.append(Trial(key, title, self._program, grid.spec(point, seed), hosts, series))
            self._settings[key] = grid.fixed | point.settings
        return self.trials[count:]

    def is_done(self, key: str) -> bool:
        return self._record.has_answer(self.runs.get(key))

    @property
    def most_queued(self) -> int | None:
        return self._request.at_once or (None if self._knows_best else AT_ONCE)

    async def review(self) -> None:
        """A mistyped --best shows with the first result. A name that is like no finding gets a second chance."""
        runs = [] if self._knows_best else [run for run in self.runs.values() if run.has_results]
        if not runs or not self._request.best:
            return
        key = key_and_direction(self._request.best, "--best")[0]
        names = [finding.key for run in runs for finding in run.findings]
        could_come = any(skip.name == key.removesuffix(BEST) for run in runs for skip in run.skipped)
        if key not in names and (could_come or not (runs[1:] or suggest(key, names))):
            return
        try:
            self._knows_best = bool(objective([(Point(), run) for run in runs], self._request.best))
        except UsageError as error:
            await asyncio.to_thread(self.conclude)
            error.context = self.result.as_json()
            raise

    async def follow(self, handle: RunHandle) -> None:
        async def record_stop(step: float) -> None:
            self._record.stopped[handle.run.id] = step
            self.context.progress.step("run", f"stopping run {handle.run.id[-8:]}, which is hopeless at {step:g}")
            await asyncio.to_thread(self._save)

        await (self._watcher.follow(handle, record_stop) if self._request.stop_early else handle.wait())

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._path.parent, instead_of_waiting=already_running())

    def stored_members(self) -> dict[str, str]:
        with suppress(FileNotFoundError):
            stored = read_stored(self._path, Record)
            self._record.runs, self._record.note, self._record.stopped = stored.runs, stored.note, stored.stopped
            if self._request.trials:
                self._set_points(stored.points)
        return self._record.runs

    async def edited_meanwhile(self) -> Edits:
        among_points = await asyncio.to_thread(superseded, self.runs, self.context.store)
        return among_points | await super().edited_meanwhile()

    async def prepare(self, context: Context, trial: Trial, host: str) -> Prepared:
        prepared = await super().prepare(context, trial, host)
        prepared.run.part_of, prepared.run.point = self._record.id, self._settings[trial.key]
        return prepared

    def save_member(self, key: str, run_id: str) -> None:
        self._record.runs[key] = run_id
        self._save()

    def _save(self) -> None:
        with self._saving:  # Or an earlier state could be written last.
            self._record.save(self.context.workspace)

    def conclude(self) -> None:
        if self.runs:
            write_note(self.context.workspace, self._record)

    async def cancel(self) -> None:
        with self.lock():
            self.load_members()
            if not self.runs:
                hint = "Add --cancel to the very command that started it; the sweep's note has that command."
                raise UsageError("unknown_sweep", "No such sweep has been started.", hint)
            await cancel_study(self)
            await asyncio.to_thread(self.conclude)


class _SearchStudy(_SweepStudy):
    """Its points are chosen one by one, whenever a host has room."""

    _is_exhausted = False

    def load_members(self, fresh: bool = False) -> None:
        self._set_points([])
        super().load_members(fresh)

    async def load(self, fresh: bool) -> None:
        await super().load(fresh)
        # A point without a run was chosen by results that no longer count.
        self._set_points([point for point in self._record.points if self.result.runs_of(point)])
        if not self.trials:
            await self.further_trials()

    async def next_trials(self) -> list[Trial]:
        trials = await super().next_trials()
        return trials or (await self.further_trials() if self.has_further_trials and not self.stopped else [])

    @property
    def has_further_trials(self) -> bool:
        ended = [run for run in self.runs.values() if run.ended]
        was_cancelled = any(run.state is State.CANCELLED and not self._record.was_stopped(run) for run in ended)
        is_broken = len(ended) >= FAILURES_AT_FIRST and not any(map(self._record.has_answer, ended))
        is_over = self._is_exhausted or was_cancelled or is_broken or bool(self.errors)
        return not is_over and len(self._record.points) < (self._request.trials or 0)

    @property
    def most_queued(self) -> int | None:
        return self._request.at_once or AT_ONCE

    async def further_trials(self) -> list[Trial]:
        found, grid = self.result, self._grid
        by, ranking = found.objective, found.ranking
        values = {
            one.point.label: converted(one.finding.value, one.finding.unit, ranking[0].finding.unit) for one in ranking
        }
        tried = [Tried(point.settings, bool(run and run.ended), values.get(point.label)) for point, run in found.rows]
        how = by.better if by else "lower", self._request.sampler or "tpe", grid.base.seed
        settings = await asyncio.to_thread(next_point, grid.space, tried, *how)
        if settings is None:
            self._is_exhausted, self._record.trials = True, len(tried)
            return []
        return self._add(grid.point(settings), self._request.trials or 0)


def _checked_grid(
    context: Context,
    program: Program,
    parameters: Mapping[str, Any],
    base: RunSpec,
    request: Request,
    profiles: list[Profile],
) -> Grid:
    if key := next(iter(base.model_dump(include={"resume", "profile"}, exclude_none=True)), None):
        raise UsageError("usage", f"A sweep takes no {key}.", f"Use it on one point, with: run --{key}")
    if request.cancel and (request.fresh or request.detach or request.dry_run):
        raise UsageError("usage", "--cancel goes without --fresh, --detach and --dry-run.", "Leave those out.")
    if request.detach and (request.trials or request.stop_early):
        message = "A search, and stopping early, need the results as they come."
        raise UsageError("usage", message, "Leave out --detach. If the command is interrupted, type it again.")
    if request.stop_early and request.seeds:
        raise UsageError("usage", "--stop-early would judge a point by one of its seeds.", "Leave out one of the two.")
    if request.sampler and not request.trials:
        raise UsageError("usage", "--sampler is for a search.", "Say how many points to try, as in --trials 40.")
    if request.best:
        key_and_direction(request.best, "--best")
    hosts = [profile.name for profile in profiles if request.each_host]
    grid = Grid(
        find_script(context, program, base), base, parameters, request.gpus, hosts, bool(request.trials), request.seeds
    )
    for profile in profiles:
        for point in {point.gpus: point for point in grid.points}.values():
            slurm_request(grid.spec(point), profile, grid.script)
        secrets = [name for name in profile.secret_env if os.environ.get(name)]
        refuse_in_clear(base.model_dump() | {"parameters": grid.values}, forwarded(profile, secrets))
    return grid


def _new_record(context: Context, grid: Grid, request: Request, hosts: list[str]) -> Record:
    """The swept values are no part of a sweep's id, so a grid can grow and keep its points. A search's are."""
    base, program = grid.base, grid.script.origin
    if base.command:  # It runs where it was typed, and the note's command must find this sweep from any folder.
        program, cwd = context.workspace.relative(grid.script.folder), grid.script.cwd or None
        base = base.model_copy(update={"root": None if program == "." and not cwd else program, "cwd": cwd})
        program = os.path.normpath(os.path.join(program, grid.script.cwd))
    shared = base.model_dump(mode="json", include=_FOLDER_OPTIONS), grid.fixed, None if grid.gpus[1:] else grid.gpus
    space = {name: _as_values(axis) for name, axis in grid.space.items()} if request.trials else {}
    return Record(
        id=f"sweep-{folder_key(program, sorted(hosts), space or sorted(grid.points[0].axes), *shared)}",
        seeds=grid.seeds,
        trials=request.trials,
        space=space,
        experiment=grid.base.name or grid.script.name,
        hosts=hosts,
        points=grid.points,
        fixed=grid.fixed,
        best=request.best,
        lang=grid.base.lang or context.settings.lang,
        command=_repeat_command(grid, base, hosts, request),
        shared=base.model_dump(mode="json", include=_SHARED, exclude_defaults=True),
    )


def _as_one_value(value: object) -> str:
    """Text that would be parted or trimmed goes in quotes."""
    if isinstance(value, str) and not re.fullmatch(r"[\w./+=:@-]+|\[[\w,. ]*\]", value):
        return f"'{value}'" if '"' in value else f'"{value}"'
    return as_typed(value)


def _as_values(axis: Range | list[Any]) -> str:
    return str(axis) if isinstance(axis, Range) else ",".join(map(_as_one_value, axis))


def _repeat_command(grid: Grid, base: RunSpec, hosts: list[str], request: Request) -> str:
    program = [] if grid.base.command else [grid.script.origin]
    words = ["gpu-experiment", "sweep", *program, "--host", ",".join(hosts)]
    for name, values in grid.values.items():
        words += ["--set", f"{name}={_as_values(grid.space.get(name, values))}"]
    if grid.gpus:
        words += ["--gpus", ",".join(map(str, grid.gpus))]
    repeated = {"best", "each_host", "trials", "sampler", "seeds", "stop_early", "at_once"}
    for name, value in request.model_dump(include=repeated, exclude_defaults=True).items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words + base.command_line())
