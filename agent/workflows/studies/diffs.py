"""Writes unified diffs for `git apply`, and applies those that models write, whose line numbers are often wrong."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import unified_diff

from agent.core.errors import UsageError

MAX_PATCH_CHARS = 500_000
_FORM = "Write a unified diff: `--- a/PATH`, `+++ b/PATH`, then `@@` hunks. A new file starts with `--- /dev/null`."
_NO_NEWLINE = "\\ No newline at end of file\n"

Changes = dict[str, bytes]  # The new content of files, by their paths.


def _lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))


def diff_of(changes: Changes, before: Mapping[str, bytes | None], prefix: str = "") -> bytes:
    """`before` has None for a new file. `prefix` goes before each path."""
    lines = []
    for name, content in sorted(changes.items()):
        old, a, b = before[name], f"a/{prefix}{name}", f"b/{prefix}{name}"
        if old != content:
            end = "\t" if " " in a else ""  # As git marks where such a name ends.
            lines += [f"diff --git {a} {b}\n", *(["new file mode 100644\n"] if old is None else [])]
            lines += unified_diff(_lines(old or b""), _lines(content), "/dev/null" if old is None else a + end, b + end)
    text = "".join(line if line.endswith("\n") else f"{line}\n{_NO_NEWLINE}" for line in lines)
    return text.encode(errors="surrogateescape")


@dataclass
class _Hunk:
    line: int | None  # Where it claims to start, from 0.
    steps: list[str] = field(default_factory=list)  # Each starts with a space, - or +.
    ends_bare: bool = False  # The new file has no line feed after it.


def apply_patch(patch: str, name_of: Callable[[str], str], read: Callable[[str], bytes | None]) -> Changes:
    """`name_of` turns a path in the patch into a file's name, or raises. `read` gives None for no such file."""
    changes: Changes = {}
    for path, is_new, hunks in _parse(patch):
        name = name_of(path)
        content = changes[name] if name in changes else read(name)
        if content is None and not is_new:
            raise UsageError("patch", f"The patch changes {path}, which is not one of the run's files.", _FORM)
        lines, start = [] if is_new else _lines(content or b""), 0
        for hunk in hunks:
            start = _apply(hunk, lines, start, path)
        changes[name] = "".join(lines).encode(errors="surrogateescape")
    return {name: content for name, content in changes.items() if content != read(name)}


def _parse(patch: str) -> list[tuple[str, bool, list[_Hunk]]]:
    if len(patch) > MAX_PATCH_CHARS:
        raise UsageError("too_large", f"The patch is over {MAX_PATCH_CHARS:,} characters.", "Change less at once.")
    text = patch.encode(errors="replace").decode().replace("\r\n", "\n")
    _, *parts = re.split(r"(?m)^--- (.+)\n\+\+\+ (.+)\n(?=@@)", text)
    files = []
    for old, new, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        old, new = (name.partition("\t")[0].strip() for name in (old, new))
        has_prefixes = new.startswith("b/") and old.startswith(("a/", "/dev/null"))
        if old != "/dev/null" and (old[2:] != new[2:] if has_prefixes else old != new):
            raise UsageError("patch", f"A patch cannot delete or rename {old}.", "Leave that file as it is.")
        hunks = [_hunk(text) for text in re.split(r"(?m)^(?=@@)", body)[1:]]
        files.append((new[2:] if has_prefixes else new, old == "/dev/null", hunks))
    if not files:
        raise UsageError("patch", "The patch is not a unified diff.", _FORM)
    return files


def _hunk(text: str) -> _Hunk:
    head, *lines = re.split(r"(?m)^(?:diff |```)", text)[0].rstrip("\n").split("\n")
    place = re.match(r"@@ -(\d{1,9})(,0\b)?", head)
    hunk = _Hunk(int(place[1]) - (not place[2]) if place else None)
    for line in lines:
        if line.startswith("\\"):
            hunk.ends_bare = bool(hunk.steps) and hunk.steps[-1][0] != "-"
        elif line[:1] in ("", " ", "-", "+"):
            hunk.steps.append(line or " ")
        else:
            raise UsageError("patch", f"This line of a hunk starts with no space, - or +: {line[:80]}", _FORM)
    return hunk


def _apply(hunk: _Hunk, lines: list[str], start: int, path: str) -> int:
    """Change `lines` where the hunk's text is, and return where it then ends. The file keeps its line endings."""
    old, bare = [step[1:].rstrip() for step in hunk.steps if step[0] != "+"], [line.rstrip() for line in lines]
    places = [at for at in range(len(lines) - len(old) + 1) if bare[at : at + len(old)] == old]
    places = [at for at in places if at >= start] or places
    claimed = hunk.line
    if not places or (places[1:] and claimed is None):
        message = f"A hunk matches {path} in {len(places)} places. It starts: {''.join(old[:1])[:80]}"
        raise UsageError("patch", message, "Copy its unchanged and removed lines exactly from the file as it is now.")
    at = min(places, key=lambda place: abs(place - (claimed or 0)))
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    earlier, new = iter(lines[at : at + len(old)]), []
    for step in hunk.steps:
        line = step[1:] + newline if step[0] == "+" else next(earlier)
        new += [] if step[0] == "-" else [line]
    lines[at : at + len(old)] = new
    lines[:-1] = [line if line.endswith("\n") else line + newline for line in lines[:-1]]
    if hunk.ends_bare and at + len(new) == len(lines):
        lines[-1] = lines[-1].removesuffix(newline)
    return at + len(new)
