"""Hosts over SSH, with asyncssh: one session, no SFTP, and any jump hosts on the way."""

import asyncio
import getpass
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig
from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs

from agent.errors import HostError, LabError, LinkLost, UsageError
from agent.hosts import refusals
from agent.hosts.answers import Answers
from agent.hosts.host_keys import HostKeys, fingerprint
from agent.hosts.login import Login, is_encrypted, public_text
from agent.hosts.profile import Profile
from agent.hosts.ssh_config import Hop, has_ssh, is_plain_key, unusable
from agent.hosts.transport import Ask, Pipe, shell_command
from agent.workspace import Workspace

SESSION_TIMEOUT_S = 30
# The fourth in a row ends a silent link. They matter only until the worker's heartbeats begin.
KEEPALIVE_S = 6
# These go before the usual ones: asyncssh's ChaCha20 sets up several contexts in Python for every packet.
_CIPHERS = ["aes256-gcm@openssh.com", "aes128-gcm@openssh.com"]
_KEY_TYPES = ["ssh-ed25519", *(f"ecdsa-sha2-nistp{n}" for n in (256, 384, 521)), "rsa-sha2-512", "rsa-sha2-256"]


class Ssh:
    def __init__(self, workspace: Workspace, hops: list[Hop], ask: Ask | None, typed: dict[str, str]) -> None:
        self._workspace, self._hops, self._ask, self._typed = workspace, hops, ask, typed
        self._connections: list[asyncssh.SSHClientConnection] = []
        self.used_password = False
        # After a failure: whether ssh could still get in, by a kind of key, ticket or algorithm that only it has.
        self.ssh_may_succeed = False

    async def connect(self) -> None:
        try:
            for hop in self._hops:
                await self._log_in(hop, trust=False)
        except BaseException:
            await self.close()
            raise

    async def trust(self) -> str:
        """Accept the keys that the servers now show. Returns the host's."""
        *jumps, target = self._hops
        try:
            for hop in jumps:
                await self._log_in(hop, trust=True)
            keys = HostKeys(self._workspace, target)
            options = _options(target, keys)
            try:
                async with asyncio.timeout(target.timeout_s):
                    key = await asyncssh.get_server_host_key(
                        _address(target),
                        options.port,
                        tunnel=self._tunnel,
                        options=options,
                        config=None,
                        # As at a login, so that of a server's several keys this is the one that was refused.
                        server_host_key_algs=options.server_host_key_algs,
                    )
            except (OSError, asyncssh.Error) as error:
                raise _unreachable(target, error, connected=False) from error
            assert key is not None
            keys.trust(public_text(key))
            return public_text(key)
        finally:
            await self.close()

    @property
    def _tunnel(self) -> asyncssh.SSHClientConnection | None:
        return self._connections[-1] if self._connections else None

    async def _log_in(self, hop: Hop, trust: bool) -> None:
        keys = HostKeys(self._workspace, hop)
        try:
            options = await asyncio.to_thread(_options, hop, keys)
        except UsageError:
            self.ssh_may_succeed = not hop.profile.key or is_plain_key(Path(hop.profile.key))
            raise
        deadline = asyncio.timeout(hop.timeout_s)
        answers = Answers(hop.profile, self._ask, self._typed, deadline)
        # ssh asks for a passphrase only if the host takes that key, and does so before it asks for a password.
        left_to_ssh = has_ssh() and any(os.path.exists(path) and not is_plain_key(path) for path in hop.identities)
        login = Login(answers, keys, _locked_keys(hop), trust, may_ask=not left_to_ssh)
        try:
            async with deadline:
                connection = await asyncssh.connect(
                    _address(hop),
                    options.port,
                    options=options,
                    config=None,
                    tunnel=self._tunnel,
                    client_factory=lambda: login,
                )
        except (OSError, asyncssh.Error) as error:
            if isinstance(error, asyncssh.PermissionDenied) and answers.sent_password:
                answers.forget(hop.profile.endpoint)
            if login.problem:
                raise login.problem from error
            failure = _explain(hop, login, error)
            tolerated = failure.kind == "host_key_changed" and keys.checking == "no"
            self.ssh_may_succeed = tolerated or failure.kind in ("login", "algorithms", "host_key_unknown")
            raise failure from error
        self._connections.append(connection)
        self.used_password = answers.sent_password
        if isinstance(login.problem, OSError):
            raise login.problem

    async def start(self, script: str) -> Pipe:
        try:
            async with asyncio.timeout(SESSION_TIMEOUT_S):
                process = await self._open_session(shell_command(script))
        except (OSError, asyncssh.Error) as error:
            host = refusals.title(self._hops[-1].profile)
            message = f"{host} accepted the login, but not a command: {error or 'no answer'}."
            raise LinkLost("session", message, "Check that `ssh HOST true` works.") from error

        async def close() -> None:
            process.close()

        return Pipe(process.stdin, process.stdout, process.stderr, close, lambda: process.exit_status)

    async def _open_session(self, command: str) -> "asyncssh.SSHClientProcess[bytes]":
        # With `SendEnv` in ~/.ssh/config, a password's variable would otherwise reach the run.
        create = partial(self._connections[-1].create_process, command, encoding=None, request_pty=False, send_env=[])
        for _ in range(10):
            # With MaxSessions 1, the server may not yet have let go of the session before this one.
            with suppress(asyncssh.ChannelOpenError):
                return await create()
            await asyncio.sleep(0.1)
        return await create()

    async def close(self) -> None:
        while self._connections:
            connection = self._connections.pop()
            connection.close()
            await connection.wait_closed()


