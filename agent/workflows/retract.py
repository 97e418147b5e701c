"""`forget`: retract a run's findings, or give up on a run whose host is gone. Nothing is deleted."""

import asyncio

from agent.core.errors import HostError, LabError, UsageError
from agent.core.events import Progress
from agent.core.run import Run, State
from agent.core.store import RunStore
from agent.hosts.pool import Pool
from agent.notes import Notebook
from agent.runs.handle import RunHandle
from agent.workflows.studies.compare.summary import concluded
from agent.workflows.studies.sweep import note as sweep_note
from agent.workflows.studies.verify import withdraw

_GIVEN_UP = "given up, and it may still be going on its host."
_NOT_THE_HOSTS_END = ("disk_full", "read_only", "storage", "locked", "settings", "toml", "profile")


async def forget(pool: Pool, run_id: str, undo: bool, progress: Progress) -> Run:
    store, notebook = RunStore(pool.workspace), Notebook(pool.workspace)
    run = store.find(run_id)
    if undo and not run.retracted:
        raise UsageError("not_retracted", f"Run {run.id} has not been retracted.", "There is nothing to undo.")
    if undo and not run.fetched and (run.reason or "").startswith(_GIVEN_UP):
        return await _take_back(pool, run, progress)
    gone = None if run.ended else await _why_gone(RunHandle(pool, run, progress))

    def change(stored: Run) -> None:
        stored.retracted = not undo
        stored.remembered &= undo
        if not stored.ended:  # Not `lost`, which needs the host's word that the process is gone.
            stored.state, stored.reason = State.CANCELLED, f"{_GIVEN_UP} {gone}"

    def write(run: Run) -> Run:
        original = withdraw(run, store)
        run = notebook.update_memory(notebook.write_note(run)) if run.started_at else run
        sweep_note.renew(store, [run, original or run])
        for _, comparison in concluded(store, run.id):
            comparison.conclude(pool.workspace, comparison.state)
        return run

    return await asyncio.to_thread(write, store.update(run.id, change))


async def _take_back(pool: Pool, run: Run, progress: Progress) -> Run:
    """The run is again whatever its host says. One that never got there is not started unasked."""

    def change(stored: Run) -> None:
        stored.state = State.RUNNING if stored.started_at else State.QUEUED
        stored.retracted, stored.reason, stored.note, stored.seal = False, None, None, None
        stored.placement.interrupted = not stored.placement.accepted

    driver = RunHandle(pool, RunStore(pool.workspace).update(run.id, change), progress)
    try:
        await driver.refresh()
    except HostError as error:
        return driver.run.model_copy(update={"unreachable": str(error)})
    await driver.finish()
    return driver.run


async def _why_gone(driver: RunHandle) -> str | None:
    """None if the run turns out to have ended. One that is seen to go on is refused, or it would be paid for unseen."""
    try:
        await driver.refresh()
    except LabError as error:
        if error.kind in _NOT_THE_HOSTS_END:
            raise
        return error.message
    if not (run := driver.run).ended:
        message = f"Run {run.id} is still {run.state}, and host {run.host} answers."
        raise UsageError("not_ended", message, f"End it first: gpu-experiment cancel {run.id}")
    return None
