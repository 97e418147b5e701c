"""`verify`: reruns what was stored with a run, and says of each finding whether it came back."""

import hashlib
import math
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from agent.core.errors import UsageError, suggest
from agent.core.files import list_files, locked
from agent.core.messages import message
from agent.core.packages import read_packages
from agent.core.run import VERIFY_PREFIX, Agreed, Agreement, Remark, Run, State, Verification
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.notes.changes import TOLERANCE, agreement, explanations, judge
from agent.results.findings import matches_any
from agent.runs import resume
from agent.runs.context import Context
from agent.runs.prepare import Prepared, prepare
from agent.workflows.publish import on_run_revised, resolve_original_run
from agent.workflows.studies.runner import run_study
from agent.workflows.studies.study import Study, Trial

# One slow process must not refute a timing, so three decide. A longer run has averaged its noise out, and costs more.
RERUNS_IN_DOUBT, SHORT_S = 3, 300


class Request(Strict):
    tolerance_pct: float | None = None
    varies: list[str] = []
    allow_busy: bool = False


class Verified(Verification):
    """A verification with the run that it is about. `state` is the last rerun's."""

    id: str
    experiment: str
    note: str | None
    state: State


async def verify(context: Context, run_id: str, host: str | None, options: dict[str, Any]) -> Verified:
    request, run = validate(Request, options, "usage", "verify"), resolve_original_run(context.store, run_id)
    study = _VerifyStudy(context, context.store.find(run.verifies or run.id), host, request)
    await run_study(study)
    return study.result


class _VerifyStudy(Study):
    shows_logs = True
    result: Verified

    def __init__(self, context: Context, run: Run, host: str | None, request: Request) -> None:
        super().__init__(context)
        self._run, self._host, self._request = run, host or run.host, request
        self._tolerance = TOLERANCE if request.tolerance_pct is None else request.tolerance_pct / 100
        self._folder = context.store.folder(run.id)
        self._done: list[Run] = []
        _require_verifiable(run, context.store, self._tolerance, request.varies)

    def lock(self) -> AbstractContextManager[None]:
        taken = UsageError(
            "verifying", f"Another process is verifying run {self._run.id}.", "Let it finish, or end it."
        )
        return locked(self._folder / "verifying", instead_of_waiting=taken)

    async def load(self, fresh: bool) -> None:
        """The reruns of an interrupted verification on the same host are not paid for again."""
        self.runs |= self.context.store.load_each(
            {run_id: run_id for run_id in self.context.store.load(self._run.id).verifying}
        )
        usable = [run for run in self.runs.values() if run.host == self._host and not run.retracted]
        usable = [run for run in usable if _is_evidence(run) or not run.ended]
        self.runs = {str(number): run for number, run in enumerate(usable, 1)}

    async def next_trials(self) -> list[Trial]:
        while self._needs_another():
            key = str(len(self._done) + 1)
            if key not in self.runs or not self.runs[key].ended:
                if key == "2":
                    self.context.progress.notice(
                        f"A timing differs, so the median of {RERUNS_IN_DOUBT} reruns decides."
                    )
                script = (
                    None if self._run.source.command is not None else self._folder / "source" / self._run.source.script
                )
                return [Trial(key, f"Rerun {key} of run {self._run.id}", script, self._spec(), (self._host,))]
            self._done.append(self.runs[key])
        return []

    def _needs_another(self) -> bool:
        if not self._done:
            return True
        if self._done[-1].state is not State.SUCCEEDED or len(self._done) == RERUNS_IN_DOUBT:
            return False
        differing = [one for one in self._judge(self._done[:1]) if one.verdict == "differs"]
        return bool(differing) and all(one.tolerance for one in differing) and (self._done[0].wall_s or 0) < SHORT_S

    def _spec(self) -> RunSpec:
        run = self._run
        given = RunSpec(allow_busy=self._request.allow_busy, timeout_s=run.timeout_s, resume=run.resumed_from)
        spec = resume.inherit(given, run, self.context.workspace, self._host == run.host)
        # The script is not where it was, so each data folder is told its place.
        data = [
            _placed(origin, os.path.relpath(one.at[0], run.source.cwd or "."))
            for origin, one in zip(spec.data, run.data, strict=True)
        ]
        nodes = spec.nodes or (run.nodes if run.nodes > 1 and not run.directives else None)
        return spec.model_copy(update={"root": str(self._folder / "source"), "data": data, "nodes": nodes})

    async def prepare(self, context: Context, trial: Trial, host: str) -> Prepared:
        prepared = await prepare(context, trial.program, host, trial.spec, versions=read_packages(self._folder))
        run, rerun = self._run, prepared.run
        rerun.part_of, rerun.experiment, rerun.source = VERIFY_PREFIX + run.id, run.experiment, run.source
        rerun.why = message("studies.rerun_purpose", run=run.id[-8:]).in_lang(run.lang)
        rerun.placement.edited = run.placement.edited
        rerun.secret_env = [] if run.source.by_model else rerun.secret_env
        for then, now in zip(run.data, rerun.data, strict=True):
            now.origin, now.at = then.origin, then.at
        files = {name: path for name, path in prepared.files.items() if name.startswith("carried/")}
        for part in ("source", "kit", "git"):
            files |= {f"{part}/{name}": path for name, path in list_files(self._folder / part)}
        return replace(prepared, files=files, made={})

    def save_member(self, key: str, run_id: str) -> None:
        ids = [*(rerun.id for rerun in self._done), run_id]
        self.context.store.update(self._run.id, lambda stored: setattr(stored, "verifying", ids))

    def _judge(self, reruns: list[Run]) -> list[Agreement]:
        if (last := reruns[-1]).state is State.SUCCEEDED:
            return judge(self._run, reruns, self._tolerance, self._request.varies)
        verdict: Agreed = "differs" if _is_evidence(last) else "unclear"
        why = message("studies.rerun_failed", state=last.state)
        return [agreement(finding, None, 0, verdict, why) for finding in self._run.findings]

    def conclude(self) -> None:
        store, last, judged = self.context.store, self._done[-1], self._judge(self._done)
        verdicts = {one.verdict for one in judged}
        done = Verification(
            at=datetime.now(UTC),
            host=last.host,
            device=last.device,
            reruns=[rerun.id for rerun in self._done],
            verdict="differs" if "differs" in verdicts else "unclear" if "unclear" in verdicts else "reproduced",
            findings=judged,
            differences=list(map(Remark.of, explanations(self._run, last, store))),
        )

        def keep(stored: Run) -> None:
            stored.verifying = []
            if _is_evidence(last):
                stored.verifications = [*(one for one in stored.verifications if one.device != done.device), done]

        run = on_run_revised(store, store.update(self._run.id, keep))
        self.result = Verified(id=run.id, experiment=run.experiment, note=run.note, state=last.state, **dict(done))


