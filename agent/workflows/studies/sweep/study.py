"""One call of `sweep`: check it all, find what an earlier call left, run the rest, and write the note."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import Field

from agent.core.errors import HostError, UsageError
from agent.core.events import Progress
from agent.core.files import locked
from agent.core.profile import Profile, load_profile
from agent.core.run import State
from agent.core.secrets import forwarded, refuse_in_clear
from agent.core.settings import Strict, load_settings, validate
from agent.core.spec import RunSpec
from agent.core.store import RunStore, read_stored
from agent.core.workspace import Workspace
from agent.hosts.pool import Pool
from agent.runs.handle import RunHandle
from agent.runs.prepare import Program, find_script
from agent.workflows.studies import inputs
from agent.workflows.studies.placement import Scheduler
from agent.workflows.studies.runner import IDENTITY, RESUME_HINT, key_of
from agent.workflows.studies.sweep import commands, results
from agent.workflows.studies.sweep.grid import Grid, values_of
from agent.workflows.studies.sweep.note import write_note
from agent.workflows.studies.sweep.record import Record, Sweep, SweepStopped, already_running

_IDENTITY = IDENTITY | {"arguments", "command", "root", "data", "metrics", "name"}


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
    pool: Pool,
    experiment: Program,
    host: str | Sequence[str] | None,
    parameters: Mapping[str, Any],
    options: dict[str, Any],
    progress: Progress,
) -> Sweep:
    workspace = pool.workspace
    own = {key: value for key, value in options.items() if key in Request.model_fields}
    request = validate(Request, own, "usage", "sweep")
    base = validate(RunSpec, {key: value for key, value in options.items() if key not in own}, "usage", "sweep")
    names = [None] if host is None else dict.fromkeys(values_of("--host", host))
    profiles = [load_profile(workspace, name) for name in names]
    grid = _checked_grid(workspace, experiment, parameters, base, request, profiles)
    record = _record(workspace, grid, request, [profile.name for profile in profiles])
    if request.dry_run:
        return await _so_far(workspace, grid, record, request, profiles, progress)
    with locked(record.path(workspace).parent, instead_of_waiting=already_running()):
        found, stopped = await _so_far(workspace, grid, record, request, profiles, progress), None
        if request.cancel:
            await _cancel(pool, found, progress)
        else:
            stopped = await _run_points(pool, experiment, grid, found, profiles, request.detach, progress)
        if found.runs:
            await asyncio.to_thread(write_note, workspace, record)
            progress.step("note", str(found.note))
    if stopped:
        raise SweepStopped(stopped, found) if found.runs else stopped
    try:
        results.objective(found.done, request.best)
    except UsageError as error:
        error.context = found.as_json()
        raise
    return found


async def _run_points(
    pool: Pool, experiment: Program, grid: Grid, found: Sweep, profiles: list[Profile], detach: bool, progress: Progress
) -> HostError | None:
    """Points that an edit overtook run again. Only once, since a file may change all the time."""
    for is_first in (True, False):
        found.errors.clear()
        stopped = await Scheduler(pool, experiment, grid, found, profiles, detach, progress).run()
        edits = await asyncio.to_thread(inputs.superseded, found, RunStore(pool.workspace))
        again = is_first and not stopped and all(run.state is not State.CANCELLED for run in found.runs.values())
        _drop(found, edits, progress, again)
        if not (edits and again):
            break
    return stopped


def _checked_grid(
    workspace: Workspace,
    experiment: Program,
    parameters: Mapping[str, Any],
    base: RunSpec,
    request: Request,
    profiles: list[Profile],
) -> Grid:
    for key in base.model_dump(include={"resume", "profile"}, exclude_none=True):
        raise UsageError("usage", f"A sweep takes no {key}.", f"Use it on one point, with: run --{key}")
    if request.cancel and (request.fresh or request.detach or request.dry_run):
        raise UsageError("usage", "--cancel goes without --fresh, --detach and --dry-run.", "Leave those out.")
    hosts = [profile.name for profile in profiles if request.each_host]
    grid = Grid(find_script(workspace, experiment, base, None), base, parameters, request.gpus, hosts)
    for profile in profiles:
        for point in {point.gpus: point for point in grid.points}.values():
            grid.options(point).slurm_request(profile, grid.script)
        secrets = [name for name in profile.secret_env if os.environ.get(name)]
        refuse_in_clear(base.model_dump() | {"parameters": grid.values}, forwarded(profile, secrets))
    return grid


def _record(workspace: Workspace, grid: Grid, request: Request, hosts: list[str]) -> Record:
    """The swept values are no part of a sweep's identity, so a grid can grow and keep its points."""
    base, program = grid.base, grid.script.origin
    if base.command:  # It runs where it was typed, and the note's command must find this sweep from any folder.
        program = workspace.relative(grid.script.folder)
        base = base.model_copy(update={"root": None if program == "." else program})
    shared = base.model_dump(mode="json", include=_IDENTITY), grid.fixed, None if grid.gpus[1:] else grid.gpus
    return Record(
        id=f"sweep-{key_of(program, sorted(hosts), sorted(grid.points[0].axes), *shared)}",
        experiment=grid.base.name or grid.script.name,
        hosts=hosts,
        points=grid.points,
        fixed=grid.fixed,
        best=request.best,
        lang=grid.base.lang or load_settings(workspace).lang,
        command=commands.repeat(grid, base, hosts, request.each_host, request.best),
        shared=base.model_dump(mode="json", include=commands.SHARED, exclude_defaults=True),
    )


async def _so_far(
    workspace: Workspace, grid: Grid, record: Record, request: Request, profiles: list[Profile], progress: Progress
) -> Sweep:
    """The sweep with the earlier runs that still stand for its points."""
    store = RunStore(workspace)
    with suppress(FileNotFoundError):
        stored = read_stored(record.path(workspace), Record)
        record.runs, record.note = stored.runs, stored.note
    found = Sweep.of(record, store)
    if request.fresh:  # A run that is still going is kept, or it would hold its GPU with nobody to collect it.
        record.runs = {key: run.id for key in record.runs if (run := record.run_of(key, store)) and not run.ended}
        found = Sweep.of(record, store)
    if not request.cancel:
        edits = await inputs.edited_today(found, grid.script, grid.base.data, workspace)
        _drop(found, edits, progress, again=True)
    found.earlier = [point.label for point, _ in found.done]
    found.prices = {one.name: one.price_per_hour for one in profiles if one.price_per_hour is not None}
    return found


def _drop(found: Sweep, edits: inputs.Edits, progress: Progress, again: bool) -> None:
    inputs.drop(found, edits)
    if names := sorted({name for own in edits.values() for name in own}):
        listed = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        outcome = "they run again." if again else f"they are not ranked. {RESUME_HINT}"
        progress.notice(f"{listed} changed since {len(edits)} point(s) ran, so {outcome}")


async def _cancel(pool: Pool, found: Sweep, progress: Progress) -> None:
    if not found.runs:
        hint = "Add --cancel to the very command that started it; the sweep's note has that command."
        raise UsageError("unknown_sweep", "No such sweep has been started.", hint)

    async def cancel(key: str) -> None:
        driver = RunHandle(pool, found.runs[key], Progress())
        await driver.cancel()
        await driver.finish()
        found.runs[key] = driver.run
        progress.step("run", f"{key}: {driver.run.state}")

    # All at once, or each that ended would hand its GPU to the next in the queue.
    going = [key for key, run in found.runs.items() if not run.ended]
    for outcome in await asyncio.gather(*map(cancel, reversed(going)), return_exceptions=True):
        if outcome:
            raise outcome
