"""This process's standard streams: a run's progress and log, and the local end of `exec` and `shell`."""

import asyncio
import codecs
import os
import signal
import sys
import termios
import threading
import tty
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, get_args

import click

from agent.core.events import Progress, Step
from agent.core.run import Run
from agent.core.text import decode, printable
from agent.hosts.shell import Console
from agent.interfaces.cli.session import Session
from gpuexp.units import quantity


class Terminal(Progress):
    """Prints progress on standard error, which leaves standard output to the result."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._mid_line = False
        self._transfer_shown_s = 0.0

    def step(self, step: Step, detail: str) -> None:
        label = f"[{get_args(Step).index(step) + 1}/6] {step:<7}"
        self._line(click.style(label, fg="cyan", bold=True) + printable(detail))

    def heading(self, text: str) -> None:
        self._line(click.style(f"\n== {printable(text)}", bold=True))

    def notice(self, text: str) -> None:
        self._line(click.style(printable(text), fg="yellow"))

    def following(self, run: Run) -> None:
        self.run = self._session.run = run

    def text(self, piece: str) -> None:
        if self._session.json:
            self._write(printable(piece))
        else:
            print(printable(piece), end="", flush=True)

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        redrawn = sys.stderr.isatty()
        if total_bytes and abs(elapsed_s - self._transfer_shown_s) >= (0.2 if redrawn else 2):
            self._transfer_shown_s = elapsed_s
            rate = quantity(round(done_bytes / elapsed_s), "bytes")
            text = f"{printable(name)}: {done_bytes / total_bytes:.0%} of {quantity(total_bytes, 'bytes')}, {rate}/s"
            # The cursor returns to the line's start, so that whatever is printed next replaces it.
            self._write(f"\x1b[K{text}\r" if redrawn else f"{text}\n")
        if redrawn and done_bytes == total_bytes:
            self._write("\x1b[K")

    def log(self, data: bytes) -> None:
        for line in [data] if data.isascii() else data.splitlines(keepends=True):
            try:
                self._write(self._decoder.decode(line))
            except UnicodeDecodeError:
                self._write(decode(self._decoder.getstate()[0] + line))
                self._decoder.reset()
        self._mid_line = not data.endswith(b"\n")

    def _line(self, text: str) -> None:
        text = text if sys.stderr.isatty() else click.unstyle(text)
        self._write(f"\n{text}\n" if self._mid_line else f"{text}\n")
        self._mid_line = False

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A closed pipe is no reason to leave the note unwritten.
            sys.stderr.write(text)
            sys.stderr.flush()


async def read_stdin(one_line: bool = False) -> bytes:
    """Return the next input, or nothing at its end."""
    result: Future[bytes] = Future()
    result.set_running_or_notify_cancel()

    def read() -> None:
        data = b""
        with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as stdin:
            data = stdin.readline() if one_line else os.read(0, 2**18)
        result.set_result(data)

    # asyncio's own threads would wait at exit for input that never comes.
    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(result)


class Stdio(Console):
    def __init__(self, is_terminal: bool, capture: bool) -> None:
        super().__init__()
        self._capture = capture
        self._modes: list[Any] | None = None
        self.size = _terminal_size() if is_terminal else None

    def begin(self) -> None:
        if self.size:
            self._modes = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)  # Ctrl-C and the other keys now go to the host.
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._on_resize)

    def close(self) -> None:
        if self._modes:
            termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    def _on_resize(self) -> None:
        self.size = _terminal_size()
        self.resized.set()

    async def read(self) -> bytes:
        return await read_stdin()

    def write(self, stream: str, data: bytes) -> None:
        if self._capture:
            return super().write(stream, data)
        target = (sys.stdout if stream == "stdout" else sys.stderr).buffer
        target.write(data)
        target.flush()


def _terminal_size() -> tuple[int, int]:
    columns, lines = os.get_terminal_size(0)
    return columns or 80, lines or 24
