"""Answers the questions of a login, for either client. A password lives in memory only, and is tried once."""

import asyncio
import os
import re
from contextlib import suppress

from agent.core.errors import HostError, LabError
from agent.core.profile import Profile
from agent.core.secrets import learnt
from agent.core.settings import text_of
from agent.hosts.transports.base import LoginState, run_locally
from agent.hosts.transports.ssh.errors import title

LOGIN_TIMEOUT_S, COMMAND_TIMEOUT_S = 25, 120
_CODE_WORDS = ("one-time", "code", "token", "otp", "enter pin for", "验证码", "动态")


class Answers:
    """The answers for one attempt at one server. Unless it `may_ask`, nobody is asked for the password."""

    def __init__(self, profile: Profile, state: LoginState, deadline: asyncio.Timeout, may_ask: bool = True) -> None:
        self._profile, self._ask, self._typed = profile, state.ask, state.typed
        self._deadline, self._may_ask = deadline, may_ask
        self.sent_password = False
        self.locked_key: str | None = None  # The last key that needed a passphrase.
        # Why a question had no answer. It waits here, since neither client could pass on an exception.
        self.problem: LabError | None = None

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

    def passphrase(self, path: str) -> str | None:
        self.locked_key = path
        return self._once(path, f"Passphrase for {path}: ")

    def wrong_passphrase(self, path: str) -> HostError:
        self._typed.pop(path, None)
        hint = f"Run `ssh-add {path}`, or type it at a terminal."
        return HostError("login", f"The key {path} needs its passphrase.", hint)

    async def answer(self, question: str, echo: bool = False) -> str | None:
        """Answer the server. In any language, its first hidden question that is not for a code is for the password."""
        if self.problem:
            return None
        words = question.lower()
        try:
            if echo or any(word in words for word in _CODE_WORDS) or (self.sent_password and "password" not in words):
                return self._second_factor(question, echo)
            return None if self.sent_password else await self._password(question)
        except LabError as error:
            self.problem = error
            return None

    async def _password(self, question: str) -> str | None:
        self.extend_deadline(COMMAND_TIMEOUT_S + LOGIN_TIMEOUT_S)
        password, where = await stored_password(self._profile), self._profile.endpoint
        self.extend_deadline()
        if not password and self._ask and not self._may_ask:
            return None
        prompt = f"Password for {where}: " if question.lower().rstrip(":") == "password" else f"{where}: {question} "
        password = password or self._once(where, prompt)
        if password is None and self._profile.password_env:
            raise _unset_variable(self._profile)
        self.sent_password = password is not None
        return password

    def _second_factor(self, question: str, echo: bool) -> str:
        name = self._profile.name
        if not self._ask:
            message = f"Host {name} asks for a one-time code or second factor ({question[:80]!r})."
            hint = f'Run `gpu-experiment check {name}` at a terminal. With client = "openssh", later commands share it.'
            raise HostError("login", message, hint)
        answer = self._prompt(f"{self._profile.endpoint}: {question} ", not echo)
        if not echo and not answer.isdecimal():  # A one-time code is spent, and masking it would garble figures.
            learnt.add(answer)
        return answer

    def login_error(self, detail: str = "") -> LabError:
        """Explain why the server has refused the login, and forget what was typed for it."""
        if self.problem:
            return self.problem
        profile, refused = self._profile, f"{title(self._profile)} refused the login:"
        self._typed.pop(self.locked_key or "", None)
        if self.sent_password:
            self._typed.pop(profile.endpoint, None)
            source = profile.password_env or ("`password_command`" if profile.password_command else "what you typed")
            hint = f"Check the user's name and {source}; each rental has a new password."
            return HostError("password", f"{refused} wrong password.", hint)
        if self.locked_key:
            return self.wrong_passphrase(self.locked_key)
        file = f"hosts/{profile.name}.toml"
        hint = f"Set `password_env` or `key` in {file}, or run `gpu-experiment host add` at a terminal."
        return HostError("login", f"{refused} it accepts none of your keys. {detail}".strip(), hint)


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
