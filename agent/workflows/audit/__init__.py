"""`audit`: do the notes and MEMORY.md still say what the runs say?"""

from dataclasses import asdict
from typing import Any

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.workflows.audit.fixes import mark_stale, mend
from agent.workflows.audit.inspection import Inspection, Problem
from agent.workflows.audit.secrets import scrub

_SCRUB = "`gpu-experiment audit --fix` takes it out. Then `clean` the host, and revoke it if it was ever shared."


def audit(workspace: Workspace, fix: bool = False, check: bool = False) -> dict[str, Any]:
    """Marks stale findings, unless `check`. With `fix`, the problems are those that are left after mending."""
    if fix and check:
        raise UsageError("usage", "--check writes nothing, so it cannot go with --fix.", "Give one of them.")
    exposed = list(dict.fromkeys(map(workspace.relative, scrub(workspace, write=fix))))
    found, mended = Inspection(workspace).of_blocks(), dict[str, Any]()
    if not fix:  # Another problem's message could quote the secret.
        others = [problem for problem in found.problems if problem.file not in exposed]
        found.problems = [Problem("secret", file, None, "It holds a secret.", _SCRUB) for file in exposed] + others
    if found.checked and found.problems and not workspace.runs.is_dir():  # As in a clone that left the runs out.
        message = "There is no notebook/runs, so no figure has a source, and mending would empty every block."
        hint = "Bring that folder here. If the runs are gone for good, make it anew, empty, and use `audit --fix`."
        if fix:
            raise UsageError("no_runs", message, hint)
        found.problems = [Problem("no_runs", "notebook", None, message, hint)]
    if fix:
        mended = mend(found)
        mended["fixed"] = list(dict.fromkeys(exposed + mended["fixed"]))
        found = Inspection(workspace).of_blocks()
    stale = found.staleness()
    if not check:
        mark_stale(found, stale)
    return {
        "ok": not found.problems,
        "runs": len(found.runs),
        "blocks": len(found.checked),
        "problems": [asdict(problem) for problem in found.problems],
        "stale": [
            {"id": run_id, "experiment": found.runs[run_id].experiment, "changed": changed}
            for run_id, changed in stale.items()
            if changed
        ],
        "outdated": [workspace.relative(path) for path in found.outdated],
        "unchecked": [workspace.relative(path) for path in found.links_only],
        "fixed": [],
        "replaced": None,
    } | mended
