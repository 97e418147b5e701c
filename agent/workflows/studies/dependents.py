"""Keeps the notes of studies true when something outside the study ends or revises one of their runs."""

import asyncio
from collections.abc import Sequence

from agent.core.errors import UsageError
from agent.core.run import Run
from agent.core.store import RunStore
from agent.notes.notebook import Notebook
from agent.runs.context import Context
from agent.workflows.studies.compare import summary
from agent.workflows.studies.sweep import note


async def on_runs_ended(context: Context, runs: Sequence[Run]) -> None:
    """Write the note of each sweep whose last unfinished run is among these."""
    if members := [run for run in runs if run.part_of and run.is_published]:
        try:
            await asyncio.to_thread(note.settle, context.store, members)
        except UsageError as error:  # A note that cannot be written must not hide the runs.
            context.progress.notice(str(error))


def on_run_revised(store: RunStore, run: Run) -> Run:
    """Rewrite every note that shows a run, after it was verified, retracted or restored."""

    def withdraw_verification(original: Run) -> None:
        original.verifications = [done for done in original.verifications if run.id not in done.reruns]

    if run.retracted and run.verifies and (store.folder(run.verifies) / "run.json").is_file():
        on_run_revised(store, store.update(run.verifies, withdraw_verification))
    if run.started_at:
        notebook = Notebook(store.workspace)
        run = notebook.update_memory(notebook.write_note(run))
    note.renew(store, [run])
    for _, comparison in summary.concluded(store, run.id):
        comparison.conclude(store.workspace, comparison.state)
    return run


def resolve_original_run(store: RunStore, run_id: str) -> Run:
    """Find a run. `last` skips the extra runs of `verify` and `run --repeat`, and means the run in the note."""
    run = store.find(run_id)
    if run_id != "last" or not run.is_published or run.retracted:
        return run
    return store.find(run.verifies or summary.first_process(store, run) or run.id)
