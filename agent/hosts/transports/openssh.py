"""The system's ssh as the pipe. One ControlMaster login, second factor and all, serves every command."""

import asyncio
import getpass
import hashlib
import os
import re
import shutil
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import ExitStack, suppress
from pathlib import Path

from agent.core.errors import HostError, UsageError
from agent.core.profile import Profile
from agent.core.workspace import Workspace
from agent.hosts.transports.base import Pipe, TurnedAway, process_pipe, revoked_key, shell_command
from agent.hosts.transports.passwords import stored_password, unset, without_passwords

PERSIST, SPARE_PERSIST = "12h", "5s"
CONNECT_TIMEOUT_S, LOGIN_TIMEOUT_S, PROMPT_TIMEOUT_S = 7, 30, 600
# Only the host's own password prompt gets the password. Any other prompt needs the terminal.
_ASKPASS = r"""#!/bin/sh
case $1 in
*[Oo]ne-time* | *code* | *passphrase*) ;;
*"$GPU_EXPERIMENT_LOGIN"*[Pp]assword*)
    mkdir "$0.sent" 2>/dev/null || exit 1
    IFS= read -r answer <"$0.pipe"; printf '%s\n' "$answer"; exit ;;
esac
[ -n "$GPU_EXPERIMENT_TERMINAL" ] || { mkdir -p "$0.unanswered"; exit 1; }
exec 3<>/dev/tty
printf '%s' "$1" >&3; stty -echo <&3; IFS= read -r answer <&3; stty echo <&3; echo >&3
printf '%s\n' "$answer"
"""


