"""Open connections, one a profile, reopened when they are lost."""

import asyncio
import os
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from agent.errors import HostError, LinkLost
from agent.hosts.bootstrap import start_worker
from agent.hosts.channel import Channel
from agent.hosts.local import Local
from agent.hosts.profile import Profile
from agent.hosts.refusals import TurnedAway
from agent.hosts.transport import Ask, Transport
from agent.workspace import Workspace

T = TypeVar("T")
# A connection that keeps dying this young has a fault that retrying will not mend.
SHORT_LIFE_S, MAX_SHORT_LIVES = 5, 6
TURNED_AWAY_S = 5


class Pool:
    def __init__(self, workspace: Workspace, ask: Ask | None) -> None:
        self.workspace, self.ask = workspace, ask
        self.typed: dict[str, str] = {}
        self._refused: dict[tuple[str, str | None], str] = {}
        self._open: dict[str, tuple[Transport, Channel]] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def use(
        self,
        profile: Profile,
        action: Callable[[Channel], Awaitable[T]],
        patience_s: float = 0,
        notice: Callable[[str], None] = lambda _: None,
    ) -> T:
        """Run `action`, which must be safe to repeat. After a lost link, wait `patience_s` for the host."""
        give_up_at, short_lives, pause_s = 0.0, 0, 0.25
        knock_until = time.monotonic() + TURNED_AWAY_S
        while True:
            began = time.monotonic()
            try:
                return await action(await self._channel(profile, notice, again=bool(give_up_at)))
            except LinkLost as error:
                short_lives = short_lives + 1 if time.monotonic() - began < SHORT_LIFE_S else 0
                if short_lives == MAX_SHORT_LIVES or (give_up_at and not patience_s):
                    raise
                notice(f"{error.message} Reconnecting.")
                give_up_at, pause_s = time.monotonic() + patience_s, 0.25
            except HostError as error:
                if isinstance(error, TurnedAway) and time.monotonic() < knock_until:
                    pause_s = random.uniform(0.2, 1)  # Or the crowd would come back together.
                elif error.kind in ("offline", "no_ssh") and time.monotonic() < give_up_at:
                    pause_s = min(2 * pause_s, 10)
                else:
                    raise
            await asyncio.sleep(pause_s)

    async def _channel(self, profile: Profile, notice: Callable[[str], None], again: bool) -> Channel:
        # An edited profile gets a new connection, and calls on the old one go on undisturbed.
        key = repr(profile) + profile.endpoint
        async with self._opening[key]:
            if key in self._open and not self._open[key][1].is_open:
                await self._close(key)
            if key not in self._open:
                # Nobody is asked twice: a prompt in mid-run would wait unseen, or set off a second factor.
                transport, facts = await self._connect(profile, notice, None if again else self.ask)
                try:
                    channel = Channel(await start_worker(transport, profile), profile.name)
                except BaseException:
                    await transport.close()
                    raise
                self._open[key], channel.facts = (transport, channel), facts
                channel.send("configure", env=profile.env)
            return self._open[key][1]

    async def _connect(
        self, profile: Profile, notice: Callable[[str], None], ask: Ask | None
    ) -> tuple[Transport, dict[str, str]]:
        if profile.kind == "local":
            return Local(self.workspace), {}
        if profile.kind == "docker":
            from agent.hosts.docker import Docker

            container = Docker(profile)
            await container.connect(notice)
            return container, container.facts
        # Sites lock an account after a few wrong passwords, and a server would try at every call.
        attempt = repr(profile), os.environ.get(profile.password_env or "")
        if attempt in self._refused:
            raise HostError("password", self._refused[attempt], "It is not tried again until the profile changes.")
        from agent.hosts.ssh_client import log_in

        try:
            return await log_in(self.workspace, profile, ask, self.typed), {}
        except HostError as error:
            if error.kind == "password" and (attempt[1] or profile.password_command):
                self._refused[attempt] = error.message
            raise

    async def _close(self, key: str) -> None:
        transport, channel = self._open.pop(key)
        # The transport first: closing a session on its own would cost a round trip.
        await transport.close()
        await channel.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self._open)))
