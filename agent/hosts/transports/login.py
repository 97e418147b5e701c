"""Answers an SSH server's questions. A password lives in memory only, and is tried once a connection."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import asyncssh

from agent.core.errors import HostError, LabError, UsageError
from agent.core.profile import Profile
from agent.hosts.transports.base import Ask
from agent.hosts.transports.passwords import COMMAND_TIMEOUT_S, learnt, stored_password, unset

LOGIN_TIMEOUT_S = 25


class Login(asyncssh.SSHClient):
    """One attempt at one server. `profile` has no credentials when that server is a jump host."""

    def __init__(
        self,
        profile: Profile,
        ask: Ask | None,
        typed: dict[str, str],
        deadline: asyncio.Timeout,
        known_keys: Sequence[asyncssh.SSHKey],
        accept_key: bool,
        remember_key: Callable[[asyncssh.SSHKey], None],
    ) -> None:
        self.profile, self._ask, self._typed, self._deadline = profile, ask, typed, deadline
        self._known_keys, self._accept_key, self._remember_key = known_keys, accept_key, remember_key
        self.connected = self.greeted = self.sent_password = False
        self.new_key: asyncssh.SSHKey | None = None
        # asyncssh would swallow an exception from a callback, so it waits here.
        self.problem: LabError | OSError | None = None
        self._tried_locked_key = self._tried_interactive = False

    @property
    def refused_key(self) -> bool:
        return self.new_key is not None and not self._accept_key

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self.connected = True

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        if key in self._known_keys:
            return True
        self.new_key = key
        return self._accept_key

    def begin_auth(self, username: str) -> None:
        self.greeted = True
        self._allow(LOGIN_TIMEOUT_S)
        try:
            if self.new_key:  # Only now has the server proved that the key is its own.
                self._remember_key(self.new_key)
        except (LabError, OSError) as error:
            self.problem = error

    def _allow(self, seconds: float) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    def _prompt(self, prompt: str, secret: bool) -> str:
        assert self._ask
        answer = self._ask("".join(filter(str.isprintable, prompt)), secret)
        self._allow(LOGIN_TIMEOUT_S)
        if secret and not answer.isdecimal():  # A one-time code is spent, and masking it would garble figures.
            learnt.add(answer)
        return answer

    def public_key_auth_requested(self) -> list[asyncssh.SSHKey] | None:
        """Called once the agent's keys and the unencrypted ones have failed."""
        if self._tried_locked_key or not self.profile.key:
            return None
        self._tried_locked_key = True
        path = Path(self.profile.key).expanduser()
        if not is_encrypted(path):
            return None
        try:
            if self._ask and str(path) not in self._typed:
                self._typed[str(path)] = self._prompt(f"Passphrase for {path}: ", True)
            return [asyncssh.read_private_key(path, self._typed.get(str(path)))]
        except ValueError:
            self._typed.pop(str(path), None)
            message = f"The key {path} needs its passphrase."
            self.problem = HostError("login", message, f"Run `ssh-add {path}`, or type it at a terminal.")
            return None

    async def password_auth_requested(self) -> str | None:
        if self.sent_password or self.problem:
            return None
        try:
            password = await self._password()
        except LabError as error:
            self.problem = error
            return None
        self.sent_password = password is not None
        return password

    def kbdint_auth_requested(self) -> str | None:
        tried, self._tried_interactive = self._tried_interactive, True
        return None if tried or self.problem else ""

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        answers = []
        for prompt, echo in prompts:
            answer = await self._answer(prompt.strip(), echo)
            if answer is None:
                return None
            answers.append(answer)
        return answers

    async def _answer(self, prompt: str, echo: bool) -> str | None:
        words = prompt.lower()
        is_code = echo or any(word in words for word in ("one-time", "code", "token", "otp", "验证码", "动态"))
        if not is_code and (not self.sent_password or "password" in words):
            return await self.password_auth_requested()
        if self._ask:
            return self._prompt(f"{self.profile.endpoint}: {prompt} ", not echo)
        message = f"Host {self.profile.name} asks for a one-time code or second factor ({prompt[:80]!r})."
        self.problem = HostError("login", message, "Run the command at a terminal, where you can type it.")
        return None

    async def _password(self) -> str | None:
        profile = self.profile
        self._allow(COMMAND_TIMEOUT_S + LOGIN_TIMEOUT_S)
        password = await stored_password(profile)
        self._allow(LOGIN_TIMEOUT_S)
        if password:
            return password
        if self._ask and profile.endpoint not in self._typed:
            self._typed[profile.endpoint] = self._prompt(f"Password for {profile.endpoint}: ", True)
        if profile.password_env and profile.endpoint not in self._typed:
            raise unset(profile)
        return self._typed.get(profile.endpoint)


def is_encrypted(path: Path) -> bool:
    try:
        asyncssh.read_private_key(path)
    except OSError as error:
        hint = "Correct `key` in the profile."
        raise UsageError("profile", f"The key {path} cannot be read: {error.strerror}.", hint) from error
    except ValueError as error:
        if "Passphrase" in str(error):
            return True
        hint = "Point `key` at the private key, not at its .pub file."
        raise UsageError("profile", f"{path} is not a private key.", hint) from error
    return False