class OpenSsh:
    used_password = False

    def __init__(self, workspace: Workspace, profile: Profile, interactive: bool) -> None:
        if shutil.which("ssh") is None:
            raise UsageError("profile", "ssh was not found on this machine.", 'Install it, or set client = "asyncssh".')
        self._workspace, self._profile, self._interactive = workspace, profile, interactive
        self._settings: dict[str, str] = {}
        self._socket: list[str] = []  # Empty for the user's own master.
        self._pipe: Pipe | None = None
        key = profile.key and str(workspace.root / Path(profile.key).expanduser())
        given = {"-p": profile.port, "-l": profile.user, "-J": profile.jump, "-i": key}
        self._options = [word for flag, value in given.items() if value for word in (flag, str(value))]
        # ssh takes the home folder from the account, where everything else here follows HOME.
        config = Path.home() / ".ssh/config"
        if config.is_file() and Path.home() != Path(os.path.expanduser(f"~{getpass.getuser()}")):
            self._options += ["-F", str(config)]

    def _command(self, *options: str) -> list[str]:
        return ["ssh", *self._options, *self._socket, *options, "--", str(self._profile.address)]

    def _env(self) -> dict[str, str]:
        """Without passwords, which `SendEnv` would pass to the host."""
        return without_passwords(self._workspace)

    async def _run(self, *options: str) -> tuple[int, str]:
        process = await asyncio.create_subprocess_exec(
            *self._command(*options), stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        output, errors = await process.communicate()
        return process.returncode or 0, (errors if process.returncode else output).decode(errors="replace")

    async def connect(self) -> None:
        code, text = await self._run("-G")
        if code:
            raise UsageError("profile", f"ssh cannot use its settings: {text.strip()}", "Check ~/.ssh/config.")
        settings = self._settings = dict(line.partition(" ")[::2] for line in text.splitlines())
        if settings.get("controlpath", "none") == "none":  # Otherwise share the user's own master.
            where = repr([settings.get(key) for key in ("user", "hostname", "port", "proxyjump")])
            self._socket = ["-S", str(_private_folder() / hashlib.sha256(where.encode()).hexdigest()[:20])]
        self._options += _flags(RequestTTY="no", RemoteCommand="none", ClearAllForwardings="yes", ForwardAgent="no")
        if (await self._run("-O", "check"))[0]:
            await self._log_in()

    async def _log_in(self, persist: str | None = None) -> None:
        settings, password = self._settings, await stored_password(self._profile)
        persist = persist or settings.get("controlpersist", "no")
        ours = str(self._workspace.hosts / "known_hosts").replace("%", "%%")
        self._workspace.hosts.mkdir(exist_ok=True)
        options = _flags(
            ControlMaster="auto",
            ControlPersist=PERSIST if persist == "no" else persist,
            BatchMode="no" if password or self._interactive else "yes",
            NumberOfPasswordPrompts="1",
            ConnectTimeout=str(CONNECT_TIMEOUT_S),
            ServerAliveInterval="5",
            ServerAliveCountMax="4",
            StrictHostKeyChecking="accept-new",
            HashKnownHosts="no",
            UpdateHostKeys="no",
            UserKnownHostsFile=f'"{ours}" {settings.get("userknownhostsfile", "")}',
        )
        # A file for its errors: the master stays behind, and a jump host's ssh would keep a pipe open.
        with (
            tempfile.TemporaryDirectory(dir=_private_folder()) as folder,
            tempfile.TemporaryFile() as errors,
            ExitStack() as stack,
        ):
            env, askpass = self._env(), Path(folder, "askpass")
            if password:
                askpass.write_text(_ASKPASS)
                askpass.chmod(0o700)
                # Through a pipe: the master would show a variable to `ps e` for hours.
                os.mkfifo(f"{askpass}.pipe", 0o600)
                stack.callback(os.close, pipe := os.open(f"{askpass}.pipe", os.O_RDWR | os.O_NONBLOCK))
                os.write(pipe, f"{password}\n".encode())
                env |= {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
                env["GPU_EXPERIMENT_LOGIN"] = f"{settings['user']}@{settings.get('hostkeyalias', settings['hostname'])}"
                env["GPU_EXPERIMENT_TERMINAL"] = "1" * self._interactive
            process = await asyncio.create_subprocess_exec(
                *self._command(*options),
                "true",
                env=env,
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=errors,
                start_new_session=not self._interactive,
            )
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), PROMPT_TIMEOUT_S if self._interactive else LOGIN_TIMEOUT_S)
            finally:
                if process.returncode is None:
                    process.kill()
            self.used_password = Path(f"{askpass}.sent").exists()
            if process.returncode in (None, 255):
                errors.seek(max(errors.seek(0, os.SEEK_END) - 2**16, 0))  # A banner has no limit.
                raise self._explain(errors.read().decode(errors="replace"), Path(f"{askpass}.unanswered").exists())

    def _explain(self, said: str, unanswered: bool) -> HostError:
        name, last = self._profile.name, " ".join(said.strip().splitlines()[-1:]) or "no answer"
        host = f"Host {name} ({self._profile.endpoint})"
        if "REVOKED HOST KEY" in said:
            return revoked_key(host)
        if "HOST IDENTIFICATION HAS CHANGED" in said:
            hint = f"If it was reinstalled, run: gpu-experiment host trust {name}"
            return HostError("host_key_changed", f"{host}: the host key has changed.", hint)
        if "Permission denied" in said or "authentication failures" in said:
            if self.used_password and not unanswered and not self._interactive:
                return HostError("password", f"{host} refused the login: wrong password.", "Check the password.")
            variable = self._profile.password_env
            if variable and not (os.environ.get(variable) or self._profile.password_command or self._interactive):
                return unset(self._profile)
            hint = f"Run `gpu-experiment check {name}` at a terminal and log in; later commands share that login."
            return HostError("login", f"{host} refused the login, or needs a second factor: {last}", hint)
        if "banner exchange" in said or "kex_exchange_identification" in said:
            error = TurnedAway if re.search("Connection (closed|reset)", said) else HostError
            return error("no_ssh", f"{host} accepted the connection, but no SSH server answered.", "Check the port.")
        return HostError("offline", f"{host} is offline or unreachable: {last}", "Check the address, and any VPN.")

    async def start(self, script: str) -> Pipe:
        pipe = await self._session(script)
        if await _was_refused(pipe):
            await asyncio.sleep(0.25)  # The server may not yet have let go of the session before this one.
            pipe = await self._session(script)
            if await _was_refused(pipe):  # Other commands hold all of its MaxSessions, so this one logs in apart.
                self._socket = ["-S", str(_private_folder() / os.urandom(10).hex())]
                await self._log_in(SPARE_PERSIST)
                pipe = await self._session(script)
        elif not (self._socket or pipe.has_spoken or await self._master_answers()):
            # The user's own master, as after a laptop's sleep. Ours would have noticed by itself.
            pipe.went_silent = True
            await self.close()
            await self._log_in()
            pipe = await self._session(script)
        return pipe

    async def _master_answers(self) -> bool:
        """The server refuses an unknown subsystem at once, however slow the account's start-up files are."""
        # If the master has no session to spare, ssh connects by itself, and must not log in then.
        command = self._command("-s", *_flags(ControlMaster="no", BatchMode="yes", PreferredAuthentications="none"))
        probe = await process_pipe([*command, "gpu-experiment-probe"], env=self._env())
        try:
            return await probe.ends_at_once(CONNECT_TIMEOUT_S) or probe.has_spoken
        finally:
            await probe.close()

    async def _session(self, script: str) -> Pipe:
        # BatchMode, so that a master which has just died cannot lead to a prompt. No banner may bury an error.
        command = self._command(*_flags(ControlMaster="no", BatchMode="yes", LogLevel="ERROR"))
        self._pipe = await process_pipe([*command, shell_command(script)], env=self._env())
        return self._pipe

    async def close(self) -> None:
        """The master stays, for the next command, unless it is on a dead link that it may never notice."""
        if self._pipe:
            await self._pipe.close()
            if self._pipe.went_silent and not self._socket:
                await self._run("-O", "stop")  # It takes no new sessions, and keeps the user's open ones.


async def _was_refused(pipe: Pipe) -> bool:
    refused = await pipe.ends_at_once(CONNECT_TIMEOUT_S) and "Session open refused" in await pipe.last_words()
    if refused:
        await pipe.close()
    return refused


def _flags(**settings: str) -> list[str]:
    return [f"-o{name}={value}" for name, value in settings.items()]


def _private_folder() -> Path:
    """Short, since a socket's path is limited to about 100 bytes."""
    folder = Path(f"/tmp/gpu-experiment-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise HostError("storage", f"{folder} is not yours alone.", "Remove it, or set ControlPath in ~/.ssh/config.")
    return folder
