"""The asyncssh client: one session, no SFTP, and any jump hosts on the way."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import asyncssh

from agent.core.errors import HostError, LabError, LinkLost, UsageError
from agent.hosts.transports.base import LoginState, Pipe, shell_command
from agent.hosts.transports.ssh import errors
from agent.hosts.transports.ssh.answers import Answers
from agent.hosts.transports.ssh.asyncssh_settings import address_of, locked_keys, options_for, public_text
from agent.hosts.transports.ssh.config import Hop, has_ssh, is_plain_key
from agent.hosts.transports.ssh.host_keys import HostKeys
from agent.hosts.transports.ssh.transport import Ssh

SESSION_TIMEOUT_S = 30


class AsyncSsh(Ssh):
    def __init__(self, hops: list[Hop], state: LoginState) -> None:
        super().__init__(hops, state)
        self._connections: list[asyncssh.SSHClientConnection] = []

    async def connect(self) -> None:
        try:
            for hop in self._hops:
                await self._log_in(hop)
        except BaseException:
            await self.close()
            raise

    async def shown_key(self, keys: HostKeys) -> str:
        *jumps, hop = self._hops
        options = options_for(hop, keys)
        try:
            for jump in jumps:
                await self._log_in(jump)
            async with asyncio.timeout(hop.timeout_s):
                key = await asyncssh.get_server_host_key(
                    address_of(hop),
                    options.port,
                    tunnel=self._tunnel,
                    options=options,
                    config=None,
                    # As at a login, so that of a server's several keys this is the one that was rejected.
                    server_host_key_algs=options.server_host_key_algs,
                )
        except (OSError, asyncssh.Error) as error:
            raise _unreachable(hop, error, connected=False) from error
        finally:
            await self.close()
        assert key is not None
        return public_text(key)

    @property
    def _tunnel(self) -> asyncssh.SSHClientConnection | None:
        return self._connections[-1] if self._connections else None

    async def _log_in(self, hop: Hop) -> None:
        keys = HostKeys(self._state.workspace, hop)
        try:
            options = await asyncio.to_thread(options_for, hop, keys)
        except UsageError:
            self.openssh_may_succeed = not hop.profile.key or is_plain_key(Path(hop.profile.key))
            raise
        deadline = asyncio.timeout(hop.timeout_s)
        # ssh asks for a passphrase only if the host takes that key, and does so before it asks for a password.
        left_to_ssh = has_ssh() and any(os.path.exists(path) and not is_plain_key(path) for path in hop.identities)
        answers = Answers(hop.profile, self._state, deadline, may_ask=not left_to_ssh)
        login = _Login(answers, keys, locked_keys(hop))
        try:
            async with deadline:
                connection = await asyncssh.connect(
                    address_of(hop),
                    options.port,
                    options=options,
                    config=None,
                    tunnel=self._tunnel,
                    client_factory=lambda: login,
                )
            self._connections.append(connection)
        except (OSError, asyncssh.Error) as error:
            if answers.problem:
                raise answers.problem from error
            failure = _explain(hop, login, error)
            tolerated = failure.kind == "host_key_changed" and keys.checking == "no"
            self.openssh_may_succeed = tolerated or failure.kind in ("login", "algorithms", "host_key_unknown")
            raise failure from error
        finally:
            if login.shown_key and login.began_auth:  # Only then has the server proved that the key is its own.
                await asyncio.to_thread(keys.remember, login.shown_key)
        self.used_password = answers.sent_password

    async def start(self, script: str) -> Pipe:
        try:
            async with asyncio.timeout(SESSION_TIMEOUT_S):
                process = await self._open_session(shell_command(script))
        except (OSError, asyncssh.Error) as error:
            host = errors.title(self._hops[-1].profile)
            message = f"{host} accepted the login, but not a command: {str(error) or 'no answer'}."
            raise LinkLost("session", message, "Check that `ssh HOST true` works.") from error

        async def close() -> None:
            process.close()

        return Pipe(process.stdin, process.stdout, process.stderr, close, lambda: process.exit_status)

    async def _open_session(self, command: str) -> "asyncssh.SSHClientProcess[bytes]":
        # With `SendEnv` in ~/.ssh/config, a password's variable would otherwise reach the run.
        create = partial(self._connections[-1].create_process, command, encoding=None, request_pty=False, send_env=[])
        asyncio.get_running_loop().call_soon(self._acknowledge_promptly)  # Once the request has been sent.
        for _ in range(10):
            # With MaxSessions 1, the server may not yet have let go of the session before this one.
            with suppress(asyncssh.ChannelOpenError):
                return await create()
            await asyncio.sleep(0.1)
        return await create()

    def _acknowledge_promptly(self) -> None:
        """Turn off the 40 ms delay of ACKs on Linux. Before a session, sshd sends a packet only after the last ACK."""
        with suppress(AttributeError, IndexError, OSError):
            self._connections[0].get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    async def close(self) -> None:
        while self._connections:
            connection = self._connections.pop()
            connection.close()
            await connection.wait_closed()


class _Login(asyncssh.SSHClient):
    """Judges a server's key and answers its questions. The `locked` keys are tried once the others have failed."""

    def __init__(self, answers: Answers, keys: HostKeys, locked: list[Path]) -> None:
        self.answers, self.keys, self._locked = answers, keys, locked
        self.connected = self.began_auth = self._tried_interactive = False
        self.shown_key: str | None = None

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self.connected = True

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.shown_key = public_text(key)
        return self.keys.accepts(self.shown_key)

    def begin_auth(self, username: str) -> None:
        self.began_auth = True
        self.answers.extend_deadline()

    def public_key_auth_requested(self) -> list[asyncssh.SSHKey] | None:
        """Called once the agent's keys and the unencrypted ones have failed."""
        if not self._locked:
            return None
        path = str(self._locked.pop(0))
        try:
            key = asyncssh.read_private_key(path, self.answers.passphrase(path))
        except ValueError:
            self.answers.problem = self.answers.wrong_passphrase(path)
            return None
        self.answers.locked_key = None
        return [key]

    async def password_auth_requested(self) -> str | None:
        return await self.answers.answer("Password")

    def kbdint_auth_requested(self) -> str | None:
        tried, self._tried_interactive = self._tried_interactive, True
        return None if tried or self.answers.problem else ""

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        answers = []
        for prompt, echo in prompts:
            answer = await self.answers.answer(prompt.strip(), echo)
            if answer is None:
                return None
            answers.append(answer)
        return answers


def _explain(hop: Hop, login: _Login, error: Exception) -> LabError:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return login.keys.rejection(login.shown_key)
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        return login.answers.login_error()
    if login.began_auth:
        return LinkLost("link_lost", f"{errors.title(hop.profile)} stopped answering during the login.", "Try again.")
    return _unreachable(hop, error, login.connected)


def _unreachable(hop: Hop, error: Exception, connected: bool) -> HostError:
    if isinstance(error, asyncssh.KeyExchangeFailed) and "matching" in error.reason:
        return errors.no_common_algorithm(hop.profile, error.reason.partition(",")[0] + ".")
    if connected:
        what = f"said nothing for {hop.timeout_s} s" if isinstance(error, TimeoutError) else f"failed: {error}"
        hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
        return errors.no_ssh(hop.profile, f"the port {what}", hung_up)
    if isinstance(error, socket.gaierror):
        why = "its name is not known"
    elif isinstance(error, TimeoutError):
        why = f"no answer in {hop.timeout_s} s"
    else:
        why = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else str(error)
    return errors.offline(hop.profile, why)
