"""The #SBATCH directives of a user's own job script. They outrank the profile, and `run`'s options outrank them."""

import json
import re
import shlex
from collections.abc import Collection
from typing import Any

from agent.errors import UsageError

# The directives that speak of each key of [slurm]. sbatch would refuse most pairs from one row.
FAMILIES = {
    "partition": {"partition"},
    "account": {"account"},
    "qos": {"qos"},
    "nodes": {"nodes"},
    "time": {"time"},
    "cpus": {"cpus-per-task", "cpus-per-gpu"},
    "memory": {"mem", "mem-per-cpu", "mem-per-gpu"},
    "gpus": {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"},
}
FAMILIES["gpu_type"] = FAMILIES["gpus"]
_SHORT = {
    "p": "partition",
    "A": "account",
    "q": "qos",
    "N": "nodes",
    "t": "time",
    "c": "cpus-per-task",
    "G": "gpus",
    "n": "ntasks",
    "J": "job-name",
    "o": "output",
    "e": "error",
    "D": "chdir",
    "a": "array",
    "M": "clusters",
    "W": "wait",
}
# The run names the job, and its output is the run's log.
_OURS = {"job-name", "output", "error", "chdir", "open-mode"}
_REFUSED = {"array", "wait", "wrap", "test-only"}
_LONG = {*_SHORT.values(), *_OURS, *_REFUSED, *(name for names in FAMILIES.values() for name in names)}
_COMPLETE = {*_LONG, "ntasks-per-node", "wait-all-nodes", "time-min", "gres-flags", "mem-bind"}
_COMPLETE |= {"cluster", "cluster-constraint"}


def name_of(directive: str) -> str:
    return directive.partition("=")[0].removeprefix("--")


def read_directives(source: bytes, file: str) -> list[str]:
    """Each as `--name=value`, from the comments before the first command, which is where sbatch stops too."""
    found: list[str] = []
    for number, line in enumerate(source.decode(errors="replace").split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if re.match(r"#SBATCH\s", line):
            try:
                found += _flags(shlex.split(line.removeprefix("#SBATCH"), comments=True))
            except ValueError as error:
                message = f"{file}, line {number}: the directive cannot be read ({error})."
                raise UsageError("script", message, "Write it like: #SBATCH --time=01:00:00") from error
    for name in _REFUSED.intersection(map(name_of, found)):
        message = f"{file}: --{name} would keep the job from being followed as one run."
        raise UsageError("script", message, "Remove it. For an array, start one run for each index, with --env.")
    return [directive for directive in found if name_of(directive) not in _OURS]


def _flags(words: list[str]) -> list[str]:
    flags: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            longer = [known for known in _COMPLETE if known.startswith(name)]  # sbatch takes abbreviations.
            flags.append(f"--{longer[0] if len(longer) == 1 else name}{equals}{value}")
        elif re.match(r"-[A-Za-z]", word):
            long = _SHORT.get(word[1])
            flags.append(word if long is None else f"--{long}{'=' * bool(word[2:])}{word[2:]}")
        elif flags and flags[-1].startswith("--") and "=" not in flags[-1]:
            flags[-1] += f"={word}"
        elif flags and len(flags[-1]) == 2:
            flags[-1] += word
        else:
            raise ValueError(f"{word!r} follows no option")
    return flags


def covered(directives: list[str]) -> set[str]:
    """The keys of [slurm] that the directives decide."""
    names = set(map(name_of, directives))
    return {key for key, family in FAMILIES.items() if names & family}


def without(directives: list[str], keys: Collection[str]) -> list[str]:
    dropped = {name for key in keys for name in FAMILIES.get(key, ())}
    return [directive for directive in directives if name_of(directive) not in dropped]


def as_request(directives: list[str]) -> dict[str, Any]:
    """What they ask for, as keys of [slurm]: for the run's record, and for a model's caps."""
    values = {name_of(directive): directive.partition("=")[2] for directive in directives}

    def count(text: str) -> int:
        numbers = re.findall(r"(?:^|[:-])(\d{1,6})$", text)
        return int(numbers[0]) if numbers else 1

    request: dict[str, Any] = dict.fromkeys(covered(directives) - {"nodes", "gpus"})
    request |= {"partition": values["partition"]} if "partition" in values else {}
    if cluster := values.get("clusters") or values.get("cluster"):
        request["cluster"] = cluster
    nodes = request["nodes"] = max(count(values.get("nodes", "")), 1)
    if "gpus" in covered(directives):
        gres = [item[4:] for item in values.get("gres", "").split(",") if item.partition(":")[0] == "gpu"]
        asked = {name: values[name] for name in FAMILIES["gpus"] - {"gres"} if name in values}
        tasks = count(values["ntasks"]) if "ntasks" in values else count(values.get("ntasks-per-node", "")) * nodes
        times = {"gpus": 1, "gpus-per-task": tasks}
        totals = [sum(map(count, gres)) * nodes, *(count(asked[name]) * times.get(name, nodes) for name in asked)]
        kind = re.match(r"(?!\d+$)[^:,]+", next(iter([*gres, *asked.values()]), ""))
        request |= {"gpus": -(-max(totals) // nodes), "gpu_type": kind and kind[0]}
    return request


def as_line(directive: str) -> str:
    """As it is written after #SBATCH."""
    name, value = re.split(r"(?<=^-\w)|(?<==)|$", directive, maxsplit=1)
    return name + (json.dumps(value, ensure_ascii=False) if re.search(r"""[\s"'\\#]""", value) else value)
