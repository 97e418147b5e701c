"""This process's own input and output, as the near end of `exec` and `shell`."""

import asyncio
import os
import signal
import sys
import termios
import threading
import tty
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from agent.hosts.shell import Console


class Stdio(Console):
    def __init__(self, terminal: bool, capture: bool = False) -> None:
        super().__init__()
        self._capture = capture
        self._modes: list[Any] | None = None
        self.size = _size() if terminal else None

    def begin(self) -> None:
        if self.size:
            self._modes = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)  # Ctrl-C and the rest now mean what the host makes of them.
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._on_resize)

    def close(self) -> None:
        if self._modes:
            termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    def _on_resize(self) -> None:
        self.size = _size()
        self.resized.set()

    async def read(self) -> bytes:
        result: Future[bytes] = Future()
        result.set_running_or_notify_cancel()

        def read() -> None:
            data = b""
            with suppress(OSError):
                data = os.read(0, 2**18)
            result.set_result(data)

        # Not asyncio's executor, which would wait at exit for input that never comes.
        threading.Thread(target=read, daemon=True).start()
        return await asyncio.wrap_future(result)

    def write(self, stream: str, data: bytes) -> None:
        if self._capture:
            return super().write(stream, data)
        target = (sys.stdout if stream == "stdout" else sys.stderr).buffer
        target.write(data)
        target.flush()


def _size() -> tuple[int, int]:
    columns, lines = os.get_terminal_size(0)
    return columns or 80, lines or 24
