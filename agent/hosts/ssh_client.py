"""Chooses the SSH client: asyncssh where it can do all that `ssh HOST` would, and else the system's ssh."""

import os
from typing import TYPE_CHECKING

from agent.errors import LabError, UsageError
from agent.hosts.host_keys import HostKeys, fingerprint
from agent.hosts.openssh import OpenSsh
from agent.hosts.profile import Profile
from agent.hosts.ssh_config import Hop, has_ssh, route
from agent.hosts.transport import Ask
from agent.workspace import Workspace

if TYPE_CHECKING:
    from agent.hosts.ssh import Ssh


async def log_in(workspace: Workspace, profile: Profile, ask: Ask | None, typed: dict[str, str]) -> "Ssh | OpenSsh":
    """`typed` keeps what the person typed, so that reconnecting does not ask again."""
    hops = await _route(workspace, profile)
    client = _client(workspace, hops, ask, typed)
    try:
        await client.connect()
    except LabError:
        if isinstance(client, OpenSsh) or not (client.ssh_may_succeed and has_ssh()):
            raise
        client = OpenSsh(workspace, hops, ask, typed)
        await client.connect()
    return client


async def trust_host(workspace: Workspace, profile: Profile, ask: Ask | None, typed: dict[str, str]) -> str:
    """Accept the keys that a host and its jump hosts now show. Returns the host's fingerprint."""
    hops = await _route(workspace, profile)
    client = OpenSsh(workspace, hops, ask, typed) if has_ssh() else _client(workspace, hops, ask, typed)
    return fingerprint(await client.trust())


async def _route(workspace: Workspace, profile: Profile) -> list[Hop]:
    if profile.key:
        profile = profile.model_copy(update={"key": str(workspace.root / os.path.expanduser(profile.key))})
    return await route(workspace, profile)


def _client(workspace: Workspace, hops: list[Hop], ask: Ask | None, typed: dict[str, str]) -> "Ssh | OpenSsh":
    wanted = hops[-1].profile.client == "openssh"
    if wanted and not has_ssh():
        raise UsageError("profile", "ssh was not found on this machine.", 'Install it, or set client = "asyncssh".')
    if wanted or (has_ssh() and any(not hop.is_plain or HostKeys(workspace, hop).has_authority for hop in hops)):
        return OpenSsh(workspace, hops, ask, typed)
    from agent.hosts.ssh import Ssh

    return Ssh(workspace, hops, ask, typed)
