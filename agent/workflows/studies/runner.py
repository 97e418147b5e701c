"""Runs the trials of any study: resumes what an earlier call left, starts the rest, and follows them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from agent.core.errors import HostError, UsageError
from agent.core.events import Progress, Step
from agent.core.run import Run, State
from agent.runs import check
from agent.runs.handle import RunHandle
from agent.runs.prepare import admit, prepare
from agent.workflows import publish
from agent.workflows.studies.placement import Placement
from agent.workflows.studies.study import Study, Trial

FATAL_ERROR_KINDS = ("usage", "data", "secret", "environment")  # These would fail every trial, so the study stops.
LOOK_AGAIN_S = 5  # How often to look for GPUs that someone else has released.


async def run_study(study: Study, *, fresh: bool = False, detach: bool = False, deadline: float | None = None) -> None:
    """Run a study until it proposes nothing more. At `deadline`, on the loop's clock, raise `TimeoutError`."""
    study.context.policy.require_asked()
    with study.lock():
        await study.load(fresh)
        runner = _Runner(study, fresh, detach, deadline)
        await runner.publish_ended()
        study.stopped = runner.why_unfinished()
        while trials := await study.next_trials():
            await runner.run(trials)
            study.stopped = runner.why_unfinished()
        await asyncio.to_thread(study.conclude)


async def cancel_study(study: Study) -> None:
    """Cancel the unfinished runs all at once. One by one, each would hand its GPU to the next in the queue."""

    async def cancel(key: str) -> None:
        await (handle := RunHandle(study.context.silent(), study.runs[key])).cancel()
        await publish.publish(handle)
        study.runs[key] = handle.run
        study.context.progress.step("run", f"{key}: {handle.run.state}")

    unfinished = [key for key, run in study.runs.items() if not run.ended]
    outcomes = await asyncio.gather(*map(cancel, reversed(unfinished)), return_exceptions=True)
    if error := next(filter(None, outcomes), None):
        raise error


class _Brief(Progress):
    """Passes on notices and waits, but not the steps and logs, which would bury a study's result."""

    def __init__(self, outer: Progress, side_by_side: bool) -> None:
        self._outer, self._side_by_side = outer, side_by_side

    def following(self, run: Run) -> None:
        if not self._side_by_side:
            self.run = run
            self._outer.following(run)

    def step(self, step: Step, detail: str) -> None:
        if step == "run" and self.run and self.run.state is State.QUEUED:
            self._outer.step(step, detail)

    def notice(self, text: str) -> None:
        self._outer.notice(text)

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        self._outer.transfer(name, done_bytes, total_bytes, elapsed_s)


