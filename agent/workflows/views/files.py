"""A run's log and the notebook's files, as they may be shown: inside the workspace, and without secrets."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.placeholders import at_hand
from agent.core.replies import MAX_ITEMS
from agent.core.run import Run
from agent.core.secrets import MAX_SEARCHED_BYTES, known_secrets, masked, printed_forms
from agent.core.store import RunStore
from agent.core.text import UTF16_BOMS, decode, printable, with_the_end
from agent.core.workspace import Workspace
from agent.runs.policy import ModelPolicy

MAX_TEXT_BYTES, LOG_BYTES, LINE_CHARS = 2**20, 2**17, 4000
IMAGES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp", ".svg": "svg+xml"}
_PROSE_AND_CODE = (".py", ".cu", ".cuh", ".c", ".cpp", ".h", ".md", ".ipynb", ".diff", ".patch", ".html", ".svg")
_MARGIN_BYTES = 2**14  # More than any secret with its name.


@dataclass(frozen=True)
class File:
    path: str
    bytes: int
    text: str | None = None
    image: str | None = None  # A data URL, in which an SVG can run no script and reach nothing.
    truncated: bool = False


@dataclass(frozen=True)
class Log:
    lines: list[str]
    open_line: str  # Not ended yet, like a progress bar. The next piece has it again.
    start: int
    end: int  # Where to go on from.
    ended: bool


def inside(workspace: Workspace, path: str | Path) -> Path:
    """Return a file's real path, unless it is outside the workspace or may hold secrets. The rule is a model's."""
    try:
        return ModelPolicy(workspace).inside(path)
    except UsageError as error:
        raise UsageError(error.kind, error.message, "Open it in your own editor.") from error


def secrets_of(workspace: Workspace, run: Run | None) -> list[str]:
    own = at_hand([*run.secret_env, *run.withheld]).values() if run else ()
    return known_secrets(workspace) + printed_forms(own)


def safe_text(data: bytes, name: str, secrets: list[str]) -> str | None:
    """Return None for a binary file. Settings and shell scripts are masked by name too, which would garble code."""
    if b"\0" in data[:8192] and not data.startswith(UTF16_BOMS):
        return None
    text = printable(re.sub(r"\r\n?", "\n", decode(data)))
    return str(masked(text, secrets, typed=not name.lower().endswith(_PROSE_AND_CODE)))


def read_file(workspace: Workspace, wanted: str) -> File:
    """Return a file of the notebook, or an image that a note may show."""
    path = inside(workspace, wanted)
    kind, size = IMAGES.get(path.suffix.lower()), path.stat().st_size if path.is_file() else None
    if size is None or not (kind or path.is_relative_to(workspace.notebook.resolve())):
        raise UsageError("not_found", f"The notebook has no file {wanted}.", "It may have been moved or deleted.")
    secrets = secrets_of(workspace, _owner(workspace, path))
    with path.open("rb") as file:
        data = file.read(MAX_SEARCHED_BYTES if kind else MAX_TEXT_BYTES)
    is_cut = len(data) < size
    if kind and not is_cut:
        data = (safe_text(data, path.name, secrets) or "").encode() if kind == "svg+xml" else data
        return File(wanted, size, image=f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    if is_cut:  # At the end of a line, so that neither a character nor a secret is halved.
        data = data[: data.rfind(b"\n") + 1] or data[:-_MARGIN_BYTES]
    return File(wanted, size, text=None if kind else safe_text(data, path.name, secrets), truncated=is_cut)


def _owner(workspace: Workspace, path: Path) -> Run | None:
    """Return the run that wrote a file. Refuse a file that holds one of its secrets, or might."""
    root = workspace.runs.resolve()
    run_id, area, *rest = (*path.relative_to(root).parts, "") if path.is_relative_to(root) else ("", "")
    if area not in ("files", "live"):
        return None
    run, name = RunStore(workspace).load(run_id), "/".join(rest[:-1])
    named, needed = run.placement.secret_files, {*run.secret_env, *run.withheld}
    is_searched = named is not None and len(named) < MAX_ITEMS and path.stat().st_size <= MAX_SEARCHED_BYTES
    if name in (named or ()) or (not is_searched and needed - at_hand(needed).keys()):
        raise UsageError("secret", f"{name} may hold a secret, so it is not shown.", "Open it in your own editor.")
    return run


def read_log(store: RunStore, run_id: str, after: int | None, before: int | None) -> Log:
    """Return what follows byte `after`, or what precedes byte `before`; by default, the end. At most 128 KiB come."""
    run = store.find(run_id)
    path = inside(store.workspace, with_the_end(store.folder(run.id) / "log.txt"))
    size = path.stat().st_size if path.is_file() else 0
    end = size if before is None else min(max(before, 0), size)
    start = max(end - LOG_BYTES, after if after and after <= end else 0, 0)
    if start == end:
        return Log([], "", start, end, run.ended)
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(end - start)
    if start and start != after:  # It begins inside a line, and perhaps inside a secret.
        skipped = (found.end() if (found := re.search(rb"[\r\n]", data[:-1])) else 0) or _MARGIN_BYTES
        start, data = start + skipped, data[skipped:]
    whole, newline, rest = data.rpartition(b"\n")
    rest = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
    shown = _shown([*(whole.split(b"\n") if newline else ()), rest], secrets_of(store.workspace, run))
    return Log(shown[:-1], shown[-1], start, end - len(rest), run.ended)


def _shown(lines: Sequence[bytes], secrets: list[str]) -> list[str]:
    """Return lines as a terminal would finally show them."""
    text = "\n".join(printable(decode(line.rstrip(b"\r").rpartition(b"\r")[2])) for line in lines)
    return [line[:LINE_CHARS] + " …" * (len(line) > LINE_CHARS) for line in masked(text, secrets).split("\n")]
