"""`audit`: checks that the notes and MEMORY.md still say what the runs say."""

from dataclasses import asdict, dataclass
from typing import Any

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.workflows.audit.fixes import Fixes, apply_fixes, mark_stale
from agent.workflows.audit.inspection import AuditProblem, CachingStore, Inspection
from agent.workflows.audit.secrets import scrub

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

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def audit_notebook(workspace: Workspace, fix: bool = False, check: bool = False) -> AuditResult:
    """Find problems, and mark stale findings unless `check`. With `fix`, report only what could not be fixed."""
    if fix and check:
        raise UsageError("usage", "--check writes nothing, so it cannot be used with --fix.", "Give one of them.")
    store, fixes = CachingStore(workspace), Fixes([])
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
        fixes = apply_fixes(found)
        fixes.files = list(dict.fromkeys(exposed + fixes.files))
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
        fixed=fixes.files,
        replaced=fixes.backup,
    )
