"""The system's ssh as the pipe. A ControlMaster holds the login, and each command is a session on it."""

import asyncio
import hashlib
import os
import tempfile
from asyncio.subprocess import DEVNULL
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.errors import HostError
from agent.hosts.host_keys import HostKeys, entries
from agent.hosts.openssh_login import OpenSshLogin, flags, quoted
from agent.hosts.passwords import without_passwords
from agent.hosts.ssh_config import CONNECT_TIMEOUT_S, Hop, ssh_command
from agent.hosts.transport import Ask, Pipe, process_pipe, shell_command
from agent.workspace import Workspace

# How long an idle master stays: one that commands share, and one that a command has to itself.
PERSIST, OWN_PERSIST = "12h", "30s"
# Settings that are meant for a person's session. Older versions of ssh lack some.
_NOT_INTERACTIVE = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}


class OpenSsh:
    """With `client = "openssh"` later commands share the login. Otherwise it ends with this connection."""

    def __init__(self, workspace: Workspace, hops: list[Hop], ask: Ask | None, typed: dict[str, str]) -> None:
        self._workspace, self._hops, self._ask, self._typed = workspace, hops, ask, typed
        self._profile, settings = hops[-1].profile, hops[-1].settings
        self._pipe: Pipe | None = None
        self.used_password = False
        self._options = flags(RequestTTY="no", RemoteCommand="none", ClearAllForwardings="yes", ForwardAgent="no")
        self._options += flags(ForwardX11="no", **{k: v for k, v in _NOT_INTERACTIVE.items() if k in settings})
        is_shared = self._profile.client == "openssh"
        self._persist = settings.get("controlpersist", "no")
        if self._persist == "no":
            self._persist = PERSIST if is_shared else OWN_PERSIST
        self._socket = settings.get("controlpath", "none")
        self._is_users, self._is_own = self._socket != "none", False
        if not self._is_users and is_shared:
            # All of them: hosts behind different proxies may have one address, and an edit must take effect.
            where = repr([(hop.profile.address, hop.settings) for hop in hops])
            self._socket = str(_private_folder() / hashlib.sha256(where.encode()).hexdigest()[:20])
        elif not self._is_users:
            self._leave_master()

    def _leave_master(self) -> None:
        self._socket, self._persist = str(_private_folder() / os.urandom(10).hex()), OWN_PERSIST
        self._is_users, self._is_own = False, True

    def _on_master(self, *options: str) -> list[str]:
        """If the master is gone or full, ssh would connect by itself, with none of a login's checks."""
        alone = flags(ControlMaster="no", ProxyCommand="false", LogLevel="ERROR")
        return ssh_command(self._profile, "-S", self._socket, *options, *self._options, *alone)

    async def _control(self, order: str) -> bool:
        command, env = self._on_master("-O", order), without_passwords(self._workspace)
        process = await asyncio.create_subprocess_exec(*command, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        return await process.wait() == 0

    async def connect(self) -> None:
        if self._is_own or not await self._control("check"):
            await self._log_in()

    @contextmanager
    def _login(self, hops: list[Hop]) -> Iterator[tuple[OpenSshLogin, Path]]:
        with tempfile.TemporaryDirectory(dir=_private_folder()) as folder:
            yield OpenSshLogin(self._workspace, hops, self._ask, self._typed, Path(folder)), Path(folder)

    async def _log_in(self, *options: str) -> None:
        master = flags(
            ControlMaster="auto", ControlPersist=self._persist, ServerAliveInterval="5", ServerAliveCountMax="4"
        )
        with self._login(self._hops) as (login, _):
            failure = await login.run("-S", self._socket, *options, *self._options, *master)
        self.used_password = login.sent_password
        has_password = self._profile.password_env or self._profile.password_command
        if failure and login.ran_out_of_tries and has_password and not options:
            # An agent with many keys has used up the server's MaxAuthTries.
            await self._log_in(*flags(PubkeyAuthentication="no"))
        elif failure:
            raise failure

    async def trust(self) -> str:
        """Accept the keys that the servers now show. Returns the host's."""
        for count, hop in enumerate(self._hops, 1):
            keys = HostKeys(self._workspace, hop)
            if keys.is_strict and hop is not self._hops[-1]:
                continue
            plain = (name for name in hop.settings["hostkeyalgorithms"].split(",") if "-cert-" not in name)
            # ssh knows no key, notes the one that it is shown, and has no way to log in.
            with self._login(self._hops[:count]) as (login, folder):
                options = flags(
                    UserKnownHostsFile=quoted(folder / "shown"),
                    GlobalKnownHostsFile=os.devnull,
                    StrictHostKeyChecking="accept-new",
                    HostKeyAlgorithms=",".join(keys.in_order(plain)),
                    PreferredAuthentications="none",
                    **{"KnownHostsCommand": "none"} if "knownhostscommand" in hop.settings else {},
                )
                failure = await login.run("-S", "none", *options, *self._options)
                shown = next(entries([folder / "shown"], keys.label), None)
            if shown is None:
                raise failure or keys.refusal(None)
            keys.trust(key := shown.key)
        return key

    async def start(self, script: str) -> Pipe:
        if self._pipe and not await self._control("check"):  # It has idled out, while a person thought of an answer.
            await self._log_in()
        pipe = await self._session(script)
        if await _was_refused(pipe):
            await asyncio.sleep(0.25)  # The server may not yet have let go of the session before this one.
            pipe = await self._session(script)
            if await _was_refused(pipe):  # Other commands hold all of its MaxSessions, so this one logs in apart.
                self._leave_master()
                await self._log_in()
                pipe = await self._session(script)
        elif self._is_users and not (pipe.has_spoken or await self._master_answers()):
            # The user's own master, as after a laptop's sleep. Ours would have noticed by itself.
            pipe.went_silent = True
            await self.close()
            await self._log_in()
            pipe = await self._session(script)
        return pipe

    async def _master_answers(self) -> bool:
        """The server refuses an unknown subsystem at once, however slow the account's start-up files are."""
        command = [*self._on_master("-s"), "gpu-experiment-probe"]
        probe = await process_pipe(command, env=without_passwords(self._workspace))
        try:
            return await probe.ends_at_once(CONNECT_TIMEOUT_S) or probe.has_spoken
        finally:
            await probe.close()

    async def _session(self, script: str) -> Pipe:
        # Without passwords, which `SendEnv` would pass to the host.
        env = without_passwords(self._workspace)
        self._pipe = await process_pipe([*self._on_master(), shell_command(script)], env=env)
        return self._pipe

    async def close(self) -> None:
        """A shared master stays, for the next command, unless it is on a dead link that it may never notice."""
        if self._pipe:
            await self._pipe.close()
        if self._is_own:
            await self._control("exit")
        elif self._is_users and self._pipe and self._pipe.went_silent:
            await self._control("stop")  # It takes no new sessions, and keeps the user's open ones.


async def _was_refused(pipe: Pipe) -> bool:
    refused = await pipe.ends_at_once(CONNECT_TIMEOUT_S) and "Session open refused" in await pipe.last_words()
    if refused:
        await pipe.close()
    return refused


def _private_folder() -> Path:
    """Short, since a socket's path is limited to about 100 bytes."""
    folder = Path(f"/tmp/gpu-experiment-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise HostError("storage", f"{folder} is not yours alone.", "Remove it, or set ControlPath in ~/.ssh/config.")
    return folder
