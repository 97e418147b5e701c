"""Follows runs in the background, so that each is fetched, noted and remembered though no client asks."""

import asyncio
import logging

from agent.core.errors import LabError
from agent.core.run import Run
from agent.service import Service

LOOK_BACK_RUNS = 1000
FIRST_RETRY_S, LONGEST_RETRY_S = 5, 300
# Anything else, a refused password above all, is not tried again until a client asks.
_PASSING = ("offline", "no_ssh", "link_lost", "session", "stuck", "locked")
log = logging.getLogger("gpu-experiment")


class Finisher:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def pick_up(self) -> None:
        for run in await self._service.runs(LOOK_BACK_RUNS):
            self.follow(run)

    def follow(self, run: Run, may_start: bool = False) -> None:
        """A run that never reached its host is started only for the call that has just asked for it."""
        if not run.is_published and run.id not in self._tasks and (run.placement.accepted or may_start):
            self._tasks[run.id] = asyncio.create_task(self._finish(run.id))
            self._tasks[run.id].add_done_callback(lambda _: self._tasks.pop(run.id))

    async def _finish(self, run_id: str) -> None:
        pause_s = FIRST_RETRY_S
        while True:
            try:
                await self._service.wait(run_id)
                return
            except LabError as error:
                log.warning("Run %s: %s", run_id, error)
                if error.kind not in _PASSING:
                    return
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_RETRY_S)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
