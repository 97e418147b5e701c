"""All that is stored about one run, with its figures as people read them."""

import shlex
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.files import list_files
from agent.core.packages import read_packages
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.replies import EMPTY_FOLDER
from agent.core.run import Finding, money
from agent.core.secrets import masked
from agent.core.store import RunStore
from agent.notes.notebook import repeat_command
from agent.notes.render import both_figures, doubt, figure, origin, reached, spread
from agent.results.findings import better_bests, headlines
from agent.results.profiling import annotated_source
from agent.runs.upload.repository import DIFF_FILE
from agent.workflows.views.files import secrets_of
from agent.workflows.views.rows import Rows
from gpuexp.signature import as_typed

MAX_FILES = 2000
_AS_STORED = {"id", "experiment", "host", "state", "reason", "exit_code", "device", "gates", "skipped", "advice"}
_AS_STORED |= {"warnings", "conclusions", "verdict", "checks", "disturbed", "dir", "note", "retracted", "stale", "name"}
_AS_STORED |= {"question", "question_zh", "why", "resumed_from", "profile", "part_of", "created_at", "started_at"}
_AS_STORED |= {"wall_s", "job_id", "environment", "left_on_host"}


def details(store: RunStore, rows: Rows, run_id: str, lang: str) -> dict[str, Any]:
    """This asks no host, and blocks."""
    run = store.find(run_id)
    folder, source, bests = store.folder(run.id), run.source, better_bests(run.findings)
    (row,) = rows.each([run.id])
    kernels = [asdict(file) | {"title": file.title.in_lang(lang)} for file in annotated_source(run, folder)]
    return run.model_dump(mode="json", include=_AS_STORED) | {
        "study": row.study,
        "patched": source.patched,
        "sources": masked(kernels, secrets_of(store.workspace, run)) if kernels else [],
        "ended": run.ended,
        "is_published": run.is_published,
        "has_results": run.has_results,
        "cost": None if run.cost is None else money(run.cost),
        "findings": [_finding(one, bests.get(one.key), lang) for one in headlines(run.findings, run.keep)],
        "verifications": [
            one.model_dump(mode="json", include={"at", "device", "verdict", "differences"})
            | {"findings": [it.model_dump() | {"shown": both_figures(it, lang)} for it in one.findings]}
            for one in run.verifications
        ],
        "settings": row.settings,
        "packages": read_packages(folder),
        "repeat": repeat_command(run),
        "script": source.script,
        "git_commit": source.git_commit,
        "uses_kit": source.uses_kit,
        "command": source.command and line_without_secrets(source.command),
        "arguments": shlex.join(without_secrets(run.arguments)),
        "parameters": {name: as_typed(value) for name, value in run.parameters.items()},
        "files": _listed(folder / "files"),
        "source": _listed(folder / "source"),
        "diffs": [name for name in ("patch.diff", DIFF_FILE) if (folder / name).is_file()],
    }


def _finding(finding: Finding, best: Finding | None, lang: str) -> dict[str, Any]:
    return finding.model_dump(include={"key", "basis", "n", "title", "title_zh", "label"}) | {
        "value": figure(finding, lang),
        "spread": spread(finding),
        "doubt": doubt(finding),
        "best": best and f"{figure(best, lang)} {reached(best, lang)}",
        "origin": origin(finding, lang),
    }


def _listed(folder: Path) -> list[dict[str, Any]]:
    found = ((name, path) for name, path in list_files(folder) if path.name != EMPTY_FOLDER and name.isprintable())
    return [{"name": name, "bytes": path.lstat().st_size} for name, path in islice(found, MAX_FILES)]
