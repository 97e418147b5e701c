"""What `audit` writes: the marks of stale findings, and with --fix the blocks that were wrong."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from agent.core.files import locked, write_atomically
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.blocks import read_block, write_block
from agent.notes.index import index_path, load_index, save_index
from agent.notes.notebook import Notebook
from agent.runs.outcome import read_findings
from agent.workflows.audit.inspection import Inspection
from agent.workflows.audit.links import without_dead_links
from agent.workflows.studies.compare.record import RECORD
from agent.workflows.studies.compare.summary import concluded
from agent.workflows.studies.sweep import note as sweep_note


@dataclass
class Fixes:
    files: list[str]
    backup: str | None = None  # The file that holds the replaced text.


def mark_stale(found: Inspection, stale: dict[str, list[str]]) -> None:
    """Update the stale marks. Skip files that have a problem, since rewriting would hide it from the next audit."""
    workspace, store = found.workspace, RunStore(found.workspace)
    changed = {run_id: files for run_id, files in stale.items() if files != found.runs[run_id].stale}
    faulty = {workspace.root / problem.file for problem in found.problems}
    if not changed or found.edited or index_path(store) in faulty:
        return
    notebook = Notebook(workspace)
    with locked(workspace.notebook):
        index = load_index(store)
        runs = [store.update(run_id, partial(_set_stale, files)) for run_id, files in changed.items()]
        histories = {
            index.name_of(run, workspace.root): index.add(run, workspace.root) for run in runs if run.belongs_in_memory
        }
        save_index(store, index)
        blocks = [*map(notebook.run_block, runs), *(notebook.note_block(*pair) for pair in histories.items())]
        notebook.write(block for block in blocks + notebook.memory_blocks(index) if block.path not in faulty)
    sweep_note.renew(store, runs, unless=lambda sweep: workspace.root / str(sweep.note) in faulty)
    for stored, due in concluded(found.store):
        note, record = due.block(workspace).path, workspace.comparisons / due.id / RECORD
        if stored.agrees_with(due) or faulty & {note, record}:
            continue
        if note.exists():
            notebook.write([due.block(workspace)])
        due.save(workspace)


def _set_stale(files: list[str], run: Run) -> None:
    run.stale = files


def apply_fixes(found: Inspection) -> Fixes:
    """Restore edited findings, and write every wrong file again from the runs."""
    workspace, store = found.workspace, RunStore(found.workspace)
    restored = [f"{run.dir}/run.json" for run in found.edited if _restore(run, store)]
    if len(restored) < len(found.edited):  # Edited figures must not be copied into the notes.
        return Fixes(restored)
    found = Inspection(found.store).with_blocks() if restored else found
    wrong = found.fixable | set(found.outdated)
    if not wrong:
        return Fixes(restored)
    old = {path: block[0] for path in sorted(wrong) if (block := read_block(path, str(path)))}
    backup = _back_up(old, workspace) if old else None
    notebook = Notebook(workspace, store=found.store)
    # There can be thousands of run pages, so write them without the lock that finishing runs need.
    run_pages = {path for path in wrong if path.is_relative_to(workspace.runs)}
    notebook.write((block for block in found.blocks(notebook) if block.path in run_pages), without_dead_links)
    with locked(workspace.notebook):
        now, others = Inspection(found.store), wrong - run_pages  # Runs may have finished meanwhile.
        if index_path(store) in wrong:
            save_index(store, now.index)
        for path in wrong.intersection(now.comparisons):
            now.comparisons[path].save(workspace)
        notebook.write((block for block in now.blocks(notebook) if block.path in others), without_dead_links)
        for path in wrong.intersection(found.links_only):
            write_block(path, without_dead_links(old[path], path))
    return Fixes(restored + sorted(map(workspace.relative, wrong)), backup)


def _back_up(blocks: dict[Path, str], workspace: Workspace) -> str:
    """Save blocks before they are replaced. They may hold the user's words, or the last trace of a deleted run."""
    path = workspace.notebook / "replaced" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.txt"
    write_atomically(path, "".join(f"==> {workspace.relative(at)} <==\n{text}\n\n" for at, text in blocks.items()))
    return workspace.relative(path)


def _restore(run: Run, store: RunStore) -> bool:
    """Read a run's findings again from its output, and store them if they match its seal."""
    findings, _, _ = read_findings(run, store.folder(run.id))
    if run.model_copy(update={"findings": findings}).findings_digest != run.seal:
        return False
    store.update(run.id, lambda stored: setattr(stored, "findings", findings))
    return True
