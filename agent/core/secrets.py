"""Finds the secrets that this process knows, and keeps them out of notes and of what a model is sent."""

import os
import re
from collections.abc import Iterable
from typing import Any

from agent.core.errors import UsageError
from agent.core.placeholders import held
from agent.core.profile import Profile, declared_secrets
from agent.core.workspace import Workspace
from agent.worker import secrets
from agent.worker.secrets import DISTINCT as DISTINCT
from agent.worker.secrets import MAX_SEARCHED_BYTES as MAX_SEARCHED_BYTES
from agent.worker.secrets import as_printed as as_printed
from agent.worker.secrets import find as find
from agent.worker.secrets import hide as hide
from agent.worker.secrets import holds as holds
from agent.worker.secrets import looks_random as looks_random

# Wider than `secrets.is_secret`, since a model's code loses little by lacking a variable.
_HIDDEN_NAME = r"(?i)(^|_)(TOKEN|SECRET|PASS|KEY|APIKEY|CREDENTIALS?|AUTH|PAT)($|_)|PASSW(OR)?D|_PWD?$|SSHPASS"
# The passwords that this process got from a command or a prompt. They are masked like those in variables.
learnt: set[str] = set()


def known_secrets(workspace: Workspace) -> list[str]:
    """Return the secrets in the shell, the profiles, logins and this process's options, as they get printed."""
    declared = declared_secrets(workspace)
    guessed = {*held.values(), *secrets.in_variables(os.environ)}
    guessed.update(*map(secrets.in_variables, declared.env_tables))
    # The host has masked the short ones where a script had them. Here they would hide words of unrelated runs.
    distinct = [value for value in guessed if len(value) >= secrets.DISTINCT]
    return printed_forms([*distinct, *_values(declared.forwarded_variables | declared.password_variables), *learnt])


def printed_forms(values: Iterable[str]) -> list[str]:
    return list(map(os.fsdecode, secrets.as_printed(values)))


def _values(names: set[str]) -> list[str]:
    return [os.environ.get(name, "") for name in names]


def printed_passwords(workspace: Workspace) -> list[str]:
    """Return the hosts' passwords, which no host is told and so cannot mask."""
    return printed_forms([*_values(declared_secrets(workspace).password_variables), *learnt])


def without_passwords(workspace: Workspace) -> dict[str, str]:
    """Return this process's environment, less the passwords' variables and their copies, such as SSHPASS."""
    names = declared_secrets(workspace).password_variables
    passwords = {word.strip() for word in (*learnt, *_values(names)) if len(word) >= secrets.DISTINCT}
    return {name: value for name, value in os.environ.items() if name not in names and value.strip() not in passwords}


def hidden_from_a_model(workspace: Workspace) -> str:
    """Return a pattern for the names of the variables that a model's own code runs without."""
    names = declared_secrets(workspace).forwarded_variables
    return "|".join([_HIDDEN_NAME, *(f"^{re.escape(name)}$" for name in names)])


def forwarded(profile: Profile, names: list[str]) -> dict[str, str]:
    """Return the values of the secrets that go to a run, or raise an error for one that cannot be used."""
    values, where = {name: os.environ.get(name, "") for name in names}, f"hosts/{profile.name}.toml"
    for name, value in values.items():
        if not value:
            hint = f"Export it in this shell, or take it out of `secret_env` in {where}."
            raise UsageError("secret", f"The secret {name} is not set.", hint)
        if len(value) < secrets.SHORTEST:
            message = f"The secret {name} is under {secrets.SHORTEST} characters, so masking it would garble the log."
            raise UsageError("secret", message, f"If it is a setting, move it to `env` in {where}.")
    return values


def refuse_in_clear(options: dict[str, Any], declared: dict[str, str]) -> None:
    """Raise an error if the options hold a declared secret, which may not look like one and so get no placeholder."""
    for name, value in declared.items():
        if name in options["env"] or masked(options, [value]) != masked(options, []):
            hint = f"The run has it as a variable: read that, or write '${name}' in single quotes in --command."
            raise UsageError("secret", f"The run's options hold the secret {name}, and would be stored.", hint)


def refuse_passwords(options: dict[str, Any], workspace: Workspace) -> None:
    """Raise an error if the options hold a host's password. A short one, like `root`, may be meant as a word."""
    passwords = [word for word in printed_passwords(workspace) if len(word) >= secrets.DISTINCT]
    if masked(options, passwords) != masked(options, []):
        message = "The run's options hold a host's password, and would be stored."
        raise UsageError("secret", message, "Take it out. A script gets its own secrets through `secret_env`.")


def masked(value: Any, known: list[str], typed: bool = False) -> Any:
    """Return a JSON value with the known secrets in its texts hidden, and whatever else looks like one.

    `typed` hides more, at the risk of garbling prose: it is for shell scripts, and for text that goes to strangers.
    """
    if isinstance(value, dict):
        return {masked(key, known, typed): masked(item, known, typed) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, known, typed) for item in value]
    if not isinstance(value, str):
        return value
    data, *words = (text.encode(errors="surrogatepass") for text in (value, *known))
    spans = secrets.find(data, words, typed)
    return secrets.hide(data, spans).decode(errors="surrogatepass") if spans else value
