"""Keeps one connection open for each profile, and reopens it when it is lost."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from agent.core.errors import HostError, LinkLost
from agent.core.profile import Profile
from agent.core.workspace import Workspace
from agent.hosts.bootstrap import start_worker
from agent.hosts.channel import Channel
from agent.hosts.client import HostClient
from agent.hosts.transports import transport_for
from agent.hosts.transports.base import Ask, LoginDropped, LoginState, Notice, Transport

T = TypeVar("T")
# A connection that keeps dying this soon has a fault that retrying will not fix.
SHORT_LIFE_S, MAX_SHORT_LIVES = 5, 6
RETRY_DROPPED_LOGIN_S = 5


class _Connection(NamedTuple):
    transport: Transport
    channel: Channel
    client: HostClient


class Pool:
    def __init__(self, workspace: Workspace, ask: Ask | None) -> None:
        self.workspace, self._logins = workspace, LoginState(workspace, ask)
        self._open: dict[str, _Connection] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def use(
        self,
        profile: Profile,
        action: Callable[[HostClient], Awaitable[T]],
        patience_s: float = 0,
        notice: Notice = lambda _: None,
    ) -> T:
        """Run `action`, which must be safe to repeat. After a lost link, wait `patience_s` for the host."""
        give_up_at, short_lives, pause_s = 0.0, 0, 0.25
        retry_login_until = time.monotonic() + RETRY_DROPPED_LOGIN_S
        while True:
            began = time.monotonic()
            try:
                return await action(await self._client(profile, notice, reconnecting=bool(give_up_at)))
            except LinkLost as error:
                short_lives = short_lives + 1 if time.monotonic() - began < SHORT_LIFE_S else 0
                if short_lives == MAX_SHORT_LIVES or (give_up_at and not patience_s):
                    raise
                notice(f"{error.message} Reconnecting.")
                give_up_at, pause_s = time.monotonic() + patience_s, 0.25
            except HostError as error:
                if isinstance(error, LoginDropped) and time.monotonic() < retry_login_until:
                    pause_s = random.uniform(0.2, 1)  # Otherwise all the dropped clients would retry together.
                elif error.kind in ("offline", "no_ssh") and time.monotonic() < give_up_at:
                    pause_s = min(2 * pause_s, 10)
                else:
                    raise
            await asyncio.sleep(pause_s)

    async def _client(self, profile: Profile, notice: Notice, reconnecting: bool) -> HostClient:
        # An edited profile gets a new connection, and calls on the old one continue undisturbed.
        key = repr(profile) + profile.endpoint
        async with self._opening[key]:
            if key in self._open and not self._open[key].channel.is_open:
                await self._close(key)
            if key not in self._open:
                # A prompt in mid-run would wait unseen, or set off a second factor.
                logins = replace(self._logins, ask=None) if reconnecting else self._logins
                transport = await transport_for(profile.kind).open(profile, logins, notice)
                try:
                    channel = Channel(await start_worker(transport, profile), profile.name)
                except BaseException:
                    await transport.close()
                    raise
                self._open[key] = _Connection(transport, channel, HostClient(channel, profile, dict(transport.facts)))
                channel.send("configure", env=profile.env, workdir=profile.workdir)
            return self._open[key].client

    async def _close(self, key: str) -> None:
        connection = self._open.pop(key)
        # The transport goes first, since closing a session on its own would cost a round trip.
        await connection.transport.close()
        await connection.channel.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self._open)))
