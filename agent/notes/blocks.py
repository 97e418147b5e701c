"""The generated block inside a file that is otherwise the user's. The user's bytes are never decoded or changed."""

import codecs
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.text import UTF16_BOMS
from agent.core.workspace import Workspace, asset

BEGIN, END = b"<!-- gpu-experiment:begin -->", b"<!-- gpu-experiment:end -->"
# Loose on purpose: a marker that lost a character must be reported, not taken for the user's text.
_MARKER = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*(?:<[ !-]*gpu-experiment:\w|[ !-]*gpu-experiment:\w+ *-->)[^\r\n]*", re.MULTILINE
)
# What must stay at the start of a file: a BOM, front matter, and a title.
_HEAD = re.compile(
    rb"(?:\xef\xbb\xbf)?"
    rb"(?:(?:---|\+\+\+)[ \t\r]*\n(?:.*\n)*?(?:---|\.\.\.|\+\+\+)[ \t\r]*(?:\n|\Z))?"
    rb"(?:(?:[ \t\r]*\n)*(?:#[ \t].*|\S.*\n=+[ \t\r]*)(?:\n|\Z))?"
    rb"(?:[ \t\r]*\n)*"
)
# Agents load the first 200 lines or 25 KB of MEMORY.md. Its head may take one half, and its block takes the other.
LOADED_LINES, LOADED_BYTES = 200, 25_000
STAMP = re.compile(r"^<!-- templates [a-z]+ -->", re.MULTILINE)

Render = Callable[..., str]


@dataclass(frozen=True)
class Block:
    """A generated block that is not yet rendered. `audit` checks the same blocks that are written."""

    path: Path
    text: Callable[[Render], str]
    after_new: str = ""
    plots: Mapping[Path, Path] = field(default_factory=dict)  # Each copy beside the note, and its original.
    at_start: bool = False
    # For a block with a size limit: each way to shorten it. Longer or shorter templates choose another.
    other_fits: Sequence[Callable[[Render], str]] = ()


def stamp_of(workspace: Workspace) -> str:
    """Return a block's last line: a hash of the templates, by which `audit` tells a new template from an edit."""
    folders = (asset("notebook/templates"), workspace.notebook / "templates")
    in_use = {path.name: path for folder in folders for path in folder.glob("*.j2") if path.is_file()}
    texts = (in_use[name].read_bytes().replace(b"\r\n", b"\n") for name in sorted(in_use))
    # Letters only, so that nobody takes it for a figure.
    letters = (ascii_lowercase[byte % 26] for byte in hashlib.sha256(b"\0".join(texts)).digest()[:6])
    return f"<!-- templates {''.join(letters)} -->"


def _span(existing: bytes, where: str) -> tuple[int, int] | None:
    """Return where the block starts and ends, with its markers."""
    if existing.startswith(UTF16_BOMS):
        raise UsageError("encoding", f"{where} is saved as UTF-16, so it was left as it is.", "Save it as UTF-8.")
    markers = list(_MARKER.finditer(existing))
    if not markers:
        return None
    if [match[0].removeprefix(codecs.BOM_UTF8).strip() for match in markers] != [BEGIN, END]:
        lines = ", ".join(str(existing.count(b"\n", 0, match.start()) + 1) for match in markers[:6])
        raise UsageError(
            "damaged_marker",
            f"{where} has a damaged marker (see line {lines}), so it was left as it is.",
            f"It needs one line {BEGIN.decode()} and, below it, one line {END.decode()}; or neither.",
        )
    return existing.index(BEGIN, markers[0].start()), existing.index(END, markers[1].start()) + len(END)


def as_written(body: str) -> str:
    """Return `body` as it is stored. A marker that a script printed gets a look-alike hyphen, so it stays text."""
    text = body.strip("\n").encode(errors="replace")
    return _MARKER.sub(lambda match: match[0].replace(b"gpu-", "gpu‑".encode(), 1), text).decode()


def merge(existing: bytes, body: str, where: str, at_start: bool = False) -> bytes:
    """Replace the block in `existing` with `body`, or append one. `at_start` puts or moves the block to the top."""
    span = _span(existing, where)
    newline = b"\r\n" if existing.partition(b"\n")[0].endswith(b"\r") else b"\n"
    block = newline.join([BEGIN, *as_written(body).encode().split(b"\n"), END])
    if span:
        before, after = existing[: span[0]], existing[span[1] :]
        if not at_start or _head(before) == before:
            return before + block + after
        existing = before.rstrip(b" \t") + re.sub(rb"\A[ \t]*\r?\n", b"", after)
    before = _head(existing) if at_start else existing
    after = existing[len(before) :]
    if before.removeprefix(codecs.BOM_UTF8):
        before += b"" if before.endswith(b"\n") else newline
        before += b"" if at_start else newline
    return before + block + newline + (newline + after if after else b"")


def _head(text: bytes) -> bytes:
    found = _HEAD.match(text)
    head = found[0] if found else b""
    if head.count(b"\n") < LOADED_LINES // 2 and len(head) < LOADED_BYTES // 2:
        return head
    return codecs.BOM_UTF8 if text.startswith(codecs.BOM_UTF8) else b""


def extract(existing: bytes, where: str) -> tuple[str, int] | None:
    """Return the block's body, and the number of its first line."""
    if (span := _span(existing, where)) is None:
        return None
    lines = existing[span[0] : span[1]].replace(b"\r\n", b"\n").split(b"\n")[1:-1]
    return b"\n".join(lines).decode(errors="replace"), existing.count(b"\n", 0, span[0]) + 2


def read_block(path: Path, where: str) -> tuple[str, int] | None:
    return extract(path.read_bytes(), where) if path.is_file() else None


def write_block(path: Path, body: str, after_new: str = "", at_start: bool = False) -> None:
    """Write a file's block. In a new file, `after_new` follows the block, and is the user's from then on."""
    existing = path.read_bytes() if path.exists() else None
    merged = merge(existing or b"", body, str(path), at_start) + (after_new.encode() if existing is None else b"")
    if merged != existing:
        write_atomically(path, merged)
