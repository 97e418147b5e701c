"""Hosts over SSH, with asyncssh: one session, no SFTP, and any jump hosts on the way."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import asyncssh

from agent.core.errors import HostError, LabError, LinkLost, UsageError
from agent.core.profile import Profile, parse_profile
from agent.core.workspace import Workspace
from agent.hosts.transports.base import Ask, Pipe, TurnedAway, revoked_key, shell_command
from agent.hosts.transports.host_keys import HostKeys
from agent.hosts.transports.login import Login, is_encrypted

CONNECT_TIMEOUT_S = 7
SESSION_TIMEOUT_S = 30
# The fourth in a row ends a silent link. They matter only until the worker's heartbeats begin.
KEEPALIVE_S = 6
MAX_JUMPS = 8
# These go before the usual ones: asyncssh's ChaCha20 sets up several contexts in Python for every packet.
_CIPHERS = "^aes256-gcm@openssh.com,aes128-gcm@openssh.com"


class Ssh:
    """`typed` keeps what the person typed, so that reconnecting does not ask again."""

    def __init__(self, workspace: Workspace, profile: Profile, ask: Ask | None, typed: dict[str, str]) -> None:
        if profile.key:
            profile = profile.model_copy(update={"key": str(workspace.root / Path(profile.key).expanduser())})
        self._profile, self._ask, self._typed = profile, ask, typed
        self._keys = HostKeys(workspace)
        self._connections: list[asyncssh.SSHClientConnection] = []
        self.used_password = False

    async def connect(self) -> None:
        try:
            for hop in _route(self._profile):
                await self._log_in(hop, trust=False)
        except BaseException:
            await self.close()
            raise

    async def trust(self) -> str:
        """Accept the keys that the servers now show. Returns the host's fingerprint."""
        *jumps, target = _route(self._profile)
        try:
            for hop in jumps:
                await self._log_in(hop, trust=True)
            options = _options(target)
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    key = await asyncssh.get_server_host_key(
                        str(target.address),
                        target.port or (),
                        tunnel=self._tunnel,
                        options=options,
                        # As at a login, so that of a server's several keys this is the one that was refused.
                        server_host_key_algs=_key_algorithms(self._keys.trusted(options)),
                    )
            except (OSError, asyncssh.Error) as error:
                raise _unreachable(target, error, connected=False) from error
            assert key is not None
            if key in self._keys.revoked(options):
                raise revoked_key(f"Host {target.name} ({target.endpoint})")
            self._keys.remember(options, key)
            return key.get_fingerprint()
        finally:
            await self.close()

    @property
    def _tunnel(self) -> asyncssh.SSHClientConnection | None:
        return self._connections[-1] if self._connections else None

    async def _log_in(self, hop: Profile, trust: bool) -> None:
        options = await asyncio.to_thread(_options, hop)
        known = self._keys.trusted(options)
        deadline = asyncio.timeout(CONNECT_TIMEOUT_S)
        remember = partial(self._keys.remember, options)
        login = Login(hop, self._ask, self._typed, deadline, known, trust or not known, remember)
        try:
            async with deadline:
                connection = await asyncssh.connect(
                    str(hop.address),
                    hop.port or (),
                    options=options,
                    tunnel=self._tunnel,
                    client_factory=lambda: login,
                    # `login` judges the key. Given the known ones, asyncssh would offer only their types.
                    known_hosts=([], [], self._keys.revoked(options)),
                    server_host_key_algs=_key_algorithms(known),
                    encryption_algs=() if options.config.get("Ciphers") else _CIPHERS,
                )
        except (OSError, asyncssh.Error) as error:
            if isinstance(error, asyncssh.PermissionDenied):
                self._typed.pop(hop.endpoint, None)
            raise login.problem or _explain(login, error) from error
        self._connections.append(connection)
        self.used_password = login.sent_password
        if isinstance(login.problem, OSError):
            raise login.problem

    async def start(self, script: str) -> Pipe:
        try:
            async with asyncio.timeout(SESSION_TIMEOUT_S):
                process = await self._open_session(shell_command(script))
        except (OSError, asyncssh.Error) as error:
            message = f"Host {self._profile.name} accepted the login, but not a command: {error or 'no answer'}."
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


