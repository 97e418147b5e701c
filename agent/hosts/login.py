"""asyncssh's side of a login: it judges the host's key, and passes the server's questions on."""

from collections.abc import Sequence
from pathlib import Path

import asyncssh

from agent.errors import LabError, UsageError
from agent.hosts.answers import Answers
from agent.hosts.host_keys import HostKeys
from agent.hosts.refusals import locked_key, revoked_key


class Login(asyncssh.SSHClient):
    """One attempt at one server. `locked` are the encrypted keys to try once the others have failed."""

    def __init__(self, answers: Answers, keys: HostKeys, locked: list[Path], trust: bool, may_ask: bool) -> None:
        self.answers, self.keys, self._locked, self._trust, self._may_ask = answers, keys, locked, trust, may_ask
        self.connected = self.greeted = self._tried_interactive = False
        self.new_key: str | None = None
        # asyncssh would swallow an exception from a callback, so it waits here.
        self.problem: LabError | OSError | None = None

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self.connected = True

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        shown = public_text(key)
        if shown in self.keys.revoked:
            self.problem = revoked_key(self.answers.profile)
            return False
        if shown in self.keys.known:
            return True
        self.new_key = shown
        return self.keys.accepts_new or (self._trust and not self.keys.is_strict)

    def begin_auth(self, username: str) -> None:
        self.greeted = True
        self.answers.allow()
        try:
            if self.new_key:  # Only now has the server proved that the key is its own.
                (self.keys.trust if self._trust else self.keys.remember)(self.new_key)
        except (LabError, OSError) as error:
            self.problem = error

    def public_key_auth_requested(self) -> list[asyncssh.SSHKey] | None:
        """Called once the agent's keys and the unencrypted ones have failed."""
        if not self._locked:
            return None
        path = str(self._locked.pop(0))
        try:
            return [asyncssh.read_private_key(path, self.answers.passphrase(path))]
        except ValueError:
            self.answers.forget(path)
            self.problem = locked_key(path)
            return None

    async def password_auth_requested(self, question: str = "Password") -> str | None:
        try:
            return None if self.problem else await self.answers.password(question, self._may_ask)
        except LabError as error:
            self.problem = error
            return None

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
        if self.answers.wants_password(prompt, echo):
            return await self.password_auth_requested(prompt)
        try:
            return self.answers.second_factor(prompt, echo)
        except LabError as error:
            self.problem = error
            return None


def public_text(key: asyncssh.SSHKey) -> str:
    """As known_hosts and authorized_keys have it."""
    return " ".join(key.export_public_key().decode().split()[:2])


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
