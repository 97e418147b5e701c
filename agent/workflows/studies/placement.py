"""Hands a sweep's points to the hosts as their GPUs come free, and follows them."""

import asyncio
from dataclasses import dataclass

from agent.core.errors import HostError, UsageError
from agent.core.events import Progress
from agent.core.profile import Profile
from agent.core.replies import Survey
from agent.core.run import Run, State
from agent.core.store import RunStore
from agent.hosts.pool import Pool
from agent.runs import check
from agent.runs.handle import RunHandle
from agent.runs.prepare import Prepared, Program, prepare
from agent.workflows.studies.runner import OF_THE_COMMAND
from agent.workflows.studies.sweep.grid import Grid, Point
from agent.workflows.studies.sweep.record import Sweep

MAX_QUEUED = 64  # On one cluster, or with --detach on one host, where each waiting run is a process.
LOOK_AGAIN_S = 5  # For GPUs that someone else gives back.


@dataclass
class _Host:
    profile: Profile
    seats: int = 0  # The GPUs that it can give; a CPU is one seat, whatever the number of processes.
    free: int = 0
    has_gpus: bool = False


class _Quiet(Progress):
    """The steps and logs of points that run side by side would be one tangle."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def notice(self, text: str) -> None:
        self._progress.notice(text)

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        self._progress.transfer(name, done_bytes, total_bytes, elapsed_s)


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        experiment: Program,
        grid: Grid,
        sweep: Sweep,
        profiles: list[Profile],
        detach: bool,
        progress: Progress,
    ) -> None:
        self._pool, self._experiment, self._grid, self._sweep, self._detach = pool, experiment, grid, sweep, detach
        self._progress, self._quiet, self._store = progress, _Quiet(progress), RunStore(pool.workspace)
        self._hosts = {profile.name: _Host(profile) for profile in profiles}  # Those that can still be used.
        self._waiting = [p for p, run in sweep.rows if not run or (run.ended and not run.has_results)]
        self._going: dict[str, Run] = {}
        self._homes = {point.series: run.host for point, run in sweep.rows if run and point.gpus}
        self._followers: set[asyncio.Task[None]] = set()
        self._trouble: HostError | None = None

    async def run(self) -> HostError | None:
        """Returns why points are left, if a host is the reason."""
        if self._sweep.earlier:
            self._progress.heading(f"{len(self._sweep.earlier)} of {len(self._grid.points)} points succeeded earlier")
        try:
            await self._pick_up()
            await self._rehearse()
            if self._detach:
                await asyncio.gather(*self._followers)
            await self._place()
            while self._followers:
                timeout_s = LOOK_AGAIN_S if self._waiting else None
                ended, _ = await asyncio.wait(self._followers, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                self._followers -= ended
                await asyncio.gather(*ended)
                await self._place()
        finally:
            for follower in self._followers:
                follower.cancel()
            await asyncio.gather(*self._followers, return_exceptions=True)
        out_of_reach = any(not run.ended and run.host not in self._hosts for run in self._sweep.runs.values())
        return self._trouble if self._waiting or out_of_reach else None

    async def _pick_up(self) -> None:
        # Each host is reached once, or every run on a box that is off would wait out the time limit in turn.
        for name in {run.host for run in self._sweep.runs.values() if not run.ended} & self._hosts.keys():
            await self._survey(self._hosts[name])
        for point, run in self._sweep.rows:
            if run and not run.finished and run.host in self._hosts and point not in self._waiting:
                self._follow(point, RunHandle(self._pool, run, self._quiet), picked_up=True)

    async def _rehearse(self) -> None:
        """Prepare the largest point on each host, so that whatever can be refused is, before any point starts."""
        for host in list(self._hosts.values()) if self._waiting else ():
            try:
                largest = max(self._waiting, key=lambda point: point.gpus or 0)
                found = (await self._prepare(largest, host, send_data=False)).found
                self._progress.step("check", check.summary(found, host.profile.name))
            except HostError as error:
                self._give_up(host.profile.name, error)

    async def _prepare(self, point: Point, host: _Host, send_data: bool = True) -> Prepared:
        options = self._grid.options(point)
        return await prepare(self._pool, self._experiment, host.profile.name, options, self._quiet, None, send_data)

    def _give_up(self, name: str, error: HostError) -> None:
        self._trouble = error
        if self._hosts.pop(name, None) and self._hosts:
            self._progress.notice(f"Going on without host {name}. {error.message}")

    def _need(self, host: _Host, gpus: int | None) -> int:
        return (gpus or 1) if host.has_gpus else 1

    def _load(self, host: _Host) -> int:
        return sum(self._need(host, run.gpus) for run in self._going.values() if run.host == host.profile.name)

    async def _survey(self, host: _Host) -> Survey | None:
        try:
            return await self._pool.use(host.profile, lambda channel: check.survey(channel, host.profile))
        except HostError as error:
            self._give_up(host.profile.name, error)
            return None

    async def _look(self, host: _Host) -> None:
        host.free = 0
        if host.profile.slurm or self._load(host) >= host.seats > 0 or not (found := await self._survey(host)):
            return
        states: list[str] = [gpu.state for gpu in found.gpus] or [found.state]
        usable = [state for state in states if state != "busy" or self._grid.base.allow_busy]
        host.has_gpus, host.seats = bool(found.gpus), len(usable)
        # A point that has just been started may not hold its lock yet.
        host.free = min(sum(state != "held" for state in usable), host.seats - self._load(host))

    def _has_room(self, host: _Host, gpus: int | None) -> bool:
        if host.profile.slurm or self._detach:
            return sum(run.host == host.profile.name for run in self._going.values()) < MAX_QUEUED
        return self._need(host, gpus) <= host.free

    def _candidates(self, point: Point) -> list[_Host]:
        """The least loaded first. A scaling curve stays on one host while it can."""
        home = self._homes.get(point.series) if point.gpus else None
        only = point.host or (home if home in self._hosts else None)
        hosts = [host for name, host in self._hosts.items() if only in (None, name)]
        return sorted(hosts, key=lambda host: self._load(host) / max(host.seats, 1))

    async def _place(self) -> None:
        for host in list(self._hosts.values()) if self._waiting else ():
            await self._look(host)
        # Where others hold every GPU, one point takes its place in the queue.
        for must in (False, True):
            for point in list(self._waiting):
                gpus = point.gpus or next(iter(self._grid.gpus), None)
                for host in self._candidates(point):
                    if (self._has_room(host, gpus) or (must and not self._going)) and await self._start(point, host):
                        host.free -= self._need(host, gpus)
                        break

    async def _start(self, point: Point, host: _Host) -> bool:
        """False if it is still to be started."""
        sweep, name = self._sweep, host.profile.name
        try:
            prepared = await self._prepare(point, host)
        except HostError as error:
            self._give_up(name, error)
            return False
        except UsageError as error:
            self._waiting.remove(point)
            self._refused(point, error)
            return True
        prepared.run.part_of, prepared.run.point = sweep.record.id, self._grid.fixed | point.settings
        await sweep.record.enter(point.label, prepared, sweep.record.path(self._pool.workspace), self._store)
        self._waiting.remove(point)
        if point.gpus:
            self._homes[point.series] = name
        driver = RunHandle(self._pool, prepared.run, self._quiet)
        try:
            await driver.start(prepared.found)
        except HostError as error:  # It may have started all the same, so it goes nowhere else.
            self._give_up(name, error)
        except UsageError as error:
            self._refused(point, error)
        else:
            self._tell(point, f"sent to {name}, as run {driver.run.id[-8:]}")
            self._follow(point, driver, picked_up=False)
        sweep.runs[point.label] = driver.run
        return True

    def _refused(self, point: Point, error: UsageError) -> None:
        if error.kind in OF_THE_COMMAND:
            raise error
        self._sweep.errors[point.label] = error
        self._progress.notice(f"{point.label}: {error}")

    def _follow(self, point: Point, driver: RunHandle, picked_up: bool) -> None:
        self._going[point.label] = driver.run
        if picked_up:
            self._tell(point, f"picking up run {driver.run.id[-8:]} on {driver.run.host}")
        if picked_up or not self._detach:
            self._followers.add(asyncio.create_task(self._carry_on(point, driver, picked_up)))

    async def _carry_on(self, point: Point, driver: RunHandle, picked_up: bool) -> None:
        gone = False
        try:
            await driver.carry_on(self._detach)
            await driver.refresh()  # With --detach, what has ended meanwhile is collected.
            await driver.finish()
        except HostError as error:
            if not (gone := picked_up and error.kind == "moved"):
                self._give_up(driver.run.host, error)
        except UsageError as error:
            self._refused(point, error)
        run = self._sweep.runs[point.label] = driver.run
        if run.ended or gone or not self._detach:
            del self._going[point.label]
        if gone or (picked_up and run.state is State.LOST):  # It went with an earlier rental, or a reboot.
            del self._sweep.runs[point.label]
            self._waiting.append(point)
        elif run.ended:
            self._tell(point, f"{run.state} on {run.device.name}" + f" ({run.reason})" * bool(run.reason))

    def _tell(self, point: Point, text: str) -> None:
        self._progress.step(
            "run", f"{self._grid.points.index(point) + 1}/{len(self._grid.points)} {point.label}: {text}"
        )
