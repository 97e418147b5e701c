"""Follows every unfinished run in the background, and keeps what each host last said. No view waits for a host."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec

from agent.core.errors import TRANSIENT_KINDS, HostError, LabError, storage_errors
from agent.core.profile import describe_hosts
from agent.core.run import Latest, Run, money, total_cost
from agent.hosts.client import HostClient
from agent.runs import live
from agent.runs.context import Context
from agent.runs.live import Followed
from agent.workflows import run as runs
from agent.workflows.views.rows import Row, Rows

ROUND_S, IDLE_ROUND_S, LONGEST_RETRY_S, RUN_RETRY_S = 0.5, 2, 60, 30
WATCHED_S = 10  # Result files are copied only for so long after someone looked.
SILENT_S = 8  # A host that takes longer over a round is shown as not answering.
LOOK_S, CLUSTER_LOOK_S = 4, 30
_log = logging.getLogger("gpu-experiment")


@dataclass
class _Host:
    rows: list[Row] = field(default_factory=list)  # Its unfinished runs, oldest first.
    problem: str | None = None
    asked_at: float | None = None  # While a round is under way.
    failures: int = 0
    retry_at: float = 0
    seen: dict[str, Any] | None = None
    look_at: float = 0

    def failed(self, kind: str, problem: str) -> None:
        self.problem, self.failures = problem, self.failures + 1
        pause_s = min(2 ** min(self.failures - 2, 10), LONGEST_RETRY_S) if kind in TRANSIENT_KINDS else float("inf")
        self.retry_at = time.monotonic() + pause_s
        state = "offline" if kind in TRANSIENT_KINDS else "unusable"
        self.seen = {"state": state, "error": problem, "gpus": [], "cluster": None, "runs": []}  # Not old readings.

    def answered(self) -> None:
        self.seen, self.problem, self.failures = None if self.problem else self.seen, None, 0

    @property
    def unreachable(self) -> str | None:
        is_silent = self.asked_at is not None and time.monotonic() - self.asked_at > SILENT_S
        return self.problem or ("The host has not answered for a while." if is_silent else None)


class Follower:
    """Logs and states are pushed to `wait`. Only result files are asked for, which costs a scheduler nothing."""

    def __init__(self, context: Callable[[], Context], rows: Rows, followed: Followed) -> None:
        self._context, self._rows, self._followed = context, rows, followed
        self._hosts: dict[str, _Host] = defaultdict(_Host)
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}  # By what it does, and to which run or host.
        self._problems: dict[str, tuple[float, str]] = {}  # By run: when to try it again, and what went wrong.
        self._latest: dict[str, Latest] = {}
        self._watched_at = float("-inf")

    def latest(self) -> dict[str, Latest]:
        """Return how far each running run has come. Asking keeps it up to date."""
        self._watched_at = time.monotonic()
        return dict(self._latest)

    def news_of(self, run_id: str) -> dict[str, Any]:
        """Return an unfinished run's `latest`, and any `problem` in following it."""
        latest, problem = self.latest().get(run_id), self._problems.get(run_id, (0, None))[1]
        return {"latest": latest and latest.model_dump(), "problem": problem}

    def unreachable(self) -> dict[str, str]:
        """By host, why its unfinished runs may be out of date."""
        return {name: why for name, host in self._hosts.items() if host.rows and (why := host.unreachable)}

    def retry(self, name: str) -> None:
        host = self._hosts[name]
        host.retry_at = host.look_at = host.failures = 0
        self._problems.clear()

    async def follow(self) -> None:
        """Go on until cancelled. A run that never reached its host is not started."""
        try:
            while True:
                began = time.monotonic()
                with suppress(OSError):  # The pages say what is wrong with the disk.
                    self._assign(await asyncio.to_thread(self._unfinished))
                await asyncio.sleep(min(max(ROUND_S, 20 * (time.monotonic() - began)), IDLE_ROUND_S))
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _unfinished(self) -> list[Row]:
        return [row for row in self._rows.newest_first() if row.unfinished][::-1]

    def _assign(self, rows: Sequence[Row]) -> None:
        going = {row.id for row in rows if not row.ended}
        for run_id in self._latest.keys() - going:
            del self._latest[run_id]
            self._followed.forget(run_id)
        for name in {*self._hosts, *(row.host for row in rows)}:
            self._hosts[name].rows = [row for row in rows if row.host == name and not row.ended]
            if self._hosts[name].rows:
                self._start("host", name, self._follow_host)
        for row in [row for row in rows if row.ended and self._is_due(row.id)][:4]:
            self._start("run", row.id, self._finish)

    def _start(self, job: str, name: str, work: Callable[[str], Coroutine[Any, Any, None]]) -> None:
        if (job, name) not in self._tasks:
            self._tasks[job, name] = asyncio.create_task(work(name))
            self._tasks[job, name].add_done_callback(lambda _: self._tasks.pop((job, name)))

    def _is_due(self, run_id: str) -> bool:
        return run_id not in self._problems or self._problems[run_id][0] <= time.monotonic()

    async def _finish(self, run_id: str) -> None:
        _, earlier = self._problems.pop(run_id, (0, None))
        try:
            with storage_errors():
                await runs.wait(context := self._context(), run_id)
                await asyncio.to_thread(live.remove_copies, context.store.folder(run_id))
        except Exception as error:  # Whatever is wrong with one run, the others are followed.
            if str(error) != earlier:
                _log.warning("Run %s: %s", run_id, error)
            self._problems[run_id] = time.monotonic() + RUN_RETRY_S, str(error)

    async def _follow_host(self, name: str) -> None:
        host = self._hosts[name]
        while host.rows:
            if time.monotonic() >= host.retry_at:
                await self._round(name, host)
            await asyncio.sleep(ROUND_S)

    async def _round(self, name: str, host: _Host) -> None:
        """One call connects for all of the host's runs, so that a refused login is tried once."""
        context, host.asked_at = self._context(), time.monotonic()
        try:
            with storage_errors():
                await context.on_host(context.profile(name), lambda client: client.ping())
            host.answered()
            for row in sorted(host.rows, key=lambda row: row.state != "running")[: runs.AT_ONCE]:
                if self._is_due(row.id):
                    self._start("run", row.id, self._finish)
        except LabError as error:
            host.failed(error.kind, str(error))
            for row in host.rows:
                if task := self._tasks.get(("run", row.id)):
                    task.cancel()
        host.asked_at = None
        if time.monotonic() - self._watched_at < WATCHED_S:
            for row in [row for row in host.rows if row.state == "running"][: live.MAX_FOLLOWED]:
                self._start("copy", row.id, self._copy_results)

    async def _copy_results(self, run_id: str) -> None:
        context = self._context()
        folder = context.store.folder(run_id)

        async def copy(client: HostClient) -> None:
            await (await live.copier(client, run, folder, context.settings))()

        with suppress(LabError, OSError):
            run = await asyncio.to_thread(context.store.load, run_id)
            if run.ended or (run.source.uses_kit and not run.metrics):
                return
            if not (run.source.uses_kit or self._hosts[run.host].problem):
                with suppress(HostError):  # The next round says what is wrong.
                    await context.on_host(context.profile(run.host), copy)
            if (await asyncio.to_thread(context.store.load, run_id)).ended:  # Its copies may have just been removed.
                return await asyncio.to_thread(live.remove_copies, folder)
            if latest := await asyncio.to_thread(self._followed.read, run, folder, lambda read: read.latest()):
                self._latest[run_id] = latest

    async def hosts(self) -> list[dict[str, Any]]:
        """Return at once what is known of each host, and ask again those that are due. `seen` is None at first."""
        profiles = await asyncio.to_thread(describe_hosts, self._context().workspace)
        rows = await asyncio.to_thread(lambda: list(self._rows.newest_first()))
        found = []
        for profile in profiles:
            host, own = self._hosts[profile["name"]], [row for row in rows if row.host == profile["name"]]
            if "error" not in profile and time.monotonic() >= max(host.retry_at, host.look_at):
                self._start("look", profile["name"], self._look)
            queue = [
                {"id": row.id, "name": row.name, "state": row.state, "reason": row.reason, "job_id": row.job_id}
                for row in reversed(own)
                if not row.ended
            ]
            facts = {key: profile.get(key) for key in ("name", "kind", "default", "endpoint")}
            problem = profile.get("error") or host.problem
            found.append(facts | {"seen": host.seen, "problem": problem, "queue": queue, **_spent(own)})
        return found

    async def _look(self, name: str) -> None:
        from agent.workflows.monitor import look

        host = self._hosts[name]
        seen = await look(self._context(), name)
        host.look_at = time.monotonic() + (CLUSTER_LOOK_S if seen["cluster"] else LOOK_S)
        if "kind" in seen:
            host.failed(seen["kind"], seen["error"])
        else:
            host.answered()
            host.seen = seen


def _spent(rows: Sequence[Row]) -> dict[str, Any]:
    """What a host's runs have cost, with those that are running up to now."""

    def so_far(row: Row) -> Row:
        if row.ended or row.price_per_hour is None or row.duration is None:
            return row
        return msgspec.structs.replace(row, wall_s=row.duration, cost=row.price_per_hour * row.duration / 3600)

    cost = total_cost(cast(list[Run], list(map(so_far, rows))))  # A row has the fields that it uses.
    seconds = sum(row.duration or 0 for row in rows)
    return {"runs": len(rows), "seconds": round(seconds), "cost": None if cost is None else money(cost)}
