"""`watch`: one look at a host's GPUs, and at this workspace's runs there."""

import asyncio
from itertools import islice
from typing import Any

from agent.core.errors import LabError
from agent.core.events import Progress
from agent.core.profile import load_profile
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.text import tail
from agent.hosts.pool import Pool
from agent.results.telemetry import Node, read_telemetry
from agent.runs import check
from agent.runs.handle import RunHandle

RECENT_RUNS = 200


async def look(pool: Pool, host: str) -> dict[str, Any]:
    """A host that cannot be asked has an `error`, and its runs as last seen."""
    store = RunStore(pool.workspace)
    recent = await asyncio.to_thread(lambda: list(islice(store.newest_first(), RECENT_RUNS)))
    drivers = [RunHandle(pool, run, Progress()) for run in recent if run.host == host and not run.ended]
    seen: dict[str, Any] = {"host": host, "state": "unusable", "gpus": [], "cluster": None, "error": None}
    try:
        profile = load_profile(pool.workspace, host)
        found = await pool.use(profile, lambda channel: check.survey(channel, profile))
        seen |= found.model_dump(include={"state", "gpus", "cluster"})
        seen["error"] = found.problem.message if found.problem and found.state != "busy" else None
        for driver in drivers:
            await driver.refresh()
            await driver.finish()
    except LabError as error:
        seen |= {"error": error.message, "kind": error.kind}
        seen["state"] = "offline" if check.state_after(error) == "offline" else seen["state"]
    return seen | {"runs": [await asyncio.to_thread(_now, driver.run, store) for driver in drivers]}


def _now(run: Run, store: RunStore) -> dict[str, Any]:
    folder = store.folder(run.id)
    return {
        **run.model_dump(mode="json", include={"id", "experiment", "state", "reason", "job_id"}),
        "last_line": "".join(tail(folder / "log.txt", 1)),
        "nodes": [_latest(node) for node in read_telemetry(folder, only_latest=True)],
    }


def _latest(node: Node) -> dict[str, Any]:
    gpus = [
        {"index": gpu.about["index"], "memory_total_mib": gpu.fact("memory_total_mib")}
        | {key: gpu.latest(key) for key in ("utilization_pct", "memory_used_mib", "power_w", "temperature_c")}
        for gpu in node.gpus
    ]
    own = {key: node.latest(key) for key in ("cpu_cores", "memory_mib")}
    return {"node": node.name, "seconds": node.elapsed_s, "cores": node.cores, **own, "gpus": gpus}
