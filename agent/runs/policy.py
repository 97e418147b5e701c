"""What a caller may do. A person may do everything; a model, which calls through chat or MCP, is limited."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

from agent.core import catalog
from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.profile import Profile, credential_files
from agent.core.run import Run
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.text import counted, printable
from agent.core.workspace import Workspace
from agent.hosts.transports.base import Ask, agrees
from agent.runs.upload.bundle import NOTHING, Bundle
from agent.runs.upload.credentials import is_credential
from agent.runs.upload.withheld import is_hidden

DAY = timedelta(hours=24)
# Runs are read back this far, since one that began long before the last day may still be running.
_LOOK_BACK = timedelta(days=14)
_SHORTEST_RUN_S = 1


@dataclass(frozen=True)
class Policy:
    """A person's policy, which allows everything."""

    workspace: Workspace
    is_model: ClassVar[bool] = False

    def require_asked(self) -> None:
        """Raise an error if no run may be started."""

    def require_person(self, operation: str) -> None:
        if self.is_model:
            raise _not_allowed(f"A model may not use {operation}.", "Ask the user to type it.")

    def inside(self, wanted: str | Path) -> Path:
        """Return the path of a file that the caller may read."""
        return self.workspace.root / wanted

    def find(self, wanted: str) -> Script:
        return catalog.find(self.workspace, wanted)

    def project(self, wanted: Path) -> Path:
        """Return the real path of a folder that the caller may send."""
        return wanted.resolve()

    def check_bundle(self, script: Script, bundle: Bundle) -> None:
        """Raise an error for a file that the caller may not send."""

    def check_data(self, place: Path | str | None, names: Collection[str]) -> None:
        """Raise an error for data that the caller may not link."""

    def check_code(self, script: Script, profile: Profile, spec: RunSpec, given: RunSpec, earlier: Run | None) -> bool:
        """Return whether the run holds a model's code. Such code is no more trusted for being run by a person."""
        return script.by_model or bool(earlier and earlier.source.by_model)


