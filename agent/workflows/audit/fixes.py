"""What `audit` writes: the marks of stale findings, and with --fix the blocks that were wrong."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from agent.core.files import locked, write_atomically
from agent.core.run import Run
from agent.core.settings import settings_of_run
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes import Notebook
from agent.notes.blocks import read_block, write_block
from agent.notes.index import index_path, load_index, save_index
from agent.notes.sheets import Sheet
from agent.results.findings import Reported
from agent.results.records import read_records
from agent.workflows.audit.inspection import FIX, Inspection
from agent.workflows.audit.links import without_dead_links
from agent.workflows.studies.compare.record import RECORD
from agent.workflows.studies.compare.summary import concluded
from agent.workflows.studies.sweep import note as sweep_note


def mark_stale(found: Inspection, stale: dict[str, list[str]]) -> None:
    """A block with a problem is left as it is: writing it would hide the problem from the next audit."""
    workspace, store = found.workspace, found.store
    changed = {run_id: files for run_id, files in stale.items() if files != found.runs[run_id].stale}
    troubled = {workspace.root / problem.file for problem in found.problems}
    if not changed or found.edited or index_path(store) in troubled:
        return
    notebook = Notebook(workspace)
    with locked(workspace.notebook):
        index = load_index(store)
        runs = [store.update(run_id, partial(_set_stale, files)) for run_id, files in changed.items()]
        histories = {
            index.name_of(run, workspace.root): index.add(run, workspace.root) for run in runs if run.belongs_in_memory
        }
        save_index(store, index)
        sheets = [*map(notebook.own_sheet, runs), *(notebook.note_sheet(*pair) for pair in histories.items())]
        notebook.write(sheet for sheet in sheets + notebook.memory_sheets(index) if sheet.path not in troubled)
    sweep_note.renew(store, runs, unless=lambda sweep: workspace.root / str(sweep.note) in troubled)
    for stored, due in concluded(store):
        note, record = due.sheet(workspace).path, workspace.comparisons / due.id / RECORD
        if stored.agrees_with(due) or troubled & {note, record}:
            continue
        if note.exists():
            notebook.write([due.sheet(workspace)])
        due.save(workspace)


def _set_stale(files: list[str], run: Run) -> None:
    run.stale = files


def mend(found: Inspection) -> dict[str, Any]:
    """Write again whatever is wrong. Returns the files that were `fixed`, and where the `replaced` text is."""
    workspace, store = found.workspace, found.store
    restored = [f"{run.dir}/run.json" for run in found.edited if _restore(run, store)]
    if len(restored) < len(found.edited):  # Its edited figures must not be copied into the notes.
        return {"fixed": restored}
    found = Inspection(workspace).of_blocks() if restored else found
    wrong = {workspace.root / problem.file for problem in found.problems if problem.hint == FIX} | set(found.outdated)
    if not wrong:
        return {"fixed": restored}
    old = {path: block[0] for path in sorted(wrong) if (block := read_block(path, str(path)))}
    kept, notebook = _keep(old, workspace) if old else None, Notebook(workspace)

    def write(sheets: Iterable[Sheet], paths: set[Path]) -> None:
        for sheet in (sheet for sheet in sheets if sheet.path in paths):
            body = sheet.text(notebook.render)
            sheet.copy_plots()
            sheet.write(without_dead_links(body, sheet.path), notebook.stamp)

    # There can be thousands of these, and runs that finish must not wait for them.
    own_pages = {path for path in wrong if path.is_relative_to(workspace.runs)}
    write(found.sheets(notebook), own_pages)
    with locked(workspace.notebook):
        now = Inspection(workspace)  # Runs may have finished meanwhile.
        if index_path(store) in wrong:
            save_index(store, now.index)
        for path in wrong.intersection(now.comparisons):
            now.comparisons[path].save(workspace)
        write(now.sheets(notebook), wrong - own_pages)
        for path in wrong.intersection(found.links_only):
            write_block(path, without_dead_links(old[path], path))
    return {"fixed": restored + sorted(map(workspace.relative, wrong)), "replaced": kept}


def _keep(blocks: dict[Path, str], workspace: Workspace) -> str:
    """They may hold words that the user typed there, or the last trace of a deleted run."""
    path = workspace.notebook / "replaced" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.txt"
    write_atomically(path, "".join(f"==> {workspace.relative(at)} <==\n{text}\n\n" for at, text in blocks.items()))
    return workspace.relative(path)


def _restore(run: Run, store: RunStore) -> bool:
    """Read its findings again from what the script wrote. They are taken only if they are the sealed ones."""
    folder = store.folder(run.id)
    own = read_records(folder).findings if run.source.uses_kit else []
    reported = Reported(
        {"wall_time", *(finding.key for finding in own)}, run.keep, settings_of_run(folder).max_result_mib
    )
    if run.metrics:
        reported.read_log(folder / "log.txt", run.metrics)
    if not run.source.uses_kit:
        reported.read_files(folder / "files")
    wall = [f.model_copy(update={"value": run.wall_s}) for f in run.findings if f.key == "wall_time" and not own]
    order = {finding.key: place for place, finding in enumerate(run.findings)}
    findings = sorted(own + reported.findings + wall, key=lambda finding: order.get(finding.key, len(order)))
    if run.model_copy(update={"findings": findings}).findings_digest != run.seal:
        return False
    store.update(run.id, lambda stored: setattr(stored, "findings", findings))
    return True
