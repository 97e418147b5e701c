"""The wait for a device: take a free one, and queue behind our own runs."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import gpus
from .calls import Refusal
from .folder import RunFolder
from .locks import Locks
from .smi import Gpu

TICK_S = 0.1
BUSY_RETRY_S = 2
CPU_LOCK = "cpu"


class Seat(NamedTuple):
    gpus: list[Gpu]
    locks: list[int]
    disturbed: str | None = None
    allocated: bool = False  # Slurm has chosen the GPUs, and hidden the others.


def take_seat(folder: RunFolder, spec: dict[str, Any], queued: Callable[[str], None]) -> Seat | None:
    """Wait until all the devices can be had at once, telling `queued` why. None if the run is cancelled meanwhile."""
    locks = Locks(spec["device"], folder.workdir)
    ranked = sorted(spec["gpus"], key=lambda gpu: ("free", "held", "busy").index(gpu["state"]))
    devices = {gpus.lock_name(gpu): gpu for gpu in ranked}
    names, count = list(devices) or [CPU_LOCK], spec["gpu_count"] if devices else 1
    if spec["allow_busy"]:
        return _barge_in(locks, names, devices, count)
    locks.join_queue(spec["submitted_ns"], names)
    try:
        stale = any(gpu["state"] != "free" for gpu in ranked)
        while not folder.cancel_marker.exists():
            reason = f"waiting for another run to leave the {'GPU' if devices else spec['device'].upper()}"
            ahead = locks.ahead()
            taken = _take(locks, locks.unspoken(names, ahead))
            if devices and stale and len(taken) >= count:
                devices = _read_again(names)
            busy = {
                name: why for name in taken if devices and len(taken) >= count and (why := gpus.why_busy(devices[name]))
            }
            usable = [name for name in taken if name not in busy]
            chosen = usable[:count] if len(usable) >= count else []
            for name in taken.keys() - set(chosen):
                os.close(taken[name])
            if chosen:
                return Seat([devices[name] for name in chosen if devices], [taken[name] for name in chosen])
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
    for name in set(names) - devices.keys():
        raise Refusal("broken", f"GPU {name} vanished while the run was queued.", "Run `gpu-experiment check`.")
    return devices


def _barge_in(locks: Locks, names: list[str], devices: dict[str, Gpu], count: int) -> Seat:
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
    return Seat([devices[name] for name in chosen if devices], list(taken.values()), disturbed)


def allocated_seat(spec: dict[str, Any]) -> Seat:
    """A Slurm job has its GPUs, or without GRES its whole node, so no lock is needed."""
    if spec["device"] != "cuda":
        return Seat([], [], allocated=True)
    found, node, count = gpus.read_gpus(), f"The job's node, {platform.node()},", spec["gpu_count"]
    if spec["job"]["without_gres"]:
        if len(found) < count:
            message = f"{node} shows {len(found) or 'no'} GPU(s), and the run needs {count}."
            raise Refusal(
                "absent", message, "Set `partition` in [slurm] to one whose nodes have them, or lower --gpus."
            )
        if spec["job"]["own"] is None:
            return Seat(found[:count], [])
    elif not (found or spec["cpu_will_do"] or gpus.read_gpus(hidden_too=True)):
        message = f"{node} shows no GPU: nvidia-smi and rocm-smi are missing, or list none."
        raise Refusal("absent", message, 'Tell the site, or set device = "cpu" in the profile.')
    return Seat(found, [], allocated=True)
