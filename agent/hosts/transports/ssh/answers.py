"""Answers the questions of a login, for either client. A password lives in memory only, and is tried once."""

import asyncio
import os
import re
from contextlib import suppress

from agent.core.errors import HostError
from agent.core.profile import Profile
from agent.core.secrets import learnt
from agent.core.settings import text_of
from agent.hosts.transports.base import LoginState, run_locally

LOGIN_TIMEOUT_S, COMMAND_TIMEOUT_S = 25, 120
_CODE_WORDS = ("one-time", "code", "token", "otp", "验证码", "动态")


class Answers:
    """The answers for one attempt at one server."""

    def __init__(self, profile: Profile, state: LoginState, deadline: asyncio.Timeout) -> None:
        self.profile, self._ask, self._typed, self._deadline = profile, state.ask, state.typed, deadline
        self.sent_password = False

    def extend_deadline(self, seconds: float = LOGIN_TIMEOUT_S) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    def _prompt(self, prompt: str, secret: bool) -> str:
        assert self._ask
        answer = self._ask("".join(filter(str.isprintable, prompt.replace("\n", " "))), secret)
        self.extend_deadline()
        return answer

    def _once(self, subject: str, prompt: str) -> str | None:
        if self._ask and subject not in self._typed:
            self._typed[subject] = self._prompt(prompt, True)
            learnt.add(self._typed[subject])
        return self._typed.get(subject)

    def forget(self, subject: str) -> None:
        """Drop what was typed for a key's path or an endpoint, because it was wrong."""
        self._typed.pop(subject, None)

    def passphrase(self, path: str) -> str | None:
        return self._once(path, f"Passphrase for {path}: ")

    async def password(self, question: str = "Password", may_ask: bool = True) -> str | None:
        """Return the password, once. The server's `question` is shown unless it plainly asks for the password."""
        if self.sent_password:
            return None
        profile = self.profile
        self.extend_deadline(COMMAND_TIMEOUT_S + LOGIN_TIMEOUT_S)
        password = await stored_password(profile)
        self.extend_deadline()
        if not password and self._ask and not may_ask:
            return None
        where = profile.endpoint
        prompt = f"Password for {where}: " if question.lower().rstrip(":") == "password" else f"{where}: {question} "
        password = password or self._once(where, prompt)
        if password is None and profile.password_env:
            raise _unset_variable(profile)
        self.sent_password = password is not None
        return password

    def wants_password(self, prompt: str, echo: bool) -> bool:
        """Return whether a prompt is for the password: in any language, the first hidden one that is not for a code."""
        words = prompt.lower()
        is_code = echo or any(word in words for word in _CODE_WORDS)
        return not is_code and (not self.sent_password or "password" in words)

    def second_factor(self, prompt: str, echo: bool) -> str:
        name = self.profile.name
        if self._ask:
            answer = self._prompt(f"{self.profile.endpoint}: {prompt} ", not echo)
            if not echo and not answer.isdecimal():  # A one-time code is spent, and masking it would garble figures.
                learnt.add(answer)
            return answer
        message = f"Host {name} asks for a one-time code or second factor ({prompt[:80]!r})."
        hint = f'Run `gpu-experiment check {name}` at a terminal. With client = "openssh", later commands share it.'
        raise HostError("login", message, hint)


async def stored_password(profile: Profile) -> str | None:
    """Return the password from the profile's variable or command, if it has one."""
    # A file that was saved on Windows leaves a CR on the variables that it sets.
    if password := os.environ.get(profile.password_env or "", "").rstrip("\r\n"):
        return _as_text(os.fsencode(password), profile)
    if not profile.password_command:
        return None
    with suppress(TimeoutError):
        done = await run_locally(["/bin/sh", "-c", profile.password_command], COMMAND_TIMEOUT_S)
        if done.returncode == 0 and done.stdout.strip():
            password = re.split(r"\r?\n|\r$", _as_text(done.stdout, profile))[0]
            learnt.add(password)
            return password
    message = f"The `password_command` of host {profile.name} failed or printed nothing."
    raise HostError("login", message, "Run it yourself: its first line of output must be the password.")


def _unset_variable(profile: Profile) -> HostError:
    name, needs = str(profile.password_env), f"Host {profile.name} needs a password, but"
    if re.fullmatch(r"[A-Z]+|[A-Z0-9]*_[A-Z0-9_]*", name):
        return HostError("login", f"{needs} {name} is not set.", f"Run `read -s {name}; export {name}`.")
    # It may be the password itself, under the wrong key.
    hint = "Export it. `password_env` takes a variable's name, such as A16_PASSWORD, and never the password."
    return HostError("login", f"{needs} the variable that `password_env` names is not set.", hint)


def _as_text(data: bytes, profile: Profile) -> str:
    """Decode a password. A guess at another encoding would only cost a failed login, of which sites allow few."""
    try:
        return text_of(data)
    except UnicodeDecodeError:
        raise HostError(
            "login", f"The password of host {profile.name} is not UTF-8 text.", "Save it as UTF-8."
        ) from None