def _address(hop: Hop) -> str:
    return hop.settings["hostname"] if has_ssh() else str(hop.profile.address)


def _config_files() -> list[Path]:
    return [path for path in [Path.home() / ".ssh/config"] if path.is_file()]


class _Config(SSHClientConfig):
    """With the settings on host keys that asyncssh's reader would pass over."""

    _handlers = SSHClientConfig._handlers | {
        name.lower(): (name, SSHClientConfig._set_string_list)
        for name in ("StrictHostKeyChecking", "RevokedHostKeys", "KnownHostsCommand")
    }


def read_config(profile: Profile) -> Hop:
    """On a machine with no ssh, asyncssh reads ~/.ssh/config, and applies what it knows of it."""
    try:
        local_user = "" if profile.user and not _config_files() else getpass.getuser()
        given = local_user, profile.user or (), profile.address, profile.port or ()
        config = _Config.load(None, _config_files(), False, False, False, *given)
        if config.has_match_final():
            config = _Config.load(None, _config_files(), False, False, True, *given)
    except (OSError, ValueError, KeyError) as error:
        raise unusable(profile, f"{error}. This machine has no ssh, which may read them") from error
    found = {}
    for name, value in config.get_options(False).items():
        parts = value if isinstance(value, list) else [value]
        found[name.lower()] = ("\n" if name == "IdentityFile" else " ").join(map(str, parts))
    if found.get("revokedhostkeys") or found.get("knownhostscommand"):
        raise unusable(profile, "RevokedHostKeys and KnownHostsCommand need ssh, which this machine lacks")
    settings = {
        "hostname": str(profile.address),
        "port": "22",
        "user": local_user,
        "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
        "globalknownhostsfile": "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2",
        **found,
        "stricthostkeychecking": found.get("stricthostkeychecking", "ask").lower(),
        "proxyjump": profile.jump or found.get("proxyjump", "none"),
    }
    return Hop(profile, settings, frozenset(found))


def _locked_keys(hop: Hop) -> list[Path]:
    if hop.profile.key:
        return [path for path in [Path(hop.profile.key)] if is_encrypted(path)]
    locked = []
    # Without ssh, and only if no password is waiting to be tried after them.
    for path in [] if has_ssh() or hop.profile.password_env or hop.profile.password_command else hop.identities:
        with suppress(LabError):
            locked += [path] * is_encrypted(path)
    return locked


