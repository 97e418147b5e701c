"""The notes as someone reads them: which there are, a note's text, and adding one's own words to it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import locked, write_atomically
from agent.core.secrets import known_secrets, masked
from agent.core.text import UTF16_BOMS, decode, printable
from agent.core.workspace import Workspace
from agent.notes.blocks import BEGIN, END, as_written
from agent.notes.notebook import OWN_SECTION

MAX_NOTE_BYTES, MAX_WORDS_CHARS, MAX_NOTES = 2 * 2**20, 20_000, 5000
_NOT_NOTES = {"runs", "templates", "chats", "replaced"}  # A run's page is reached from the run.
_BLOCK = re.compile(f"{BEGIN.decode()}.*?{END.decode()}", re.DOTALL)
_COMMENT = re.compile(r"^<!--[^\n]*-->[ \t]*\n?", re.MULTILINE)


@dataclass(frozen=True)
class Note:
    path: str
    text: str  # Markdown.
    # For a run's page: its experiment's note, and the user's words there.
    shared_path: str | None = None
    own_words: str = ""


def list_notes(workspace: Workspace) -> list[dict[str, object]]:
    """Return MEMORY.md and every note under notebook/, the last changed first."""
    paths = []
    for parent, folders, files in os.walk(workspace.notebook):
        is_top = parent == str(workspace.notebook)
        # What lies below a study's note are its plots, and copies of the user's code.
        is_study = not is_top and ("note.md" in files or "frozen" in folders)
        folders[:] = [name for name in folders if not (is_study or name[0] == "." or (is_top and name in _NOT_NOTES))]
        paths += [Path(parent, name) for name in files if name.endswith(".md")]
    paths = [path for path in paths if path.is_file() and not path.is_symlink() and str(path).isprintable()]
    paths.sort(key=lambda path: -path.stat().st_mtime)
    return [
        {"path": workspace.relative(path), "title": _title(path), "modified_at": path.stat().st_mtime}
        for path in [*([workspace.memory] if workspace.memory.is_file() else []), *paths[:MAX_NOTES]]
    ]


def _title(path: Path) -> str:
    with path.open("rb") as file:
        lines = file.read(4096).rpartition(b"\n")[0]
    found = None if path.name == "MEMORY.md" else re.search(r"^# +(.+)", decode(lines), re.MULTILINE)
    return re.sub(r"\\(?=\W|_)|`", "", found[1]).strip() if found else path.name


def _text(workspace: Workspace, path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_NOTE_BYTES)
    data = data.rpartition(b"\n")[0] + b"\n\n..." if len(data) == MAX_NOTE_BYTES else data
    # The user's own lines may be in another encoding than the generated ones.
    text = decode(data) if data.startswith(UTF16_BOMS) else "\n".join(map(decode, data.split(b"\n")))
    return str(masked(printable(text), known_secrets(workspace)))


def read_note(workspace: Workspace, path: Path, shared: Path | None = None) -> Note:
    """The caller has checked both paths."""
    root, own = workspace.root.resolve(), ""
    if shared:
        own = _BLOCK.sub("", _text(workspace, shared))
        for heading in OWN_SECTION.values():
            own = own.replace(heading.strip(), "")
    text, own = (_COMMENT.sub("", part).strip() for part in (_text(workspace, path), own))
    shared_path = shared.relative_to(root).as_posix() if shared else None
    return Note(path.relative_to(root).as_posix(), text, shared_path, own)


def add_words(workspace: Workspace, path: Path, words: str) -> None:
    """Append a paragraph after the generated block, where it stays through every rewrite. No other byte changes."""
    words = printable(words).strip()
    if not 0 < len(words) <= MAX_WORDS_CHARS:
        raise UsageError("usage", f"Write from 1 to {MAX_WORDS_CHARS:,} characters.", "For more, edit the file.")
    if masked(words, known_secrets(workspace)) != words:
        raise UsageError("secret", "The text holds a secret, so it was not saved.", "Take the secret out.")
    with locked(workspace.notebook):
        existing = path.read_bytes()
        if existing.startswith(UTF16_BOMS):
            raise UsageError("encoding", f"{path} is saved as UTF-16, so it was left as it is.", "Save it as UTF-8.")
        newline = b"\r\n" if existing.partition(b"\n")[0].endswith(b"\r") else b"\n"
        gap = b"" if existing.endswith(2 * newline) else newline if existing.endswith(b"\n") else 2 * newline
        write_atomically(path, existing + gap + as_written(words).encode().replace(b"\n", newline) + newline)
