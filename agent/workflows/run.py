"""What can be done with one run: start it, wait for it, cancel it, fetch its files, write about it and retract it."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

from agent.core import catalog
from agent.core.errors import HostError, LabError, UsageError
from agent.core.events import Progress
from agent.core.files import is_named, list_files
from agent.core.run import Remark, Run, State
from agent.core.settings import Lang
from agent.core.spec import RunSpec
from agent.core.text import counted
from agent.core.workspace import Workspace
from agent.notes.notebook import Notebook
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.runs.live import Followed
from agent.runs.prepare import Program, admit, prepare
from agent.workflows import publish
from agent.workflows.publish import on_run_revised, on_runs_ended, resolve_original_run
from gpuexp.signature import ParameterError

AT_ONCE = 32  # Runs followed on one host. Each takes a thread in its worker.

# These errors come from this machine, so they do not show that the host is gone.
_LOCAL_ERROR_KINDS = ("disk_full", "read_only", "storage", "locked", "settings", "toml", "profile")

VALIDATION = "gpu_validate"
SPARE_MINUTES = 20


def _handle(context: Context, run_id: str) -> RunHandle:
    return RunHandle(context, context.store.find(run_id))


async def _publish(handle: RunHandle) -> None:
    await publish.publish(handle)
    await on_runs_ended(handle.context, [handle.run])


async def newest(context: Context, limit: int | None = None) -> list[Run]:
    found = context.store.newest_first(damaged=lambda error: context.progress.notice(error.message))
    return await asyncio.to_thread(lambda: list(islice(found, limit)))


async def start(context: Context, program: Program, host: str | None, spec: RunSpec, detach: bool) -> Run:
    context.policy.require_asked()
    prepared = await prepare(context, program, host, spec)
    if earlier := prepared.run.resumed_from:  # Resuming it may have been the first news of its end.
        await _publish(_handle(context.silent(), earlier))
    handle = await admit(context, prepared)
    await (publish.detach if detach else publish.complete)(handle, prepared.survey)
    return handle.run


async def wait(context: Context, run_id: str) -> Run:
    await publish.complete(handle := _handle(context, run_id))
    await on_runs_ended(context, [handle.run])
    return handle.run


async def status(context: Context, followed: Followed, run_id: str) -> Run:
    """Return the run as it is now. While it is running, it has its step, latest values and time left."""
    run = await refreshed(context, run_id)
    if run.state is not State.RUNNING or (run.source.uses_kit and not run.metrics):
        followed.forget(run.id)
        return run
    latest = await asyncio.to_thread(followed.read, run, context.store.folder(run.id), lambda read: read.latest())
    return run.model_copy(update={"latest": latest})


async def refreshed(context: Context, run_id: str) -> Run:
    handle = _handle(context, run_id)
    try:
        await handle.refresh(with_results=True)
    except HostError as error:
        return handle.run.model_copy(update={"unreachable": str(error)})
    try:
        await publish.publish(handle)
    except LabError as error:  # A note that cannot be written must not hide the run.
        handle.run.warnings.append(Remark(text=str(error)))
    await on_runs_ended(context, [handle.run])
    return handle.run


async def cancel(context: Context, run_id: str) -> Run:
    await (handle := _handle(context, run_id)).cancel()
    await _publish(handle)
    return handle.run


async def fetch(context: Context, run_id: str) -> Run:
    await (handle := _handle(context, run_id)).refresh()
    return handle.run


async def wait_all(context: Context) -> list[Run]:
    """Return the runs oldest first. One that cannot be followed gets `unreachable`, and holds up no other."""
    stored = context.store.newest_first(lambda error: context.progress.notice(error.message))
    runs = await asyncio.to_thread(lambda: [run for run in stored if not run.is_published][::-1])
    slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
    if runs:
        context.progress.notice(f"Waiting for {counted(len(runs), 'run')}.")

    async def reach(host: str) -> None:
        await context.on_host(context.profile(host), lambda client: client.ping())

    # Each host is tried once. Otherwise every run on a host that is off would wait out the time limit in turn.
    reached = {host: asyncio.ensure_future(reach(host)) for host in {run.host for run in runs if not run.ended}}

    async def finish(run: Run) -> Run:
        handle = RunHandle(context.silent(), run)
        try:
            if not run.ended:
                await reached[run.host]
            async with slots[run.host]:
                if run.placement.interrupted and not run.placement.accepted:
                    await handle.refresh()
                    if not handle.run.placement.accepted:  # The user stopped it, and may have run a fix since.
                        await handle.cancel()
                await publish.complete(handle)
        except LabError as error:
            context.progress.notice(f"{run.id}: {error}")
            if isinstance(error, HostError) or not handle.run.ended:
                return handle.run.model_copy(update={"unreachable": str(error)})
            handle.run.warnings.append(Remark(text=str(error)))
        else:
            context.progress.notice(f"{run.id}: {handle.run.state}")
        return handle.run

    finished = await asyncio.gather(*map(finish, runs))
    await on_runs_ended(context, finished)
    return finished


async def copy_log(context: Context, run_id: str, write: Callable[[bytes], object], follow: bool) -> Run:
    run = context.store.find(run_id)
    with (context.store.folder(run.id) / "log.txt").open("rb") as log:

        class Copier(Progress):
            # It reads the file and not the event, since another client may have fetched earlier bytes.
            def log(self, data: bytes) -> None:
                while chunk := log.read(2**20):
                    write(chunk)

        Copier().log(b"")
        run = await (wait if follow else refreshed)(context.reporting_to(Copier()), run.id)
        Copier().log(b"")
    return run


def local_files(context: Context, run_id: str) -> list[str]:
    return [name for name, _ in list_files(context.store.folder(context.store.find(run_id).id) / "files")]


async def fetch_files(context: Context, run_id: str, pattern: str | None) -> dict[str, Any]:
    """Return the run, with the matching `files` that are now local, those `changing` as they came, and those `left`."""
    await (handle := _handle(context, run_id)).refresh()
    run, changing, left, on_host = handle.run, [], [], []

    def matching() -> list[str]:
        """A pattern is a glob, or a file's path on the host."""
        names = local_files(context, run.id)
        return [name for name in names if not pattern or is_named(pattern, name) or pattern.endswith(f"/{name}")]

    # The host of a run that is fully downloaded may well be off, so it is asked only if need be.
    if not run.fetched or run.unfetched or (pattern and not matching()):
        fetched = await handle.fetch(pattern, limited=context.policy.is_model or pattern is None)
        changing, left, on_host = fetched.changing, fetched.left, fetched.examples
        if fetched.absent and run.unfetched:
            raise UsageError("not_found", f"Host {run.host} no longer has run {run.id}.", "Run it again.")
        if run.note and handle.run != run:
            handle.run = await asyncio.to_thread(Notebook(context.workspace).write_note, handle.run)
    if not (files := matching()) and pattern and not left:
        known = list(dict.fromkeys([*local_files(context, run.id), *on_host]))
        hint = f"Its files: {', '.join(known[:20]) or 'none yet'}."
        raise UsageError("not_found", f"No file of run {run.id} matches {pattern!r}.", hint)
    return handle.run.as_json() | {"files": files, "changing": changing, "left": [one.model_dump() for one in left]}


