"""What every kind of host provides: it starts a bash script and gives back a byte pipe."""

import asyncio
import base64
import os
import re
import signal
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from agent.errors import HostError
from agent.hosts.refusals import terminal_only

# Asks the person at the terminal: the prompt, and whether the answer is secret.
Ask = Callable[[str, bool], str]
_STDERR_BYTES = 2000
_SCRIPT_TIMEOUT_S = 60
MAX_NOISE_BYTES = 2**20
_BEGUN = b"\ngpu-experiment begins\n"
_NEEDS_TERMINAL = re.compile(r"\bPTY\b|(?i:(requires?|needs?) an? (interactive )?(tty|terminal))")


def agrees(ask: Ask | None, question: str, default: bool = False) -> bool:
    """With nobody to ask, the answer is no."""
    if ask is None:
        return False
    answer = ask(f"{question} {'[Y/n]' if default else '[y/N]'} ", False).strip().lower()
    return answer in ("y", "yes", "是") if answer else default


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...


class Pipe:
    """A process on the host. Whatever way the link fails, reads end and writes are dropped."""

    def __init__(
        self,
        stdin: Writer,
        stdout: Reader,
        stderr: Reader,
        close: Callable[[], Awaitable[None]],
        status: Callable[[], int | None] = lambda: 0,
    ) -> None:
        self._stdin, self._stdout, self._close, self._status = stdin, stdout, close, status
        self._said = self._ahead = b""
        self.went_silent = False
        self._writing = asyncio.Lock()
        self._listener = asyncio.create_task(self._listen(stderr))

    async def _listen(self, stderr: Reader) -> None:
        with suppress(Exception):
            while data := await stderr.read(2**16):
                self._said = (self._said + data)[-_STDERR_BYTES:]

    async def ends_at_once(self, within_s: float) -> bool:
        """Whether it closes without a word. What it does say is kept for `read`."""
        with suppress(TimeoutError):
            self._ahead = await asyncio.wait_for(self.read(), within_s)
            return not self._ahead
        return False

    @property
    def has_spoken(self) -> bool:
        """Asked between `ends_at_once` and `read`."""
        return bool(self._ahead)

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
        async with self._writing:
            with suppress(Exception):
                await self._stdin.drain()

    async def last_words(self, printed: bytes = b"") -> str:
        """The end of what the process has `printed` and of its standard error, on one line."""
        await asyncio.wait([self._listener], timeout=0.5)
        both = printed[-_STDERR_BYTES:].strip() + b"\n" + self._said.strip()
        lines = both.decode(errors="replace").strip().splitlines()[-4:]
        return "".join(char for char in " | ".join(filter(None, lines)) if char.isprintable()) or "nothing"

    async def exited(self) -> bool:
        """Once reads have ended: whether the process chose that, not the link or a signal. 255 is ssh's own failure."""
        if self._status() is None:
            await asyncio.sleep(0.2)
        return self._status() in range(255)

    async def close(self) -> None:
        self._listener.cancel()
        await self._close()


class Transport(Protocol):
    async def start(self, script: str) -> Pipe: ...
    async def close(self) -> None: ...


def shell_command(script: str) -> str:
    """A command for a remote login shell. bash, dash, zsh, fish and tcsh all read its quotes alike."""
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


def refuse_terminal_only(said: str, name: str | None = None) -> None:
    """For a host that has ended the session without running our command."""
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
            refuse_terminal_only(said := await pipe.last_words(output))
            hint = "Check that the host has bash and base64, and that `ssh HOST echo ok` prints ok."
            raise HostError("shell", f"The host accepted the login, but ran no command. It said: {said}", hint)
    except TimeoutError as error:
        message = f"The host's shell did not finish a short script in {_SCRIPT_TIMEOUT_S} s."
        raise HostError("shell", message, "Check that its start-up files do not wait for input.") from error
    finally:
        await pipe.close()
    return output.partition(_BEGUN)[2].decode(errors="replace")
