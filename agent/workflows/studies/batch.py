"""`run --all` and `run --group`: many experiments in turn, on one host."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from agent.core import catalog
from agent.core.errors import LabError, UsageError, suggest
from agent.core.files import locked, write_atomically
from agent.core.run import FORMAT, Run, State, Stored, total_cost
from agent.core.spec import RunSpec
from agent.core.store import read_stored
from agent.core.workspace import Workspace
from agent.runs.context import Context
from agent.workflows.studies.runner import run_study
from agent.workflows.studies.study import FOLDER_OPTIONS, Checklist, StudyStopped, Trial, folder_key, succeeded


@dataclass
class Batch:
    host: str
    experiments: list[str]
    runs: dict[str, Run]
    errors: dict[str, LabError]  # Why an experiment has no run, or no note.
    earlier: list[str]  # The experiments that had succeeded before this call.

    @property
    def failed(self) -> list[str]:
        ended_badly = {name for name, run in self.runs.items() if run.ended and run.state is not State.SUCCEEDED}
        return [name for name in self.experiments if name in ended_badly or name in self.errors]

    def as_json(self) -> dict[str, Any]:
        return {
            "host": self.host,
            "experiments": self.experiments,
            "runs": [run.as_json() for run in self.runs.values()],
            "earlier": self.earlier,
            "cost": total_cost(self.runs.values()),
            "errors": [{"experiment": name, **error.as_json()["error"]} for name, error in self.errors.items()],
        }


class _Record(Stored):
    format: int = FORMAT
    runs: dict[str, str] = {}


async def run_group(
    context: Context, group: str | None, host: str | None, spec: RunSpec, fresh: bool, detach: bool
) -> Batch:
    host = context.profile(host).name
    study = _BatchStudy(context, group, host, spec)
    await run_study(study, fresh=fresh, detach=detach)
    names = [trial.key for trial in study.trials]
    runs = {name: study.runs[name] for name in names if name in study.runs}
    batch = Batch(host, names, runs, study.errors, study.earlier)
    if study.stopped:
        raise StudyStopped(study.stopped, batch) from study.stopped
    return batch


class _BatchStudy(Checklist):
    shows_logs = True

    def __init__(self, context: Context, group: str | None, host: str, spec: RunSpec) -> None:
        specs = specs_of_group(context.workspace, group, spec)
        titles = {name: f"{number}/{len(specs)} {name}" for number, name in enumerate(specs, 1)}
        super().__init__(context, [Trial(name, titles[name], name, own, (host,)) for name, own in specs.items()])
        key = folder_key(host, group and group.casefold(), spec.model_dump(mode="json", include=FOLDER_OPTIONS))
        self._path = context.workspace.notebook / "batches" / key / "batch.json"

    def lock(self) -> AbstractContextManager[None]:
        taken = UsageError("batch_running", "Another process is running this batch.", "Let it finish, or end it.")
        return locked(self._path.parent, instead_of_waiting=taken)

    def stored_members(self) -> dict[str, str]:
        with suppress(FileNotFoundError):
            return read_stored(self._path, _Record).runs
        return {}

    async def load(self, fresh: bool) -> None:
        await super().load(fresh)
        self.runs = {name: run for name, run in self.runs.items() if succeeded(run) or not run.ended}

    def save_member(self, key: str, run_id: str) -> None:
        self.members[key] = run_id
        write_atomically(self._path, _Record(runs=self.members).model_dump_json(indent=1) + "\n")

    def conclude(self) -> None:
        if not self.errors and not self.stopped and all(succeeded(self.runs.get(trial.key)) for trial in self.trials):
            self._path.unlink(missing_ok=True)


def specs_of_group(workspace: Workspace, group: str | None, spec: RunSpec) -> dict[str, RunSpec]:
    """Give each experiment the parameters that it has. A wrong value raises an error before any of them runs."""
    if given := spec.model_dump(include={"arguments", "command", "resume", "name", "root"}, exclude_defaults=True):
        message = f"A batch of experiments takes no {next(iter(given))}."
        raise UsageError("usage", message, "Leave it out, or run one experiment by its name.")
    specs, known = {}, set()
    for name in catalog.group(workspace, group):
        try:
            script = catalog.find(workspace, name)
        except UsageError:  # It is reported in its turn.
            specs[name] = spec
            continue
        own = script.signature.parameters if script.signature else {}
        parameters = {key: value for key, value in spec.parameters.items() if key in own}
        if parameters:
            script.resolve(parameters, spec.size or "full")
        specs[name] = spec.model_copy(update={"parameters": parameters})
        known |= set(own)
    if unknown := sorted(spec.parameters.keys() - known):
        hint = suggest(unknown[0], known) + "`gpu-experiment list NAME` shows an experiment's parameters."
        raise UsageError("parameter", f"None of these experiments has a parameter {unknown[0]!r}.", hint)
    return specs
