"""Bringing work home on request: `wait --all` and `fetch`."""

import asyncio
from collections import defaultdict
from typing import Any

from agent.core.errors import HostError, LabError, UsageError
from agent.core.events import Progress
from agent.core.profile import load_profile
from agent.core.run import Remark, Run
from agent.core.store import RunStore
from agent.hosts.channel import Channel
from agent.hosts.pool import Pool
from agent.runs.handle import RunHandle
from agent.worker.outputs import is_named, walk

AT_ONCE = 32  # On one host. Each is a thread in its worker.


async def wait_all(pool: Pool, progress: Progress) -> list[Run]:
    """Oldest first. A run that could not be followed to its end has `unreachable`, and holds up no other."""
    stored = RunStore(pool.workspace).newest_first(lambda error: progress.notice(error.message))
    runs = await asyncio.to_thread(lambda: [run for run in stored if not run.finished][::-1])
    slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
    if runs:
        progress.notice(f"Waiting for {len(runs)} run(s).")

    async def reach(host: str) -> None:
        async def ping(channel: Channel) -> None:
            await channel.call("configure", env={})

        await pool.use(load_profile(pool.workspace, host), ping, notice=progress.notice)

    # Once for each host, or every run on a box that is off would wait out the time limit in turn.
    reached = {host: asyncio.ensure_future(reach(host)) for host in {run.host for run in runs if not run.ended}}

    async def finish(run: Run) -> Run:
        driver = RunHandle(pool, run, Progress())
        try:
            if not run.ended:
                await reached[run.host]
            async with slots[run.host]:
                if run.placement.interrupted and not run.placement.accepted:
                    await driver.refresh()
                    if not driver.run.placement.accepted:  # The user stopped it, and may have run a repair since.
                        await driver.cancel()
                await driver.carry_on(detach=False)
        except LabError as error:
            progress.notice(f"{run.id}: {error}")
            if isinstance(error, HostError) or not driver.run.ended:
                return driver.run.model_copy(update={"unreachable": str(error)})
            driver.run.warnings.append(Remark(text=str(error)))
        else:
            progress.notice(f"{run.id}: {driver.run.state}")
        return driver.run

    return await asyncio.gather(*map(finish, runs))


async def fetch_files(driver: RunHandle, store: RunStore, pattern: str | None, limited: bool) -> dict[str, Any]:
    """The run, with the matching `files` that are now at home, those `changing` as they came, and those `left`."""
    await driver.refresh()
    run, changing, left, on_host = driver.run, [], [], []

    def at_home() -> dict[str, bool]:
        """Whether each is asked for, by a glob or by its path on the host."""
        names = (name for name, _ in walk(store.folder(run.id) / "files"))
        return {name: is_named(pattern or "*", name) or (pattern or "").endswith(f"/{name}") for name in names}

    # A box whose run is wholly at home may well be off.
    if not run.fetched or run.unfetched or (pattern and not any(at_home().values())):
        fetched = await driver.fetch(pattern or "*", limited or pattern is None)
        changing, left, on_host = fetched.changing, fetched.left, fetched.examples
        if fetched.absent and run.unfetched:
            raise UsageError("not_found", f"Host {run.host} no longer has run {run.id}.", "Run it again.")
    files = [name for name, wanted in at_home().items() if wanted]
    if pattern and not files and not left:
        hint = f"Its files: {', '.join(list(dict.fromkeys([*at_home(), *on_host]))[:20]) or 'none yet'}."
        raise UsageError("not_found", f"No file of run {run.id} matches {pattern!r}.", hint)
    return driver.run.as_json() | {"files": files, "changing": changing, "left": [one.model_dump() for one in left]}
