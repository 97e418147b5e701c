"""Finds out with `ssh -G` what `ssh HOST` would do, for a host and the jump hosts before it."""

import asyncio
import binascii
import os
import pwd
import re
import shutil
from asyncio.subprocess import PIPE
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.profile import Profile, parse_profile
from agent.core.secrets import without_passwords
from agent.core.workspace import Workspace
from agent.hosts.transports.base import TERMINAL_ONLY_ADDRESSES, run_locally, terminal_only
from agent.hosts.transports.ssh.errors import title, unusable_settings

CONNECT_TIMEOUT_S, RESOLVE_TIMEOUT_S = 7, 30
MAX_JUMPS = 8
# A host with any other setting off its default goes through the system's ssh. So does one that a later ssh adds.
_APPLIED = """host hostname port user proxyjump connecttimeout identityfile identitiesonly hostkeyalias
    stricthostkeychecking userknownhostsfile globalknownhostsfile ciphers macs kexalgorithms hostkeyalgorithms"""
_WITHOUT_EFFECT = """addkeystoagent batchmode compression controlmaster controlpersist dynamicforward escapechar
    exitonforwardfailure forwardagent forwardx11 forwardx11timeout forwardx11trusted gssapiauthentication
    hashknownhosts ipqos localforward loglevel remotecommand remoteforward requesttty sendenv serveralivecountmax
    serveraliveinterval tcpkeepalive updatehostkeys visualhostkey xauthlocation"""
_PLAIN = {*_APPLIED.split(), *_WITHOUT_EFFECT.split()}


@dataclass(frozen=True)
class Hop:
    """One server. A jump host's `profile` has no credentials."""

    profile: Profile
    # As `ssh -G` prints them. One that is given several times has a line for each.
    settings: dict[str, str]
    # The names of those that a config file has set.
    configured: frozenset[str]

    @property
    def timeout_s(self) -> int:
        given = self.settings.get("connecttimeout", "")
        return int(given) if given.isdecimal() and int(given) else CONNECT_TIMEOUT_S

    @property
    def identities(self) -> list[Path]:
        return [Path(os.path.expanduser(name)) for name in self.settings.get("identityfile", "").splitlines()]

    @property
    def is_plain(self) -> bool:
        """Whether asyncssh can do all that these settings ask for."""
        keys = self.identities if "identityfile" in self.configured else []
        return self.configured <= _PLAIN and all(map(is_plain_key, keys))


def has_ssh() -> bool:
    """Return whether ssh can run. It does not for a user with no account, as in a container with a bare uid."""
    return shutil.which("ssh") is not None and _account_home() is not None


def is_plain_key(path: Path) -> bool:
    """Return whether ssh would use this private key as it is, with no passphrase, agent or hardware token."""
    with suppress(OSError, ValueError):
        head, _, body = path.read_bytes().partition(b"PRIVATE KEY-----")
        if not body or path.stat().st_mode & 0o077 or b"ENCRYPTED" in head + body:
            return False
        start = binascii.a2b_base64(b"".join(body.split())[:120])
        return b"bcrypt" not in start and b"sk-" not in start
    return False


def _account_home() -> Path | None:
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return None


def _home_has_moved() -> bool:
    """Return whether HOME differs from the account's home folder, which is the one that ssh uses."""
    return Path.home() != _account_home()


def ssh_command(profile: Profile, *options: str) -> list[str]:
    """Build an ssh command. ssh takes the first value of each setting, so `options` win over the profile's."""
    command, config = ["ssh"], Path.home() / ".ssh/config"
    if config.is_file() and _home_has_moved():
        command += ["-F", str(config)]
    if profile.port:
        command += ["-p", str(profile.port)]
    if profile.user:
        command += ["-l", profile.user]
    jump = [f"-oProxyJump={profile.jump}"] if profile.jump else []
    return [*command, *options, *jump, "--", str(profile.address)]


async def route(workspace: Workspace, profile: Profile, depth: int = 0) -> list[Hop]:
    """Return the jump hosts in order, then the host. We follow them so that each gets our checks and prompts."""
    if profile.key:
        profile = profile.model_copy(
            update={"key": str(workspace.owner_of(profile.name).root / os.path.expanduser(profile.key))}
        )
    hop = await _resolve(workspace, profile)
    if hop.settings["hostname"].lower() in TERMINAL_ONLY_ADDRESSES:
        raise terminal_only(title(profile), profile.name)
    jumps = hop.settings.get("proxyjump", "none")
    if jumps.lower() == "none":
        return [hop]
    if depth == MAX_JUMPS:
        message = f"The jump hosts of {profile.name} form a loop."
        raise UsageError("profile", message, "Check ProxyJump in ~/.ssh/config.")
    earlier, _, last = jumps.rpartition(",")
    jump = parse_profile(profile.name, {"address": last, "jump": earlier or None})
    return [*await route(workspace, jump, depth + 1), hop]


async def _resolve(workspace: Workspace, profile: Profile) -> Hop:
    if not has_ssh():
        from agent.hosts.transports.ssh.asyncssh_settings import read_config

        return read_config(profile)
    env = without_passwords(workspace)
    settings, usual = await asyncio.gather(_dump(profile, env), _dump(profile, env, "-F", os.devnull))
    configured = frozenset(name for name in settings.keys() | usual.keys() if settings.get(name) != usual.get(name))
    if "userknownhostsfile" not in configured and _home_has_moved():
        settings["userknownhostsfile"] += f" {Path.home()}/.ssh/known_hosts"
    return Hop(profile, settings, configured)


async def _dump(profile: Profile, env: dict[str, str], *options: str) -> dict[str, str]:
    try:
        done = await run_locally(ssh_command(profile, "-G", "-T", *options), RESOLVE_TIMEOUT_S, env=env, stderr=PIPE)
    except TimeoutError:
        why = f"`ssh -G` took over {RESOLVE_TIMEOUT_S} s; a `Match exec` may hang"
        raise unusable_settings(profile, why) from None
    settings: dict[str, str] = {}
    for name, value in re.findall(r"(?m)^(\w+) (.*)$", os.fsdecode(done.stdout)):
        settings[name] = f"{settings[name]}\n{value}" if name in settings else value
    if done.returncode or "hostname" not in settings:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise unusable_settings(profile, said or "`ssh -G` printed nothing")
    return settings
