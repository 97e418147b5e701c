"""The commands that a sweep's note offers: the sweep again, and the `compare` that would confirm its winner."""

import re
import shlex
from typing import Any

from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.spec import RunSpec
from agent.results.directions import direction
from agent.workflows.studies.sweep.grid import Grid
from agent.workflows.studies.sweep.results import Objective, Ranked
from gpuexp.signature import as_typed

SHARED = {"timeout_s", "allow_busy", "allow_crashes", "lang", "nodes", "gpu_type", "cpus", "memory", "time", "modules"}


def _as_one_value(value: object) -> str:
    """Text that would be parted or trimmed goes in quotes."""
    if isinstance(value, str) and not re.fullmatch(r"[\w./+=:@-]+|\[[\w,. ]*\]", value):
        return f"'{value}'" if '"' in value else f'"{value}"'
    return as_typed(value)


def repeat(grid: Grid, base: RunSpec, hosts: list[str], each_host: bool, best: str | None) -> str:
    program = [] if grid.base.command else [grid.script.origin]
    words = ["gpu-experiment", "sweep", *program, "--host", ",".join(hosts)]
    for name, values in grid.values.items():
        words += ["--set", f"{name}={','.join(map(_as_one_value, values))}"]
    if grid.gpus:
        words += ["--gpus", ",".join(map(str, grid.gpus))]
    if each_host:
        words.append("--each-host")
    if best:
        words += ["--best", best]
    return shlex.join(words + base.command_line())


def confirm(ranking: list[Ranked], by: Objective, typed: dict[str, Any]) -> str | None:
    """The next best as A and the best as B. `compare` gives both sides the same GPUs and seed, so the next must too."""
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
    shared = run.model_dump(include={"size", "torchrun", "setup", "metrics"}) | {
        "gpus": run.gpus if run.gpus != 1 else None,
        "env": {name: value for name, value in run.env.items() if rival.run.env.get(name) == value},
        "data": [data.origin for data in run.data],
        "root": None if run.source.command and run.source.root == "." else run.source.root,
    }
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
