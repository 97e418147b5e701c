"""TOML files that users edit: the workspace's settings here, and the reading that profiles share."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from agent.core.errors import ErrorKind, UsageError, suggest
from agent.core.workspace import Workspace

Lang = Literal["en", "zh"]
MAX_BYTES = 2**20
MAX_RESULT_MIB = 4
# What keyboards, word processors and Windows put in a line that TOML refuses, and how to fix it.
_SLIPS = {
    "[“”‘’＂＇「」]": "It has curly or full-width quotes. Type plain ones: \" or '.",
    r"[！-～、【】\u3000\xa0\u200b\ufeff]": "It has a full-width sign or an unusual space. Type it again in ASCII.",
    r'"[^"]*\\': "A backslash in double quotes starts an escape. Use single quotes, or forward slashes in a path.",
    "^```": "That is the fence of a Markdown block, not a part of the file. Remove it, and the closing one.",
    r"\r.": "Its lines end in a bare CR. Save it with LF or CRLF.",
    r"^\s*[\w-]+\s*:": 'TOML has = where YAML has a colon, as in user = "root".',
}


class Strict(BaseModel):
    """Input from a person or a model: an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


Model = TypeVar("Model", bound=Strict)


class Settings(Strict):
    host: str = Field(default="local", description="The default host; `host use` sets it.")
    lang: Lang = Field(default="en", description="The language of notes.")
    max_push_mib: PositiveInt = Field(default=256, description="A larger script folder is rejected.")
    max_push_files: PositiveInt = Field(default=10_000, description="The same, for its number of files.")
    max_data_files: PositiveInt = Field(default=500_000, description="A data folder with more files is rejected.")
    max_fetch_mib: PositiveInt = Field(default=4096, description="Outputs beyond this stay on the host.")
    max_fetch_files: PositiveInt = Field(default=10_000, description="The same, for their number.")
    max_log_mib: PositiveInt = Field(default=4096, description="A longer log keeps its start and last 4 MiB.")
    max_records_mib: PositiveInt = Field(default=16, description="How much of `records.jsonl` a note reads.")
    max_result_mib: PositiveInt = Field(default=MAX_RESULT_MIB, description="A larger JSON result is not read.")
    max_trace_mib: PositiveInt = Field(default=2048, description="`analyze` rejects a larger unpacked trace.")
    max_trace_events: PositiveInt = Field(default=4_000_000, description="The same, for its events.")
    reconnect_s: PositiveInt = Field(default=120, description="How long to retry a lost connection.")
    model: str = Field(default="claude-sonnet-5-6", description="The model for `chat`.")
    max_turns: PositiveInt = Field(default=25, description="The most model replies for one chat message.")


def load_settings(workspace: Workspace) -> Settings:
    path = workspace.settings_file
    return validate(Settings, read_toml(path) if path.exists() else {}, "settings", path.name)


def settings_of_run(folder: Path) -> Settings:
    """For code that is handed only a run's folder."""
    workspace = Workspace(folder.parent.parent.parent)
    return load_settings(workspace) if folder.parent == workspace.runs else Settings()


def text_of(data: bytes) -> str:
    """As editors save it: UTF-8 with or without a BOM, or UTF-16."""
    return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError("toml", f"{path} is larger than 1 MiB.", "Check that it is the right file.")
    try:
        return text_of(data)
    except UnicodeDecodeError as error:
        raise UsageError("toml", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError("toml", f"{path} is not valid TOML: {error}.", _how_to_fix(text, str(error))) from error


def _how_to_fix(text: str, problem: str) -> str:
    """The line is never repeated, since it may hold a password."""
    place = re.search(r"at line (\d+), column (\d+)", problem)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    # The character that was refused says most: a comment further on may hold any sign.
    for part in (line[int(place[2]) - 1 :][:1] if place else "", line[:1000].partition(" #")[0]):
        for slip, hint in _SLIPS.items():
            if re.search(slip, part):
                return hint
    if "overwrite" in problem or "twice" in problem:
        return "It is set twice. Keep one."
    return 'Fix that line. Text needs plain quotes, as in user = "root".'


def validate(model: type[Model], values: dict[str, Any], kind: ErrorKind, where: str) -> Model:
    """Errors never repeat a value, since it may be a password in the wrong place."""
    keys = [key for key, field in model.model_fields.items() if not field.exclude]
    known = f"Known keys: {', '.join(keys)}." if keys else "It takes no keys."
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors(include_input=False)
    # A misspelt key also makes the right one missing, and the misspelling is the better message.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        raise UsageError(kind, f"{where}: unknown key {key!r}.", suggest(key, keys) + known)
    message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if problem["type"] == "string_unicode":
        message = "it is not UTF-8 text; set the terminal to UTF-8"
    if problem["type"] == "string_pattern_mismatch":  # pydantic's own message is the regular expression.
        examples = model.model_fields[str(problem["loc"][0])].examples
        message = f'write it like "{examples[0]}"' if examples else "it has characters that cannot be used there"
    raise UsageError(kind, f"{where}: {f'{key}: ' if key else ''}{message}.", "Correct it and try again.")


def edit_toml(path: Path, changes: dict[str, Any], start: str = "") -> str:
    """The file's text (or `start`, if it is new) with keys set, or removed by None. Comments are kept."""
    import tomlkit

    if path.exists():
        read_toml(path)  # For its error message.
    document = tomlkit.parse(read_text(path) if path.exists() else start)
    for key, value in changes.items():
        if value is None:
            document.pop(key, None)
        else:
            document[key] = value
    return document.as_string()
