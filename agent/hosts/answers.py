"""Answers the questions of a login, for either client. A password lives in memory only, and is tried once."""

import asyncio

from agent.errors import HostError
from agent.hosts.passwords import COMMAND_TIMEOUT_S, learnt, stored_password, unset
from agent.hosts.profile import Profile
from agent.hosts.transport import Ask

LOGIN_TIMEOUT_S = 25
_CODE_WORDS = ("one-time", "code", "token", "otp", "验证码", "动态")


class Answers:
    """For one attempt at one server. `typed` keeps what the person typed, so that reconnecting does not ask again."""

    def __init__(self, profile: Profile, ask: Ask | None, typed: dict[str, str], deadline: asyncio.Timeout) -> None:
        self.profile, self._ask, self._typed, self._deadline = profile, ask, typed, deadline
        self.sent_password = False

    def allow(self, seconds: float = LOGIN_TIMEOUT_S) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    def _prompt(self, prompt: str, secret: bool) -> str:
        assert self._ask
        answer = self._ask("".join(filter(str.isprintable, prompt.replace("\n", " "))), secret)
        self.allow()
        if secret and not answer.isdecimal():  # A one-time code is spent, and masking it would garble figures.
            learnt.add(answer)
        return answer

    def _once(self, subject: str, prompt: str) -> str | None:
        if self._ask and subject not in self._typed:
            self._typed[subject] = self._prompt(prompt, True)
        return self._typed.get(subject)

    def forget(self, subject: str) -> None:
        """What was typed for a key's path, or an endpoint, was wrong."""
        self._typed.pop(subject, None)

    def passphrase(self, path: str) -> str | None:
        return self._once(path, f"Passphrase for {path}: ")

    async def password(self, question: str = "Password", may_ask: bool = True) -> str | None:
        """`question` is the server's, and is shown if it may be after something else."""
        if self.sent_password:
            return None
        profile = self.profile
        self.allow(COMMAND_TIMEOUT_S + LOGIN_TIMEOUT_S)
        password = await stored_password(profile)
        self.allow()
        if not password and self._ask and not may_ask:
            return None
        where = profile.endpoint
        prompt = f"Password for {where}: " if question.lower().rstrip(":") == "password" else f"{where}: {question} "
        password = password or self._once(where, prompt)
        if password is None and profile.password_env:
            raise unset(profile)
        self.sent_password = password is not None
        return password

    def wants_password(self, prompt: str, echo: bool) -> bool:
        """A server may ask for it in any language, so its first hidden question is taken for that, bar a code."""
        words = prompt.lower()
        is_code = echo or any(word in words for word in _CODE_WORDS)
        return not is_code and (not self.sent_password or "password" in words)

    def second_factor(self, prompt: str, echo: bool) -> str:
        name = self.profile.name
        if self._ask:
            return self._prompt(f"{self.profile.endpoint}: {prompt} ", not echo)
        message = f"Host {name} asks for a one-time code or second factor ({prompt[:80]!r})."
        hint = f'Run `gpu-experiment check {name}` at a terminal. With client = "openssh", later commands share it.'
        raise HostError("login", message, hint)
