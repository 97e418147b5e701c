"""The system's ssh as the pipe. A ControlMaster holds the login, and each command is a session on it."""

import asyncio
import hashlib
import os
import tempfile
from asyncio.subprocess import DEVNULL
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

    async def _log_in(self, *options: str) -> None:
        master = flags(
            ControlMaster="auto", ControlPersist=self._persist, ServerAliveInterval="5", ServerAliveCountMax="4"
        )
        with tempfile.TemporaryDirectory(dir=_private_folder()) as folder:
            login = OpenSshLogin(self._hops, self._state, Path(folder))
            failure = await login.run("-S", self._socket, *options, *self._options, *master)
        self.used_password = login.answers.sent_password
        has_password = self._profile.password_env or self._profile.password_command
        if failure and login.ran_out_of_tries and has_password and not options:
            # An agent with many keys has used up the server's MaxAuthTries.
            await self._log_in(*flags(PubkeyAuthentication="no"))
        elif failure:
            raise failure

    async def shown_key(self, keys: HostKeys) -> str:
        settings = self._hops[-1].settings
        plain = (name for name in settings["hostkeyalgorithms"].split(",") if "-cert-" not in name)
        # ssh knows no key, notes the one that it is shown, and has no way to log in.
        with tempfile.TemporaryDirectory(dir=_private_folder()) as folder:
            options = flags(
                UserKnownHostsFile=quoted(Path(folder, "shown")),
                GlobalKnownHostsFile=os.devnull,
                StrictHostKeyChecking="accept-new",
                HostKeyAlgorithms=",".join(keys.in_order(plain)),
                PreferredAuthentications="none",
                **{"KnownHostsCommand": "none"} if "knownhostscommand" in settings else {},
            )
            login = OpenSshLogin(self._hops, self._state, Path(folder))
            failure = await login.run("-S", "none", *options, *self._options)
            for entry in entries([Path(folder, "shown")], keys.label):
                return entry.key
        raise failure or keys.key_error(None)

    async def start(self, script: str) -> Pipe:
        pipe, error = await self._session(script)
        # An idle master times out, as during a prompt. Asking it first would leave a gap in which it could.
        if error and _REFUSED not in error and not await self._control("check"):
            await self._log_in()
            pipe, error = await self._session(script)
        if _REFUSED in error:
            await asyncio.sleep(0.25)  # The server may not yet have let go of the session before this one.
            pipe, error = await self._session(script)
        if _REFUSED in error:  # Other commands hold all of its MaxSessions, so log in apart.
            self._use_private_master()
        elif self._master == "from_config" and await pipe.peek(0) is None and not await self._master_answers():
            # The user's master is on a dead link, as after a laptop's sleep. Ours would have noticed by itself.
            await self._control("stop")
        else:
            return pipe
        await self._log_in()
        return (await self._session(script))[0]

    async def _master_answers(self) -> bool:
        """Ask for an unknown subsystem, which the server refuses at once however slow its start-up files are."""
        probe = await process_pipe([*self._on_master("-s"), "gpu-experiment-probe"], env=self._env)
        try:
            return await probe.peek(CONNECT_TIMEOUT_S) is not None
        finally:
            await probe.close()

    async def _session(self, script: str) -> tuple[Pipe, str]:
        """Start a session in place of the last. Also return what ssh said, if it ended at once and without output."""
        if self._pipe:
            await self._pipe.close()
        pipe = self._pipe = await process_pipe([*self._on_master(), shell_command(script)], env=self._env)
        return pipe, await pipe.stderr_tail() if await pipe.peek(CONNECT_TIMEOUT_S) == b"" else ""

    async def close(self) -> None:
        """End the session. A shared master stays for the next command, unless it is on a dead link."""
        if self._pipe:
            await self._pipe.close()
        if self._master == "private":
            await self._control("exit")
        elif self._master == "from_config" and self._pipe and self._pipe.went_silent:
            await self._control("stop")  # It takes no new sessions, and keeps the user's open ones.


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