def _options(hop: Profile) -> asyncssh.SSHClientConnectionOptions:
    """The profile's settings over those of ~/.ssh/config."""
    chosen: dict[str, Any] = {"username": hop.user} if hop.user else {}
    if hop.key and not is_encrypted(Path(hop.key)):
        chosen["client_keys"] = [hop.key]
    if (hop.password_env or hop.password_command) and not hop.key:
        # An agent with many keys would use up the server's MaxAuthTries first.
        chosen["preferred_auth"] = ["keyboard-interactive", "password", "publickey"]
    try:
        return asyncssh.SSHClientConnectionOptions(
            host=hop.address,
            port=hop.port or (),
            config=[path for path in [Path("~/.ssh/config").expanduser()] if path.is_file()],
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
        message = f"The SSH settings for {hop.endpoint} cannot be used: {error}."
        raise UsageError("profile", message, "Check its entry in ~/.ssh/config.") from error


def _route(profile: Profile, depth: int = 0) -> list[Profile]:
    """The jump hosts in order, then the host. Followed here so that each gets our checks and prompts."""
    jumps = profile.jump or _options(profile).tunnel
    if not isinstance(jumps, str) or jumps.lower() == "none":
        return [profile]
    if depth == MAX_JUMPS:
        raise UsageError(
            "profile", f"The jump hosts of {profile.name} form a loop.", "Check ProxyJump in ~/.ssh/config."
        )
    first, *others = (parse_profile(profile.name, {"address": jump}) for jump in jumps.split(","))
    return [*_route(first, depth + 1), *others, profile]


def _key_algorithms(known: list[asyncssh.SSHKey]) -> list[str]:
    """The known key's types first, then the rest: a new rental may have no key of the old type."""
    usual = ["ssh-ed25519", *(f"ecdsa-sha2-nistp{n}" for n in (256, 384, 521)), "rsa-sha2-512", "rsa-sha2-256"]
    mine = {algorithm.decode() for key in known for algorithm in key.sig_algorithms}
    return sorted([*usual, "ssh-rsa"], key=lambda algorithm: algorithm not in mine)


def _explain(login: Login, error: Exception) -> LabError:
    hop = login.profile
    host = f"Host {hop.name} ({hop.endpoint})"
    if isinstance(error, asyncssh.HostKeyNotVerifiable) and "revoked" in error.reason:
        return revoked_key(host)
    if login.refused_key or isinstance(error, asyncssh.HostKeyNotVerifiable):
        shown = f" It now shows {login.new_key.get_fingerprint()}." if login.new_key else ""
        hint = f"If it is a new rental or was reinstalled, run: gpu-experiment host trust {hop.name}"
        return HostError("host_key_changed", f"{host}: the host key has changed.{shown}", hint)
    if isinstance(error, asyncssh.PermissionDenied) and login.sent_password:
        source = hop.password_env or ("`password_command`" if hop.password_command else "what you typed")
        hint = f"Check the user's name and {source}; each rental has a new password."
        return HostError("password", f"{host} refused the login: wrong password.", hint)
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        hint = f"Set `password_env` or `key` in hosts/{hop.name}.toml, or run `gpu-experiment host add` at a terminal."
        return HostError("login", f"{host} refused the login: it accepts none of your keys.", hint)
    if login.greeted:
        return LinkLost("link_lost", f"{host} stopped answering during the login.", "Try again.")
    return _unreachable(hop, error, login.connected)


def _unreachable(hop: Profile, error: Exception, connected: bool) -> HostError:
    host = f"Host {hop.name} ({hop.endpoint})"
    again = f"A new rental has a new port: gpu-experiment host add {hop.name} 'ssh -p PORT USER@ADDRESS'"
    if connected:
        what = f"said nothing for {CONNECT_TIMEOUT_S} s" if isinstance(error, TimeoutError) else f"failed: {error}"
        message = f"{host} accepted the connection, but no SSH server answered: the port {what}."
        failure = TurnedAway if isinstance(error, asyncssh.ConnectionLost | ConnectionError) else HostError
        return failure("no_ssh", message, f"The box may still be starting, or the port is wrong. {again}")
    if isinstance(error, socket.gaierror):
        why = "its name is not known"
    elif isinstance(error, TimeoutError):
        why = f"no answer in {CONNECT_TIMEOUT_S} s"
    else:
        why = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else str(error)
    return HostError("offline", f"{host} is offline or unreachable: {why}.", f"Switch it on. {again}")
