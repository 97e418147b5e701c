"""The environment variables that a run's script gets."""

from __future__ import annotations

import os
import re
import sys

from agent.worker.devices import gpus
from agent.worker.files import views
from agent.worker.folder import RunFolder
from agent.worker.run import processes
from agent.worker.run.allocation import Allocation
from agent.worker.run.state import NodeState


def for_script(state: NodeState, allocation: Allocation, rank: dict[str, str]) -> dict[str, str]:
    """Return the environment of one process. `rank` has torchrun's variables, or none."""
    folder, order = state.folder, state.order
    hide = order["hide_env"]
    inherited = {name: value for name, value in os.environ.items() if not (hide and re.search(hide, name))}
    if state.in_step:
        from agent.worker.slurm.tasks import describe_tasks

        inherited = describe_tasks(inherited, order["gpu_count"], rank, state.nodes)
    env = {**inherited, "PATH": processes.path_with_python(folder.path / "kit/.bin"), **state.env, **state.secrets}
    if not allocation.by_slurm:  # Even a run on the CPU needs this: it holds no GPU's lock, so it must see none.
        env |= gpus.selection(allocation.gpus)
    if folder.is_job:
        env["SLURM_SUBMIT_DIR"] = str(folder.source)
    path = [folder.path / "kit", folder.source if order["from_root"] else None, env.get("PYTHONPATH")]
    return {
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        **env,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PWD": str(folder.source),
        "GPU_EXPERIMENT_USAGE": "" if state.nodes.index else str(folder.path / "usage.jsonl"),
        "GPU_EXPERIMENT_RUN": folder.run_id,
        "GPU_EXPERIMENT_RESUMED": order["resume"] or "",
        "GPU_EXPERIMENT_DATA": str(folder.top / views.DATA),
        "GPU_EXPERIMENT_PYTHON": sys.executable,
        processes.MARK_VARIABLE: folder.mark,
        **rank,
        **_for_views(folder),
    }


def _for_views(folder: RunFolder) -> dict[str, str]:
    """Have `witness` watch the script's writes, if it matters who made them."""
    places = [f"{(folder.source / place).resolve()}/" for place in folder.order["views"]]
    return {"GPU_EXPERIMENT_VIEWS": "\n".join(places)} if places or folder.order["collect"] else {}


def for_ranks(state: NodeState) -> list[dict[str, str]]:
    """Return what torchrun would give each of this node's processes. A plain script is one process with nothing."""
    if not state.order["torchrun"]:
        return [{}]
    master = state.nodes.master(state.interrupted)
    if master is None:
        return []
    node, per_node = state.nodes.index, max(state.order["gpu_count"], 1)
    shared = {
        "WORLD_SIZE": str(state.nodes.count * per_node),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(state.nodes.count),
        "MASTER_ADDR": master["address"],
        "MASTER_PORT": str(master["port"]),
        "TORCHELASTIC_RUN_ID": state.folder.run_id,
    }
    if per_node > 1:
        shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return [{**shared, "RANK": str(node * per_node + local), "LOCAL_RANK": str(local)} for local in range(per_node)]
