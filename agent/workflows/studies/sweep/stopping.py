"""Stops a point early, once its live series shows it to be hopeless."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterable, Sequence
from statistics import median

from agent.core.run import Run
from agent.results.curves import Curve, Points, load_curves
from agent.results.findings import Direction
from agent.results.keys import BEST
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.runs.live import Followed
from agent.workflows.results import series
from agent.workflows.studies.sweep.ranking import Objective

MIN_EARLIER, MIN_SHARE = 4, 0.25
LOOKS_IN_A_RUN, SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 20, 0.2, 30


def is_hopeless(live: Points, earlier: Sequence[Curve], better: Direction) -> bool:
    """The median rule: a quarter of the way in, its best is worse than most earlier points had by that step."""
    if len(live.values) > 1 and not any(map(math.isfinite, live.values[-2:])):
        return True
    curves = [curve.points for curve in earlier if curve.x == live.axis]
    if len(curves) < MIN_EARLIER or len(live.values) < 2:
        return False
    step, sign = live.steps[-1], 1 if better == "lower" else -1
    if step < MIN_SHARE * max(points[-1][0] for points in curves):
        return False

    def best(values: Iterable[float]) -> float:
        return min((sign * value for value in values if math.isfinite(value)), default=math.inf)

    so_far = [best(y for _, y in points[: bisect_right(points, (step, math.inf))]) for points in curves]
    return best(live.values) > median(so_far)


class Watcher:
    """`state` gives the objective, once it is known, and the runs that have ended with an answer.

    Those that were stopped count too. Against the survivors alone, ever more good points would look hopeless.
    """

    def __init__(self, context: Context, state: Callable[[], tuple[Objective | None, list[Run]]]) -> None:
        self._context, self._state, self._followed = context.silent(), state, Followed()
        self._curves: dict[tuple[str, str], list[Curve]] = {}

    async def follow(self, handle: RunHandle, on_stop: Callable[[float], Awaitable[None]]) -> None:
        """Wait for the run's end, and cancel it if it is hopeless. `on_stop` is told its step first."""
        waiting = asyncio.ensure_future(handle.wait())
        try:
            while not (await asyncio.wait([waiting], timeout=self._pause_s()))[0]:
                if (step := await self._hopeless_at(handle.run)) is not None and not handle.run.ended:
                    await on_stop(step)
                    await RunHandle(self._context, handle.run).cancel()
                    break
            await waiting
        finally:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)

    def _pause_s(self) -> float:
        usual_s = median([run.wall_s or 0 for run in self._state()[1] if run.has_results] or [LOOKS_IN_A_RUN])
        return min(max(usual_s / LOOKS_IN_A_RUN, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    async def _hopeless_at(self, run: Run) -> float | None:
        by, earlier = self._state()
        if by is None or run.started_at is None:
            return None
        key = by.key.removesuffix(BEST)
        live = (await series(self._context, self._followed, run.id, [key], {}, None, None, refresh=True)).get(key)
        curves = await asyncio.to_thread(lambda: [curve for one in earlier for curve in self._curve(one, key)])
        return live.steps[-1] if live and is_hopeless(live, curves, by.better) else None

    def _curve(self, run: Run, key: str) -> list[Curve]:
        if (run.id, key) not in self._curves:
            curves = load_curves(self._context.store.folder(run.id))
            self._curves[run.id, key] = [curve for curve in curves if curve.key == key and curve.points]
        return self._curves[run.id, key]
