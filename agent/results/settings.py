"""What a run was given: its arguments and its configuration files, as plain names and values."""

import json
import re
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from agent.core.files import list_files
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.text import decode
from agent.results import keys
from agent.results.keys import joined
from agent.results.model import MAX_KEYS, Setting
from agent.worker.secrets import is_secret

MAX_DEPTH = 32
MAX_SETTINGS, MAX_SETTING_CHARS = 1000, 200
MAX_YAML_BYTES = 2**18


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield all that is not a mapping, by its dotted path."""
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if not isinstance(value, dict):
        yield path, value
    elif "_type" not in value:  # W&B's images and histograms.
        for key, item in value.items():
            yield from leaves(item, joined(path, str(key)[: keys.MAX_KEY_CHARS]), depth + 1)


def settings_in(value: Any, path: str = "") -> dict[str, Setting]:
    """Return a configuration's values by their dotted paths. Those named like a secret are masked."""
    found: dict[str, Setting] = {}
    for key, item in islice(leaves(value, path), MAX_SETTINGS):
        if isinstance(item, list):
            item = f"[{', '.join('…' if isinstance(one, list | dict) else str(one) for one in item[:50])}]"
        is_plain = item is None or (isinstance(item, int | float) and abs(item) < 1e100)
        found[key] = item if is_plain else str(item)[:MAX_SETTING_CHARS]
        if any(is_secret(name, str(found[key])) for name in (key, key.rpartition(".")[2])):
            found[key] = "***"
    return found


def typed(text: str) -> Setting:
    """Convert a setting that was written as text, unless that loses something, as with 007."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?(\d{1,17}\.\d{0,20}|\.\d{1,20}|\d(\.\d{0,20})?[eE][-+]?\d\d?)", text):
        return float(text)
    return {"true": True, "false": False, "null": None, "none": None}.get(text.lower(), text)


def load(path: Path, max_bytes: int) -> Any:
    """Parse a JSON, YAML or TOML file."""
    suffix = path.suffix.lower()
    if path.stat().st_size > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB; raise max_result_mib")
    data = path.read_bytes()
    if suffix == ".toml":
        return tomllib.loads(decode(data))
    if suffix in (".yaml", ".yml"):
        return _load_yaml(data)
    try:
        return json.loads(data, strict=False)  # This also detects UTF-16 with no byte-order mark.
    except ValueError:
        return json.loads(re.sub(r"\A\s*```\w*|```\s*\Z", "", decode(data)), strict=False)


def _load_yaml(data: bytes) -> Any:
    import yaml

    if len(data) > MAX_YAML_BYTES:
        raise ValueError(f"it is larger than {MAX_YAML_BYTES >> 10} KiB")
    left = 10 * MAX_KEYS  # Aliases can repeat a part without end.

    def converted(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise ValueError("its aliases repeat too much")
        if isinstance(value, dict):
            return {key: converted(item) for key, item in value.items()}
        return list(map(converted, value)) if isinstance(value, list) else typed(value or "null")

    try:  # This loader builds no objects, so Python's tags in Lightning's hparams.yaml do no harm.
        return converted(yaml.load(decode(data), yaml.BaseLoader))
    except yaml.YAMLError as error:
        place = getattr(error, "problem_mark", None)
        raise ValueError(f"line {place.line + 1} is not YAML" if place else "it is not YAML") from error


def given_settings(run: Run, folder: Path) -> dict[str, Setting]:
    """Return what a run was started with: its arguments, the configuration files that they name, and parameters."""
    words = without_secrets(run.arguments)
    with suppress(ValueError):
        words = shlex.split(line_without_secrets(run.source.command or "")) + words
    named: dict[str, Setting] = {}
    in_files: dict[str, Setting] = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[-+]{0,2}[^\W\d][\w./-]*", name):
            named[name.lstrip("-+").replace("-", "_")] = typed(value)
        elif re.fullmatch(r"--[^\W\d][\w.-]*", word):
            is_flag = re.match(r"-(?![\d.])|[&|;>]", following)
            named[word[2:].replace("-", "_")] = True if is_flag else typed(following)
        in_files |= _named_configuration(value or word, folder)
    parameters = settings_in(run.parameters) | ({} if run.seed is None else {"seed": run.seed})
    return settings_in(named) | parameters | {name: it for name, it in in_files.items() if name not in named}


def _named_configuration(word: str, folder: Path) -> dict[str, Setting]:
    name = PurePosixPath(word)
    if name.suffix not in (".yaml", ".yml", ".toml", ".json") or name.is_absolute() or ".." in name.parts:
        return {}
    if name.suffix == ".json" and not re.search("(?i)conf|cfg|arg|param|setting", word):  # It may be data or an output.
        return {}
    # The script may have run in a folder below the top of what was sent.
    paths = [path for sent, path in list_files(folder / "source") if f"/{sent}".endswith(f"/{name}")]
    with suppress(ValueError, RecursionError, OSError):
        document = load(paths[0], 2**20) if len(paths) == 1 else None
        return settings_in(document) if isinstance(document, dict) else {}
    return {}
