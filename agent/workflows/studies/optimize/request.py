"""What `optimize` is asked for, checked before anything runs."""

import math
import os
import shlex
import unicodedata
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.placeholders import line_without_secrets
from agent.core.profile import Profile
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec, Text
from agent.core.workspace import Workspace
from agent.runs.context import Context
from agent.workflows.studies.optimize.record import Budget, Goal, Same
from agent.workflows.studies.sweep.ranking import key_and_direction

DEFAULT_TRIALS, MAX_TRIALS = 30, 1000
EXAMPLE = "For example: gpu-experiment optimize bench.py --edit model.py --goal step_ms:min --same checksum"


class Request(Strict):
    """What an optimisation takes beside the options of a run."""

    host: str | None = None
    edit: list[Text] = Field(default=[], max_length=100)
    goal: str | None = Field(default=None, max_length=300)
    same: list[Text] = Field(default=[], max_length=50)
    check: Text | None = None
    margin_pct: float | None = Field(default=None, gt=0, le=100)
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    hours: float | None = Field(default=None, gt=0, le=10_000)
    cost: float | None = Field(default=None, gt=0)
    proposer: Text | None = None
    proposer_timeout_s: float = Field(default=1800, gt=0, le=1e6)
    model: str | None = None
    fresh: bool = False
    wait_s: float | None = Field(default=None, ge=0)
    # With `driven`, the caller proposes: each call brings at most one patch, and the last one says `finish`.
    driven: bool = False
    patch: str | None = None
    idea: Text = ""
    finish: bool = False

    @field_validator("edit", "same", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def budget(self) -> Budget:
        is_open = self.trials is None and self.hours is None and self.cost is None
        return Budget(trials=DEFAULT_TRIALS if is_open else self.trials, hours=self.hours, cost=self.cost)


def split(given: dict[str, Any]) -> tuple[Request, RunSpec]:
    given = {key: value for key, value in given.items() if value is not None}
    request = validate(Request, {k: given.pop(k) for k in Request.model_fields if k in given}, "usage", "optimize")
    spec = validate(RunSpec, given, "usage", "optimize")
    if keys := sorted(spec.model_fields_set & {"resume", "profile", "seed", "keep"}):
        raise UsageError("usage", f"An optimisation takes no --{keys[0]}.", "Leave it out.")
    if not request.edit:
        raise UsageError("usage", "Name the files that may be changed, with --edit.", EXAMPLE)
    if not request.goal:
        raise UsageError("usage", "Name the finding to improve, with --goal KEY:min or --goal KEY:max.", EXAMPLE)
    if not request.same and not (request.check or "").strip():
        hint = "Name a result with --same KEY, such as a checksum or a loss, or give a test with --check CMD."
        raise UsageError("usage", "What must stay right? Without that, deleting the work would count as a gain.", hint)
    if request.proposer is not None and (request.driven or request.model or not request.proposer.strip()):
        raise UsageError("usage", "--proposer takes a command, and replaces the model.", "Choose one proposer.")
    if (request.patch is not None or request.finish) and not request.driven:
        raise UsageError("usage", "`patch` and `finish` are for a search that its caller drives.", "Leave them out.")
    return request, spec


def require_price(request: Request, profile: Profile) -> None:
    if request.cost is not None and profile.price_per_hour is None:
        hint = f"Set price_per_hour in hosts/{profile.name}.toml, or use --hours."
        raise UsageError("usage", f"--cost needs a price, and host {profile.name} has none.", hint)


def goal_of(request: Request) -> Goal:
    key, better = key_and_direction(request.goal or "", "--goal")
    return Goal(key=key, better=better)


def same_of(request: Request) -> list[Same]:
    """KEY must match to nine digits. KEY=0.01 may differ by that much, and KEY=1% by that share."""
    parsed = []
    for text in request.same:
        key, equals, size = (part.strip() for part in text.replace("＝", "=").partition("="))
        size = unicodedata.normalize("NFKC", size)
        try:
            tolerance = float(size.removesuffix("%")) / (100 if size.endswith("%") else 1) if equals else None
        except ValueError:
            tolerance = math.nan
        if not key or not (tolerance is None or 0 <= tolerance < math.inf):
            hint = "Write it like --same checksum, --same loss=0.001 or --same loss=0.1%."
            raise UsageError("usage", f"--same {text[:80]} is no key with a tolerance.", hint)
        parsed.append(Same(key=key, tolerance=tolerance, relative=size.endswith("%")))
    return parsed


def edit_patterns(context: Context, script: Script, typed: list[str]) -> list[str]:
    """Return each from the folder that is sent. It starts where it was typed, in the workspace, or in that folder."""
    root, patterns = context.workspace.root, []
    for text in typed:
        bases = [root, script.folder] if context.policy.is_model else [Path.cwd(), root, script.folder]
        paths = [Path(os.path.normpath(base.resolve() / os.path.expanduser(text))) for base in bases]
        inside = [path for path in paths if path.is_relative_to(script.folder) and text.strip()]
        if not inside:
            message = f"--edit {text} is outside {script.folder}, which is sent with {script.name}."
            raise UsageError("usage", message, "Send a folder that holds both, with --root DIR.")
        chosen = next((path for path in inside if os.path.exists(path)), inside[0])
        patterns.append(chosen.relative_to(script.folder).as_posix())
    return sorted(set(patterns))


def command_of(workspace: Workspace, request: Request, spec: RunSpec, script: Script, host: str) -> str:
    """The command as it could be typed again in the workspace. It changes to the folder where it was typed."""
    start = script.folder / script.cwd if script.root else None
    program = os.path.relpath(script.path, start) if start and script.origin != script.name else script.origin
    words = ["gpu-experiment", "optimize", *([] if spec.command else [program]), "--host", host]
    words += [word for flag in ("edit", "same") for text in getattr(request, flag) for word in (f"--{flag}", text)]
    names = ("goal", "check", "margin_pct", "trials", "hours", "cost", "proposer", "model")
    for name, value in request.model_dump(include=set(names), exclude_none=True).items():
        text = line_without_secrets(value) if isinstance(value, str) else f"{value:g}"
        words += [f"--{name.removesuffix('_pct')}", text]
    folder = workspace.relative(start) if start and spec.cwd is None else "."
    return f"cd {shlex.quote(folder)} && " * (folder != ".") + shlex.join(words + spec.command_line())
