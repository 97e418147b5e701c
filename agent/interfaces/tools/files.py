"""The files that tools touch: pieces of a log, note or file to read, and the source that a model writes."""

import json
import os
import re
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core import catalog
from agent.core import text as logs
from agent.core.errors import UsageError
from agent.core.files import list_files, write_atomically
from agent.core.placeholders import at_hand
from agent.core.replies import MAX_ITEMS
from agent.core.run import Run
from agent.core.secrets import MAX_SEARCHED_BYTES, as_printed, find, hide, known_secrets
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.interfaces.tools.replies import ToolReply, of_text
from agent.runs.policy import ModelPolicy, Policy
from agent.runs.upload.withheld import Excludes, top_of

PIECE_CHARS = 3000  # As JSON. MCP sends a reply twice, as text and as structure, and both together should stay short.
MAX_NAMED, MAX_LISTED = 20, 1000
MARGIN_BYTES = 2**14  # More than any secret with its name.


def find_file(policy: Policy, run: Run | None, what: str, name: str | None) -> Path:
    return policy.inside(_of_run(policy.workspace, run, what, name)) if run else _of_workspace(policy, name)


def read_piece(policy: Policy, run: Run | None, what: str | None, name: str | None, offset: int | None) -> ToolReply:
    """Return the text from byte `offset` on, or without one the end of a log."""
    what = what or ("file" if name else "log")
    path = find_file(policy, run, what, name)
    if run and what == "log" and offset is None:
        return _end_of_log(policy, logs.with_the_end(path))
    if run and what == "file" and policy.is_model:
        _refuse_secrets(policy.workspace, run, str(name), path)
    size = path.stat().st_size
    start, length = min(offset or 0, size), PIECE_CHARS
    while True:
        data = read_lines(policy, path, start, length)
        text = "\n".join(logs.printable(logs.decode(line)) for line in re.split(rb"\r\n|\r|\n", data))
        if not _too_long(text):
            break
        length = len(data) * 3 // 4
    end = start + len(data)
    step = f"Call read with offset={end} for what follows." if end < size else "This is its end."
    return of_text(step, text, end, size)


def read_lines(policy: Policy, path: Path, start: int, length: int) -> bytes:
    """Read up to `length` bytes, masked for a model, and ending on a line or else on a character."""
    before = min(MARGIN_BYTES, start)  # Without margins, a secret could be read in two halves.
    with path.open("rb") as file:
        file.seek(start - before)
        data = file.read(before + length + MARGIN_BYTES)
    if policy.is_model:
        data = hide(data, find(data, as_printed(known_secrets(policy.workspace))), keep_length=True)
    piece = data[before : before + length]
    if len(data) <= before + length:
        return piece
    return piece[: piece.rfind(b"\n") + 1] or re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,3}\Z", b"", piece)


