"""The `compare` command that tests a sweep's best point against the next."""

import re
import shlex
from typing import Any

from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.spec import RunSpec
from agent.results.findings import direction
from agent.workflows.studies.sweep.ranking import Objective, Ranked
from gpuexp.signature import as_typed


def confirm_command(ranking: list[Ranked], by: Objective, typed: dict[str, Any]) -> str | None:
    """Return the `compare` that would confirm the winner. Its rival must have the same GPUs and seed, as sides do."""
    best, *others = ranking
    run = best.run
    rival = next((one for one in others if (one.run.gpus, one.run.seed) == (run.gpus, run.seed)), None)
    if rival is None:
        return None
    words = ["gpu-experiment", "compare", *(["--commands"] if run.source.command else []), _side(rival.run), _side(run)]
    hosts_differ = rival.point.host != best.point.host
    words += ["--host-a", rival.run.host, "--host-b", run.host] if hosts_differ else ["--host", run.host]
    words += ["--finding", by.key]
    if direction(best.finding) != by.better:
        words += ["--better", f"{by.key}={by.better}"]
    for flag, side in (("--env-a", rival.run), ("--env-b", run)):
        own = [f"{name}={value}" for name, value in side.env.items() if rival.run.env.get(name) != run.env.get(name)]
        words += [word for pair in without_secrets(own) for word in (flag, pair)]
    shared = run.model_dump(include={"size", "torchrun", "setup", "metrics", "packages", "install", "no_send"}) | {
        "cwd": run.source.cwd or None,
        "gpus": run.gpus if run.gpus != 1 else None,
        "env": {name: value for name, value in run.env.items() if rival.run.env.get(name) == value},
        "data": [data.origin for data in run.data],
        "root": None if run.source.command and run.source.root == "." and not run.source.cwd else run.source.root,
    }
    if run.seed:
        shared["seed"] = run.seed
    return shlex.join(words + RunSpec.model_validate(typed | shared).command_line())


def _side(run: Run) -> str:
    if run.source.command:
        return line_without_secrets(run.source.command)
    settings = [f"{name}={as_typed(run.parameters[name])}" for name in run.overrides]
    return " ".join(map(_within_a_side, [run.source.origin, *settings, *without_secrets(run.arguments)]))


def _within_a_side(word: str) -> str:
    """`compare` parts a side at its spaces and expands nothing, so few words need quotes inside the shell's own."""
    if re.fullmatch(r"""[^\s'"\\]+""", word):
        return word
    return shlex.quote(word) if re.search(r'["\\]', word) else f'"{word}"'
