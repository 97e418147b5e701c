"""What every kind of host provides: it starts a bash script and gives back a byte pipe."""

import asyncio
import base64
import os
import re
import signal
from abc import ABC, abstractmethod
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import CompletedProcess
from typing import Any, Protocol

from agent.core.errors import HostError
from agent.core.profile import Profile
from agent.core.workspace import Workspace

# Asks the person at the terminal: the prompt, and whether the answer is secret.
Ask = Callable[[str, bool], str]
Notice = Callable[[str], None]
TERMINAL_ONLY_ADDRESSES = {"ssh.runpod.io"}
_STDERR_BYTES = 2000
_SCRIPT_TIMEOUT_S = 60
MAX_NOISE_BYTES = 2**20
_BEGUN = b"\ngpu-experiment begins\n"
_NEEDS_TERMINAL = re.compile(r"\bPTY\b|(?i:(requires?|needs?) an? (interactive )?(tty|terminal))")


def agrees(ask: Ask | None, question: str, default: bool = False) -> bool:
    """Ask a yes-or-no question. With nobody to ask, the answer is no."""
    if ask is None:
        return False
    answer = ask(f"{question} {'[Y/n]' if default else '[y/N]'} ", False).strip().lower()
    return answer in ("y", "yes", "是") if answer else default


@dataclass(frozen=True)
class LoginState:
    """What the logins of one process share."""

    workspace: Workspace
    ask: Ask | None
    # What the person typed, by endpoint or key file, so that reconnecting does not ask again.
    typed: dict[str, str] = field(default_factory=dict)
    # The error for each stored password that a host has rejected, by profile and password.
    rejected: dict[tuple[str, str | None], str] = field(default_factory=dict)


class LoginDropped(HostError):
    """The port hung up before the login, as sshd does at random while many clients are logging in."""


class ByteReader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class ByteWriter(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...


class Pipe:
    """A process on the host. Whatever way the link fails, reads end and writes are dropped."""

    def __init__(
        self,
        stdin: ByteWriter,
        stdout: ByteReader,
        stderr: ByteReader,
        close: Callable[[], Awaitable[None]],
        status: Callable[[], int | None] = lambda: 0,
    ) -> None:
        self._stdin, self._stdout, self._close, self._status = stdin, stdout, close, status
        self._stderr = self._ahead = b""
        self.went_silent = False
        self._listener = asyncio.create_task(self._listen(stderr))

    async def _listen(self, stderr: ByteReader) -> None:
        with suppress(Exception):
            while data := await stderr.read(2**16):
                self._stderr = (self._stderr + data)[-_STDERR_BYTES:]

    async def peek(self, within_s: float) -> bytes | None:
        """Return what `read` will, or None if the process stays silent that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                self._ahead = await self.read()
            return self._ahead
        return None

    async def read(self) -> bytes:
        if self._ahead:
            data, self._ahead = self._ahead, b""
            return data
        try:
            return await self._stdout.read(2**20)
        except Exception:  # Each transport has its own ways to say that the link is gone.
            return b""

    def write(self, data: bytes) -> None:
        with suppress(Exception):
            self._stdin.write(data)

    async def drain(self) -> None:
        with suppress(Exception):
            await self._stdin.drain()

    async def stderr_tail(self, printed: bytes = b"") -> str:
        """Return the end of what the process has `printed` and of its standard error, on one line."""
        await asyncio.wait([self._listener], timeout=0.5)
        both = printed[-_STDERR_BYTES:].strip() + b"\n" + self._stderr.strip()
        lines = both.decode(errors="replace").strip().splitlines()[-4:]
        return "".join(char for char in " | ".join(filter(None, lines)) if char.isprintable()) or "nothing"

    async def exited(self) -> bool:
        """Return whether reads ended because the process exited, and not through the link or a signal."""
        if self._status() is None:
            await asyncio.sleep(0.2)
        return self._status() in range(255)  # 255 is ssh's own failure.

    async def close(self) -> None:
        self._listener.cancel()
        await self._close()


class Transport(ABC):
    facts: Mapping[str, str] = {}  # What it knows of the host, for a run's record.

    @classmethod
    @abstractmethod
    async def open(cls, profile: Profile, state: LoginState, notice: Notice) -> "Transport":
        """Connect to the profile's host."""

    @abstractmethod
    async def start(self, script: str) -> Pipe:
        """Start a bash script on the host."""

    @abstractmethod
    async def close(self) -> None: ...


def shell_command(script: str) -> str:
    """Wrap a script for a remote login shell. bash, dash, zsh, fish and tcsh all read its quotes alike."""
    return f"""bash -c 'eval "$(echo {base64.b64encode(script.encode()).decode()} | base64 -d)"'"""


async def process_pipe(command: list[str], **options: Any) -> Pipe:
    # In its own session, out of reach of the terminal's Ctrl-C.
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **options}
    process = await asyncio.create_subprocess_exec(*command, **pipes, start_new_session=True, limit=2**20)
    assert process.stdin and process.stdout and process.stderr

    async def close() -> None:
        transport = process._transport  # type: ignore[attr-defined]
        for fd in range(3):  # A child of `setup` may keep them open for ever.
            transport.get_pipe_transport(fd).close()
        if process.returncode is None:
            # Not the transport's kill: that may reap the child before asyncio does, which then warns.
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 2)
        finally:
            transport.close()

    return Pipe(process.stdin, process.stdout, process.stderr, close, lambda: process.returncode)


async def run_locally(command: list[str], timeout_s: float, **options: Any) -> CompletedProcess[bytes]:
    """Run a short command on this machine. It is killed on a `TimeoutError` or a cancellation."""
    process = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, **options)
    try:
        output, errors = await asyncio.wait_for(process.communicate(), timeout_s)
    finally:
        if process.returncode is None:
            process.kill()
    return CompletedProcess(command, await process.wait(), output, errors)


def terminal_only(host: str, name: str = "NAME", said: str = "") -> HostError:
    message = f"{host} is a proxy that only opens a terminal, and runs no commands."
    hint = (
        'Use the line that reaches the machine itself, which RunPod shows as "SSH over exposed TCP" on a pod with a '
        f"public IP and TCP port 22: gpu-experiment host add {name} 'ssh root@IP -p PORT -i KEY'"
    )
    return HostError("terminal_only", f"{message} It said: {said}" if said else message, hint)


def refuse_terminal_only(said: str, name: str | None = None) -> None:
    """Raise an error if a host that ended the session without running our command has asked for a terminal."""
    if _NEEDS_TERMINAL.search(said):
        raise terminal_only(f"Host {name}" if name else "The host", name or "NAME", said)


async def output_of(transport: Transport, script: str) -> str:
    """Run a short bash script. Returns its output, less whatever start-up files printed before it."""
    pipe, output = await transport.start(f"exec </dev/null\nprintf '{_BEGUN.decode()}'\n{script}"), b""
    try:
        async with asyncio.timeout(_SCRIPT_TIMEOUT_S):
            while len(output) < MAX_NOISE_BYTES and (data := await pipe.read()):
                output += data
        if _BEGUN not in output:
            refuse_terminal_only(said := await pipe.stderr_tail(output))
            hint = "Check that the host has bash and base64, and that `ssh HOST echo ok` prints ok."
            raise HostError("shell", f"The host accepted the login, but ran no command. It said: {said}", hint)
    except TimeoutError as error:
        message = f"The host's shell did not finish a short script in {_SCRIPT_TIMEOUT_S} s."
        raise HostError("shell", message, "Check that its start-up files do not wait for input.") from error
    finally:
        await pipe.close()
    return output.partition(_BEGUN)[2].decode(errors="replace")
