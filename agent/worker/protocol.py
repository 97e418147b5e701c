"""What the client and the worker agree on: the channel's frames, a call, its errors, and the order that starts a run.

A frame is two lengths, a JSON header, a binary body, then an end mark. A job that a start-up file left in the
background shares the worker's output. What it prints between frames is skipped. What it prints inside one moves the
end mark, so that frame is never taken for data.
"""

from __future__ import annotations

import errno
import json
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

CHUNK_BYTES = 256 * 2**10
MAX_HEADER_BYTES = MAX_BODY_BYTES = 16 * 2**20
MAX_VALUES, MAX_DEPTH = 2**20, 32
HEARTBEAT_S = 5
END, MAX_STRAY_BYTES = b"\xfe\xed\xfa\xce", 2**20
_LENGTHS = struct.Struct(">II")
_STRAY = re.compile(rb"[^\x00\x01]*")  # A length within the limit starts with a byte that no text has.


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


class WantedFile(TypedDict):
    digest: str
    bytes: int | None
    url: str | None  # From which the host may download it.


class BuildOrder(TypedDict):
    """How to build an environment from files that the host has, by their digests."""

    name: str
    uv: str
    wheels: dict[str, str]  # By file name.
    keeps_host: bool  # Whether the host's own packages stay visible beneath them.
    imports: list[str]


class RunOrder(TypedDict):
    """What the client asks a supervisor to do."""

    host: str
    project: str
    # What to run.
    script: str
    argv: list[str]
    python: bool  # Whether `argv` is given to the host's Python.
    only_python: bool  # False if a shell or another program takes part.
    cwd: str  # Like `script` and `import_path`, from the top of what was sent.
    import_path: list[str]
    environment: str | None  # The path of one that was built, in place of the host's own Python.
    env: dict[str, str]
    secret_env: list[str]  # Names only. The values never reach a file.
    hide_env: str | None  # A pattern for the host's variables that the script must not see.
    # Its files.
    links: dict[str, str]  # The path of each data set, by its place in the working directory.
    resume: str | None
    edited: list[str]
    carried_links: dict[str, str]
    collect: list[str]
    exclude: list[str]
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


class FrameError(ValueError):
    """The bytes are not frames, or a frame is over the limit."""


def _keep_buffers() -> None:
    """glibc returns each large buffer to the kernel, and faults the next one in, until it has freed a larger one."""
    bytes(MAX_BODY_BYTES)


def encode(header: dict[str, Any], body: bytes = b"") -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    _check(len(text), len(body))
    return b"".join([_LENGTHS.pack(len(text), len(body)), text, body, END])


def _check(header_bytes: int, body_bytes: int) -> None:
    if header_bytes > MAX_HEADER_BYTES or body_bytes > MAX_BODY_BYTES:
        raise FrameError(f"a frame of {header_bytes} + {body_bytes} bytes is over the limit")


def most_values(text: bytes | bytearray) -> int:
    """A bound on the values in JSON, known before it is parsed. Each takes 2 bytes there, and up to 70 in memory."""
    return sum(map(text.count, (b",", b"[", b"{", b":")))


def _is_too_deep(header: dict[str, Any]) -> bool:
    """What the parser has just enough stack for would overflow it in whatever prints or copies the value."""
    level: list[Any] = [header]
    for _ in range(MAX_DEPTH):
        parts = (part for each in level for part in (each.values() if isinstance(each, dict) else each))
        level = [part for part in parts if isinstance(part, (dict, list))]
        if not level:
            return False
    return True


class Decoder:
    """Turns bytes, cut anywhere, back into frames."""

    def __init__(self) -> None:
        self._buffer, self._stray_bytes = bytearray(), 0
        _keep_buffers()

    def _at_a_frame(self) -> bool:
        if stray := _STRAY.match(self._buffer):
            self._stray_bytes += stray.end()
            del self._buffer[: stray.end()]
        if self._stray_bytes > MAX_STRAY_BYTES:
            raise FrameError("something else on the host, such as a start-up file's job, floods it with text")
        return len(self._buffer) >= _LENGTHS.size

    def feed(self, data: bytes) -> Iterator[tuple[dict[str, Any], bytes]]:
        self._buffer += data
        while self._at_a_frame():
            header_bytes, body_bytes = _LENGTHS.unpack_from(self._buffer)
            _check(header_bytes, body_bytes)
            middle = _LENGTHS.size + header_bytes
            end = middle + body_bytes
            if len(self._buffer) < end + len(END):
                return
            if not self._buffer.startswith(END, end):
                raise FrameError("something else on the host, such as a start-up file's job, printed into a frame")
            text = self._buffer[_LENGTHS.size : middle]
            if header_bytes > MAX_VALUES and most_values(text) > MAX_VALUES:
                raise FrameError(f"a frame's header has over {MAX_VALUES} values")
            try:
                header = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise FrameError("a frame's header is not JSON") from error
            if not isinstance(header, dict) or not isinstance(header.get("event", ""), str) or _is_too_deep(header):
                raise FrameError("a frame's header is malformed")
            body = bytes(memoryview(self._buffer)[middle:end])
            del self._buffer[: end + len(END)]
            self._stray_bytes = 0
            yield header, body
