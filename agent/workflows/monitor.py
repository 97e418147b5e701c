"""`watch`: one look at a host's GPUs, and at this workspace's runs there."""

import asyncio
from itertools import islice
from typing import Any

from agent.core.errors import LabError
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.text import tail
from agent.results.telemetry import Node, read_telemetry
from agent.runs import check
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.workflows.publish import publish
from agent.workflows.studies.dependents import on_runs_ended

RECENT_RUNS = 200


async def look(context: Context, host: str) -> dict[str, Any]:
    """A host that cannot be asked has an `error`, and its runs as last seen."""
    store = context.store
    recent = await asyncio.to_thread(lambda: list(islice(store.newest_first(), RECENT_RUNS)))
    handles = [RunHandle(context, run) for run in recent if run.host == host and not run.ended]
    seen: dict[str, Any] = {"host": host, "state": "unusable", "gpus": [], "cluster": None, "error": None}
    try:
        profile = context.profile(host)
        found = await context.on_host(profile, lambda client: client.survey())
        seen |= found.model_dump(include={"state", "gpus", "cluster"})
        seen["error"] = found.problem.message if found.problem and found.state != "busy" else None
        for handle in handles:
            await handle.refresh()
            await publish(handle)
        await on_runs_ended(context, [handle.run for handle in handles])
    except LabError as error:
        seen |= {"error": error.message, "kind": error.kind}
        seen["state"] = "offline" if check.state_after(error) == "offline" else seen["state"]
    return seen | {"runs": [await asyncio.to_thread(_now, handle.run, store) for handle in handles]}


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
