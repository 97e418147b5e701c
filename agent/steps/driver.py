"""Takes one stored run as far as it can go: started once, followed, fetched, noted and remembered."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from agent.config import load_settings
from agent.errors import HostError, LabError, LinkLost, UsageError, storage_errors
from agent.hosts.channel import Channel
from agent.hosts.pool import Pool
from agent.hosts.profile import Profile, load_profile
from agent.hosts.replies import Fetched, Listing, Status, Survey
from agent.masking import printed_passwords
from agent.notes import Notebook
from agent.progress import Progress
from agent.runs import Run, State
from agent.steps import attach, checks, launch
from agent.steps.outcome import conclude, leave_on_host, note_progress
from agent.store import RunStore
from agent.worker.folder import ENDED, MAX_LISTED, STARTING
from agent.worker.outputs import walk
from gpuexp.units import quantity

T = TypeVar("T")
# The host refused before any supervisor existed, so the run is known not to have started.
_REFUSALS = ("disk_full", "read_only", "locks", "supervisor", "rejected")


def _about_idling(profile: Profile) -> str | None:
    if not profile.on_idle:
        return None
    after = f"on_idle runs when {profile.name} has been idle for {profile.idle_minutes:g} min"
    if profile.disk_outlives_stop:
        return f"{after}, even if the results have not been fetched by then."
    return (
        f"{after} and all results are fetched, so the box stays on until you `wait` for the run. "
        f"If its disk outlives a stop, set disk_outlives_stop = true in hosts/{profile.name}.toml."
    )


class Driver:
    """Every method can be cut off at any point and called again, by this process or another."""

    def __init__(self, pool: Pool, run: Run, progress: Progress) -> None:
        self.run = run
        self._pool, self._progress = pool, progress
        self._store = RunStore(pool.workspace)
        self._folder = self._store.folder(run.id)
        self._settings = load_settings(pool.workspace)
        self._shown: tuple[State, str | None] | None = None
        progress.following(run)

    async def carry_on(self, detach: bool, found: Survey | None = None) -> None:
        """Whichever steps are missing; with `detach`, up to the start. A new run comes with its survey."""
        if found or (detach and not self.run.ended and not self.run.placement.accepted):
            await self.start(found, confirm=detach)
            if detach and (said := _about_idling(load_profile(self._pool.workspace, self.run.host))):
                self._progress.notice(said)
        if not detach:
            await self.wait()
            await self.finish()

    async def start(self, found: Survey | None = None, confirm: bool = True) -> None:
        """Without `confirm`, a supervisor that cannot start shows only in `wait`, which tries once more."""

        async def start(channel: Channel) -> None:
            profile = load_profile(self._pool.workspace, self.run.host)
            survey = found or await checks.survey(channel, profile)
            checks.require_usable(survey, profile.name, self.run.allow_busy, self.run.gpus)
            try:
                pushed, status = await launch.start(
                    channel,
                    self.run,
                    self._folder,
                    profile,
                    survey,
                    self._pool.workspace,
                    self._progress.notice,
                    confirm,
                )
            except HostError as error:
                if error.kind in _REFUSALS:
                    self._end_without_results(State.FAILED, error.message)
                if error.kind == "rejected":
                    raise UsageError(error.kind, error.message, error.hint) from error
                raise
            sent = f"{pushed.sent_files} sent ({quantity(pushed.sent_bytes, 'bytes')})"
            self._progress.step("push", f"{pushed.files} files, {sent if pushed.sent_files else 'all there already'}")
            self._on_status(status)
            shutil.rmtree(self._folder / "carried", ignore_errors=True)  # Copies, kept only until the host had them.

        try:
            await self._on_host(start, patient=True)
        except asyncio.CancelledError:
            self.note_interruption()
            raise

    def note_interruption(self) -> None:
        """So that only a command that names the run starts it."""
        if not self.run.placement.accepted:
            self.run = self._store.update(self.run.id, lambda run: setattr(run.placement, "interrupted", True))

    async def wait(self) -> None:
        """Follow the run to its end, starting it first if its client died before it could."""
        while not self.run.ended:
            await self.refresh(follow=True)
            if not self.run.ended:
                await self.start()

    async def refresh(self, follow: bool = False) -> None:
        """Fetch what is new, and conclude the run if it has ended."""
        if self.run.ended:
            return
        accepted = self.run.placement.accepted

        async def sync(channel: Channel) -> Status:
            arguments = (self.run, self._folder, self._settings, follow, self._on_status, self._progress.log)
            return await attach.sync(channel, *arguments, printed_passwords(self._pool.workspace))

        status = await self._on_host(sync, patient=follow)
        with self._naming_the_run():
            if status.state == "absent":
                self._require_same_box()
                if accepted:
                    self._end_without_results(State.LOST, "the host no longer has its folder")
            elif status.state in ENDED:
                change = partial(conclude, status=status, folder=self._folder)
                self.run = await asyncio.to_thread(self._store.update, self.run.id, change)
                self._report_end()
                await self._tell_fetched()

    async def fetch(self, pattern: str, limited: bool) -> Fetched:
        """Bring back the files that match, whether or not the run has ended."""
        limits = self._settings if limited else None

        async def fetch(channel: Channel) -> Fetched:
            passwords = printed_passwords(self._pool.workspace)
            return await attach.fetch(channel, self.run, self._folder, pattern, limits, passwords)

        fetched = await self._on_host(fetch, patient=True)
        if fetched.absent:
            self._require_same_box()
        elif self.run.unfetched:
            left, count = fetched.remaining, fetched.remaining_count
            if len(self.run.left_on_host) < MAX_LISTED:  # A file that was edited or deleted here is not one of them.
                left = [one for one in self.run.left_on_host if one.path in {other.path for other in left}]
                count = len(left)
            change = partial(leave_on_host, left=left, count=count)
            before, self.run = self.run, self._store.update(self.run.id, change)
            await self._tell_fetched()
            if self.run.note and self.run != before:
                self.run = await asyncio.to_thread(Notebook(self._pool.workspace).write_note, self.run)
        return fetched

    async def _tell_fetched(self) -> None:
        """For the hooks, one of which may be waiting to switch the box off."""
        workdir = self.run.placement.workdir

        async def tell(channel: Channel) -> None:
            whole = {}
            # Runs from before the profile had hooks were fetched without a word.
            for run_id in Listing.parse({"ids": await channel.call("unfetched", workdir=workdir)}, channel.host).ids:
                with suppress(OSError, UsageError):
                    if (run := self._store.load(run_id)).fetched and not run.unfetched:
                        whole[run_id] = True
            await channel.call("fetched", workdir=workdir, whole=whole | {self.run.id: not self.run.unfetched})

        if self.run.placement.has_hooks or load_profile(self._pool.workspace, self.run.host).on_idle:
            with suppress(HostError):
                await self._on_host(tell, patient=False)

    async def cancel(self) -> None:
        async def cancel(channel: Channel) -> None:
            await channel.call("cancel", workdir=self.run.placement.workdir, run_id=self.run.id)

        await self.refresh()  # Also proves that the profile still leads to the run's box.
        if not self.run.ended:
            await self._on_host(cancel, patient=True)
            await self.refresh(follow=True)

    async def finish(self) -> None:
        """Write the note and MEMORY.md of an ended run, where that is still to do."""
        if not self.run.ended or self.run.finished:
            return
        notebook, problems = Notebook(self._pool.workspace), []
        if self.run.note is None:
            try:
                with self._naming_the_run():
                    self.run = await asyncio.to_thread(notebook.write_note, self.run)
                self._progress.step("note", str(self.run.note))
            except LabError as error:  # A damaged note is no reason to keep the findings out of MEMORY.md.
                problems.append(error)
        if not self.run.counts:
            self._progress.step("memory", "left as it was")
        elif not self.run.remembered:
            with self._naming_the_run():
                self.run = await asyncio.to_thread(notebook.update_memory, self.run)
            self._progress.step("memory", "MEMORY.md")
        for problem in problems:
            problem.context = self.run.as_json()
            raise problem

    async def _on_host(self, action: Callable[[Channel], Awaitable[T]], patient: bool) -> T:
        with self._naming_the_run():
            profile = load_profile(self._pool.workspace, self.run.host)
            patience_s = self._settings.reconnect_s if patient else 0
            return await self._pool.use(profile, action, patience_s, self._progress.notice)

    @contextmanager
    def _naming_the_run(self) -> Iterator[None]:
        try:
            with storage_errors():
                yield
        except LabError as error:
            error.context = self.run.as_json()
            if not self.run.ended or self.run.started_at:
                first = "The run is not lost." if isinstance(error, LinkLost) else error.hint
                error.hint = f"{first} To carry on with the run: gpu-experiment wait {self.run.id}"
            raise

    def _on_status(self, status: Status) -> None:
        self.run = self._store.update(self.run.id, partial(note_progress, status=status))
        self._progress.following(self.run)
        waiting = status.state in ("queued", "running") and status.reason != STARTING
        if waiting and (self.run.state, self.run.reason) != self._shown:
            self._shown = self.run.state, self.run.reason
            where = (
                f"queued: {self.run.reason}" if self.run.state is State.QUEUED else f"running on {self.run.device.name}"
            )
            where += f": {status.reason}" if status.reason and self.run.state is State.RUNNING else ""
            self._progress.step("run", f"{self.run.id} {where}")

    def _require_same_box(self) -> None:
        endpoint = load_profile(self._pool.workspace, self.run.host).endpoint
        if endpoint != self.run.placement.endpoint:
            message = f"The run was sent to {self.run.placement.endpoint}, but {self.run.host} is now {endpoint}."
            raise HostError("moved", message, "If the earlier one still exists, point the profile back at it.")

    def _end_without_results(self, state: State, reason: str) -> None:
        def end(run: Run) -> None:
            if not run.ended:
                run.state, run.reason = state, reason

        self.run = self._store.update(self.run.id, end)

    def _report_end(self) -> None:
        took = "" if self.run.wall_s is None else f" after {quantity(round(self.run.wall_s, 2), 's')}"
        self._progress.step("run", f"{self.run.state}{took}")
        self._progress.step("fetch", f"log and {sum(1 for _ in walk(self._folder / 'files'))} files in {self.run.dir}")
