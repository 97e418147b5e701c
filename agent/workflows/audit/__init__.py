"""`audit`: checks that the notes and MEMORY.md say what the runs say, marks stale findings, and fixes the rest."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import locked, write_atomically
from agent.core.run import Finding, Run
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.blocks import read_block, write_block
from agent.notes.memory import load_index, save_index
from agent.notes.notebook import Notebook
from agent.runs.outcome import read_findings
from agent.workflows.audit.inspection import AuditProblem, CachingStore, Inspection, without_dead_links
from agent.workflows.audit.secrets import scrub
from agent.workflows.studies.compare.record import RECORD
from agent.workflows.studies.compare.summary import concluded
from agent.workflows.studies.sweep import note as sweep_note

_SCRUB = "`gpu-experiment audit --fix` removes it. Then `clean` the host, and revoke the secret if it was ever shared."


@dataclass(frozen=True)
class StaleRun:
    id: str
    experiment: str
    changed: list[str]


@dataclass(frozen=True)
class AuditResult:
    ok: bool
    runs: int
    blocks: int
    problems: list[AuditProblem]
    stale: list[StaleRun]
    outdated: list[str]
    unchecked: list[str]
    fixed: list[str]
    replaced: str | None


def audit_notebook(workspace: Workspace, fix: bool = False, check: bool = False) -> AuditResult:
    """Find problems, and mark stale findings unless `check`. With `fix`, report only what could not be fixed."""
    if fix and check:
        raise UsageError("usage", "--check writes nothing, so it cannot be used with --fix.", "Give one of them.")
    store, fixed, backup = CachingStore(workspace), list[str](), None
    exposed = list(dict.fromkeys(map(workspace.relative, scrub(store, write=fix))))
    found = Inspection(store).with_blocks()
    if not fix:  # Another problem's message could quote the secret.
        others = [problem for problem in found.problems if problem.file not in exposed]
        secrets = [AuditProblem("secret", file, None, "This file contains a secret.", _SCRUB) for file in exposed]
        found.problems = secrets + others
    if found.checked and found.problems and not workspace.runs.is_dir():  # As in a clone that left the runs out.
        message = "There is no notebook/runs folder, so no figure can be checked, and --fix would empty every note."
        hint = "Copy that folder here. If the runs are lost, create it empty, then run `gpu-experiment audit --fix`."
        if fix:
            raise UsageError("no_runs", message, hint)
        found.problems = [AuditProblem("no_runs", "notebook", None, message, hint)]
    if fix:
        files, backup = apply_fixes(found)
        fixed = list(dict.fromkeys(exposed + files))
        found = Inspection(store).with_blocks()
    stale = found.staleness()
    if not check:
        mark_stale(found, stale)
    return AuditResult(
        ok=not found.problems,
        runs=len(found.runs),
        blocks=len(found.checked),
        problems=found.problems,
        stale=[StaleRun(run_id, found.runs[run_id].experiment, files) for run_id, files in stale.items() if files],
        outdated=[workspace.relative(path) for path in found.outdated],
        unchecked=[workspace.relative(path) for path in found.links_only],
        fixed=fixed,
        replaced=backup,
    )


def mark_stale(found: Inspection, stale: dict[str, list[str]]) -> None:
    """Update the stale marks. Skip files that have a problem, since rewriting would hide it from the next audit."""
    workspace, store = found.workspace, RunStore(found.workspace)
    changed = {run_id: files for run_id, files in stale.items() if files != found.runs[run_id].stale}
    faulty = {workspace.root / problem.file for problem in found.problems}
    if not changed or found.edited or workspace.index in faulty:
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


def apply_fixes(found: Inspection) -> tuple[list[str], str | None]:
    """Restore edited findings, and write every wrong file again. Return the files, and where the old text is."""
    workspace, store = found.workspace, RunStore(found.workspace)
    restored = [f"{run.dir}/run.json" for run in found.edited if _restore(run, store)]
    if len(restored) < len(found.edited):  # Edited figures must not be copied into the notes.
        return restored, None
    found = Inspection(found.store).with_blocks() if restored else found
    wrong = found.fixable | set(found.outdated)
    if not wrong:
        return restored, None
    old = {path: block[0] for path in sorted(wrong) if (block := read_block(path, str(path)))}
    backup = _back_up(old, workspace) if old else None
    notebook = Notebook(workspace, store=found.store)
    # There can be thousands of run pages, so write them without the lock that finishing runs need.
    run_pages = {path for path in wrong if path.is_relative_to(workspace.runs)}
    notebook.write((block for block in found.blocks(notebook) if block.path in run_pages), without_dead_links)
    with locked(workspace.notebook):
        now, others = Inspection(found.store), wrong - run_pages  # Runs may have finished meanwhile.
        if workspace.index in wrong:
            save_index(store, now.index)
        for path in wrong.intersection(now.comparisons):
            now.comparisons[path].save(workspace)
        for path in wrong.intersection(now.optimizations):
            now.optimizations[path].save(workspace)
            others.add(workspace.memory)
        notebook.write((block for block in now.blocks(notebook) if block.path in others), without_dead_links)
        for path in wrong.intersection(found.links_only):
            write_block(path, without_dead_links(old[path], path))
    return restored + sorted(map(workspace.relative, wrong)), backup


def _back_up(blocks: dict[Path, str], workspace: Workspace) -> str:
    """Save blocks before they are replaced. They may hold the user's words, or the last trace of a deleted run."""
    path = workspace.notebook / "replaced" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.txt"
    write_atomically(path, "".join(f"==> {workspace.relative(at)} <==\n{text}\n\n" for at, text in blocks.items()))
    return workspace.relative(path)


def _restore(run: Run, store: RunStore) -> bool:
    """Read a run's findings again from its output, and store them if they match its seal."""
    read = read_findings(run, store.folder(run.id))[0]
    # An earlier release chose other findings from the same output, so also try only the values of those that it has.
    values = {finding.key: finding.value for finding in read}
    same_keys = [one.model_copy(update={"value": values.get(one.key, one.value)}) for one in run.findings]
    for findings in (read, same_keys):
        if run.model_copy(update={"findings": findings}).findings_digest == run.seal:
            store.update(run.id, partial(_set_findings, findings))
            return True
    return False


def _set_findings(findings: list[Finding], run: Run) -> None:
    run.findings = findings