def _require_verifiable(run: Run, store: RunStore, tolerance: float, varies: list[str]) -> None:
    if not (math.isfinite(tolerance) and 0 < tolerance <= 1):
        raise UsageError("usage", "The tolerance must be above 0 and at most 100.", "Give a percentage, such as 10.")
    if not run.ended:
        raise UsageError("not_ended", f"Run {run.id} is still {run.state}.", f"First: gpu-experiment wait {run.id}")
    if run.state is not State.SUCCEEDED or run.profile or not run.findings:
        why = "profiled" if run.profile else run.state
        problem = f"Run {run.id} ({why}) has no findings that count, so there is nothing to verify."
        raise UsageError("no_findings", problem, "`gpu-experiment runs` lists the others.")
    if run.retracted:
        hint = f"Name another run, or first: gpu-experiment forget --undo {run.id[-8:]}"
        raise UsageError("no_findings", f"Run {run.id} was retracted, so there is nothing to verify.", hint)
    keys = [finding.key for finding in run.findings]
    if unmatched := [wanted for wanted in varies if not any(matches_any(key, [wanted]) for key in keys)]:
        hint = f"{suggest(unmatched[0], keys)}Its findings: {', '.join(keys[:20])}."
        raise UsageError("usage", f"--varies {unmatched[0]} matches no finding of run {run.id}.", hint)
    folder = store.folder(run.id)
    script, has_kit = folder / "source" / run.source.script, (folder / "kit/gpuexp/__init__.py").is_file()
    is_whole = script.is_file() and hashlib.sha256(script.read_bytes()).hexdigest() == run.source.sha256
    if not is_whole or (run.source.uses_kit and not has_kit):
        problem = f"The source or kit stored in {run.dir} has been changed or deleted, so it is not what ran."
        raise UsageError("damaged", problem, "Restore it from a backup, or run the experiment again.")


def _is_evidence(rerun: Run) -> bool:
    """A rerun that was cancelled or lost says nothing about the findings."""
    return rerun.state not in (State.CANCELLED, State.LOST) and rerun.started_at is not None


def _placed(origin: str, place: str) -> str:
    _, colon, given = origin.rpartition(":")
    return origin if colon and PurePosixPath(given) == PurePosixPath(place) else f"{origin}:{place}"
