"""`exec` and `shell`: one command on a host, after the profile's set-up. It is not a run, and takes no GPU's lock."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from agent.core.profile import Profile
from agent.core.secrets import forwarded
from agent.core.text import decode
from agent.hosts.bootstrap import definitions_for, setup_of
from agent.hosts.client import HostClient
from agent.hosts.pool import Pool

KEPT_BYTES = 2**20
# The set-up comes again after .bashrc, which often activates an environment of its own.
_SHELL = """exec bash --rcfile <(printf '[ -f ~/.bashrc ] && . ~/.bashrc\\n%s\\n' "$1") -i"""


class Console:
    """The local end of a command. This base class gives no input, and keeps the end of the output."""

    size: tuple[int, int] | None = None  # Columns and lines, for a command that is to have a terminal.

    def __init__(self) -> None:
        self.kept = {"stdout": bytearray(), "stderr": bytearray()}
        self.truncated = False
        self.resized = asyncio.Event()

    def begin(self) -> None:
        """Called when the command has started, after any prompts of the login."""

    async def read(self) -> bytes:
        return b""

    def write(self, stream: str, data: bytes) -> None:
        self.kept[stream] += data
        self.truncated |= len(self.kept[stream]) > KEPT_BYTES
        del self.kept[stream][:-KEPT_BYTES]


@dataclass
class Executed:
    host: str
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool


async def execute(pool: Pool, profile: Profile, command: str | None, console: Console) -> Executed:
    """Run a command, or with none a shell."""
    if command is not None:
        argv = ["bash", "-c", f"{definitions_for(command)}\n{command}".lstrip()]
    elif console.size:
        argv = ["bash", "-c", _SHELL, "bash", setup_of(profile)]
    else:
        argv = ["bash", "-s"]
    # Unlike a run, a command may start while some secrets are not set.
    secrets = forwarded(profile, [name for name in profile.secret_env if os.environ.get(name)])

    async def reach(client: HostClient) -> HostClient:
        await client.ping()
        return client

    # Only the connecting is repeated: a command may not be safe to run twice.
    client = await pool.use(profile, reach)
    tasks: list[asyncio.Task[None]] = []

    def on_event(event: dict[str, Any], body: bytes) -> None:
        if event["event"] in console.kept:
            console.write(event["event"], body)
        elif not tasks:
            console.begin()
            tasks.extend(asyncio.create_task(relay(client, event.get("pid"), console)) for relay in (_feed, _resize))

    try:
        code = await client.execute(argv, secrets, console.size, on_event)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    stdout, stderr = (decode(bytes(console.kept[stream])) for stream in ("stdout", "stderr"))
    return Executed(profile.name, code, stdout, stderr, console.truncated)


async def _feed(client: HostClient, pid: object, console: Console) -> None:
    while data := await console.read():
        await client.feed(pid, data)
    await client.feed(pid, b"")


async def _resize(client: HostClient, pid: object, console: Console) -> None:
    while await console.resized.wait():
        console.resized.clear()
        await client.resize(pid, console.size)
