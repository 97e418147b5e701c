"""The generated block inside a file that is otherwise the user's. Their bytes are never decoded or changed."""

import codecs
import re
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically

BEGIN, END = b"<!-- gpu-experiment:begin -->", b"<!-- gpu-experiment:end -->"
# Loose on purpose: a marker that lost a character must be reported, not taken for the user's text.
_MARKER = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*(?:<[ !-]*gpu-experiment:\w|[ !-]*gpu-experiment:\w+ *-->)[^\r\n]*", re.MULTILINE
)
# What means something else unless it comes first: a BOM, front matter, and a title.
_HEAD = re.compile(
    rb"(?:\xef\xbb\xbf)?"
    rb"(?:(?:---|\+\+\+)[ \t\r]*\n(?:.*\n)*?(?:---|\.\.\.|\+\+\+)[ \t\r]*(?:\n|\Z))?"
    rb"(?:(?:[ \t\r]*\n)*(?:#[ \t].*|\S.*\n=+[ \t\r]*)(?:\n|\Z))?"
    rb"(?:[ \t\r]*\n)*"
)
# Agents load the first 200 lines or 25 KB of MEMORY.md. Its head may take one half, and its block takes the other.
LOADED_LINES, LOADED_BYTES = 200, 25_000


def _span(existing: bytes, where: str) -> tuple[int, int] | None:
    """Where the block is, with its markers."""
    if existing[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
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
    """A script's output may quote our markers. A look-alike hyphen keeps them text."""
    text = body.strip("\n").encode(errors="replace")
    return _MARKER.sub(lambda match: match[0].replace(b"gpu-", "gpu‑".encode(), 1), text).decode()


def merge(existing: bytes, body: str, where: str, at_start: bool = False) -> bytes:
    """`existing` with its block replaced by `body`, or with one added at its end. `at_start` puts or moves it there."""
    span = _span(existing, where)
    newline = b"\r\n" if existing.partition(b"\n")[0].endswith(b"\r") else b"\n"
    block = newline.join([BEGIN, *as_written(body).encode().split(b"\n"), END])
    if span:
        before, after = existing[: span[0]], existing[span[1] :]
        if not at_start or _head(before) == before:
            return before + block + after
        existing = before.rstrip(b" \t") + re.sub(rb"\A[ \t]*\r?\n", b"", after)
    before = _head(existing) if at_start else existing
    after, is_first = existing[len(before) :], not before.removeprefix(codecs.BOM_UTF8)
    gap = b"" if is_first else newline * ((1 if at_start else 2) - before.endswith(b"\n"))
    return before + gap + block + newline * (1 + bool(after)) + after


def _head(text: bytes) -> bytes:
    found = _HEAD.match(text)
    head = found[0] if found else b""
    fits = head.count(b"\n") < LOADED_LINES // 2 and len(head) < LOADED_BYTES // 2
    return head if fits else codecs.BOM_UTF8 * text.startswith(codecs.BOM_UTF8)


def extract(existing: bytes, where: str) -> tuple[str, int] | None:
    """The block's body, and the number of its first line."""
    if (span := _span(existing, where)) is None:
        return None
    lines = existing[span[0] : span[1]].replace(b"\r\n", b"\n").split(b"\n")[1:-1]
    return b"\n".join(lines).decode(errors="replace"), existing.count(b"\n", 0, span[0]) + 2


def read_block(path: Path, where: str) -> tuple[str, int] | None:
    return extract(path.read_bytes(), where) if path.is_file() else None


def write_block(path: Path, body: str, after_new: str = "", at_start: bool = False) -> None:
    """`after_new` follows the block in a file that did not exist, and is the user's from then on."""
    existing = path.read_bytes() if path.exists() else None
    merged = merge(existing or b"", body, str(path), at_start) + (after_new.encode() if existing is None else b"")
    if merged != existing:
        write_atomically(path, merged)
