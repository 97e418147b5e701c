"""The system's ssh as the pipe. A ControlMaster holds the login, and each command is a session on it."""

import asyncio
import hashlib
import os
import tempfile
from asyncio.subprocess import DEVNULL
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from agent.core.errors import HostError
from agent.core.secrets import without_passwords
from agent.hosts.transports.base import LoginState, Pipe, process_pipe, run_locally, shell_command
from agent.hosts.transports.ssh.config import CONNECT_TIMEOUT_S, Hop, ssh_command
from agent.hosts.transports.ssh.host_keys import HostKeys, entries
from agent.hosts.transports.ssh.openssh_login import OpenSshLogin, flags, quoted
from agent.hosts.transports.ssh.transport import Ssh

# How long an idle master stays: one that commands share, and one that a command has to itself.
PERSIST, OWN_PERSIST = "12h", "30s"
CONTROL_TIMEOUT_S = 30
_REFUSED = "Session open refused"
# Settings that are meant for a person's session. Older versions of ssh lack some.
_NOT_INTERACTIVE = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}


class OpenSsh(Ssh):
    """With `client = "openssh"` later commands share the login. Otherwise it ends with this connection."""

    def __init__(self, hops: list[Hop], state: LoginState) -> None:
        super().__init__(hops, state)
        self._profile, settings = hops[-1].profile, hops[-1].settings
        self._pipe: Pipe | None = None
        self._options = flags(RequestTTY="no", RemoteCommand="none", ClearAllForwardings="yes", ForwardAgent="no")
        self._options += flags(ForwardX11="no", **{k: v for k, v in _NOT_INTERACTIVE.items() if k in settings})

        is_shared = self._profile.client == "openssh"
        self._persist = settings.get("controlpersist", "no")
        if self._persist == "no":
            self._persist = PERSIST if is_shared else OWN_PERSIST
        self._master: Literal["from_config", "shared", "private"]
        if settings.get("controlpath", "none") != "none":
            self._master, self._socket = "from_config", settings["controlpath"]
        elif is_shared:
            # Named by all settings: hosts behind different proxies may have one address, and an edit must take effect.
            name = hashlib.sha256(repr([(hop.profile.address, hop.settings) for hop in hops]).encode()).hexdigest()
            self._master, self._socket = "shared", str(_private_folder() / name[:20])
        else:
            self._use_private_master()

    @property
    def _env(self) -> dict[str, str]:
        """Leaves out passwords, including one that the login has just learnt. `SendEnv` would pass them on."""
        return without_passwords(self._state.workspace)

    def _use_private_master(self) -> None:
        self._master, self._socket = "private", str(_private_folder() / os.urandom(10).hex())
        self._persist = OWN_PERSIST

    def _on_master(self, *options: str) -> list[str]:
        """Build a command that fails if the master is gone or full. ssh would otherwise log in without our checks."""
        alone = flags(ControlMaster="no", ProxyCommand="false", LogLevel="ERROR")
        return ssh_command(self._profile, "-S", self._socket, *options, *self._options, *alone)

    async def _control(self, order: str) -> bool:
        try:
            done = await run_locally(self._on_master("-O", order), CONTROL_TIMEOUT_S, env=self._env, stderr=DEVNULL)
        except TimeoutError:  # A master that is stopped or stuck still accepts connections.
            return False
        return done.returncode == 0

    async def connect(self) -> None:
        if self._master == "private" or not await self._control("check"):
            await self._log_in()

    @contextmanager
    def _login(self, hops: list[Hop]) -> Iterator[OpenSshLogin]:
        with tempfile.TemporaryDirectory(dir=_private_folder()) as folder:
            yield OpenSshLogin(hops, self._state, Path(folder))

    async def _log_in(self, *options: str) -> None:
        master = flags(
            ControlMaster="auto", ControlPersist=self._persist, ServerAliveInterval="5", ServerAliveCountMax="4"
        )
        with self._login(self._hops) as login:
            failure = await login.run("-S", self._socket, *options, *self._options, *master)
        self.used_password = login.sent_password
        has_password = self._profile.password_env or self._profile.password_command
        if failure and login.ran_out_of_tries and has_password and not options:
            # An agent with many keys has used up the server's MaxAuthTries.
            await self._log_in(*flags(PubkeyAuthentication="no"))
        elif failure:
            raise failure

    async def trust(self) -> str:
        for count, hop in enumerate(self._hops, 1):
            keys = HostKeys(self._state.workspace, hop)
            if keys.is_strict and hop is not self._hops[-1]:
                continue
            plain = (name for name in hop.settings["hostkeyalgorithms"].split(",") if "-cert-" not in name)
            # ssh knows no key, notes the one that it is shown, and has no way to log in.
            with self._login(self._hops[:count]) as login:
                options = flags(
                    UserKnownHostsFile=quoted(login.folder / "shown"),
                    GlobalKnownHostsFile=os.devnull,
                    StrictHostKeyChecking="accept-new",
                    HostKeyAlgorithms=",".join(keys.in_order(plain)),
                    PreferredAuthentications="none",
                    **{"KnownHostsCommand": "none"} if "knownhostscommand" in hop.settings else {},
                )
                failure = await login.run("-S", "none", *options, *self._options)
                shown = next(entries([login.folder / "shown"], keys.label), None)
            if shown is None:
                raise failure or keys.key_error(None)
            key = shown.key
            await asyncio.to_thread(keys.trust, key)
        return key

    async def start(self, script: str) -> Pipe:
        pipe = await self._session(script)
        error = await _early_error(pipe)
        # An idle master times out, as during a prompt. Asking it first would leave a gap in which it could.
        if error and _REFUSED not in error and not await self._control("check"):
            await pipe.close()
            await self._log_in()
            pipe = await self._session(script)
            error = await _early_error(pipe)
        if _REFUSED in error:
            await pipe.close()
            await asyncio.sleep(0.25)  # The server may not yet have let go of the session before this one.
            pipe = await self._session(script)
            if _REFUSED in await _early_error(pipe):  # Other commands hold all of its MaxSessions, so log in apart.
                await pipe.close()
                self._use_private_master()
                await self._log_in()
                pipe = await self._session(script)
        elif self._master == "from_config" and not (pipe.has_output or await self._master_answers()):
            # The user's master is on a dead link, as after a laptop's sleep. Ours would have noticed by itself.
            pipe.went_silent = True
            await self.close()
            await self._log_in()
            pipe = await self._session(script)
        return pipe

    async def _master_answers(self) -> bool:
        """Ask for an unknown subsystem, which the server refuses at once however slow its start-up files are."""
        command = [*self._on_master("-s"), "gpu-experiment-probe"]
        probe = await process_pipe(command, env=self._env)
        try:
            return await probe.ends_at_once(CONNECT_TIMEOUT_S) or probe.has_output
        finally:
            await probe.close()

    async def _session(self, script: str) -> Pipe:
        self._pipe = await process_pipe([*self._on_master(), shell_command(script)], env=self._env)
        return self._pipe

    async def close(self) -> None:
        """End the session. A shared master stays for the next command, unless it is on a dead link."""
        if self._pipe:
            await self._pipe.close()
        if self._master == "private":
            await self._control("exit")
        elif self._master == "from_config" and self._pipe and self._pipe.went_silent:
            await self._control("stop")  # It takes no new sessions, and keeps the user's open ones.


async def _early_error(pipe: Pipe) -> str:
    """Return what ssh said, if the session ended at once and without output."""
    return await pipe.stderr_tail() if await pipe.ends_at_once(CONNECT_TIMEOUT_S) else ""


def _private_folder() -> Path:
    """Return a folder for sockets. It is short, since a socket's path is limited to about 100 bytes."""
    folder = Path(f"/tmp/gpu-experiment-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise HostError(
            "storage",
            f"{folder} belongs to another user, or others can open it.",
            "Remove it, or set ControlPath in ~/.ssh/config.",
        )
    return folder