async def write_note(context: Context, run_id: str, lang: Lang | None, commentary: str | None) -> Run:
    handle = await _ended(context, run_id)
    await _add_commentary(handle, "commentary", commentary)
    run = await asyncio.to_thread(Notebook(context.workspace).write_note, handle.run, lang)
    await on_runs_ended(context, [run])
    return run


async def update_memory(context: Context, run_id: str, commentary: str | None) -> Run:
    notebook, handle = Notebook(context.workspace), await _ended(context, run_id)
    if commentary and not (run := handle.run).belongs_in_memory:
        why = "retracted" if run.retracted else "profiled" if run.profile else run.state
        raise UsageError("no_findings", f"Run {run.id} is {why}, so MEMORY.md omits it.", "Use write_note.")
    await _add_commentary(handle, "memory_commentary", commentary)
    run = handle.run if handle.run.note else await asyncio.to_thread(notebook.write_note, handle.run)
    await on_runs_ended(context, [run])
    return await asyncio.to_thread(notebook.update_memory, run)


async def _add_commentary(handle: RunHandle, field: str, commentary: str | None) -> None:
    """Store a model's words in the run itself, so that they can never appear beside another run's figures."""
    if commentary is not None:
        from agent.notes.commentary import require_grounded

        await asyncio.to_thread(require_grounded, commentary, handle.run, handle.context.store.folder(handle.run.id))
        await handle.update(lambda stored: setattr(stored, field, commentary.strip() or None))


