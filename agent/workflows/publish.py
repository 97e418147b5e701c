"""Takes a stored run through to its note and MEMORY.md."""

import asyncio

from agent.core.errors import LabError
from agent.core.profile import Profile
from agent.core.replies import Survey
from agent.notes.notebook import Notebook
from agent.runs.handle import RunHandle


async def complete(handle: RunHandle, survey: Survey | None = None) -> None:
    """Do whichever steps the run still lacks. A new run comes with the survey that admitted it."""
    if survey:
        await handle.start(survey, confirm=False)
    await handle.wait()
    await publish(handle)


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
