"""Makes an optimisation's runs: of one version of the frozen project, under the guard, without the user's secrets."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agent.core.catalog import Script
from agent.core.files import list_files
from agent.core.profile import Profile
from agent.core.run import Run
from agent.core.spec import RunSpec
from agent.hosts.program import GUARD_FILES
from agent.hosts.transports.base import Ask
from agent.runs.context import Context
from agent.runs.policy import ModelPolicy
from agent.runs.prepare import Prepared, Program, prepare
from agent.runs.upload.bundle import Bundle, kit
from agent.workflows.studies.optimize import evidence
from agent.workflows.studies.optimize.record import Optimization
from agent.workflows.studies.optimize.search import FIRST, Want
from agent.workflows.studies.optimize.versions import CODE_SUFFIXES, Versions
from agent.workflows.studies.pairs import another_run
from agent.workflows.studies.patches import refuse_withheld, require_leave, with_changes, without_credentials

_CHOSEN_CODE = {"command", "setup", "env", "packages"}
_NOT_FOR_A_CHECK = {"arguments", "parameters", "size", "metrics", "torchrun", "nodes", "name", "allow_crashes"}


@dataclass(frozen=True)
class _Allowed(ModelPolicy):
    """A model's policy, once its code has been allowed for the whole study."""

    def check_code(self, script: Script, profile: Profile, spec: RunSpec, given: RunSpec, earlier: Run | None) -> bool:
        return True


class Launcher:
    program: Prepared

    def __init__(self, context: Context, program: Program, script: Script, spec: RunSpec, check: str | None) -> None:
        self._context, self._program, self._script, self._spec, self._command = context, program, script, spec, check
        self._check: Prepared | None = None

    def ask_leave(self, profile: Profile, ask: Ask | None, edit: list[str]) -> None:
        chosen = self._spec.model_dump(include=_CHOSEN_CODE, exclude_defaults=True) | {"check": self._command}
        lines = [f"{key}: {value}" for key, value in chosen.items() if value and self._context.policy.is_model]
        question = f"This study runs a model's changes to {', '.join(edit)}, unseen by you. Run them on {profile.name}?"
        require_leave(profile, ask, "\n".join([*lines, question]))

    async def prepare(self, host: str) -> None:
        """Check the program and its check once, and build their environments."""
        context, spec, script = self._context, self._spec, self._script
        if hasattr(self, "program"):
            return
        if isinstance(policy := context.policy, ModelPolicy):
            context = replace(context, policy=_Allowed(policy.workspace, policy.ask, policy.may_run))
        program = await prepare(context, self._program, host, spec)
        refuse_withheld(program.run)
        if self._command:
            where = {"command": self._command, "root": str(script.folder), "cwd": script.cwd or None}
            own = RunSpec.model_validate(spec.model_dump(exclude_unset=True, exclude=_NOT_FOR_A_CHECK) | where)
            self._check = await prepare(context.silent(), None, host, own)
            refuse_withheld(self._check.run)
        self.program = program

    def files(self) -> Bundle:
        """All that the program or its check is sent with."""
        return without_credentials((self._check.files if self._check else {}) | self.program.files)

    async def run_for(
        self, want: Want, seed: int, record: Optimization, versions: Versions, runs: Mapping[str, Run]
    ) -> Prepared:
        first = self._check if want.kind == "check" and self._check else self.program
        files, made = dict(versions.original), dict(first.made)
        if want.kind == "check":
            files = await asyncio.to_thread(self._with_outputs, files, runs[FIRST], runs[str(want.outputs_of)])
        elif want.kind == "profile":
            files = kit() | files
        else:
            files |= {f"kit/{name}": path for name, path in GUARD_FILES.items()}
            editable = list(await asyncio.to_thread(versions.editable, want.version))
            trace = want.kind == "inspect" and evidence.is_timed_inside(record)
            made[evidence.ORDERS] = json.dumps(
                {"editable": editable, "script": first.script.entry, "trace": trace}
            ).encode()
        changes = await asyncio.to_thread(versions.changes, want.version)
        prepared = with_changes(replace(first, files=files, made=made), changes)
        prepared = await another_run(self._context, prepared, seed)
        prepared.run.part_of, prepared.run.profile = record.id, "torch" if want.kind == "profile" else None
        return prepared

    def _with_outputs(self, project: Bundle, first: Run, run: Run) -> Bundle:
        """Add what `run` wrote. It replaces a file of the project only where the original's `first` run did.

        So a check reads neither an old output that lay in the project, nor expected values that a change overwrote.
        """
        old, room = self._outputs(first), self._context.settings.max_push_mib * 2**20
        files = {name: path for name, path in project.items() if name not in old}
        for name, path in self._outputs(run).items():
            if name not in files and path.stat().st_size <= room:
                room -= path.stat().st_size
                files[name] = path
        return files

    def _outputs(self, run: Run) -> Bundle:
        """A check may read what the program wrote, but no code that it wrote."""
        return {
            f"source/{name}": path
            for name, path in list_files(self._context.store.folder(run.id) / "files")
            if not path.is_symlink() and (path.suffix == ".pth" or not name.endswith((*CODE_SUFFIXES, evidence.REPORT)))
        }
