"""Finds the note that someone means: a run's, a study's, or one by its path."""

from pathlib import Path

from agent.core.errors import UsageError
from agent.core.store import RunStore
from agent.notes.pages import Note, add_words, read_note
from agent.workflows.views.files import inside


def _file(store: RunStore, name: str | Path) -> Path:
    workspace, path = store.workspace, inside(store.workspace, name)
    is_ours = path == workspace.memory.resolve() or path.is_relative_to(workspace.notebook.resolve())
    if not (is_ours and path.suffix == ".md" and path.is_file()):
        raise UsageError("not_found", f"There is no note {name}.", "`gpu-experiment search` finds notes.")
    return path


def find_note(store: RunStore, wanted: str) -> Note:
    """A run's note is its own page, since its experiment's note may show another run."""
    workspace = store.workspace
    if wanted.endswith(".md"):
        return read_note(workspace, _file(store, wanted))
    try:
        run = store.find(wanted)
    except UsageError as error:
        from agent.workflows.views.studies import note_of

        if error.kind == "unknown_run" and (path := note_of(workspace, wanted)):
            return read_note(workspace, _file(store, path))
        raise
    if run.note is None:
        if run.ended and run.started_at is None:
            raise UsageError("not_started", f"Run {run.id} never started, so it has no note.", "Run it again.")
        hint = f"For its note: gpu-experiment wait {run.id}"
        raise UsageError("not_ended", f"Run {run.id} was {run.state} when last seen, and has no note yet.", hint)
    page, shared = _file(store, store.folder(run.id) / "note.md"), workspace.root / run.note
    return read_note(workspace, page, _file(store, shared) if not run.part_of and shared.is_file() else None)


def add_to_note(store: RunStore, wanted: str, words: str) -> Note:
    """Words about a run go in its experiment's note, where `search` and the next reader find them."""
    note = find_note(store, wanted)
    add_words(store.workspace, _file(store, note.shared_path or note.path), words)
    return find_note(store, wanted)