def _end_of_log(policy: Policy, path: Path) -> ToolReply:
    size = path.stat().st_size
    data = read_lines(policy, path, max(size - logs.WINDOW_BYTES, 0), logs.WINDOW_BYTES)
    text = "\n".join(logs.shown_lines(data, 200))[-PIECE_CHARS:]
    while _too_long(text):
        text = text[len(text) // 8 :]
    return of_text("This is its end. Call read with offset=0 for its start.", text, size, size)


def _too_long(text: str) -> bool:
    return len(json.dumps(json.dumps(text, ensure_ascii=False), ensure_ascii=False)) > PIECE_CHARS * 1.1


def _refuse_secrets(workspace: Workspace, run: Run, name: str, path: Path) -> None:
    """Refuse a file that holds a secret, or that neither the host nor this process could search for the run's."""
    named, is_small = run.placement.secret_files, path.stat().st_size <= MAX_SEARCHED_BYTES
    if name in (named or ()) or (is_small and find(path.read_bytes(), as_printed(known_secrets(workspace)))):
        raise UsageError("secret", f"{name} holds a secret, so it is not shown.", "Ask the user about its contents.")
    needed = {*run.secret_env, *run.withheld}
    if (named is None or len(named) >= MAX_ITEMS or not is_small) and needed - at_hand(needed).keys():
        message = f"{name} has not been searched for the run's secrets, so it is not shown."
        raise UsageError("secret", message, "Read it when the run has ended, or ask the user about its contents.")


def _of_run(workspace: Workspace, run: Run, what: str, name: str | None) -> Path:
    folder = RunStore(workspace).folder(run.id)
    files = dict(list_files(folder / "files")) if what == "file" else {}
    fixed = {"log": folder / "log.txt", "note": folder / "note.md", "source": folder / "source" / run.source.script}
    path = fixed.get(what) or files.get(name or "")
    if path is None or not path.is_file():
        more = ' For the rest, call run_status with part="files".' if len(files) > MAX_NAMED else ""
        names = ", ".join(list(files)[:MAX_NAMED]) or "none"
        hint = f"Its files: {names}.{more}" if what == "file" else f"Its state is {run.state}."
        raise UsageError("not_found", f"Run {run.id} has no {what} {name or 'yet'}.", hint)
    return path


def _of_workspace(policy: Policy, name: str | None) -> Path:
    if not name:
        raise UsageError("arguments", "read needs `run_id` or `path`.", 'For the last log: {"run_id": "last"}')
    if (path := policy.inside(name)).is_file():
        return path
    if "/" in name or "." in name:
        raise UsageError("not_found", f"The workspace has no file {name}.", "Paths start at the workspace's root.")
    return policy.find(name).path


def readable_files(workspace: Workspace, folder: str) -> list[dict[str, Any]]:
    """List a folder for anyone as for a model. Below it, what git ignores and the notebook are only named."""
    policy, root = ModelPolicy(workspace), workspace.root.resolve()
    if not (top := policy.inside(folder)).is_dir():
        raise UsageError("not_found", f"The workspace has no folder {folder}.", "Paths start at the workspace's root.")
    found, pending, excludes = list[dict[str, Any]](), deque([top]), Excludes(top_of(root, workspace), opened=top)
    while pending:
        if len(found) >= MAX_LISTED:
            return found + [{"path": f"{path.relative_to(root).as_posix()}/"} for path in pending]
        for path in sorted(islice(pending.popleft().iterdir(), MAX_LISTED * 10)):
            with suppress(UsageError, OSError):
                name, is_folder = path.relative_to(root).as_posix(), policy.inside(path).is_dir()
                is_apart = path.is_symlink() or name == "notebook" or (path / "pyvenv.cfg").exists()
                if not is_folder:
                    found.append({"path": name, "bytes": path.stat().st_size})
                elif is_apart or excludes.rule(path, True) or not os.access(path, os.R_OK | os.X_OK):
                    found.append({"path": f"{name}/"})
                else:
                    pending.append(path)
    return found


def save_draft(workspace: Workspace, name: str, source: str) -> str:
    """Store `source` as an experiment, and return its name. Only an earlier draft is ever replaced."""
    name = name.removeprefix(f"{workspace.relative(workspace.drafts)}/").removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name):
        raise UsageError("draft", "With `source`, `experiment` must be a plain name.", "Use one like softmax_speed.")
    path = workspace.drafts / f"{name}.py"
    taken = [found for found in catalog.by_name(workspace).get(name, []) if found != path]
    # The name also keys notes and MEMORY.md, so a draft must not take that of a script beside them.
    taken += [found for found in [workspace.root / path.name] if found.exists()]
    adopted = path.exists() and catalog.MODEL_MARK.encode() not in path.read_bytes()
    if taken or adopted or path.resolve() != path:
        raise UsageError("draft", f"The name {name} belongs to the user or the catalog.", "Choose another name.")
    # At the end, so that a traceback's line numbers are those of the source as it was given.
    write_atomically(path, f"{source.replace(catalog.MODEL_MARK, '').rstrip()}\n\n{catalog.MODEL_MARK}\n")
    return name
