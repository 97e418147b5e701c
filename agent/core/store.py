"""The runs in `notebook/runs/`, and the reading of any stored record."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from agent.core.errors import UsageError
from agent.core.files import locked, write_atomically
from agent.core.run import FORMAT, Run, Stored
from agent.core.workspace import Workspace

_STAMP = len("20261225-041500")
Model = TypeVar("Model", bound=Stored)


def read_stored(path: Path, model: type[Model]) -> Model:
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise UsageError("newer_format", f"{path} was written by a later release.", "Upgrade gpu-experiment.")
        return model.model_validate(values)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError("damaged", f"{path} is damaged.", "Restore it from a backup, or move it away.") from error


def read_each(paths: Iterable[Path], model: type[Model], damaged: Callable[[UsageError], object]) -> Iterator[Model]:
    """A record that is not in the folder of its id, such as a copy, is passed over."""
    for path in sorted(paths):
        try:
            record = read_stored(path, model)
        except UsageError as error:
            damaged(error)
        else:
            if getattr(record, "id", None) == path.parent.name:
                yield record


def new_id(experiment: str, now: datetime) -> str:
    words = re.findall(r"[a-z0-9]+", experiment.lower().removeprefix("gpu_"))
    return f"{now.astimezone(UTC):%Y%m%d-%H%M%S}-{'-'.join(words)[:40].strip('-') or 'run'}-{os.urandom(4).hex()}"


class RunStore:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def folder(self, run_id: str) -> Path:
        return self.workspace.runs / run_id

    def load(self, run_id: str) -> Run:
        run = read_stored(self.folder(run_id) / "run.json", Run)
        if run.id != run_id:
            hint = f"Give it back the name {run.id}, or move it out of notebook/runs."
            raise UsageError("damaged", f"The folder {self.folder(run_id)} was renamed or copied.", hint)
        return run

    def load_each(self, ids: Mapping[str, str]) -> dict[str, Run]:
        """Load runs under the caller's keys, leaving out any whose folder was deleted or damaged."""
        runs = {}
        for key, run_id in ids.items():
            try:
                runs[key] = self.load(run_id)
            except (FileNotFoundError, UsageError) as error:
                if isinstance(error, UsageError) and error.kind == "newer_format":
                    raise
        return runs

    def save(self, run: Run) -> None:
        write_atomically(self.folder(run.id) / "run.json", run.model_dump_json(indent=1) + "\n")

    def update(self, run_id: str, change: Callable[[Run], object]) -> Run:
        """Apply `change` to the stored run, which any number of processes may be following."""
        with locked(self.folder(run_id)):
            before = self.load(run_id)
            run = before.model_copy(deep=True)
            change(run)
            if run != before:
                self.save(run)
        return run

    def _names(self) -> list[str]:
        return sorted(os.listdir(self.workspace.runs), reverse=True) if self.workspace.runs.is_dir() else []

    def _is_run(self, name: str) -> bool:
        return os.path.isfile(self.folder(name) / "run.json")

    def newest_first(self, damaged: Callable[[UsageError], object] = lambda _: None) -> Iterator[Run]:
        """Reads only as many runs as are taken. Ids sort by time, to the second."""
        for _, names in groupby(self._names(), key=lambda name: name[:_STAMP]):
            runs = []
            for name in filter(self._is_run, names):
                try:
                    runs.append(self.load(name))
                except UsageError as error:
                    damaged(error)
            yield from sorted(runs, key=lambda run: run.created_at, reverse=True)

    def find(self, wanted: str) -> Run:
        """The run with this id, unique prefix or suffix; or the `last` one."""
        listing = "`gpu-experiment runs` lists them."
        if wanted == "last":
            for run in self.newest_first():
                return run
            message = f"The workspace {self.workspace.root} has no runs."
            raise UsageError("unknown_run", message, "Start one with: gpu-experiment run gpu_benchmark")
        if re.fullmatch(r"[\w-]+", wanted) and self._is_run(wanted):
            return self.load(wanted)
        near = (name for name in self._names() if wanted and (name.startswith(wanted) or name.endswith(wanted)))
        matches = list(filter(self._is_run, near))
        if not matches:
            raise UsageError("unknown_run", f"There is no run {wanted!r} in {self.workspace.root}.", listing)
        if len(matches) > 1:
            message = f"{wanted!r} matches {len(matches)} runs: {', '.join(matches[:5])}."
            raise UsageError("ambiguous_run", message, "Give more of the id; its last 8 characters are enough.")
        return self.load(matches[0])
