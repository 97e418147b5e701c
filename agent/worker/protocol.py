"""What the client and the worker agree on: a call, its errors, and the order that starts a run."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from typing import Any, TypedDict


class JobOrder(TypedDict):
    """How to submit a run to Slurm."""

    script: str
    flags: list[str]  # For sbatch. The first names the job, and the last two set its output.
    cluster: str | None
    without_gres: bool
    pull: str | None  # The reference to download `image` from.
    image: str | None
    own: list[str] | None  # The directives of the user's own job script, if the run is one.


class HookOrder(TypedDict):
    experiment: str
    on_finish: str | None
    on_idle: str | None
    idle_s: float
    keeps_disk: bool


class RunOrder(TypedDict):
    """What the client asks a supervisor to do."""

    host: str
    project: str
    # What to run.
    script: str
    argv: list[str]
    python: bool  # Whether `argv` is given to the host's Python.
    only_python: bool  # False if a shell or another program takes part.
    from_root: bool
    env: dict[str, str]
    secret_env: list[str]  # Names only. The values never reach a file.
    hide_env: str | None  # A pattern for the host's variables that the script must not see.
    # Its files.
    links: dict[str, str]  # The path of each data set, by its place in the working directory.
    resume: str | None
    edited: list[str]
    carried_links: dict[str, str]
    collect: list[str]
    max_bytes: int
    # Where to run it.
    device: str
    cpu_will_do: bool
    gpus: list[dict[str, Any]]
    gpu_count: int
    nodes: int
    torchrun: bool
    allow_busy: bool
    job: JobOrder | None
    # How it ends.
    timeout_s: float | None
    stall_s: float | None
    grace_s: float
    allow_crashes: bool
    hooks: HookOrder | None


class StoredOrder(RunOrder):
    """A run's `spec.json`: its order, the time at which the client sent it, and what the host added."""

    client_time: float
    submitted_ns: int
    clock_offset_s: float
    views: dict[str, str]  # The data sets that were mirrored into the working directory, by their place.
    pinned: list[str]  # The versions of data sets that must outlast the run.


class WorkerError(Exception):
    """A failure that the user can act on. The client raises it as a HostError."""

    def __init__(self, kind: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.kind, self.message, self.hint = kind, message, hint

    def as_json(self) -> dict[str, str]:
        return {"kind": self.kind, "message": self.message, "hint": self.hint}


def as_worker_error(error: Exception) -> WorkerError:
    if isinstance(error, WorkerError):
        return error
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        move = "set `workdir` in the profile to"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return WorkerError("disk_full", f"The disk is full{where}.", f"Free some space, or {move} a larger disk.")
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST):
            message = f"The workdir is read-only or not writable: {error.strerror}{where}."
            return WorkerError("read_only", message, f"Fix its permissions, or {move} a writable folder.")
    return WorkerError("worker", f"The worker failed: {error!r}.", "Try again; if it persists, report this message.")


class Call:
    """One request. `stopped` is set when the client cancels it."""

    def __init__(self, number: int, body: bytes, program: bytes, send: Callable[..., None]) -> None:
        self.number, self.body, self.program = number, body, program
        self.stopped = threading.Event()
        self._send = send

    def emit(self, event: str, body: bytes = b"", **fields: Any) -> None:
        self._send({"id": self.number, "event": event, **fields}, body)


def expand(path: str) -> str:
    return os.path.expanduser(os.path.expandvars(path))
