"""Gets a run its devices: takes free ones, or queues behind our own runs."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable
from typing import NamedTuple

from agent.worker.devices import gpus
from agent.worker.devices.smi import Gpu
from agent.worker.folder import RunFolder
from agent.worker.locks import CPU_LOCK, Locks
from agent.worker.protocol import JobOrder, RunOrder, WorkerError

TICK_S = 0.1
BUSY_RETRY_S = 2


class Allocation(NamedTuple):
    gpus: list[Gpu]
    locks: list[int]
    disturbed: str | None = None
    by_slurm: bool = False  # Slurm has chosen the GPUs, and hidden the others.


def allocate(folder: RunFolder, queued: Callable[[str], None]) -> Allocation | None:
    """Wait until all the devices can be had at once, telling `queued` why. None if the run is cancelled meanwhile."""
    order = folder.order
    locks = Locks(order["device"], folder.workdir)
    ranked = sorted(order["gpus"], key=lambda gpu: ("free", "held", "busy").index(gpu["state"]))
    devices = {gpus.lock_name(gpu): gpu for gpu in ranked}
    names, count = list(devices) or [CPU_LOCK], order["gpu_count"] if devices else 1
    if order["allow_busy"]:
        return _allocate_without_waiting(locks, names, devices, count)
    locks.join_queue(order["submitted_ns"], names)
    try:
        stale = any(gpu["state"] != "free" for gpu in ranked)
        while not folder.cancel_marker.exists():
            reason = f"waiting for another run to leave the {'GPU' if devices else order['device'].upper()}"
            ahead = locks.ahead()
            taken = _take(locks, locks.not_reserved_by(ahead, names))
            busy = {}
            if devices and len(taken) >= count:
                devices = _read_again(names) if stale else devices
                busy = {name: why for name in taken if (why := gpus.why_busy(devices[name]))}
            usable = [name for name in taken if name not in busy]
            chosen = usable[:count] if len(usable) >= count else []
            for name in taken.keys() - set(chosen):
                os.close(taken[name])
            if chosen:
                return Allocation([devices[name] for name in chosen if devices], [taken[name] for name in chosen])
            queued(f"waiting for a GPU that is busy: {next(iter(busy.values()))}" if busy else reason)
            stale = True
            # A hundred runs that all looked this often would disturb the one that is being timed.
            time.sleep(BUSY_RETRY_S if busy else TICK_S * min(1 + len(ahead) / 2, 10))
        return None
    finally:
        locks.leave_queue()


def _take(locks: Locks, names: list[str]) -> dict[str, int]:
    return {name: lock for name in names if (lock := locks.take(name)) is not None}


def _read_again(names: list[str]) -> dict[str, Gpu]:
    devices = {gpus.lock_name(gpu): gpu for gpu in gpus.read_gpus()}
    if gone := sorted(set(names) - devices.keys()):
        raise WorkerError("broken", f"GPU {gone[0]} vanished while the run was queued.", "Run `gpu-experiment check`.")
    return devices


def _allocate_without_waiting(locks: Locks, names: list[str], devices: dict[str, Gpu], count: int) -> Allocation:
    taken = _take(locks, names)
    chosen = sorted(names, key=lambda name: name not in taken)[:count]
    disturbed = None
    for name in names:
        if name not in chosen and name in taken:
            os.close(taken.pop(name))
        elif name in chosen and name not in taken:
            locks.intrude(name)
            disturbed = "it was started beside another run, with --allow-busy"
        elif name in chosen and devices and (busy := gpus.why_busy(devices[name])):
            disturbed = f"the GPU was busy at the start: {busy}"
    return Allocation([devices[name] for name in chosen if devices], list(taken.values()), disturbed)


def allocation_of_job(order: RunOrder, job: JobOrder) -> Allocation:
    """Return the GPUs that Slurm gave the job. They need no lock: without GRES, the job has its whole node."""
    if order["device"] != "cuda":
        return Allocation([], [], by_slurm=True)
    found, node, count = gpus.read_gpus(), f"The job's node, {platform.node()},", order["gpu_count"]
    if job["without_gres"]:
        if len(found) < count:
            message = (
                f"{node} shows {len(found) or 'no'} GPU{'' if len(found) == 1 else 's'}, and the run needs {count}."
            )
            hint = "Set `partition` in [slurm] to one whose nodes have them, or lower --gpus."
            raise WorkerError("absent", message, hint)
        if job["own"] is None:
            return Allocation(found[:count], [])
    elif not (found or order["cpu_will_do"] or gpus.read_gpus(hidden_too=True)):
        message = f"{node} shows no GPU: nvidia-smi and rocm-smi are missing, or list none."
        raise WorkerError("absent", message, 'Tell the site, or set device = "cpu" in the profile.')
    return Allocation(found, [], by_slurm=True)