class _Runner:
    def __init__(self, study: Study, fresh: bool, detach: bool, deadline: float | None) -> None:
        self._study, self._fresh, self._detach, self._deadline = study, fresh, detach, deadline
        self._progress = study.context.progress
        brief = _Brief(self._progress, side_by_side=study.parallel)
        self._context = study.context if study.shows_logs else study.context.reporting_to(brief)
        self._placement = Placement(study.context, study.parallel, detach)
        self._waiting: list[Trial] = []
        self._followers: set[asyncio.Task[None]] = set()

    async def publish_ended(self) -> None:
        for key, run in list(self._study.runs.items()):
            if run.ended and not run.is_published:
                with self._tolerating(key, run.host):
                    await publish.publish(handle := RunHandle(self._context, run))
                    self._study.runs[key] = handle.run

    async def run(self, trials: list[Trial]) -> None:
        study = self._study
        unfinished = [trial for trial in trials if trial.key in study.runs and not study.runs[trial.key].ended]
        self._waiting = [trial for trial in trials if trial not in unfinished]
        self._placement.add_trials(trials, study.hosts_of_series())
        try:
            await self._resume(unfinished)
            if study.parallel:
                await self._rehearse()
            if self._detach:
                await asyncio.gather(*self._followers)
            await self._fill_hosts(trials[0])
            while self._followers:
                timeout_s = LOOK_AGAIN_S if self._waiting or study.has_further_trials else None
                ended, _ = await asyncio.wait(self._followers, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                self._followers -= ended
                await asyncio.gather(*ended)
                await self._fill_hosts(trials[0])
        finally:
            for follower in self._followers:
                follower.cancel()
            await asyncio.gather(*self._followers, return_exceptions=True)

    def why_unfinished(self) -> HostError | None:
        """Return the error that keeps a trial from starting, or a run from reaching its note."""
        unusable = self._placement.unusable
        stuck = self._waiting or any(run.host in unusable and not run.is_published for run in self._study.runs.values())
        return list(unusable.values())[-1] if unusable and stuck else None

    async def _resume(self, trials: list[Trial]) -> None:
        runs = self._study.runs
        # Each host is tried once. Otherwise every run on a host that is off would wait out the time limit.
        for host in {runs[trial.key].host for trial in trials} if self._study.parallel else ():
            await self._placement.survey(host)
        for trial in trials:
            if (run := runs[trial.key]).host not in self._placement.unusable:
                self._announce(trial, f"resuming run {run.id[-8:]} on {run.host}")
                self._placement.running[trial.key] = run
                await self._spawn(trial, RunHandle(self._context, run), resumed=True)

    async def _rehearse(self) -> None:
        """Prepare the largest trial on each host, so that an error comes before any trial has cost anything."""
        for host in self._placement.usable(self._waiting):
            largest = max(self._waiting, key=lambda trial: trial.spec.gpus or 0)
            try:
                prepared = await prepare(self._context, largest.program, host, largest.spec, dry_run=True)
            except HostError as error:
                self._placement.give_up(host, error)
            else:
                self._progress.step("check", check.summary(prepared.survey, host))

    async def _fill_hosts(self, like: Trial) -> None:
        """Further trials are asked for only once they can start, so that they rest on all the results there are."""
        study, placement = self._study, self._placement
        await study.review()
        await self._start_waiting()
        while study.has_further_trials and not self._waiting:
            await placement.count_free_gpus([like])
            if not any(placement.has_room(host, like, study.most_queued) for host in placement.candidates(like)):
                return
            self._waiting = await study.further_trials()
            if not self._waiting:
                return
            await self._start_waiting()

    async def _start_waiting(self) -> None:
        await self._placement.count_free_gpus(self._waiting)
        for may_queue in (False, True):  # If others hold every GPU, one trial takes a place in the host's queue.
            for trial in list(self._waiting):
                for host in self._placement.candidates(trial):
                    has_room = self._placement.has_room(host, trial, self._study.most_queued)
                    if has_room or (may_queue and not self._placement.running):
                        await self._start(trial, host)
                        if trial not in self._waiting:
                            break

    async def _start(self, trial: Trial, host: str) -> None:
        """Start a trial. It stays in `_waiting` only if the host failed before the run was stored."""
        study = self._study
        if not study.parallel:
            self._announce(trial)
        with self._tolerating(trial.key, host):
            prepared = await study.prepare(self._context, trial, host)
            # The record comes first. A kill in between then leaves an id with no run, never a run that no study has.
            await asyncio.to_thread(study.save_member, trial.key, prepared.run.id)
            handle = await admit(self._context, prepared)
            self._waiting.remove(trial)  # It may start despite an error, so it stays on this host.
            try:
                await (publish.detach(handle, prepared.survey) if self._detach else handle.start(prepared.survey))
            finally:
                study.runs[trial.key] = handle.run
            self._placement.take(trial, handle.run)
            if study.parallel:
                self._announce(trial, f"sent to {host}, as run {handle.run.id[-8:]}")
            if not self._detach:
                await self._spawn(trial, handle, resumed=False)

    async def _spawn(self, trial: Trial, handle: RunHandle, resumed: bool) -> None:
        if self._study.parallel:
            self._followers.add(asyncio.create_task(self._follow(trial, handle, resumed)))
        else:
            await self._follow(trial, handle, resumed)

    async def _follow(self, trial: Trial, handle: RunHandle, resumed: bool) -> None:
        study, may_rerun = self._study, resumed and self._study.tolerant
        moved = had_ended = False
        with self._tolerating(trial.key, handle.run.host):
            try:
                if may_rerun and self._fresh:  # --fresh keeps only a run that is really still running.
                    await handle.refresh()
                    had_ended = handle.run.ended
                await self._advance(handle, resumed)
            except HostError as error:
                if not (moved := may_rerun and error.kind == "moved"):
                    raise
        run = study.runs[trial.key] = handle.run
        if run.ended or moved or not self._detach:
            del self._placement.running[trial.key]
        # A moved or lost run went with an earlier rental, or with a reboot.
        if had_ended or moved or (may_rerun and run.state is State.LOST):
            del study.runs[trial.key]
            self._waiting.append(trial)
        elif run.ended and study.parallel:
            self._announce(trial, f"{run.state} on {run.device.name}" + (f" ({run.reason})" if run.reason else ""))

    async def _advance(self, handle: RunHandle, resumed: bool) -> None:
        if self._detach:
            await publish.detach(handle)
        if self._detach or (resumed and self._deadline):  # So even the shortest call collects what has ended.
            await handle.refresh()
        if not self._detach and not handle.run.ended:
            async with asyncio.timeout_at(self._deadline):
                await self._study.follow(handle)
        await publish.publish(handle)

    @contextmanager
    def _tolerating(self, key: str, host: str) -> Iterator[None]:
        """In a tolerant study, an error costs only its trial or its host."""
        try:
            yield
        except HostError as error:
            if not self._study.tolerant:
                raise
            self._placement.give_up(host, error)
        except UsageError as error:
            if not self._study.tolerant or error.kind in FATAL_ERROR_KINDS:
                raise
            self._study.errors[key] = error
            self._waiting = [trial for trial in self._waiting if trial.key != key]
            self._progress.notice(f"{key}: {error}")

    def _announce(self, trial: Trial, news: str | None = None) -> None:
        text = f"{trial.title}: {news}" if news else trial.title
        if self._study.shows_logs:
            self._progress.heading(text)
        else:
            self._progress.step("run", text)
