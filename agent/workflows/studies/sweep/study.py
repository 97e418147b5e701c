"""`sweep`: checks a grid, runs the points that have not succeeded yet, and writes the note."""

import asyncio
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from pydantic import Field

from agent.core.errors import UsageError
from agent.core.files import locked
from agent.core.profile import Profile
from agent.core.secrets import forwarded, refuse_in_clear
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec
from agent.core.store import read_stored
from agent.runs.context import Context
from agent.runs.prepare import Prepared, Program, find_script, slurm_request
from agent.workflows.studies.inputs import Edits, superseded
from agent.workflows.studies.runner import cancel_study, run_study
from agent.workflows.studies.study import FOLDER_OPTIONS, Checklist, StudyStopped, Trial, folder_key
from agent.workflows.studies.sweep import results
from agent.workflows.studies.sweep.grid import Grid, values_of
from agent.workflows.studies.sweep.note import write_note
from agent.workflows.studies.sweep.results import Record, Sweep, already_running
from gpuexp.signature import as_typed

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
    study = _SweepStudy(context, program, grid, request, profiles)
    if request.dry_run:
        await study.load(request.fresh)
        return study.result
    await (study.cancel() if request.cancel else run_study(study, fresh=request.fresh, detach=request.detach))
    found = study.result
    if found.runs:
        context.progress.step("note", str(found.note))
    if study.stopped:
        raise StudyStopped(study.stopped, found) if found.runs else study.stopped
    try:
        results.objective(found.done, request.best)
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
        trials = [
            Trial(
                key=point.label,
                title=f"{number}/{len(grid.points)} {point.label}",
                program=program,
                spec=grid.spec(point),
                hosts=(point.host,) if point.host else tuple(hosts),
                series=point.series if point.gpus else None,
            )
            for number, point in enumerate(grid.points, 1)
        ]
        super().__init__(context, trials)
        self._record = _new_record(context, grid, request, hosts)
        self._path = self._record.path(context.workspace)
        self._settings = {point.label: grid.fixed | point.settings for point in grid.points}
        self._prices = {one.name: one.price_per_hour for one in profiles if one.price_per_hour is not None}

    @property
    def result(self) -> Sweep:
        return Sweep(self._record, self.runs, self.errors, self.earlier, self._prices)

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._path.parent, instead_of_waiting=already_running())

    def stored_members(self) -> dict[str, str]:
        with suppress(FileNotFoundError):
            stored = read_stored(self._path, Record)
            self._record.runs, self._record.note = stored.runs, stored.note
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
    hosts = [profile.name for profile in profiles if request.each_host]
    grid = Grid(find_script(context, program, base), base, parameters, request.gpus, hosts)
    for profile in profiles:
        for point in {point.gpus: point for point in grid.points}.values():
            slurm_request(grid.spec(point), profile, grid.script)
        secrets = [name for name in profile.secret_env if os.environ.get(name)]
        refuse_in_clear(base.model_dump() | {"parameters": grid.values}, forwarded(profile, secrets))
    return grid


def _new_record(context: Context, grid: Grid, request: Request, hosts: list[str]) -> Record:
    """The swept values are no part of a sweep's id, so a grid can grow and keep its points."""
    base, program = grid.base, grid.script.origin
    if base.command:  # It runs where it was typed, and the note's command must find this sweep from any folder.
        program, cwd = context.workspace.relative(grid.script.folder), grid.script.cwd or None
        base = base.model_copy(update={"root": None if program == "." and not cwd else program, "cwd": cwd})
        program = os.path.normpath(os.path.join(program, grid.script.cwd))
    shared = base.model_dump(mode="json", include=_FOLDER_OPTIONS), grid.fixed, None if grid.gpus[1:] else grid.gpus
    return Record(
        id=f"sweep-{folder_key(program, sorted(hosts), sorted(grid.points[0].axes), *shared)}",
        experiment=grid.base.name or grid.script.name,
        hosts=hosts,
        points=grid.points,
        fixed=grid.fixed,
        best=request.best,
        lang=grid.base.lang or context.settings.lang,
        command=_repeat_command(grid, base, hosts, request.each_host, request.best),
        shared=base.model_dump(mode="json", include=_SHARED, exclude_defaults=True),
    )


def _as_one_value(value: object) -> str:
    """Text that would be parted or trimmed goes in quotes."""
    if isinstance(value, str) and not re.fullmatch(r"[\w./+=:@-]+|\[[\w,. ]*\]", value):
        return f"'{value}'" if '"' in value else f'"{value}"'
    return as_typed(value)


def _repeat_command(grid: Grid, base: RunSpec, hosts: list[str], each_host: bool, best: str | None) -> str:
    program = [] if grid.base.command else [grid.script.origin]
    words = ["gpu-experiment", "sweep", *program, "--host", ",".join(hosts)]
    for name, values in grid.values.items():
        words += ["--set", f"{name}={','.join(map(_as_one_value, values))}"]
    if grid.gpus:
        words += ["--gpus", ",".join(map(str, grid.gpus))]
    if each_host:
        words.append("--each-host")
    if best:
        words += ["--best", best]
    return shlex.join(words + base.command_line())
