"""One login by the system's ssh: the options for each server on the way, and the cause if it fails."""

import asyncio
import os
import re
import shlex
import sys
from asyncio.subprocess import DEVNULL
from contextlib import suppress
from pathlib import Path

from agent.errors import HostError, LabError
from agent.hosts import refusals
from agent.hosts.answers import LOGIN_TIMEOUT_S, Answers
from agent.hosts.askpass import Askpass
from agent.hosts.host_keys import HostKeys
from agent.hosts.passwords import without_passwords
from agent.hosts.ssh_config import Hop, ssh_command
from agent.hosts.transport import Ask
from agent.workspace import Workspace

# A proxy may have a tunnel to open first. At a terminal, it may wait for a login in the browser.
PROXY_TIMEOUT_S, PROMPT_TIMEOUT_S = 30, 600
_ROUTINE = re.compile(r"OpenSSH_|Authenticated to|Warning: Permanently added|kex_exchange_id|.* UNKNOWN port 65535")


def flags(**settings: str) -> list[str]:
    return [f"-o{name}={value}" for name, value in settings.items()]


def quoted(*paths: Path) -> str:
    return " ".join(f'"{path}"'.replace("%", "%%") for path in paths)


class OpenSshLogin:
    """`folder` is private and empty."""

    def __init__(
        self, workspace: Workspace, hops: list[Hop], ask: Ask | None, typed: dict[str, str], folder: Path
    ) -> None:
        self._workspace, self._hops, self._ask, self._typed, self._folder = workspace, hops, ask, typed, folder
        self._keys = [HostKeys(workspace, hop) for hop in hops]
        self._is_proxied = len(hops) > 1 or "proxycommand" in hops[0].settings
        self.sent_password = self.ran_out_of_tries = False

    def _timeout_s(self, index: int) -> int:
        hop = self._hops[index]
        if "connecttimeout" in hop.configured or not (index or "proxycommand" in hop.settings):
            return hop.timeout_s
        return PROMPT_TIMEOUT_S if self._ask else PROXY_TIMEOUT_S

    def _command(self, index: int, *options: str) -> list[str]:
        """ssh passes no options on to a jump host, so each gets a command of its own."""
        hop, keys = self._hops[index], self._keys[index]
        # Some may be in our file alone, which is not always among `files`.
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
        if "proxycommand" in self._hops[0].settings:
            ours.append("-v")  # Or a master would discard all that its proxy says.
        key = ["-i", hop.profile.key] if hop.profile.key else []
        return ssh_command(hop.profile, *options, *ours, *key, "-E", str(self._folder / f"{index}.log"))

    async def run(self, *options: str) -> LabError | None:
        """Log in and run `true`. Returns what went wrong."""
        self._workspace.hosts.mkdir(exist_ok=True)
        last = len(self._hops) - 1
        deadline = asyncio.timeout(self._timeout_s(last) + LOGIN_TIMEOUT_S)
        answers = Answers(self._hops[-1].profile, self._ask, self._typed, deadline)

        def for_proxy(prompt: str) -> Answers:
            # What was typed is kept only where one ssh alone can be asking: a prompt proves nothing.
            if last == 1 and "proxycommand" not in self._hops[0].settings:
                return Answers(self._hops[0].profile, self._ask, self._typed, deadline)
            named = re.match(r"\(?(\S+@[^\s')]+)", prompt)
            blank = dict.fromkeys(("user", "port", "password_env", "password_command"))
            proxy = answers.profile.model_copy(update=blank | {"address": named[1] if named else "its proxy"})
            return Answers(proxy, self._ask, {}, deadline)

        # A file for its errors: the master stays behind, and a jump host's ssh would keep a pipe open.
        with (
            Askpass(self._folder, answers, for_proxy if self._is_proxied else None) as askpass,
            (self._folder / "stderr").open("wb") as errors,
        ):
            env = without_passwords(self._workspace)
            if os.access(askpass.program, os.X_OK):
                env |= {"SSH_ASKPASS": str(askpass.program), "SSH_ASKPASS_REQUIRE": "force"}
                if not self._ask:  # Before 8.4, ssh calls it only with a display and no terminal.
                    env.setdefault("DISPLAY", "none")
            elif not self._ask:  # /tmp is mounted noexec.
                options = (*options, *flags(BatchMode="yes"))
            process = await asyncio.create_subprocess_exec(
                *self._command(last, *options),
                "true",
                env=env,
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=errors,
                start_new_session=not self._ask,
            )
            showing = asyncio.create_task(self._show_proxy())
            try:
                with suppress(TimeoutError):
                    async with deadline:
                        await askpass.serve(process)
            finally:
                showing.cancel()
                if process.returncode is None:
                    process.kill()
        self.sent_password = answers.sent_password
        if process.returncode in range(255):
            return None
        return askpass.problem or self._explain(askpass, answers)

    async def _show_proxy(self) -> None:
        """It may be waiting for the person to open a link."""
        with (self._folder / "stderr").open(errors="replace") as file:
            while self._ask and "proxycommand" in self._hops[0].settings:
                print(file.read(2**16), end="", file=sys.stderr, flush=True)
                await asyncio.sleep(0.2)

    def _said(self, name: str) -> str:
        with suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))  # A banner has no limit.
            return re.sub(r"(?m)^debug1: .*\n", "", file.read().decode(errors="replace"))
        return ""

    def _explain(self, askpass: Askpass, answers: Answers) -> HostError:
        logs = [self._said(f"{index}.log") for index in range(len(self._hops))]
        detail = " ".join(re.findall(r"(?m)^(?:Load key|no such identity)[ -~]*", "\n".join(logs)))
        if askpass.without_password:
            return askpass.refusal(askpass.without_password, detail)
        for hop, keys, log in zip(self._hops, self._keys, logs, strict=True):
            denied = re.search(r"Permission denied \(|authentication failures", log)
            if re.search("REVOKED HOST KEY|revoked by file", log):
                return refusals.revoked_key(hop.profile)
            changed = "HOST IDENTIFICATION HAS CHANGED" in log
            if (changed and denied) or re.search("(?m)host key is known|^Host key for .* has changed", log):
                return keys.refusal(next(iter(re.findall(r"SHA256:[\w+/]+", log)), None), changed)
            if denied:
                self.ran_out_of_tries = denied[0] == "authentication failures" and not answers.sent_password
                asked = answers if hop is self._hops[-1] else next(reversed(askpass.proxies.values()), None)
                return askpass.refusal(asked, detail) if asked else refusals.no_accepted_key(hop.profile, detail)
            if "Unable to negotiate" in log:
                return refusals.no_common_algorithm(hop.profile, _last_lines(log).partition(": ")[2])
            if re.search("ssh: (connect to host|Could not resolve)", log):
                return refusals.offline(hop.profile, _last_lines(log))
            if "Host key verification failed" in log:
                message = f"{refusals.title(hop.profile)}: ssh could not verify its host key: {_last_lines(log)}"
                return HostError("host_key_unknown", message, "Check its entry in ~/.ssh/config.")
        profile, log = self._hops[-1].profile, logs[-1]
        if not re.search("banner exchange|kex_exchange_identification|UNKNOWN port 65535", log):
            return refusals.offline(profile, _last_lines(log or self._said("stderr")) or "the login timed out")
        if not self._is_proxied:
            return refusals.no_ssh(profile, _last_lines(log), bool(re.search("Connection (closed|reset)", log)))
        said = _last_lines("\n".join([self._said("stderr"), *logs])) or "nothing"
        through = "jump host" if len(self._hops) > 1 else "ProxyCommand"
        message = f"{refusals.title(profile)} was not reached through its {through}, which said: {said.rstrip('.')}."
        return HostError("offline", message, f"Check that the host is on, and that `ssh {profile.address}` works.")


def _last_lines(said: str) -> str:
    lines = [line for line in said.splitlines() if line.strip() and not _ROUTINE.match(line)]
    return "".join(filter(str.isprintable, " | ".join(lines[-3:])))[-500:]
