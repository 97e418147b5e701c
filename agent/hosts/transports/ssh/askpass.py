"""Brings the questions of the system's ssh to this process, which answers them as it does for asyncssh."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Answers go through a pipe: a master would show a variable to `ps e` for hours.
# With no answer it ends its ssh, which would otherwise try an empty password.
_SCRIPT = r"""#!/bin/sh
[ "$SSH_ASKPASS_PROMPT" != none ] || { printf '%s\n' "$1" >/dev/tty; exit; }
exec 3<"$0.answers"
printf '%s %s\0' "$PPID" "$1" >"$0.questions"
IFS= read -r answer <&3 || exit 1
case $answer in
=*) printf '%s\n' "${answer#=}" ;;
*) kill "$PPID"; exit 1 ;;
esac
"""


def install(folder: Path) -> Path:
    """Write the program for SSH_ASKPASS, beside its two pipes."""
    program = folder / "askpass"
    program.write_text(_SCRIPT)
    program.chmod(0o700)
    os.mkfifo(f"{program}.questions", 0o600)
    os.mkfifo(f"{program}.answers", 0o600)
    return program


def _fifo(path: str) -> BinaryIO:
    """Open both ends, so that neither side waits for the other."""
    return open(path, "r+b", buffering=0)


async def serve(
    program: Path, ssh: asyncio.subprocess.Process, answer: Callable[[int, str], Awaitable[str | None]]
) -> None:
    """Until `ssh` exits, call `answer` with each question and the pid of the ssh that asks it."""
    loop, heard = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**20)
    with _fifo(f"{program}.questions") as questions, _fifo(f"{program}.answers") as answers:
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(heard), questions)
        exited = asyncio.ensure_future(ssh.wait())
        exited.add_done_callback(lambda _: pipe.close())
        try:
            with suppress(asyncio.IncompleteReadError):
                while question := await heard.readuntil(b"\0"):
                    pid, _, prompt = question[:-1].decode(errors="replace").partition(" ")
                    text = await answer(int(pid), prompt.strip())
                    answers.write(b"\n" if text is None else f"={text}\n".encode())
        finally:
            pipe.close()
            exited.cancel()
