"""`exec` and `shell`: a command that lives only as long as its call, on pipes or on a terminal."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import struct
import termios
from subprocess import PIPE, Popen
from typing import IO, Any

from agent.worker.folder import data_root
from agent.worker.locks import Pulse
from agent.worker.protocol import CHUNK_BYTES, Call, expand
from agent.worker.run.processes import path_with_python
from agent.worker.secrets import Masker, in_variables

TICK_S = 0.1
_inputs: dict[int, IO[bytes]] = {}  # Of each command that is running, by its pid.


def execute(call: Call, workdir: str, argv: list[str], secrets: dict[str, str], terminal: dict[str, Any] | None) -> int:
    """Send the command's output as events, and return its exit status."""
    workdir = os.path.abspath(expand(workdir))
    env = {**os.environ, **secrets, "PATH": path_with_python(), "GPU_EXPERIMENT_DATA": str(data_root(workdir))}
    options: dict[str, Any] = {"env": env, "bufsize": 0, "start_new_session": True}
    if terminal:
        ours, theirs = os.openpty()
        _set_size(ours, terminal["size"])
        env["TERM"] = terminal["term"]
        options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        child: Popen[Any] = Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, **options)
        os.close(theirs)
        child.stdin, child.stdout = os.fdopen(os.dup(ours), "wb", 0), os.fdopen(ours, "rb", 0)
    else:
        child = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options)
    assert child.stdin
    with child:
        _inputs[child.pid] = child.stdin
        try:
            call.emit("started", pid=child.pid)
            # Masking holds back an unfinished line, which would delay the echo of a person's typing.
            hidden = None if terminal else [*secrets.values(), *in_variables(env)]
            _relay(call, child, hidden, Pulse.of_host(workdir))
        finally:
            if child.poll() is None:
                _hang_up(child.pid)
            del _inputs[child.pid]
    return 128 - child.returncode if child.returncode < 0 else child.returncode


def _relay(call: Call, child: Popen[bytes], secrets: list[str] | None, pulse: Pulse) -> None:
    outputs = {pipe.fileno(): name for pipe, name in ((child.stdout, "stdout"), (child.stderr, "stderr")) if pipe}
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
    with contextlib.suppress(KeyError, ValueError, OSError):  # The command has ended, or its input is closed.
        stdin, data = _inputs[pid], memoryview(call.body)
        if not data:
            stdin.close()
        while data:
            data = data[stdin.write(data) :]


def resize(call: Call, pid: int, size: list[int]) -> None:
    with contextlib.suppress(KeyError, ValueError):
        _set_size(_inputs[pid].fileno(), size)


def _set_size(descriptor: int, size: list[int]) -> None:
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))


def _hang_up(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGHUP)


def hang_up_all() -> None:
    for pid in list(_inputs):
        _hang_up(pid)
