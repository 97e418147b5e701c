"""`exec` and `shell`: a command that lives only as long as its call, on pipes or on a terminal."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
from typing import Any

from agent.worker.folder import data_root
from agent.worker.locks import Pulse
from agent.worker.protocol import CHUNK_BYTES, Call, expand
from agent.worker.run.processes import path_with_python
from agent.worker.secrets import Masker, in_variables

TICK_S = 0.1
# The input of each command that is running, by its pid; None once it has been closed.
_inputs: dict[int, int | None] = {}


def execute(call: Call, workdir: str, argv: list[str], secrets: dict[str, str], terminal: dict[str, Any] | None) -> int:
    """Send the command's output as events, and return its exit status."""
    workdir = os.path.abspath(expand(workdir))
    env = {**os.environ, **secrets, "PATH": path_with_python(), "GPU_EXPERIMENT_DATA": str(data_root(workdir))}
    if terminal:
        ours, theirs = os.openpty()
        _set_size(ours, terminal["size"])
        env["TERM"] = terminal["term"]
        stdin, outputs, ends = os.dup(ours), {ours: "stdout"}, [theirs] * 3
    else:
        (reads, stdin), (stdout, writes), (stderr, complains) = os.pipe(), os.pipe(), os.pipe()
        outputs, ends = {stdout: "stdout", stderr: "stderr"}, [reads, writes, complains]
    child = subprocess.Popen(
        argv,
        env=env,
        stdin=ends[0],
        stdout=ends[1],
        stderr=ends[2],
        start_new_session=True,
        preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if terminal else None,
    )
    for end in set(ends):
        os.close(end)
    _inputs[child.pid] = stdin
    try:
        call.emit("started", pid=child.pid)
        # Masking holds back an unfinished line, which would delay the echo of a person's typing.
        hidden = None if terminal else [*secrets.values(), *in_variables(env)]
        _relay(call, child, outputs, hidden, Pulse.of_host(workdir))
    finally:
        if child.poll() is None:
            _hang_up(child.pid)
        for descriptor in (*outputs, _inputs.pop(child.pid)):
            if descriptor is not None:
                os.close(descriptor)
    code = child.wait()
    return 128 - code if code < 0 else code


def _relay(
    call: Call, child: subprocess.Popen[bytes], outputs: dict[int, str], secrets: list[str] | None, pulse: Pulse
) -> None:
    maskers = {descriptor: Masker(secrets or ()) for descriptor in outputs}
    while not call.stopped.is_set():
        pulse.beat()
        # What it left in the background may hold its output open for ever, so its exit ends the call.
        exited = child.poll() is not None
        ready = select.select(list(maskers), [], [], 0 if exited else TICK_S if maskers else 0.005)[0]
        for descriptor in ready:
            try:
                data = os.read(descriptor, CHUNK_BYTES)
            except OSError:  # How Linux ends a terminal.
                data = b""
            call.emit(outputs[descriptor], data if secrets is None else maskers[descriptor].feed(data))
            if not data:
                del maskers[descriptor]
        for descriptor in (descriptor for descriptor in maskers if not ready and maskers[descriptor].held):
            call.emit(outputs[descriptor], maskers[descriptor].pause())
        if exited and not ready:
            break
    for descriptor, masker in maskers.items():
        call.emit(outputs[descriptor], masker.feed(b""))


def feed(call: Call, pid: int) -> None:
    """Pass the body to the command's input; an empty one closes it."""
    descriptor, data = _inputs.get(pid), memoryview(call.body)
    if descriptor is not None and not data:
        _inputs[pid] = None
        os.close(descriptor)
    with contextlib.suppress(OSError):
        while descriptor is not None and data and pid in _inputs:
            data = data[os.write(descriptor, data) :]


def resize(call: Call, pid: int, size: list[int]) -> None:
    if (descriptor := _inputs.get(pid)) is not None:
        _set_size(descriptor, size)


def _set_size(descriptor: int, size: list[int]) -> None:
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))


def _hang_up(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGHUP)


def hang_up_all() -> None:
    for pid in list(_inputs):
        _hang_up(pid)
