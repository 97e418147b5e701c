"""Chooses the SSH client: asyncssh where it can do all that `ssh HOST` would, and otherwise the system's ssh."""

import asyncio
import ctypes.util
import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from agent.core.errors import HostError, LabError, UsageError
from agent.core.profile import Profile
from agent.hosts.transports.base import LoginState, Notice, Transport
from agent.hosts.transports.ssh.config import Hop, has_ssh, route
from agent.hosts.transports.ssh.host_keys import HostKeys, fingerprint


class Ssh(Transport):
    """What the two clients share. `hops` are the jump hosts in order, and then the host."""

    def __init__(self, hops: list[Hop], state: LoginState) -> None:
        self._hops, self._state = hops, state
        self.used_password = False
        # Set after a failure, if the system's ssh could get in by a kind of key, ticket or algorithm that only it has.
        self.openssh_may_succeed = False

    @classmethod
    async def open(cls, profile: Profile, state: LoginState, notice: Notice = lambda _: None) -> "Ssh":
        # Sites lock an account after a few wrong passwords, and a long-lived process would try at every call.
        password = os.environ.get(profile.password_env or "")
        if message := state.rejected.get((repr(profile), password)):
            raise HostError("password", message, "It is not tried again until the profile changes.")
        try:
            return await _log_in(await route(state.workspace, profile), state)
        except HostError as error:
            if error.kind == "password" and (password or profile.password_command):
                state.rejected[repr(profile), password] = error.message
            raise

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def shown_key(self, keys: HostKeys) -> str:
        """Return the key that the last server shows, without logging in to it."""


async def trust_host(profile: Profile, state: LoginState) -> str:
    """Accept the keys that a host and its jump hosts now show. Return the host's fingerprint."""
    hops = await route(state.workspace, profile)
    for count, hop in enumerate(hops, 1):
        keys = HostKeys(state.workspace, hop)
        if hop is hops[-1] or not keys.is_strict:
            key = await _client(hops[:count], state, openssh=has_ssh()).shown_key(keys)
            await asyncio.to_thread(keys.trust, key)
    return fingerprint(key)


async def _log_in(hops: list[Hop], state: LoginState) -> Ssh:
    needs_openssh = any(not hop.is_plain or HostKeys(state.workspace, hop).has_authority for hop in hops)
    client = _client(hops, state, openssh=needs_openssh and has_ssh())
    try:
        await client.connect()
    except LabError:
        if not (client.openssh_may_succeed and has_ssh()):
            raise
        client = _client(hops, state, openssh=True)
        await client.connect()
    return client


def _client(hops: list[Hop], state: LoginState, openssh: bool) -> Ssh:
    if not openssh and hops[-1].profile.client == "asyncssh":
        with _quick_library_search():
            from agent.hosts.transports.ssh.asyncssh_client import AsyncSsh

        return AsyncSsh(hops, state)
    if not has_ssh():
        raise UsageError("profile", "ssh was not found on this machine.", 'Install it, or set client = "asyncssh".')
    from agent.hosts.transports.ssh.openssh import OpenSsh

    return OpenSsh(hops, state)


@contextmanager
def _quick_library_search() -> Iterator[None]:
    """Search only the loader's cache. On import, asyncssh would run gcc and ld to look for an optional library."""
    usual = ctypes.util.find_library
    ctypes.util.find_library = getattr(ctypes.util, "_findSoname_ldconfig", usual)
    try:
        yield
    finally:
        ctypes.util.find_library = usual
