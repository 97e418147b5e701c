"""From a request to a comparison: of two stored runs, of two sides to run, or of one experiment's races."""

import asyncio
import os
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.files import locked
from agent.core.run import Run, State
from agent.core.settings import Lang, load_settings, validate
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.pool import Pool
from agent.runs.policy import ModelPolicy
from agent.runs.prepare import Program, find_script, prepare
from agent.workflows.studies.compare.record import Comparison, Side, Terms
from agent.workflows.studies.compare.sides import EXAMPLES, Entrant, Own, entrant, read_side
from agent.workflows.studies.compare.statistics import unmatched
from agent.workflows.studies.compare.study import Turns
from agent.workflows.studies.compare.summary import fill


class Request(Terms):
    """Also takes the options of a run, and those of `Own` with _a or _b after them."""

    host: str | None = None
    commands: bool = False  # The sides are bash commands.
    fresh: bool = False
    wait_s: float | None = Field(default=None, ge=0)


def _split(given: dict[str, Any]) -> tuple[Request, RunSpec]:
    given = {key: value for key, value in given.items() if value is not None}
    request = validate(Request, {k: v for k, v in given.items() if k in Request.model_fields}, "usage", "compare")
    options = validate(RunSpec, {k: v for k, v in given.items() if k not in Request.model_fields}, "usage", "compare")
    for key in options.model_fields_set & {"resume", "profile", "command"}:
        raise UsageError("usage", f"A comparison takes no --{key}.", "Leave it out.")
    return request, options


async def compare(
    pool: Pool, a: Program, b: Program, given: dict[str, Any], progress: Progress | None, guard: ModelPolicy | None
) -> Comparison:
    own = [
        validate(Own, {key: value for key in Own.model_fields if (value := given.pop(f"{key}_{x}", None))}, "usage", x)
        for x in "ab"
    ]
    request, options = _split(given)
    if a is None or (b is None and own[0] == own[1]):
        raise UsageError("usage", "A comparison needs two sides.", f"Try: {EXAMPLES}.")
    sides = [
        entrant(None, request.host, options, its, command=text)
        if request.commands
        else read_side(pool.workspace, text, request.host, options, its, guard)
        for text, its in zip((os.fspath(a), os.fspath(a if b is None else b)), own, strict=True)
    ]
    entrants, runs = [s for s in sides if isinstance(s, Entrant)], [s for s in sides if isinstance(s, Run)]
    if not runs:
        return await _in_turns(pool, entrants, request, progress or Progress(), guard)
    if entrants:
        message = f"{runs[0].id} is a stored run, and {entrants[0].label} is something to run."
        raise UsageError("usage", message, "Give two stored runs for a ratio, or two things to run for a verdict.")
    if options.parameters or options.arguments or options.env or request.host or own != [Own(), Own()]:
        raise UsageError("usage", "Stored runs take no settings or host.", "Name the experiments, to run them afresh.")
    return await asyncio.to_thread(_of_stored, pool.workspace, runs[0], runs[1], request, options.lang)


async def repeat(pool: Pool, experiment: Program, given: dict[str, Any], progress: Progress | None) -> Comparison:
    request, options = _split(given)
    script = find_script(pool.workspace, experiment, options, None)
    if script.signature is None:
        message = f"--repeat judges an experiment's races, and {script.path.name} is a plain script."
        raise UsageError("usage", message, f"Set it against another: gpu-experiment compare {script.origin} OTHER")
    side = Entrant(os.fspath(experiment or ""), request.host, options)
    return await _in_turns(pool, [side], request, progress or Progress(), None)


def _terms(request: Request) -> Terms:
    return Terms(**request.model_dump(include=set(Terms.model_fields)))


async def _in_turns(
    pool: Pool, sides: list[Entrant], request: Request, progress: Progress, guard: ModelPolicy | None
) -> Comparison:
    if guard:
        guard.require_asked()
    deadline = None if request.wait_s is None else asyncio.get_running_loop().time() + request.wait_s
    # Each side is checked once, and both before either costs anything.
    prepared = [await prepare(pool, side.experiment, side.host, side.options, progress, guard) for side in sides]
    for side, one in zip(sides, prepared, strict=True):
        one.run.seed = side.options.seed  # A plain script's too.
    apart = len({one.run.host for one in prepared}) > 1
    labels = [side.label + f" on {one.run.host}" * apart for side, one in zip(sides, prepared, strict=True)]
    return await Turns(pool, prepared, _terms(request), progress, guard).run(labels, request.fresh, deadline)


def _of_stored(workspace: Workspace, a: Run, b: Run, request: Request, lang: Lang | None) -> Comparison:
    for run in (a, b):
        if run.state is not State.SUCCEEDED:
            hint = "Choose one that succeeded." if run.ended else f"First: gpu-experiment wait {run.id}"
            raise UsageError("no_findings", f"Run {run.id} is {run.state}, so it has no findings that count.", hint)
    folder = workspace.comparisons / f"{a.id}-vs-{b.id[-8:]}"  # Asking again rewrites it.
    record = Comparison(
        id=folder.name,
        kind="stored",
        n=1,
        sides=[Side(label=f"{r.experiment} ({r.id[-8:]})", host=r.host, device=r.device, runs=[r.id]) for r in (a, b)],
        terms=_terms(request).model_dump(),
        lang=lang or (a.lang if a.lang == b.lang else load_settings(workspace).lang),
        dir=workspace.relative(folder),
        created_at=datetime.now(UTC),
    )
    fill(record, [(a, b)], RunStore(workspace), State.SUCCEEDED)
    for mistyped in unmatched([(a, b)], RunStore(workspace), Terms(findings=request.findings)):
        raise UsageError("usage", mistyped.text, "Name one of them, or leave --finding out.")
    record.warnings += unmatched([(a, b)], RunStore(workspace), _terms(request))
    for name, run in zip("AB", (a, b), strict=True):
        if run.disturbed or run.profile:
            record.warn(f"{name}'s timings were disturbed or profiled.", f"{name} 的计时受到了干扰或分析器的影响。")
    record.warn(
        "Two stored runs cannot show the noise between processes. For a verdict, compare the experiments or scripts.",
        "两次已保存的运行无法反映进程之间的波动。要得到结论，请比较实验或脚本本身。",
    )
    with locked(folder):
        record.conclude(workspace, State.SUCCEEDED)
    return record
