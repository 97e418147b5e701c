"""Who proposes a change: a program, the model, or the caller. Each edits a scratch copy of the best code."""

import asyncio
import os
import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.core.errors import HostError, LabError, UsageError
from agent.core.files import list_files
from agent.core.secrets import hidden_from_a_model, known_secrets, without_passwords
from agent.core.text import decode, tail
from agent.runs.context import Context
from agent.runs.upload.withheld import is_hidden
from agent.workflows.model.dialogue import Dialogue, text_block, tool_result
from agent.workflows.studies.diffs import apply_patch

MAX_TURNS, READ_CHARS = 8, 60_000
_AGENTS_OWN = re.compile("(ANTHROPIC|CLAUDE|OPENAI|CODEX|GEMINI|DEEPSEEK|OPENROUTER)_")
_SYSTEM = (
    "You improve an engineer's program, one measured change at a time. Read the briefing, read other files if you need "
    "them, then call propose once. Prefer the largest gain that is not yet ruled out. Paths start at the project's top."
)
_TEXT = {"type": "string"}
_TOOLS: list[dict[str, Any]] = [
    {
        "name": "read",
        "description": "Read a file of the project.",
        "input_schema": {"type": "object", "properties": {"path": _TEXT}, "required": ["path"]},
    },
    {
        "name": "propose",
        "description": "Submit the change. `idea` is one sentence. `patch` is a unified diff; line counts may be off.",
        "input_schema": {
            "type": "object",
            "properties": {"idea": _TEXT, "patch": _TEXT},
            "required": ["idea", "patch"],
        },
    },
]


@dataclass(frozen=True)
class Task:
    number: int
    scratch: Path  # The copy's top.
    start: Path  # The folder in it where the program starts.
    brief: Path  # Outside the copy.

    @property
    def errors(self) -> Path:
        return self.brief.with_name("stderr")


Proposer = Callable[[Task], Awaitable[str]]  # It returns its idea in words.


class NoProposal(Exception):
    """It costs one trial. An error that every trial would meet is a `LabError` instead."""


def by_command(context: Context, command: str) -> Proposer:
    """The program keeps the key of its own model, and any secret that its command names. It gets no other."""
    workspace = context.workspace

    def environment() -> dict[str, str]:
        hidden, secrets = hidden_from_a_model(workspace), set(known_secrets(workspace))
        named = set(re.findall(r"\$\{?(\w+)", command))
        return {
            name: value
            for name, value in without_passwords(workspace).items()
            if not name.startswith(("GPU_EXPERIMENT_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX", "OLDPWD"))
            if name in named or _AGENTS_OWN.match(name) or not (re.search(hidden, name) or value in secrets)
        }

    async def propose(task: Task) -> str:
        own = {
            "GPU_EXPERIMENT_BRIEF": str(task.brief),
            "GPU_EXPERIMENT_TRIAL": str(task.number),
            "PWD": str(task.start),
        }
        printed, errors = task.brief.with_name("stdout"), task.errors
        with printed.open("wb") as stdout, errors.open("wb") as stderr:
            streams: dict[str, Any] = {"stdin": asyncio.subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            env = await asyncio.to_thread(environment) | own
            process = await asyncio.create_subprocess_exec(
                "bash", "-c", command, cwd=task.start, env=env, start_new_session=True, **streams
            )
        try:
            status = await process.wait()
        finally:  # What it left running could still edit the copy, or disturb the timings.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        said = "".join(tail(errors, 1) or tail(printed, 1))
        if status in (126, 127) and task.number == 1:
            hint = "It starts in a copy of the project, so give any other program by its full path."
            raise UsageError("usage", f"The proposer could not be started: {said}", hint)
        if status:
            raise NoProposal(f"it exited with {status}. {said}".strip())
        return "".join(tail(printed, 1))

    return propose


def by_patch(patch: str, idea: str, name_of: Callable[[str], str]) -> Proposer:
    async def propose(task: Task) -> str:
        await asyncio.to_thread(_apply, patch, task.scratch, name_of)
        return idea

    return propose


def _name_in_copy(path: str) -> str:
    name = Path(os.path.normpath(path.replace("\0", "?")))
    if name.is_absolute() or not name.parts or is_hidden(name):  # As `..` is too.
        raise UsageError("patch", f"{path} is not a path in the project.", "Give it from the project's top.")
    return name.as_posix()


def _apply(patch: str, scratch: Path, name_of: Callable[[str], str]) -> None:
    def read(name: str) -> bytes | None:
        return (scratch / name).read_bytes() if os.path.isfile(scratch / name) else None

    for name, content in apply_patch(patch, name_of, read).items():
        try:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        except OSError as error:
            raise UsageError("patch", f"{name[:200]} cannot be a file: {error.strerror}.", "Correct it.") from error


def _read(path: str, scratch: Path) -> str:
    if (file := dict(list_files(scratch)).get(_name_in_copy(path))) is None:
        raise UsageError("not_found", f"The project has no file {path}.", "The briefing lists them.")
    with file.open("rb") as opened:  # Whole lines only, since half a secret would not be masked.
        return decode(b"".join(line for line in opened.readlines(READ_CHARS) if len(line) < READ_CHARS)) or "(empty)"


def by_model(context: Context, model: str, tokens: dict[str, int]) -> Proposer:
    """Each trial is a new dialogue, since its briefing has all that the earlier ones found. `tokens` counts them."""

    async def propose(task: Task) -> str:
        from agent.workflows.model.client import TRY_AGAIN, ModelClient, Unfinished

        dialogue = Dialogue(context.workspace)
        dialogue.brief([_SYSTEM])
        await dialogue.add("user", [text_block(await asyncio.to_thread(task.brief.read_text, "utf-8"))])
        client = ModelClient(dialogue, model, _TOOLS, context.silent().progress)
        try:
            for _ in range(MAX_TURNS):
                calls, stop_reason = await client.reply()
                if not calls:
                    raise NoProposal(f"the model proposed nothing ({stop_reason}).")
                for call in calls:
                    is_whole = stop_reason in ("tool_use", "end_turn") and call["id"] not in client.malformed
                    if (idea := await _answer(dialogue, call, is_whole, task.scratch)) is not None:
                        return idea
            raise NoProposal(f"the model gave no patch that applies in {MAX_TURNS} replies.")
        except (HostError, Unfinished) as error:
            raise NoProposal(error.message) from error
        except LabError as error:
            error.advice = error.advice.replace(TRY_AGAIN, "try again")
            raise
        finally:
            tokens.update({kind: tokens.get(kind, 0) + count for kind, count in client.usage.items()})

    return propose


async def _answer(dialogue: Dialogue, call: dict[str, Any], is_whole: bool, scratch: Path) -> str | None:
    """Carry out a tool call. Return the idea, once a patch has been applied."""
    given = {name: value for name, value in call["input"].items() if isinstance(value, str)}
    try:
        if not is_whole:
            raise UsageError("cut_off", "The arguments were not a whole JSON object.", "Send a shorter call.")
        if call["name"] == "propose":
            await asyncio.to_thread(_apply, given.get("patch", ""), scratch, _name_in_copy)
            return given.get("idea", "")
        result = tool_result(call["id"], await asyncio.to_thread(_read, given.get("path", ""), scratch), False)
    except UsageError as error:
        result = tool_result(call["id"], str(error), True)
    await dialogue.add("user", [result])
    return None
