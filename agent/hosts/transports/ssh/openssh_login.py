"""One login by the system's ssh: the options for each server on the way, and the cause if it fails."""

import asyncio
import os
import re
import shlex
import sys
from asyncio.subprocess import DEVNULL
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent.core.errors import HostError, LabError
from agent.core.secrets import without_passwords
from agent.hosts.transports.base import LoginState
from agent.hosts.transports.ssh import askpass, errors
from agent.hosts.transports.ssh.answers import LOGIN_TIMEOUT_S, Answers
from agent.hosts.transports.ssh.config import Hop, ssh_command
from agent.hosts.transports.ssh.host_keys import HostKeys
from agent.worker.folder import read_end

# A proxy may have a tunnel to open first. At a terminal, it may wait for a login in the browser.
PROXY_TIMEOUT_S, PROMPT_TIMEOUT_S = 30, 600
_ROUTINE = re.compile(r"OpenSSH_|Authenticated to|Warning: Permanently added|kex_exchange_id|.* UNKNOWN port 65535")


def flags(**settings: str) -> list[str]:
    return [f"-o{name}={value}" for name, value in settings.items()]


def quoted(*paths: Path) -> str:
    return " ".join(f'"{path}"'.replace("%", "%%") for path in paths)


class OpenSshLogin:
    def __init__(self, hops: list[Hop], state: LoginState, folder: Path) -> None:
        """`folder` must be private and empty."""
        self._hops, self._state, self._folder = hops, state, folder
        self._keys = [HostKeys(state.workspace, hop) for hop in hops]
        self._has_proxy_command = "proxycommand" in hops[0].settings
        self._is_proxied = len(hops) > 1 or self._has_proxy_command
        self._deadline = asyncio.timeout(self._timeout_s(len(hops) - 1) + LOGIN_TIMEOUT_S)
        self.answers = Answers(hops[-1].profile, state, self._deadline)
        self._proxies: dict[int, Answers] = {}  # For any other ssh on the way, by its pid.
        self._unanswered: Answers | None = None
        self.ran_out_of_tries = False

    def _timeout_s(self, index: int) -> int:
        hop = self._hops[index]
        if "connecttimeout" in hop.configured or not (index or "proxycommand" in hop.settings):
            return hop.timeout_s
        return PROMPT_TIMEOUT_S if self._state.ask else PROXY_TIMEOUT_S

    def _command(self, index: int, *options: str) -> list[str]:
        """Build the command for one hop. ssh passes no options on to a jump host, so each needs its own."""
        hop, keys = self._hops[index], self._keys[index]
        # A key may be revoked only in our known_hosts, which is not always among `files`.
        revoked = self._folder / f"{index}.revoked"
        revoked.write_text("".join(f"@revoked * {key}\n" for key in keys.revoked))
        ours = flags(
            BatchMode="no",
            NumberOfPasswordPrompts="1",
            ConnectTimeout=str(self._timeout_s(index)),
            LogLevel="INFO",
            FingerprintHash="sha256",
            StrictHostKeyChecking=keys.checking,
            UserKnownHostsFile=quoted(*keys.files, revoked),
            HashKnownHosts="no",
            UpdateHostKeys="no",
        )
        if index:
            jump = self._command(index - 1, "-W", f"[{hop.settings['hostname']}]:{hop.settings['port']}")
            ours += flags(ProxyCommand=shlex.join(jump).replace("%", "%%"))
        if self._has_proxy_command:
            ours.append("-v")  # Or a master would discard all that its proxy says.
        key = ["-i", hop.profile.key] if hop.profile.key else []
        return ssh_command(hop.profile, *options, *ours, *key, "-E", str(self._folder / f"{index}.log"))

    async def run(self, *options: str) -> LabError | None:
        """Log in and run `true`. Return the error, if there is one."""
        self._state.workspace.owner_of(self._hops[-1].profile.name).create_hosts()
        program, env = askpass.install(self._folder), without_passwords(self._state.workspace)
        if os.access(program, os.X_OK):
            env |= {"SSH_ASKPASS": str(program), "SSH_ASKPASS_REQUIRE": "force"}
            if not self._state.ask:  # Before 8.4, ssh calls it only with a display and no terminal.
                env.setdefault("DISPLAY", "none")
        elif not self._state.ask:  # /tmp is mounted noexec.
            options = (*options, *flags(BatchMode="yes"))
        command = [*self._command(len(self._hops) - 1, *options), "true"]
        # Errors go to a file, since the master and a jump host's ssh stay behind and would keep a pipe open.
        with (self._folder / "stderr").open("wb") as stderr:
            ssh = await asyncio.create_subprocess_exec(
                *command, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=stderr, start_new_session=not self._state.ask
            )

        async def answer(pid: int, prompt: str) -> str | None:
            # Tell them apart by process, since a jump host can word its question as it likes.
            if self._is_proxied and pid != ssh.pid:
                return await self._answer(self._proxies.setdefault(pid, self._for_proxy(prompt)), prompt)
            return await self._answer(self.answers, prompt)

        showing = asyncio.create_task(self._show_proxy())
        try:
            with suppress(TimeoutError):
                async with self._deadline:
                    await askpass.serve(program, ssh, answer)
        finally:
            showing.cancel()
            if ssh.returncode is None:
                ssh.kill()
        return None if ssh.returncode in range(255) else self._explain()

    def _for_proxy(self, prompt: str) -> Answers:
        # What was typed is kept only where one ssh alone can be asking: a prompt proves nothing.
        if len(self._hops) == 2 and not self._has_proxy_command:
            return Answers(self._hops[0].profile, self._state, self._deadline)
        named = re.match(r"\(?(\S+@[^\s')]+)", prompt)
        blank = dict.fromkeys(("user", "port", "password_env", "password_command"))
        proxy = self._hops[-1].profile.model_copy(update=blank | {"address": named[1] if named else "its proxy"})
        return Answers(proxy, replace(self._state, typed={}), self._deadline)

    async def _answer(self, answers: Answers, prompt: str) -> str | None:
        if key := re.fullmatch(r"Enter passphrase for key '(.*)':", prompt):
            return answers.passphrase(key[1]) or ""  # With none, ssh tries its next key.
        question = re.sub(r"^\(\S+@\S+\) |^\S+@\S+'s (?=password:$)", "", prompt)
        answer = await answers.answer(question, echo="(yes/no" in prompt)
        if answer is None:
            self._unanswered = answers
        return answer

    async def _show_proxy(self) -> None:
        """Show what a ProxyCommand prints, since it may be waiting for the person to open a link."""
        with (self._folder / "stderr").open(errors="replace") as file:
            while self._state.ask and self._has_proxy_command:
                print(file.read(2**16), end="", file=sys.stderr, flush=True)
                await asyncio.sleep(0.2)

    def _log(self, name: str) -> str:
        with suppress(FileNotFoundError):  # Only its end, since a banner has no limit.
            return re.sub(r"(?m)^debug1: .*\n", "", read_end(self._folder / name, 2**16).decode(errors="replace"))
        return ""

    def _explain(self) -> LabError:
        logs = [self._log(f"{index}.log") for index in range(len(self._hops))]
        detail = " ".join(re.findall(r"(?m)^(?:Load key|no such identity)[ -~]*", "\n".join(logs)))
        if self._unanswered:
            return self._unanswered.login_error(detail)
        for hop, keys, log in zip(self._hops, self._keys, logs, strict=True):
            denied = re.search(r"Permission denied \(|authentication failures", log)
            if re.search("REVOKED HOST KEY|revoked by file", log):
                return errors.revoked_key(hop.profile)
            changed = "HOST IDENTIFICATION HAS CHANGED" in log
            if (changed and denied) or re.search("(?m)host key is known|^Host key for .* has changed", log):
                return keys.key_error(next(iter(re.findall(r"SHA256:[\w+/]+", log)), None), changed)
            if denied:
                self.ran_out_of_tries = denied[0] == "authentication failures" and not self.answers.sent_password
                asked = self.answers if hop is self._hops[-1] else next(reversed(self._proxies.values()), None)
                return (asked or Answers(hop.profile, self._state, self._deadline)).login_error(detail)
            if "Unable to negotiate" in log:
                return errors.no_common_algorithm(hop.profile, _last_lines(log).partition(": ")[2])
            if re.search("ssh: (connect to host|Could not resolve)", log):
                return errors.offline(hop.profile, _last_lines(log))
            if "Host key verification failed" in log:
                message = f"{errors.title(hop.profile)}: ssh could not verify its host key: {_last_lines(log)}"
                return HostError("host_key_unknown", message, "Check its entry in ~/.ssh/config.")
        profile, log = self._hops[-1].profile, logs[-1]
        if not re.search("banner exchange|kex_exchange_identification|UNKNOWN port 65535", log):
            return errors.offline(profile, _last_lines(log or self._log("stderr")) or "the login timed out")
        if not self._is_proxied:
            return errors.no_ssh(profile, _last_lines(log), bool(re.search("Connection (closed|reset)", log)))
        said = _last_lines("\n".join([self._log("stderr"), *logs])) or "nothing"
        through = "jump host" if len(self._hops) > 1 else "ProxyCommand"
        message = f"{errors.title(profile)} was not reached through its {through}, which said: {said.rstrip('.')}."
        return HostError("offline", message, f"Check that the host is on, and that `ssh {profile.address}` works.")


def _last_lines(said: str) -> str:
    lines = [line for line in said.splitlines() if line.strip() and not _ROUTINE.match(line)]
    return "".join(filter(str.isprintable, " | ".join(lines[-3:])))[-500:]
