"""What differed between two runs, apart from their results."""

from pathlib import Path
from typing import Any

from agent.core.catalog import SUFFIXES
from agent.core.files import file_digest, list_files
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run
from agent.core.store import RunStore
from agent.results.records import read_records
from agent.workflows.studies.compare.record import Difference

MAX_DIFFERENCES = 60
_AS_STORED = {"size", "seed", "host", "gpus", "nodes", "torchrun", "profile"}


def differences(store: RunStore, a: Run, b: Run) -> list[Difference]:
    ours, theirs = (_facts(run, store.folder(run.id)) for run in (a, b))
    found = [Difference(what=what, a=ours.get(what), b=theirs.get(what)) for what in ours | theirs]
    found = [one for one in found if one.a != one.b]
    # A file on one side only is not listed: a script cannot have used it there and run the same.
    ours, theirs = (_code(run, store.folder(run.id)) for run in (a, b))
    found += [
        Difference(what=name, a=ours[name], b=theirs[name])
        for name in ours
        if theirs.get(name, ours[name]) != ours[name]
    ]
    return found[:MAX_DIFFERENCES]


def _facts(run: Run, folder: Path) -> dict[str, Any]:
    variables = (word.partition("=") for word in without_secrets([f"{k}={v}" for k, v in run.env.items()]))
    return {
        "experiment": run.experiment,
        "source": run.source.sha256[:12],
        "command": run.source.command and line_without_secrets(run.source.command),
        **{f"parameters.{name}": value for name, value in run.parameters.items()},
        "arguments": " ".join(without_secrets(run.arguments)) or None,
        "device": run.device.name,
        **run.model_dump(include=_AS_STORED),
        **run.environment,
        "clock": ", ".join(sorted(read_records(folder).clocks)) or None,
        **{f"env.{name}": value for name, _, value in variables},
        "setup": run.setup and line_without_secrets(run.setup),
        **{f"data.{data.name}": (data.digest or "")[:12] or data.path for data in run.data},
        "git_commit": run.source.git_commit and run.source.git_commit[:12],
    }


def _code(run: Run, folder: Path) -> dict[str, str]:
    """The digests of the modules beside the script, and of the kit."""
    files = {f"{part}/{name}": path for part in ("source", "kit") for name, path in list_files(folder / part)}
    files.pop(f"source/{run.source.script}", None)
    return {name: file_digest(path)[:12] for name, path in files.items() if path.suffix in SUFFIXES}
