"""`exec` and `shell`: one command on a host, after the profile's set-up. It is not a run, and takes no GPU's lock."""

import asyncio
import os
from typing import Any

from agent.core.profile import Profile
from agent.core.replies import nonsense
from agent.core.secrets import forwarded
from agent.core.text import decode
from agent.hosts.bootstrap import definitions_for, setup_of
from agent.hosts.channel import Channel
from agent.hosts.pool import Pool

KEPT_BYTES = 2**20
# The set-up comes again after .bashrc, which often activates an environment of its own.
_SHELL = """exec bash --rcfile <(printf '[ -f ~/.bashrc ] && . ~/.bashrc\\n%s\\n' "$1") -i"""


class Console:
    """The near end of a command. This one gives no input and keeps the end of the output."""

    size: tuple[int, int] | None = None  # Columns and lines, for a command that is to have a terminal.

    def __init__(self) -> None:
        self.kept = {"stdout": bytearray(), "stderr": bytearray()}
        self.truncated = False
        self.resized = asyncio.Event()

    def begin(self) -> None:
        """The command has started, so no more is asked for the login."""

    async def read(self) -> bytes:
        return b""

    def write(self, stream: str, data: bytes) -> None:
        self.kept[stream] += data
        self.truncated |= len(self.kept[stream]) > KEPT_BYTES
        del self.kept[stream][:-KEPT_BYTES]


async def execute(pool: Pool, profile: Profile, command: str | None, console: Console) -> dict[str, Any]:
    """With no command, a shell."""
    if command is not None:
        argv = ["bash", "-c", f"{definitions_for(command)}\n{command}".lstrip()]
    else:
        argv = ["bash", "-c", _SHELL, "bash", setup_of(profile)] if console.size else ["bash", "-s"]
    terminal = console.size and {"size": console.size, "term": os.environ.get("TERM", "xterm")}
    # Looking around must be possible before the secrets are at hand.
    secrets = forwarded(profile, [name for name in profile.secret_env if os.environ.get(name)])

    async def reach(channel: Channel) -> Channel:
        await channel.call("configure", env={})
        return channel

    # Only the connecting is repeated: a command may not be safe to run twice.
    channel, tasks = await pool.use(profile, reach), list[asyncio.Task[None]]()

    def on_event(event: dict[str, Any], body: bytes) -> None:
        if event["event"] in console.kept:
            console.write(event["event"], body)
        elif not tasks:
            console.begin()
            tasks.extend(asyncio.create_task(relay(channel, event.get("pid"), console)) for relay in (_feed, _resize))

    try:
        arguments: dict[str, Any] = {"workdir": profile.workdir, "argv": argv, "secrets": secrets, "terminal": terminal}
        code = await channel.send("exec", on_event=on_event, **arguments)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if type(code) is not int:
        raise nonsense(profile.name, "a malformed exit status")
    printed = {stream: decode(bytes(data)) for stream, data in console.kept.items()}
    return {"host": profile.name, "exit_code": code, **printed, "truncated": console.truncated}


async def _feed(channel: Channel, pid: object, console: Console) -> None:
    while True:
        data = await console.read()
        await channel.send("exec_feed", data, pid=pid)
        if not data:
            return


async def _resize(channel: Channel, pid: object, console: Console) -> None:
    while await console.resized.wait():
        console.resized.clear()
        await channel.send("exec_resize", pid=pid, size=console.size)
