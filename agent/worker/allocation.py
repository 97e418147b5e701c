"""What a script is told inside a Slurm job: the variables that describe its tasks, and the batch shell's signals."""

from __future__ import annotations

import contextlib
import re
import signal
import time

from .folder import SIGNALS, RunFolder
from .nodes import Nodes, free_port

POLL_S = 0.5
_OF_THE_STEP = re.compile(r"SLURM_(NTASKS.*|NPROCS|PROCID|LOCALID|GTIDS|TASK_PID|STEP_?ID|STEP_.*)|PMIX?_(?!MCA_).*")


def describe_tasks(env: dict[str, str], gpus: int, rank: dict[str, str], nodes: Nodes) -> dict[str, str]:
    """srun starts one supervisor a node, and libraries would take its task variables for the script's.

    `rank` has torchrun's variables, or none for a script that is started once.
    """
    if rank:
        per_node = rank["LOCAL_WORLD_SIZE"]
        told = {"PROCID": rank["RANK"], "LOCALID": rank["LOCAL_RANK"], "NTASKS_PER_NODE": per_node}
        told |= dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), rank["WORLD_SIZE"])
        layout = per_node if nodes.count == 1 else f"{per_node}(x{nodes.count})"
        told |= dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout)
        return env | {f"SLURM_{name}": value for name, value in told.items()}
    if gpus == 1:  # One task for one GPU is true, and Lightning requeues on SIGUSR1 only if it sees that.
        # Many scripts start torch.distributed whenever they see SLURM_PROCID, and leave the address to the job.
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | env
    # The script starts its own processes, as on any other host. mpirun reads how many it may.
    kept = {name: value for name, value in env.items() if not _OF_THE_STEP.fullmatch(name)}
    return kept | {"SLURM_TASKS_PER_NODE": str(gpus or env.get("SLURM_CPUS_PER_TASK", 1))}


class BatchSignals:
    """The signals that `--signal=B:` sends to the batch shell, which notes each in a file for all nodes to read.

    With scancel, some sites would signal the supervisor alone, and others every process of the script as well.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._looked_at = folder.path / SIGNALS, 0.0
        self._seen = len(self._read())  # Those were for an earlier attempt, or came before the script could catch them.

    def _read(self) -> list[str]:
        with contextlib.suppress(OSError):
            return self._path.read_text().split("\n")[:-1]
        return []

    def new(self) -> list[int]:
        if time.monotonic() < self._looked_at + POLL_S:
            return []
        self._looked_at, names = time.monotonic(), self._read()[self._seen :]
        self._seen += len(names)
        return [int(name) if name.isdigit() else signal.Signals[f"SIG{name}"] for name in names]