async def _ended(context: Context, run_id: str) -> RunHandle:
    await (handle := _handle(context, run_id)).refresh()
    if not (run := handle.run).ended:
        raise UsageError("not_ended", f"Run {run.id} is still {run.state}.", "Wait for it to end first.")
    if run.started_at is None:
        raise UsageError("not_started", f"Run {run.id} never started, so it has no results.", "Run it again.")
    return handle


async def forget(context: Context, run_id: str, undo: bool) -> Run:
    """Retract a run's findings, or give up on a run whose host is gone. Nothing is deleted."""
    handle = RunHandle(context, run := resolve_original_run(context.store, run_id))
    if undo and not run.retracted:
        raise UsageError("not_retracted", f"Run {run.id} has not been retracted.", "There is nothing to undo.")
    if undo and run.state is State.CANCELLED and not run.fetched:  # Only giving up cancels a run without its host.
        return await _follow_again(handle)
    why_gone = None if run.ended else await _why_gone(handle)

    def change(stored: Run) -> None:
        stored.retracted = not undo
        stored.remembered &= undo
        if not stored.ended:  # Not `lost`, which needs the host's word that the process is gone.
            stored.state = State.CANCELLED
            stored.reason = f"given up, and it may still be running on its host. {why_gone}"

    await handle.update(change)
    return await asyncio.to_thread(on_run_revised, context.store, handle.run)


async def _follow_again(handle: RunHandle) -> Run:
    """Make the run whatever its host says it is. One that never got there is not started unasked."""

    def change(stored: Run) -> None:
        stored.state = State.RUNNING if stored.started_at else State.QUEUED
        stored.retracted, stored.reason, stored.note, stored.seal = False, None, None, None
        stored.placement.interrupted = not stored.placement.accepted

    await handle.update(change)
    try:
        await handle.refresh()
    except HostError as error:
        return handle.run.model_copy(update={"unreachable": str(error)})
    await _publish(handle)
    return handle.run


async def _why_gone(handle: RunHandle) -> str | None:
    """Return None if the run turns out to have ended. A live run is an error, or it would cost money unseen."""
    try:
        await handle.refresh()
    except LabError as error:
        if error.kind in _LOCAL_ERROR_KINDS:
            raise
        return error.message
    if not (run := handle.run).ended:
        message = f"Run {run.id} is still {run.state}, and host {run.host} answers."
        raise UsageError("not_ended", message, f"End it first: gpu-experiment cancel {run.id}")
    return None


async def validation_options(
    context: Context, host: str | None, minutes: float | None, given: dict[str, Any]
) -> dict[str, Any]:
    """Return what `validate` asks of `run`: all of the host's GPUs, and on Slurm enough time."""
    if minutes is not None:
        _require_in_range(context.workspace, minutes)
    profile = context.profile(host)
    options: dict[str, Any] = {} if minutes is None else {"parameters": {"minutes": minutes}}
    if profile.slurm and minutes is not None:
        options["time"] = str(math.ceil(minutes) + SPARE_MINUTES)
    if not profile.slurm and "gpus" not in given:
        found = await context.on_host(profile, lambda client: client.survey())
        options["gpus"] = max(len(found.gpus), 1)
    return options | given


def _require_in_range(workspace: Workspace, minutes: float) -> None:
    """The experiment's own bounds, but `run` would speak of --set."""
    signature = catalog.find(workspace, VALIDATION).signature
    if signature and (declared := signature.parameters.get("minutes")):
        try:
            declared.coerce(minutes)
        except ParameterError as error:
            message = f"--minutes must be from {declared.minimum} to {declared.maximum}."
            raise UsageError("usage", message, "Try: --minutes 5") from error
