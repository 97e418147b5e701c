"""`forget`: retracts a run's findings, or gives up on a run whose host is gone. Nothing is deleted."""

import asyncio

from agent.core.errors import HostError, LabError, UsageError
from agent.core.run import Run, State
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.workflows.publish import publish
from agent.workflows.studies.dependents import on_run_revised, resolve_original_run

# These errors come from this machine, so they do not show that the host is gone.
_LOCAL_ERROR_KINDS = ("disk_full", "read_only", "storage", "locked", "settings", "toml", "profile")


async def forget(context: Context, run_id: str, undo: bool) -> Run:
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
    await publish(handle)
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