def _options(hop: Hop, keys: HostKeys) -> asyncssh.SSHClientConnectionOptions:
    profile, settings = hop.profile, hop.settings
    chosen: dict[str, Any] = {}
    if profile.key and not is_encrypted(Path(profile.key)):
        chosen["client_keys"] = [profile.key]
    elif "identityfile" in hop.configured:
        chosen["client_keys"] = [path for path in hop.identities if os.path.exists(path)]
    if (profile.password_env or profile.password_command) and not profile.key:
        # An agent with many keys would use up the server's MaxAuthTries first.
        chosen["preferred_auth"] = ["keyboard-interactive", "password", "publickey"]
    key_types = [*_KEY_TYPES, "ssh-rsa"]
    if has_ssh():
        chosen |= {
            "config": None,
            "kex_algs": _allowed(get_kex_algs(), settings["kexalgorithms"]),
            "encryption_algs": _allowed([*map(str.encode, _CIPHERS), *get_encryption_algs()], settings["ciphers"]),
            "mac_algs": _allowed(get_mac_algs(), settings["macs"]),
        }
        key_types = _allowed([*map(str.encode, key_types)], settings["hostkeyalgorithms"])
        if settings["identitiesonly"] == "yes":
            chosen["agent_path"] = None
    else:
        faster = "^" + ",".join(_CIPHERS)
        chosen |= {"config": _config_files(), "encryption_algs": () if "ciphers" in settings else faster}
    try:
        return asyncssh.SSHClientConnectionOptions(
            host=_address(hop),
            port=int(settings["port"]),
            username=settings["user"],
            # `Login` judges the key. Given the known ones, asyncssh would offer only their types.
            known_hosts=([], [], []),
            server_host_key_algs=keys.in_order(key_types),
            ignore_encrypted=True,
            agent_forwarding=False,
            x11_forwarding=False,
            gss_host=None,
            login_timeout=0,
            keepalive_interval=KEEPALIVE_S,
            keepalive_count_max=3,
            **chosen,
        )
    except (OSError, ValueError) as error:
        raise unusable(profile, error) from error


def _allowed(ours: list[bytes], setting: str) -> list[str]:
    """In our order. With none in common, asyncssh would fall back to all of its own."""
    common = [name for name in dict.fromkeys(map(bytes.decode, ours)) if name in setting.split(",")]
    if not common:
        raise UsageError("profile", f"asyncssh has none of {setting}.", 'Set client = "openssh".')
    return common


def _explain(hop: Hop, login: Login, error: Exception) -> HostError:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return login.keys.refusal(login.new_key and fingerprint(login.new_key))
    if isinstance(error, asyncssh.PermissionDenied) and login.answers.sent_password:
        return refusals.wrong_password(hop.profile)
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        return refusals.no_accepted_key(hop.profile)
    if login.greeted:
        return LinkLost("link_lost", f"{refusals.title(hop.profile)} stopped answering during the login.", "Try again.")
    return _unreachable(hop, error, login.connected)


def _unreachable(hop: Hop, error: Exception, connected: bool) -> HostError:
    if isinstance(error, asyncssh.KeyExchangeFailed) and "matching" in error.reason:
        return refusals.no_common_algorithm(hop.profile, error.reason.partition(",")[0] + ".")
    if connected:
        what = f"said nothing for {hop.timeout_s} s" if isinstance(error, TimeoutError) else f"failed: {error}"
        hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
        return refusals.no_ssh(hop.profile, f"the port {what}", hung_up)
    if isinstance(error, socket.gaierror):
        why = "its name is not known"
    elif isinstance(error, TimeoutError):
        why = f"no answer in {hop.timeout_s} s"
    else:
        why = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else str(error)
    return refusals.offline(hop.profile, why)
