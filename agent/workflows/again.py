"""New runs from stored ones: the same with other options, or two in turns until their difference has a verdict."""

import os
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from agent.core.errors import UsageError
from agent.core.run import Run
from agent.core.settings import validate
from agent.core.spec import RunSpec
from agent.runs import resume
from agent.runs.context import Context
from agent.runs.prepare import Prepared
from agent.workflows import run as runs
from agent.workflows.studies.compare.record import Comparison, Terms
from agent.workflows.studies.compare.study import Entrant, run_sides
from agent.workflows.studies.diffs import Changes
from agent.workflows.studies.patches import with_changes


def _repeatable(context: Context, run_id: str) -> Run:
    run = context.store.find(run_id)
    if run.source.by_model and (run.source.command or run.setup or run.env or run.packages):
        hint = "Read the command in its note, and type it yourself."
        raise UsageError("not_allowed", f"A model chose what run {run.id} runs, and it would get your secrets.", hint)
    return run


async def rerun(context: Context, run_id: str, host: str | None, given: RunSpec, detach: bool) -> Run:
    """Run today's script from its start, with a stored run's options under those that are `given`."""
    run = _repeatable(context, run_id)
    if run.source.patched:
        message = f"Run {run.id} had a patch, which is not in your files."
        raise UsageError("usage", message, f"To repeat it with its patch: gpu-experiment verify {run.id}")
    host = host or run.host
    spec = resume.inherit(given, run, context.workspace, host == run.host)
    spec = spec.model_copy(
        update={"timeout_s": given.timeout_s or run.timeout_s, "profile": given.profile or run.profile}
    )
    path = context.workspace.root / run.source.origin
    program = None if spec.command is not None else path if path.is_file() else run.source.origin
    return await runs.start(context, program, host, spec, detach)


@dataclass(frozen=True)
class _Stored(Entrant):
    name: str = ""
    changes: Changes = field(default_factory=dict)  # The stored files that a patch had changed.

    @property
    def label(self) -> str:
        return self.name

    async def patched(self, context: Context, prepared: Prepared) -> Prepared:
        """They are still a model's code, which gets none of the user's secrets."""
        return with_changes(prepared, self.changes) if self.changes else prepared


async def confirm(context: Context, a: str, b: str, given: dict[str, Any]) -> Comparison:
    """Compare two runs as `compare` does, each with its stored source and options. The same call resumes it."""
    context.policy.require_person("confirm")
    terms = validate(Terms, given, "usage", "confirm")
    sides = [_repeatable(context, run_id) for run_id in (a, b)]
    if sides[0].id == sides[1].id:
        raise UsageError("usage", "Both sides are the same run.", f"To repeat it: gpu-experiment verify {sides[0].id}")
    return await run_sides(context, [_entrant(context, run) for run in sides], terms, False, None)


def _entrant(context: Context, run: Run) -> Entrant:
    source = context.store.folder(run.id) / "source"
    if not run.has_results:
        hint = "Choose two runs that succeeded, and were neither profiled nor retracted."
        raise UsageError("no_findings", f"Run {run.id} has no findings that count.", hint)
    if run.resumed_from:
        hint = "Compare the scripts from their start: gpu-experiment compare A B"
        raise UsageError("usage", f"Run {run.id} resumed another, so it cannot be repeated alone.", hint)
    if not all((source / name).is_file() for name in (run.source.script, *run.source.patched)):
        raise UsageError("damaged", f"The source of run {run.id} is not in {run.dir}.", "Run it again.")
    spec = resume.inherit(RunSpec(timeout_s=run.timeout_s), run, context.workspace, True)
    # The script is not where it was, so each data folder is told its place.
    places = (PurePosixPath(os.path.relpath(one.at[0], run.source.cwd or ".")) for one in run.data)
    data = [it if it.endswith(f":{at}") else f"{it}:{at}" for it, at in zip(spec.data, places, strict=True)]
    spec = spec.model_copy(update={"root": str(source), "data": data, "why": None})
    program = None if run.source.command is not None else str(source / run.source.script)
    changes = {name: (source / name).read_bytes() for name in run.source.patched}
    return _Stored(program, run.host, spec, name=f"{run.experiment} ({run.id[-8:]})", changes=changes)
