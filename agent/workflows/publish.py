"""Takes a stored run through to its note and MEMORY.md, and keeps true the notes of the studies that show it."""

import asyncio
from collections.abc import Sequence

from agent.core.errors import LabError, UsageError
from agent.core.profile import Profile
from agent.core.replies import Survey
from agent.core.run import Run
from agent.core.store import RunStore
from agent.notes.notebook import Notebook
from agent.notes.render import preload
from agent.runs.context import Context
from agent.runs.handle import RunHandle


async def complete(handle: RunHandle, survey: Survey | None = None) -> None:
    """Do whichever steps the run still lacks. A new run comes with the survey that admitted it."""
    if survey:
        await handle.start(survey, confirm=False)
        asyncio.get_running_loop().run_in_executor(None, _preload, handle.run)  # While the host is busy with the run.
    await handle.wait()
    await publish(handle)


def _preload(run: Run) -> None:
    """Do the imports and compile the patterns that most runs need at their end."""
    if not run.source.uses_kit:
        import agent.results.readers.documents
        import agent.results.reported

        agent.results.keys.meaning("warm_up")
    preload()


async def detach(handle: RunHandle, survey: Survey | None = None) -> None:
    """Make sure that the host has the run, and leave it there."""
    if not handle.run.ended and not handle.run.placement.accepted:
        await handle.start(survey)
        if (profile := handle.context.profile(handle.run.host)).on_idle:
            handle.context.progress.notice_once(_when_on_idle_runs(profile))


async def publish(handle: RunHandle) -> None:
    """Write the note and MEMORY.md of an ended run, where that is still to do."""
    if not handle.run.ended or handle.run.is_published:
        return
    notebook, progress, problem = Notebook(handle.context.workspace), handle.context.progress, None
    if handle.run.note is None:
        try:
            with handle.naming_the_run():
                handle.run = await asyncio.to_thread(notebook.write_note, handle.run)
            progress.step("note", str(handle.run.note))
        except LabError as error:  # A damaged note is no reason to keep the findings out of MEMORY.md.
            problem = error
    if not handle.run.belongs_in_memory:
        progress.step("memory", "MEMORY.md is unchanged")
    elif not handle.run.remembered:
        with handle.naming_the_run():
            handle.run = await asyncio.to_thread(notebook.update_memory, handle.run)
        progress.step("memory", "MEMORY.md")
    if problem:
        problem.context = handle.run.as_json()
        raise problem


def _when_on_idle_runs(profile: Profile) -> str:
    after = f"on_idle runs when {profile.name} has been idle for {profile.idle_minutes:g} min"
    if profile.disk_outlives_stop:
        return f"{after}, even if the results have not been fetched by then."
    return (
        f"{after} and all results are fetched, so the host stays on until you `wait` for the run. "
        f"If its disk outlives a stop, set disk_outlives_stop = true in hosts/{profile.name}.toml."
    )


async def on_runs_ended(context: Context, runs: Sequence[Run]) -> None:
    """Write the note of each sweep whose last unfinished run is among these."""
    if members := [run for run in runs if run.part_of and run.is_published]:
        from agent.workflows.studies.sweep import note  # Few runs are part of a study.

        try:
            await asyncio.to_thread(note.settle, context.store, members)
        except UsageError as error:  # A note that cannot be written must not hide the runs.
            context.progress.notice(str(error))


def on_run_revised(store: RunStore, run: Run) -> Run:
    """Rewrite every note that shows a run, after it was verified, retracted or restored."""
    from agent.workflows.studies.compare import summary
    from agent.workflows.studies.optimize import note as optimization
    from agent.workflows.studies.sweep import note

    def withdraw_verification(original: Run) -> None:
        original.verifications = [done for done in original.verifications if run.id not in done.reruns]

    if run.retracted and run.verifies and (store.folder(run.verifies) / "run.json").is_file():
        on_run_revised(store, store.update(run.verifies, withdraw_verification))
    if run.started_at:
        notebook = Notebook(store.workspace)
        run = notebook.update_memory(notebook.write_note(run))
    note.renew(store, [run])
    optimization.renew(store, run)
    for _, comparison in summary.concluded(store, run.id):
        comparison.conclude(store.workspace, comparison.state)
    return run


def resolve_original_run(store: RunStore, run_id: str) -> Run:
    """Find a run. `last` skips the extra runs of `verify` and `run --repeat`, and means the run in the note."""
    from agent.workflows.studies.compare import summary

    run = store.find(run_id)
    if run_id != "last" or not run.is_published or run.retracted:
        return run
    return store.find(run.verifies or summary.first_process(store, run) or run.id)
