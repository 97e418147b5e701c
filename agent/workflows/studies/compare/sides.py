"""The ways to name a side: a run's id, or an experiment or file with its own parameters or arguments."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from agent.core.errors import UsageError
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec, Text
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.runs.context import Context
from agent.runs.prepare import find_script
from gpuexp.signature import as_typed

EXAMPLES = "compare old.py new.py, compare 'NAME n=1' 'NAME n=2', or compare RUN RUN"


class Own(Strict):
    """What only one side has, over what both have."""

    host: str | None = None
    parameters: dict[str, Any] = {}
    env: dict[str, Text] = {}


@dataclass(frozen=True)
class Entrant:
    """A side that is to be run."""

    program: str | None
    host: str | None
    spec: RunSpec

    @property
    def label(self) -> str:
        options = self.spec
        variables = without_secrets([f"{name}={value}" for name, value in options.env.items()])
        settings = [f"{name}={as_typed(value)}" for name, value in options.parameters.items()]
        program = self.program or line_without_secrets(options.command or "")
        return " ".join([*variables, program, *settings, *without_secrets(options.arguments)])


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
