"""A bounded piece of a log, note, source or file."""

import json
import re
from pathlib import Path
from typing import Any

from agent import catalog, logs
from agent.errors import UsageError
from agent.guard import Guard
from agent.hosts.replies import MAX_ITEMS
from agent.masking import known_secrets
from agent.placeholders import at_hand
from agent.runs import Run
from agent.store import RunStore
from agent.worker.outputs import MAX_SEARCHED_BYTES, walk
from agent.worker.secrets import as_printed, find, hide
from agent.workspace import Workspace

# As JSON. MCP sends a reply twice, as text and as structure, and both together should stay short.
PIECE_CHARS = 3000
MAX_NAMED = 20
MARGIN_BYTES = 2**14  # More than any secret with its name.


def find_file(workspace: Workspace, run: Run | None, what: str, name: str | None, guard: Guard | None) -> Path:
    path = _of_run(workspace, run, what, name) if run else _of_workspace(workspace, name, guard)
    return guard.inside(path) if guard and run else path


def read_piece(
    workspace: Workspace, run: Run | None, what: str | None, name: str | None, offset: int | None, guard: Guard | None
) -> dict[str, Any]:
    """The text from byte `offset` on, or a log's readable tail; `end` is where to go on."""
    what = what or ("file" if name else "log")
    path = find_file(workspace, run, what, name, guard)
    is_tail = offset is None and run is not None and what == "log"
    path = logs.with_the_end(path) if is_tail else path
    secrets, size = known_secrets(workspace) if guard else None, path.stat().st_size
    if guard and run and what == "file":
        _refuse_secrets(run, str(name), path, secrets or [])
    start = max(size - logs.WINDOW_BYTES, 0) if is_tail else min(offset or 0, size)
    data = _masked_bytes(path, start, logs.WINDOW_BYTES if is_tail else PIECE_CHARS, secrets)
    if is_tail:
        text = "\n".join(logs.shown_lines(data, 200))[-PIECE_CHARS:]
        while _too_long(text):
            text = text[len(text) // 8 :]
        return {"text": text, "end": size, "bytes": size, "is_tail": True}
    while True:
        if start + len(data) < size:  # End on a line, or failing that on a character.
            data = data[: data.rfind(b"\n") + 1] or re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,3}\Z", b"", data)
        text = "\n".join(logs.printable(logs.decode(line)) for line in re.split(rb"\r\n|\r|\n", data))
        if not _too_long(text):
            return {"text": text, "end": start + len(data), "bytes": size}
        data = data[: len(data) * 3 // 4]


def _too_long(text: str) -> bool:
    return len(json.dumps(json.dumps(text, ensure_ascii=False), ensure_ascii=False)) > PIECE_CHARS * 1.1


def _refuse_secrets(run: Run, name: str, path: Path, known: list[str]) -> None:
    """The host names the files that hold the run's secrets. Where it has not looked, this process must know them."""
    named, is_small = run.placement.secret_files, path.stat().st_size <= MAX_SEARCHED_BYTES
    if name in (named or ()) or (is_small and find(path.read_bytes(), as_printed(known))):
        raise UsageError("secret", f"{name} holds a secret, so it is not shown.", "Ask the user about its contents.")
    needed = {*run.secret_env, *run.withheld}
    if (named is None or len(named) >= MAX_ITEMS or not is_small) and needed - at_hand(needed).keys():
        message = f"{name} has not been searched for the run's secrets, so it is not shown."
        raise UsageError("secret", message, "Read it when the run has ended, or ask the user about its contents.")


def _masked_bytes(path: Path, start: int, length: int, secrets: list[str] | None) -> bytes:
    """Read with a margin, or a secret could be had in two halves by choosing the offset."""
    before = min(MARGIN_BYTES, start)
    with path.open("rb") as file:
        file.seek(start - before)
        data = file.read(before + length + MARGIN_BYTES)
    spans = () if secrets is None else find(data, as_printed(secrets))
    return hide(data, spans, keep_length=True)[before : before + length]


def _of_run(workspace: Workspace, run: Run, what: str, name: str | None) -> Path:
    folder = RunStore(workspace).folder(run.id)
    files = dict(walk(folder / "files")) if what == "file" else {}
    fixed = {"log": folder / "log.txt", "note": folder / "note.md", "source": folder / "source" / run.source.script}
    path = fixed.get(what) or files.get(name or "")
    if path is None or not path.is_file():
        more = ' For the rest, call run_status with part="files".' * (len(files) > MAX_NAMED)
        names = ", ".join(list(files)[:MAX_NAMED]) or "none"
        hint = f"Its files: {names}.{more}" if what == "file" else f"It is {run.state}."
        raise UsageError("not_found", f"Run {run.id} has no {what} {name or 'yet'}.", hint)
    return path


def _of_workspace(workspace: Workspace, name: str | None, guard: Guard | None) -> Path:
    if not name:
        raise UsageError("arguments", "read needs `run_id` or `path`.", 'For the last log: {"run_id": "last"}')
    path = guard.inside(name) if guard else workspace.root / name
    if path.is_file():
        return path
    if "/" in name or "." in name:
        raise UsageError("not_found", f"The workspace has no file {name}.", "Paths start at the workspace's root.")
    return (guard.find(name) if guard else catalog.find(workspace, name)).path
