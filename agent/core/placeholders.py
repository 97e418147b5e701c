"""Takes secrets out of a run's options, which are stored, and puts them back for the script.

`--hub_token X` is stored as `--hub_token ***env.HUB_TOKEN***`. X stays in this process's memory. Another process that
starts the same options takes it from the variable HUB_TOKEN.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

from agent.core.errors import UsageError
from agent.worker import secrets

PLACEHOLDER = re.compile(r"\*\*\*env\.(\w+)\*\*\*")
FIELDS = {"arguments", "env", "parameters", "command", "setup"}
held: dict[str, str] = {}  # By the name in its placeholder.

Replace = Callable[[str, str], str]  # From a secret's name and value to what takes its place.


def withhold(options: Mapping[str, Any], into: dict[str, str] = held) -> dict[str, Any]:
    """Return the `FIELDS` of `options` with placeholders, and put the secrets `into` a mapping."""
    if not any(options.get(field) for field in FIELDS):
        return {}
    shell = {value.strip(): name for name, value in os.environ.items() if secrets.is_secret(name, value)}

    def placeholder(name: str, value: str) -> str:
        name = shell.get(value) or name or "SECRET"
        names = (name if number == 1 else f"{name}_{number}" for number in count(1))
        return f"***env.{next(name for name in names if into.setdefault(name, value) == value)}***"

    def replaced(known: Iterable[str], replace: Replace) -> dict[str, Any]:
        hider = _Hider([value for value in known if len(value) >= secrets.DISTINCT], replace)
        return {field: hider.field(options[field]) for field in FIELDS if options.get(field)}

    # A value that one option gives away by its name may stand unnamed in another.
    named: dict[str, str] = {}
    replaced((), lambda name, value: named.setdefault(value, name))
    return replaced([*shell, *named], lambda name, value: placeholder(named.get(value, name), value))


def without_secrets(words: list[str]) -> list[str]:
    """Return a command line that is safe to show. Options that an earlier release stored may still hold secrets."""
    return _Hider([], lambda *_: "***").words(words)


def line_without_secrets(line: str) -> str:
    return _Hider([], lambda *_: "***").text(line)


class _Hider:
    def __init__(self, known: list[str], replace: Replace) -> None:
        self._known, self._replace = list(map(os.fsencode, known)), replace

    def field(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.named(name, item) if isinstance(item, str) else item for name, item in value.items()}
        return self.words(value) if isinstance(value, list) else self.text(value)

    def words(self, words: list[str]) -> list[str]:
        shown = []
        for previous, word in zip(["", *words], words, strict=False):
            name, equals, value = word.partition("=")
            follows_option = re.fullmatch(r"--?[\w.-]+", previous) and not word.startswith("--")
            if follows_option and secrets.is_secret(previous, word):
                shown.append(self.named(previous, word))
            elif equals and re.fullmatch(r"[+~]*[\w./@-]+", name) and not re.search(secrets.NEXT_ITEM, value):
                shown.append(f"{name}={self.named(name, value)}")
            else:
                shown.append(self.text(word))
        return shown

    def named(self, name: str, value: str) -> str:
        if secrets.is_secret(name, value) and not PLACEHOLDER.search(value):
            return self._replace(secrets.variable_for(name), value)
        return self.text(value)

    def text(self, text: str) -> str:
        data = text.encode(errors="surrogatepass")
        for start, end, name in reversed(secrets.find(data, self._known, typed=True)):
            value = data[start:end].decode(errors="surrogatepass")
            if not PLACEHOLDER.search(value):
                data = data[:start] + self._replace(name, value).encode(errors="surrogatepass") + data[end:]
        return data.decode(errors="surrogatepass")


def names_in(value: object) -> list[str]:
    return list(dict.fromkeys(PLACEHOLDER.findall(json.dumps(value, default=str))))


def at_hand(names: Iterable[str], from_shell: bool = True) -> dict[str, str]:
    values = {name: held.get(name) or (os.environ.get(name, "") if from_shell else "") for name in names}
    return {name: value for name, value in values.items() if value}


def require(names: list[str], by_model: bool) -> dict[str, str]:
    """Return the named secrets. A model's code gets none from the shell, or it could ask for any variable."""
    values = at_hand(names, from_shell=not by_model)
    if missing := [name for name in names if name not in values]:
        command = "".join(f"read -s {name}; " for name in missing) + f"export {' '.join(missing)}"
        hint = "Give the option again, with its value." if by_model else f"Run `{command}` first."
        raise UsageError("secret", f"The run needs the secret {' and '.join(missing)}, which is never stored.", hint)
    return values


def restored(value: Any, values: Mapping[str, str]) -> Any:
    """Return a JSON value with the secrets in place of their placeholders."""
    if isinstance(value, dict):
        return {key: restored(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [restored(item, values) for item in value]
    return PLACEHOLDER.sub(lambda match: values[match[1]], value) if isinstance(value, str) else value
