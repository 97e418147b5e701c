"""From a request to a comparison: of two stored runs, of two sides to run, or of one experiment's races."""

import asyncio
import os
import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from pydantic import Field

from agent.core.errors import UsageError
from agent.core.files import locked
from agent.core.run import Run, State
from agent.core.settings import Lang, Strict, load_settings, validate
from agent.core.spec import RunSpec, Text
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.runs.context import Context
from agent.runs.prepare import Program, find_script
from agent.workflows.studies.compare.record import Comparison, Side, Terms
from agent.workflows.studies.compare.statistics import unmatched
from agent.workflows.studies.compare.study import Entrant, run_sides
from agent.workflows.studies.compare.summary import fill

EXAMPLES = "compare old.py new.py, compare 'NAME n=1' 'NAME n=2', or compare RUN RUN"


class Own(Strict):
    """What only one side has, over what both have."""

    host: str | None = None
    parameters: dict[str, Any] = {}
    env: dict[str, Text] = {}


def entrant(experiment: str | None, host: str | None, shared: RunSpec, own: Own, **typed: Any) -> Entrant:
    """`typed` are the options that the side's own words give."""
    values = shared.model_dump(exclude_unset=True) | typed
    values |= {key: getattr(shared, key) | typed.get(key, {}) | getattr(own, key) for key in ("parameters", "env")}
    return Entrant(experiment, own.host or host, validate(RunSpec, values, "usage", "compare"))


def read_side(context: Context, text: str, host: str | None, shared: RunSpec, own: Own) -> Entrant | Run:
    """`text` is like a command line. An experiment or a file goes before a run whose id ends the same way."""
    try:
        words = [text] if text.strip() and context.workspace.locate(text) else shlex.split(text)
        variables = list(takewhile(re.compile(r"[A-Za-z_]\w*=").match, words[:-1]))
        name, *words = words[len(variables) :]
    except ValueError as error:
        raise UsageError("usage", f"The side {text!r} is empty, or has an open quote.", f"Try: {EXAMPLES}.") from error
    try:
        script = find_script(context, name, shared)
    except UsageError as error:
        if error.kind != "unknown_experiment" or words or variables:
            raise
        return _stored(context.workspace, name, error)
    env = _by_name(variables)
    if script.signature is None:
        arguments = [*(words[1:] if words[:1] == ["--"] else words), *shared.arguments]
        return entrant(name, host, shared, own, env=env, arguments=arguments)
    settings = [word.removeprefix("--set=") for word in words if word != "--set"]
    if not all("=" in word for word in settings):
        raise UsageError("parameter", f"{script.name} takes parameters, in {text!r}.", f"Write it like '{name} K=V'.")
    return entrant(name, host, shared, own, env=env, parameters=_by_name(settings))


def _by_name(pairs: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}


def _stored(workspace: Workspace, name: str, no_script: UsageError) -> Run:
    folder = workspace.locate(name)  # As a shell completes it.
    try:
        return RunStore(workspace).find(folder.name if folder and folder.parent == workspace.runs else name)
    except UsageError as error:
        if error.kind != "unknown_run" or name == "last":
            raise
        message = f"{name!r} is no experiment, file or stored run."
        raise UsageError("unknown_side", message, f"{no_script.hint} `gpu-experiment runs` shows the runs.") from error


class Request(Strict):
    """What a comparison takes beside its terms, the options of a run, and those of `Own` with _a or _b after them."""

    host: str | None = None
    commands: bool = False  # The sides are bash commands.
    patch: str | None = None  # A unified diff, for B's copy of the project.
    fresh: bool = False
    wait_s: float | None = Field(default=None, ge=0)


def _split(given: dict[str, Any]) -> tuple[Request, Terms, RunSpec]:
    given = {key: value for key, value in given.items() if value is not None}
    request = validate(Request, {k: given.pop(k) for k in Request.model_fields if k in given}, "usage", "compare")
    terms = validate(Terms, {k: given.pop(k) for k in Terms.model_fields if k in given}, "usage", "compare")
    options = validate(RunSpec, given, "usage", "compare")
    if keys := sorted(options.model_fields_set & {"resume", "profile", "command"}):
        raise UsageError("usage", f"A comparison takes no --{keys[0]}.", "Leave it out.")
    return request, terms, options


async def compare(context: Context, a: Program, b: Program, given: dict[str, Any]) -> Comparison:
    own = [
        validate(Own, {key: value for key in Own.model_fields if (value := given.pop(f"{key}_{x}", None))}, "usage", x)
        for x in "ab"
    ]
    request, terms, options = _split(given)
    if a is None or (b is None and own[0] == own[1] and not request.patch):
        raise UsageError("usage", "A comparison needs two sides.", f"Try: {EXAMPLES}.")
    sides = [
        entrant(None, request.host, options, its, command=text)
        if request.commands
        else read_side(context, text, request.host, options, its)
        for text, its in zip((os.fspath(a), os.fspath(a if b is None else b)), own, strict=True)
    ]
    entrants, runs = [s for s in sides if isinstance(s, Entrant)], [s for s in sides if isinstance(s, Run)]
    if not runs:
        entrants[1] = replace(entrants[1], patch=request.patch)
        return await run_sides(context, entrants, terms, request.fresh, request.wait_s)
    if entrants:
        message = f"{runs[0].id} is a stored run, and {entrants[0].label} is something to run."
        raise UsageError("usage", message, "Give two stored runs for a ratio, or two things to run for a verdict.")
    if options.parameters or options.arguments or options.env or request.host or request.patch or own != [Own(), Own()]:
        raise UsageError("usage", "Stored runs take no settings or host.", "Name the experiments, to run them afresh.")
    return await asyncio.to_thread(_of_stored, context.workspace, runs[0], runs[1], terms, options.lang)


async def repeat(context: Context, experiment: Program, given: dict[str, Any]) -> Comparison:
    request, terms, options = _split(given)
    script = find_script(context, experiment, options)
    if script.signature is None:
        message = f"--repeat judges an experiment's races, and {script.path.name} is a plain script."
        raise UsageError("usage", message, f"Set it against another: gpu-experiment compare {script.origin} OTHER")
    side = Entrant(os.fspath(experiment or ""), request.host, options)
    return await run_sides(context, [side], terms, request.fresh, request.wait_s)


def _of_stored(workspace: Workspace, a: Run, b: Run, terms: Terms, lang: Lang | None) -> Comparison:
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
        terms=terms.model_dump(),
        lang=lang or (a.lang if a.lang == b.lang else load_settings(workspace).lang),
        dir=workspace.relative(folder),
        created_at=datetime.now(UTC),
    )
    fill(record, [(a, b)], RunStore(workspace), State.SUCCEEDED)
    if mistyped := unmatched([(a, b)], RunStore(workspace), Terms(findings=terms.findings)):
        raise UsageError("usage", mistyped[0].text, "Name one of them, or leave --finding out.")
    record.warnings += unmatched([(a, b)], RunStore(workspace), terms)
    for name, run in zip("AB", (a, b), strict=True):
        if run.disturbed or run.profile:
            record.warn("compare.side_disturbed", side=name)
    record.warn("compare.stored_runs")
    with locked(folder):
        record.conclude(workspace, State.SUCCEEDED)
    return record
