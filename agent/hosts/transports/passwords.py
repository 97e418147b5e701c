"""Where a profile's password comes from. It is held in memory only."""

import asyncio
import os
import re

from agent.core.errors import HostError
from agent.core.profile import Profile
from agent.core.secrets import learnt
from agent.core.settings import text_of

COMMAND_TIMEOUT_S = 120


async def stored_password(profile: Profile) -> str | None:
    """The password from the profile's variable or command, if it has one."""
    # A file that was saved on Windows leaves a CR on the variables that it sets.
    if password := os.environ.get(profile.password_env or "", "").rstrip("\r\n"):
        return _as_text(os.fsencode(password), profile)
    if not profile.password_command:
        return None
    process = await asyncio.create_subprocess_shell(
        profile.password_command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), COMMAND_TIMEOUT_S)
    except TimeoutError:
        output = b""
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode != 0 or not output.strip():
        message = f"The `password_command` of host {profile.name} failed or printed nothing."
        raise HostError("login", message, "Run it yourself: its first line of output must be the password.")
    password = re.split(r"\r?\n|\r$", _as_text(output, profile))[0]
    learnt.add(password)
    return password


def unset(profile: Profile) -> HostError:
    name, needs = str(profile.password_env), f"Host {profile.name} needs a password, but"
    if re.fullmatch(r"[A-Z]+|[A-Z0-9]*_[A-Z0-9_]*", name):
        return HostError("login", f"{needs} {name} is not set.", f"Run `read -s {name}; export {name}`.")
    # It may be the password itself, under the wrong key.
    hint = "Export it. `password_env` takes a variable's name, such as A16_PASSWORD, and never the password."
    return HostError("login", f"{needs} the variable that `password_env` names is not set.", hint)


def _as_text(data: bytes, profile: Profile) -> str:
    """A guess at another encoding would only cost a failed login, of which sites allow few."""
    try:
        return text_of(data)
    except UnicodeDecodeError:
        raise HostError(
            "login", f"The password of host {profile.name} is not UTF-8 text.", "Save it as UTF-8."
        ) from None
