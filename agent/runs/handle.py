"""`RunHandle`: starts one stored run, follows it, and downloads its results."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from agent.core.errors import HostError, LabError, LinkLost, UsageError, storage_errors
from agent.core.files import list_files, uninterrupted
from agent.core.profile import Profile
from agent.core.replies import ENDED, MAX_LISTED, STARTING, Fetched, Status, Survey
from agent.core.run import Run, State
from agent.core.secrets import printed_passwords
from agent.core.text import counted, duration
from agent.hosts.client import HostClient
from agent.runs import check, download, launch, live
from agent.runs.context import Context
from agent.runs.outcome import conclude, leave_on_host, note_progress
from gpuexp.units import quantity

T = TypeVar("T")
# The host gave these errors before any supervisor existed, so the run is known not to have started.
_NEVER_STARTED = ("disk_full", "read_only", "locks", "supervisor", "rejected")


class RunHandle:
    """Every method can be cut off at any point and called again, by this process or another."""

    def __init__(self, context: Context, run: Run) -> None:
        self.context, self.run = context, run
        self._progress, self._folder = context.progress, context.store.folder(run.id)
        self._shown: tuple[State, str | None] | None = None
        self._saving: asyncio.Future[None] | None = None
        self._progress.following(run)

    @property
    def _profile(self) -> Profile:
        return self.context.profile(self.run.host)

    async def update(self, change: Callable[[Run], object]) -> None:
        """Change the stored run. Its lock may be held by another process, so this waits in a thread."""
        self.run = await asyncio.to_thread(self.context.store.update, self.run.id, change)

    async def start(self, survey: Survey | None = None, confirm: bool = True) -> None:
        """Upload the run and start it. Without `confirm`, a supervisor that cannot start shows only in `wait`."""

        async def start(host: HostClient) -> None:
            found = survey or await host.survey()
            check.require_usable(found, host.name, self.run.allow_busy, self.run.gpus)
            try:
                pushed, status = await launch.start(self.context, host, self.run, found, confirm)
            except HostError as error:
                if error.kind in _NEVER_STARTED:
                    await self._end_without_results(State.FAILED, error.message)
                if error.kind == "rejected":
                    raise UsageError(error.kind, error.message, error.hint) from error
                raise
            sent = f"{pushed.sent_files} sent ({quantity(pushed.sent_bytes, 'bytes')})"
            files = counted(pushed.files, "file")
            self._progress.step("push", f"{files}, {sent if pushed.sent_files else 'all there already'}")
            self.run = await uninterrupted(
                self.context.store.update, self.run.id, partial(note_progress, status=status)
            )
            self._show(status)
            if self.run.resumed_from:  # These copies were kept only until the host had them.
                await asyncio.to_thread(shutil.rmtree, self._folder / "carried", ignore_errors=True)

        try:
            await self._on_host(start, patient=True)
        except asyncio.CancelledError:
            await self.mark_interrupted()
            raise

    async def mark_interrupted(self) -> None:
        """Record a Ctrl-C before the start, so that only a command that names the run starts it later."""

        def mark(run: Run) -> None:
            run.placement.interrupted = not run.placement.accepted

        self.run = await uninterrupted(self.context.store.update, self.run.id, mark)
        self._progress.following(self.run)

    async def wait(self) -> None:
        """Follow the run to its end. Start it first if its client died before it could."""
        while not self.run.ended:
            await self.refresh(follow=True)
            if not self.run.ended:
                await self.start()

    async def refresh(self, follow: bool = False, with_results: bool = False) -> None:
        """Download what is new, and store the result if the run has ended.

        `with_results` also copies what a running script's result files have gained, in the same round trip.
        """
        if self.run.ended:
            return
        accepted = self.run.placement.accepted

        async def sync(host: HostClient) -> Status:
            passwords, settings = printed_passwords(self.context.workspace), self.context.settings
            is_wanted = with_results and accepted and not self.run.source.uses_kit
            beside = await live.copier(host, self.run, self._folder, settings) if is_wanted else None
            on_status, on_log = self._on_status, self._progress.log
            try:
                return await download.sync(
                    host, self.run, self._folder, settings, follow, on_status, on_log, passwords, beside
                )
            finally:
                saving, self._saving = self._saving, None
                if saving:
                    await saving

        status = await self._on_host(sync, patient=follow)
        with self.naming_the_run():
            if status.state == "absent":
                self._require_same_host()
                if accepted:
                    await self._end_without_results(State.LOST, "the host no longer has its folder")
            elif status.state in ENDED:
                await self.update(partial(conclude, status=status, folder=self._folder))
                await asyncio.to_thread(live.remove_copies, self._folder)
                self._show_end()
                await self._confirm_download()

    async def fetch(self, pattern: str | None, limited: bool) -> Fetched:
        """Download the files that match, whether or not the run has ended."""
        limits = self.context.settings if limited else None

        async def fetch(host: HostClient) -> Fetched:
            passwords = printed_passwords(self.context.workspace)
            return await download.fetch(host, self.run, self._folder, pattern, limits, passwords)

        fetched = await self._on_host(fetch, patient=True)
        if fetched.absent:
            self._require_same_host()
        elif self.run.unfetched:
            left, count = fetched.remaining, fetched.remaining_count
            if len(self.run.left_on_host) < MAX_LISTED:  # A file that was edited or deleted here is not one of them.
                left = [one for one in self.run.left_on_host if one.path in {other.path for other in left}]
                count = len(left)
            await self.update(partial(leave_on_host, left=left, count=count))
            await self._confirm_download()
        return fetched

    async def cancel(self) -> None:
        await self.refresh()  # This also proves that the profile still leads to the run's host.
        if not self.run.ended:
            await self._on_host(lambda host: host.cancel(self.run), patient=True)
            await self.refresh(follow=True)

    @contextmanager
    def naming_the_run(self) -> Iterator[None]:
        """Add the run, and the command that resumes it, to any error."""
        try:
            with storage_errors():
                yield
        except LabError as error:
            error.context = self.run.as_json()
            if not self.run.ended or self.run.started_at:
                error.resume_hint = f"To resume the run: gpu-experiment wait {self.run.id}"
                if isinstance(error, LinkLost):
                    error.advice = "The run is not lost."
            raise

    async def _on_host(self, action: Callable[[HostClient], Awaitable[T]], patient: bool) -> T:
        with self.naming_the_run():
            return await self.context.on_host(self._profile, action, patient)

    async def _confirm_download(self) -> None:
        """Tell the host which runs are downloaded. Its `on_idle` hook may be waiting for that to switch it off."""
        workdir = self.run.placement.workdir

        def is_downloaded(run_id: str) -> bool:
            try:
                run = self.context.store.load(run_id)
            except (OSError, UsageError):
                return False
            return run.fetched and not run.awaited

        async def tell(host: HostClient) -> None:
            # The host was not told of runs from before the profile had hooks.
            ids = await host.unfetched(workdir)
            whole = await asyncio.to_thread(dict.fromkeys, filter(is_downloaded, ids), True)
            await host.mark_fetched(workdir, whole | {self.run.id: not self.run.awaited})

        if self.run.placement.has_hooks or self._profile.on_idle:
            with suppress(HostError):
                await self._on_host(tell, patient=False)

    def _on_status(self, status: Status) -> None:
        """Show a change of state at once, and store it in order without holding up the channel."""
        before = self._saving

        async def save() -> None:
            if before:
                await before
            await self.update(partial(note_progress, status=status))

        self._saving = asyncio.ensure_future(save())
        self.run = self.run.model_copy(deep=True)
        note_progress(self.run, status)
        self._show(status)

    def _show(self, status: Status) -> None:
        run = self.run
        self._progress.following(run)
        if status.state not in ("queued", "running") or status.reason == STARTING:
            return
        if (run.state, run.reason) != self._shown:
            self._shown = run.state, run.reason
            if run.state is State.QUEUED:
                self._progress.step("run", f"{run.id} queued: {run.reason}")
            else:
                reason = f": {status.reason}" if status.reason else ""
                self._progress.step("run", f"{run.id} running on {run.device.name}{reason}")

    def _show_end(self) -> None:
        took = "" if self.run.wall_s is None else f" after {duration(self.run.wall_s)}"
        count = sum(1 for _ in list_files(self._folder / "files"))
        self._progress.step("run", f"{self.run.state}{took}")
        self._progress.step("fetch", f"log and {counted(count, 'file')} in {self.run.dir}")

    def _require_same_host(self) -> None:
        if (endpoint := self._profile.endpoint) != self.run.placement.endpoint:
            message = f"The run was sent to {self.run.placement.endpoint}, but {self.run.host} is now {endpoint}."
            raise HostError("moved", message, "If the earlier machine still exists, point the profile back at it.")

    async def _end_without_results(self, state: State, reason: str) -> None:
        def end(run: Run) -> None:
            if not run.ended:
                run.state, run.reason = state, reason

        await self.update(end)