@dataclass(frozen=True)
class ModelPolicy(Policy):
    is_model: ClassVar[bool] = True
    ask: Ask | None = None  # The person at the terminal, if there is one.
    may_run: bool = True  # False while the model answers a question, or a message that says not to run.

    def require_asked(self) -> None:
        if not self.may_run:
            raise UsageError("not_asked", "The user did not ask for a run.", "Answer without one.")

    def inside(self, wanted: str | Path) -> Path:
        """The real path of a workspace file that a model may read."""
        root = self.workspace.root.resolve()
        path = Path(os.path.realpath(root / os.path.expanduser(str(wanted).replace("\0", "?"))))
        if not path.is_relative_to(root):
            raise _not_allowed(f"{wanted} is outside the workspace.", "Ask the user to copy it in.")
        is_hosts = path.is_relative_to(self.workspace.hosts.resolve()) or path in credential_files(self.workspace)
        if is_hosts or is_hidden(path.relative_to(root)) or is_credential(path):
            raise _not_allowed(f"{wanted} may hold secrets.", "list_hosts shows what is known of the hosts.")
        return path

    def find(self, wanted: str) -> Script:
        if catalog.is_path(wanted) and (path := self.inside(wanted)).exists():
            wanted = str(path)
        script = catalog.find(self.workspace, wanted)
        if not script.shipped and self.inside(script.path).is_relative_to(self.workspace.notebook.resolve()):
            raise _not_allowed(f"{wanted} is part of a stored run.", "Run the experiment by its name.")
        return script

    def check_bundle(self, script: Script, bundle: Bundle) -> None:
        for name, path in () if script.shipped else bundle.items():
            # A hidden file is among them only if git tracks it, or the user's script names it.
            is_plain = path.is_relative_to(self.workspace.root) and path.resolve() == path
            if name.startswith("source/") and path != NOTHING and not is_plain:
                self.inside(path)

    def project(self, wanted: Path) -> Path:
        """A place whose files a model may put beside a user's script. What a model may have written is not one."""
        path = self.inside(wanted)
        if any(path.is_relative_to(folder.resolve()) for folder in (self.workspace.notebook, self.workspace.drafts)):
            raise _not_allowed(f"{wanted} holds drafts or stored runs.", "Use `resume` for an earlier run's files.")
        return path

    def check_data(self, place: Path | str | None, names: Collection[str]) -> None:
        if isinstance(place, str):
            raise _not_allowed(f"{place} is outside the workspace.", "Ask the user to push it as a data set.")
        if place:
            # A data set may have half a million files, and the plain ones are as their folder is.
            odd = [name for name in names if is_hidden(Path(name)) or os.path.islink(place / name)]
            for name in {"", *odd, *map(os.path.dirname, names)}:
                self.project(place / name)

    def check_code(self, script: Script, profile: Profile, spec: RunSpec, given: RunSpec, earlier: Run | None) -> bool:
        """Whether the run holds code of a model's, which needs the profile's leave or the person's.

        A variable can load code, as BASH_ENV does. So can a file that a model's code has left in a resumed run.
        """
        words = spec.model_dump(include={"command", "setup", "env", "packages"}, exclude_defaults=True)
        if profile.install == "never" and spec.install in ("auto", "always"):
            words["install"] = spec.install
        # A person's command may be resumed as they gave it, but not on other files or arguments.
        as_it_was = earlier and not any(getattr(given, key) for key in (*words, "root", "cwd", "data", "arguments"))
        parts = [] if as_it_was else [f"{key}: {value}" for key, value in words.items()]
        if script.by_model and script.kind != "command":
            parts.append(script.source.decode(errors="replace"))
        if earlier and earlier.source.by_model:
            parts += [f"The files of run {earlier.id}, which ran a model's code.", earlier.source.command or ""]
        listing = printable("\n".join(parts).replace("\r", "\n"))
        question = f"{listing}\nThe model wrote the above, for {script.name}. Run it on {profile.name}?"
        if parts and not profile.agent_code and not agrees(self.ask, question):
            how = f"`gpu-experiment run {script.name}`" if script.by_model else "`gpu-experiment run`"
            hint = f"The user can run it with {how}, or set agent_code = true there."
            what = "Source, a command, a set-up, variables or packages that a model chose"
            raise _not_allowed(f"{what} may not run on host {profile.name}.", hint)
        return bool(parts)

    def recent_runs(self, profile: Profile) -> list[Run]:
        """A model's runs that count against the profile's caps."""
        if profile.agent_max_gpus is None and profile.agent_gpu_hours_per_day is None:
            return []
        since = datetime.now(UTC) - _LOOK_BACK
        runs = takewhile(lambda run: run.created_at > since, RunStore(self.workspace).newest_first())
        return [run for run in runs if run.by_model and run.host == profile.name]

    def time_limit(self, profile: Profile, gpus: int, timeout_s: float | None) -> float | None:
        """The time limit under which a run fits the caps: its own, or else all that is allowed."""
        runs, allowed_s = self.recent_runs(profile), {}
        in_use = sum(run.total_gpus for run in runs if not run.ended and run.placement.endpoint == profile.endpoint)
        if profile.agent_max_gpus is not None and in_use + gpus > profile.agent_max_gpus:
            raise _over(profile, f"agent_max_gpus is {profile.agent_max_gpus}, and unfinished runs have {in_use}")
        if profile.agent_max_minutes is not None:
            allowed_s[f"agent_max_minutes is {profile.agent_max_minutes:g}"] = profile.agent_max_minutes * 60
        if profile.agent_gpu_hours_per_day is not None:
            left_s = max(profile.agent_gpu_hours_per_day * 3600 - _spent_s(runs), 0) / gpus
            allowed_s[f"agent_gpu_hours_per_day leaves {left_s:.0f} s"] = left_s
        for cap, seconds in allowed_s.items():
            if (timeout_s or _SHORTEST_RUN_S) > seconds:
                raise _over(profile, cap)
        return timeout_s or min(allowed_s.values(), default=None)

    def waived(self, profile: Profile, gpus: int, timeout_s: float | None) -> bool:
        """Whether the run is over a cap and the person lets it past. If they do not, it is refused."""
        try:
            self.time_limit(profile, gpus, timeout_s)
        except UsageError as error:
            limit = f"a limit of {timeout_s:g} s" if timeout_s else "no time limit"
            if agrees(self.ask, f"{error.message} Allow this run, with {counted(gpus, 'GPU')} and {limit}?"):
                return True
            raise
        return False


def _spent_s(runs: Iterable[Run]) -> float:
    """GPU-seconds in the last day. A run whose length is not known counts for its whole time limit."""
    since, total = datetime.now(UTC) - DAY, 0.0
    for run in runs:
        if not run.ended and run.created_at + timedelta(seconds=min(run.timeout_s or 0, 1e9)) > since:
            total += run.total_gpus * (run.timeout_s or DAY.total_seconds())
        elif run.ended and run.started_at:
            length_s = run.wall_s if run.wall_s is not None else run.timeout_s or 0
            total += run.total_gpus * min(length_s, max((run.started_at - since).total_seconds() + length_s, 0))
    return total


def _not_allowed(message: str, hint: str) -> UsageError:
    return UsageError("not_allowed", message, hint)


def _over(profile: Profile, cap: str) -> UsageError:
    message = f"The run is over host {profile.name}'s cap for a model: {cap}."
    return UsageError("over_cap", message, "Ask for less, or wait. Only the user can go past it, by running it.")
