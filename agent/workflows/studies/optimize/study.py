"""`optimize` as a study: it gives the search its runs and proposals, and keeps its record."""

import asyncio
import hashlib
import math
import os
import secrets
import shutil
import tempfile
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from agent.core.errors import LabError, UsageError
from agent.core.files import list_files, locked, write_atomically
from agent.core.messages import in_lang, message
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run, State, total_cost
from agent.core.secrets import known_secrets, masked
from agent.core.spec import RunSpec
from agent.core.store import new_id, read_each
from agent.core.text import duration, printable, tail
from agent.hosts.transports.base import Ask
from agent.notes.changes import changed_since
from agent.notes.memory import OPTIMIZATION
from agent.runs.command import words_of
from agent.runs.context import Context
from agent.runs.prepare import Prepared, Program, check_spec, find_script
from agent.runs.upload.withheld import top_of
from agent.workflows.model.dialogue import credentials
from agent.workflows.studies.optimize import note, proposers
from agent.workflows.studies.optimize import request as requests
from agent.workflows.studies.optimize.briefing import briefing
from agent.workflows.studies.optimize.budget import Meter
from agent.workflows.studies.optimize.evidence import Measured
from agent.workflows.studies.optimize.launcher import Launcher
from agent.workflows.studies.optimize.proposers import NoProposal, Proposer, Task
from agent.workflows.studies.optimize.record import ORIGINAL, Idea, Limit, Optimization
from agent.workflows.studies.optimize.request import MAX_TRIALS, Request
from agent.workflows.studies.optimize.search import FIRST, Refused, Search, Want, baseline_in_words
from agent.workflows.studies.optimize.versions import Versions, protected, require_editable
from agent.workflows.studies.patches import name_in_project
from agent.workflows.studies.runner import run_study
from agent.workflows.studies.study import RESUME_HINT, Study, Trial, folder_key

SEEDS = 2**30  # A script may add a rank or an epoch to its seed.
# A change counts as hanging after this many times the baseline's time, and this long for compiling.
SLOWER, COMPILING_S = 5, 60
FAILURES_IN_A_ROW = 10  # Without a limit of trials, a proposer that keeps failing would use up the night.
IDEA_CHARS = 300
BRIEFING = "briefing/brief.txt"  # For a caller that proposes. It is there only while the search waits for one.


async def optimize(context: Context, program: Program, options: dict[str, Any], ask: Ask | None) -> Optimization:
    context.policy.require_asked()
    request, spec = requests.split(options)
    if request.proposer:
        context.policy.require_person("a proposer command")
    study = await asyncio.to_thread(_OptimizeStudy, context, program, request, spec, ask)
    deadline = None if request.wait_s is None else asyncio.get_running_loop().time() + request.wait_s
    try:
        with suppress(TimeoutError):
            await run_study(study, fresh=request.fresh, deadline=deadline)
    except LabError as error:
        if hasattr(study, "record") and study.record.state is State.RUNNING and error.kind != "patch":
            error.resume_hint, error.context = RESUME_HINT, {"optimization": study.record.as_json()}
        raise
    return study.record


class _OptimizeStudy(Study):
    tolerant = True  # So that a run which was lost with its host is made again.
    record: Optimization

    def __init__(self, context: Context, program: Program, request: Request, spec: RunSpec, ask: Ask | None) -> None:
        super().__init__(context)
        self._program, self._request, self._spec, self._ask = program, request, spec, ask
        self._workspace, self._profile = context.workspace, context.profile(request.host)
        self._script = script = find_script(context, program, spec)
        if script.shipped:
            hint = "Copy its file into your workspace, or start from: gpu-experiment new NAME --kernel"
            raise UsageError("usage", f"{script.name} is shipped with gpu-experiment, so it cannot be edited.", hint)
        check_spec(spec, script)
        requests.require_price(request, self._profile)
        self._terms: dict[str, Any] = {
            "goal": requests.goal_of(request),
            "same": requests.same_of(request),
            "edit": requests.edit_patterns(context, script, request.edit),
            "check": request.check and line_without_secrets(request.check),
            "margin_pct": request.margin_pct,
        }
        # Budgets and the proposer are no part of it, so a search can be given more time or another model.
        place = [script.origin, self._workspace.relative(script.folder), script.cwd, self._profile.name]
        callers = [context.policy.is_model, request.driven]
        self._hash = folder_key(place, repr(self._terms), repr(spec.fingerprint()), spec.name, callers)[:12]
        self._launcher = Launcher(context, program, script, spec, request.check)
        self._want: Want | None = None
        self._told: set[object] = set()
        self._started: str | None = None  # The run that this call started last, until its end is seen.
        self._is_paused = False

    def lock(self) -> AbstractContextManager[None]:
        taken = UsageError("optimization_running", "Another process is making this optimisation.", "Let it finish.")
        return locked(self._workspace.optimizations / ".locks" / self._hash, instead_of_waiting=taken)

    # Opening

    async def load(self, fresh: bool) -> None:
        request = self._request
        record = await asyncio.to_thread(self._earlier, fresh) or await self._begin()
        record.budget = request.budget
        record.command = requests.command_of(self._workspace, request, self._spec, self._script, record.host)
        record.proposer = line_without_secrets(request.proposer or "") or ("" if request.driven else self._model)
        self.record, self._versions = record, Versions(self._workspace, record)
        self.runs |= await asyncio.to_thread(self.context.store.load_each, record.runs)
        for key, run in list(self.runs.items()):
            # The original's failure in the last comparison says nothing against the changes.
            may_pass = key.startswith("last/") and key.endswith(f"/{ORIGINAL}") and run.ended and not run.has_results
            if run.state in (State.CANCELLED, State.LOST) or (may_pass and not run.retracted):
                self._set_aside(key)
        self._told = {trial.number for trial in record.trials if trial.verdict != "open"}
        self._resumed_at = len(record.trials)
        self._meter = Meter(record, self.runs, self._profile.price_per_hour)
        self._steps = Search(record).steps()
        self._want = next(self._steps)

    @property
    def _model(self) -> str:
        return self._request.model or self.context.settings.model

    def _earlier(self, fresh: bool) -> Optimization | None:
        paths = self._workspace.optimizations.glob(f"*-{self._hash}/{OPTIMIZATION}")
        records = [one for one in read_each(paths, Optimization, _raise) if one.state is not State.CANCELLED]
        if not records:
            return None
        record, notice = max(records, key=lambda one: one.created_at), self.context.progress.notice
        versions = Versions(self._workspace, record)
        edited = versions.edited_by_user(self._script.folder)
        for first in self.context.store.load_each({FIRST: record.runs.get(FIRST, "-")}).values():
            edited += [name for name in changed_since(first, self._workspace) if not name.startswith("gpuexp/")]
            edited = [name for name in edited if name not in self._outputs(first)]
        if edited and not fresh:
            notice(
                f"{', '.join(sorted(set(edited))[:10])} changed since optimisation {record.id} began. Starting over."
            )
        elif versions.original and not fresh:
            notice(f"Resuming optimisation {record.id}, with the files that it began with.")
            return record
        if record.state is State.RUNNING:
            record.state = State.CANCELLED
            note.write(self._workspace, record)
        return None

    async def _begin(self) -> Optimization:
        self._require_proposer()
        approved = self._ask_leave()
        await self._launcher.prepare(self._profile.name)
        files, run = await asyncio.to_thread(self._launcher.files), self._launcher.program.run
        await asyncio.to_thread(require_editable, self._terms["edit"], files)
        script, now = self._script, datetime.now(UTC)
        folder = self._workspace.optimizations / f"{new_id(f'optimize {run.experiment}', now)[:-4]}-{self._hash}"
        named = (os.path.normpath(os.path.join(script.cwd, word)) for word in words_of(self._request.check or ""))
        record = Optimization(
            id=folder.name,
            experiment=run.experiment,
            script=script.origin,
            host=run.host,
            device=run.device,
            **self._terms,
            protected=protected(self._terms["edit"], {script.entry, *named}, files),
            apply_in=self._workspace.relative(top_of(script.folder, self._workspace)),
            by_model=self.context.policy.is_model,
            approved=approved,
            lang=run.lang,
            dir=self._workspace.relative(folder),
            created_at=now,
        )
        await asyncio.to_thread(Versions(self._workspace, record).freeze, files)
        return record

    def _require_proposer(self) -> None:
        if not (self._request.driven or self._request.proposer or credentials()):
            hint = "Set ANTHROPIC_API_KEY, or name a program that edits the files with --proposer CMD."
            raise UsageError("api_key", "The model proposes the changes, and there is no API key.", hint)

    def _ask_leave(self) -> bool:
        """Return whether the person agreed. Someone with all rights who brings their own patches is not asked."""
        if self._request.driven and not self.context.policy.is_model:
            return False
        self._launcher.ask_leave(self._profile, self._ask, self._terms["edit"])
        return not self._profile.agent_code

    async def _make_ready(self) -> None:
        """Only once there is something to do, so that a finished study needs no host."""
        if not hasattr(self._launcher, "program"):
            self.record.approved = self.record.approved or self._ask_leave()
            await self._launcher.prepare(self._profile.name)

    # Feeding the search

    async def next_trials(self) -> list[Trial]:
        if problem := self.stopped or next(iter(self.errors.values()), None):
            raise problem
        try:
            while True:
                took_s, want = self._meter.read(), self._want
                if want is None:
                    await self._propose()
                    if self._is_paused:
                        return []
                elif self._must_run(want, took_s):
                    await self._make_ready()
                    await self._tell()
                    return [Trial(want.key, want.title, self._program, self._spec, (self._profile.name,))]
                run = self.runs.get(want.key) if want else None
                measured = await asyncio.to_thread(Measured.of, run, self.context.store.folder(run.id)) if run else None
                try:
                    self._want = self._steps.send(measured)
                except StopIteration:
                    self._report()
                    return []
        except UsageError as error:
            if self.record.baseline is None and error.kind in ("baseline", "usage"):  # There is nothing to resume.
                self.record.state = State.FAILED
                await asyncio.to_thread(shutil.rmtree, self.record.folder(self._workspace), ignore_errors=True)
            raise

    def _must_run(self, want: Want, took_s: float) -> bool:
        """Whether a run is to be started or followed. If not, it has ended, or the budget has no room for it."""
        record, run = self.record, self.runs.get(want.key)
        if run and not run.ended:
            return True
        if run and run.id == self._started and run.wall_s is not None:
            self._started = None
            record.overhead_s += (max(took_s - run.wall_s, 0) - record.overhead_s) * (0.3 if record.overhead_s else 1)
            record.device = run.device if want.key == FIRST else record.device
        if (
            run
            and run.state in (State.CANCELLED, State.LOST)
            and (run.state is State.CANCELLED or not record.open_trial)
        ):
            raise UsageError(
                "interrupted", f"Run {run.id} was {run.state}, so the search has stopped.", "Nothing is lost."
            )
        timed_out = run and run.state is State.TIMED_OUT and (run.wall_s or 0) + 1 >= (run.timeout_s or math.inf)
        was_cut = run and timed_out and (run.timeout_s or 0) < self._time_limit_s(want)
        if run and not (was_cut and self._meter.seconds_left(want.stage)) and want.seed in (None, run.seed):
            return False
        self._set_aside(want.key)
        limit = self._meter.used_up(want.stage)
        if limit and want.stage != "last":
            record.stopped_by = limit
        return limit is None

    def _set_aside(self, key: str) -> None:
        """A run that does not count has still been paid for."""
        if (run_id := self.record.runs.pop(key, None)) and self.context.store.folder(run_id).is_dir():
            self.record.runs[f"unused/{run_id}"] = run_id
            self.runs |= {f"unused/{run_id}": self.runs.pop(key)} if key in self.runs else {}

    def _time_limit_s(self, want: Want) -> float:
        baseline, own = self.record.baseline, self._spec.timeout_s
        usual = math.ceil(SLOWER * baseline.wall_s) + COMPILING_S if baseline and want.stage != "baseline" else math.inf
        cap = self._profile.agent_max_minutes if self.context.policy.is_model else None
        slowed = SLOWER if want.kind in ("inspect", "profile") else 1
        return min((own or usual) * slowed, math.inf if cap is None else cap * 60)

    async def prepare(self, context: Context, trial: Trial, host: str) -> Prepared:
        want, seed, used = self._want, None, {run.seed for run in self.runs.values()}
        assert want is not None
        while seed is None or seed in used:
            seed = secrets.randbelow(SEEDS)
        seed = seed if want.seed is None else want.seed
        prepared = await self._launcher.run_for(want, seed, self.record, self._versions, self.runs)
        limit_s = min(self._time_limit_s(want), max(self._meter.allowance_s(want.stage), 0.001))
        prepared.run.timeout_s = limit_s if math.isfinite(limit_s) else None
        return prepared

    def save_member(self, key: str, run_id: str) -> None:
        self._set_aside(key)
        self.record.runs[key], self.record.state = run_id, State.RUNNING
        self._started = run_id
        self.record.save(self._workspace)

    async def _tell(self) -> None:
        if self._report() and self.record.state is State.RUNNING:
            await asyncio.to_thread(note.write, self._workspace, self.record)

    def _report(self) -> bool:
        """Tell the user what is new, and return whether anything was."""
        record, progress, count = self.record, self.context.progress, len(self._told)
        if record.baseline and "baseline" not in self._told:
            progress.heading(f"Baseline: {baseline_in_words(record)}")
            self._told.add("baseline")
            for warning in record.warnings:
                progress.notice(in_lang(record.lang, warning.text, warning.text_zh))
        for trial in (one for one in record.trials if one.verdict != "open" and one.number not in self._told):
            self._told.add(trial.number)
            runs = [run for key, run in self.runs.items() if key.startswith(f"{trial.number}/")]
            trial.runs, trial.cost = [run.id for run in runs], total_cost(runs)
            progress.notice(
                f"Trial {trial.number} {trial.verdict}. {in_lang(record.lang, trial.reason, trial.reason_zh)}"
            )
        return len(self._told) > count

    # Proposals

    def _limit_reached(self) -> Limit | None:
        trials, most = self.record.trials, self.record.budget.trials
        if len(trials) >= (most or MAX_TRIALS):
            return "trials"
        untried = [trial for trial in trials[-FAILURES_IN_A_ROW:] if not trial.runs and trial.number > self._resumed_at]
        return "proposer" if not most and len(untried) == FAILURES_IN_A_ROW else self._meter.used_up("search")

    def _proposer(self) -> Proposer | None:
        request, record = self._request, self.record
        if request.proposer:
            return proposers.by_command(self.context, request.proposer)
        if not request.driven:
            self._require_proposer()
            return proposers.by_model(self.context, self._model, record.tokens)
        if request.patch is None or (record.trials and record.trials[-1].submitted == patch_digest(request.patch)):
            return None
        return proposers.by_patch(request.patch, request.idea, partial(name_in_project, self.context, self._script))

    async def _propose(self) -> None:
        """Add a trial to the record, unless the search is over or its caller has nothing more for now."""
        record, request = self.record, self._request
        await self._tell()
        was_finished, record.stopped_by = record.stopped_by == "finish", self._limit_reached()
        if record.stopped_by:
            return
        if (proposer := self._proposer()) is None:
            self._is_paused = not (request.finish or was_finished)
            record.stopped_by = None if self._is_paused else "finish"
            return
        await self._make_ready()
        trial = Idea(number=len(record.trials) + 1, parent=record.best)
        trial.submitted = request.patch and patch_digest(request.patch)
        self.context.progress.heading(f"Trial {trial.number}")
        folder = Path(tempfile.mkdtemp(prefix="gpu-experiment-")).resolve()
        try:
            await self._ask_for(trial, proposer, folder)
        except Refused as refused:
            trial.close(refused.why)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        record.trials.append(trial)
        (record.folder(self._workspace) / BRIEFING).unlink(missing_ok=True)
        record.state, record.gain, record.last, record.patch = State.RUNNING, None, None, None
        await asyncio.to_thread(record.save, self._workspace)

    async def _ask_for(self, trial: Idea, proposer: Proposer, folder: Path) -> None:
        """The copy is outside the workspace, so that a proposer finds no notebook, profile or repository above it."""
        script, scratch = self._script, folder / "project"
        task = Task(trial.number, scratch, scratch / script.cwd, folder / "brief.md")
        task.start.mkdir(parents=True)
        await asyncio.to_thread(self._versions.check_out, trial.parent, scratch)
        await asyncio.to_thread(self._write_briefing, task.brief)
        limit_s = min(self._request.proposer_timeout_s, self._meter.seconds_left("search").get("hours", math.inf))
        try:
            async with asyncio.timeout(limit_s):
                idea = await proposer(task)
        except (TimeoutError, NoProposal) as error:
            why = self._shown(str(error)) or f"it took over {duration(limit_s)}."
            raise Refused(message("optimize.proposer_failed", why=why)) from error
        trial.idea = self._shown(idea)
        if trial.idea:
            self.context.progress.notice(trial.idea)
        last_error = self._shown("".join(tail(task.errors, 1)))
        await asyncio.to_thread(self._versions.take_in, trial, scratch, self._outputs(self.runs[FIRST]), last_error)

    def _write_briefing(self, path: Path) -> None:
        words = [line_without_secrets(self._spec.command or "") or self._script.entry]
        invocation = " ".join(words + without_secrets(self._spec.arguments))
        write_atomically(path, briefing(self._workspace, self.record, self._versions, self._script, invocation))

    def _shown(self, text: str) -> str:
        text = masked(printable(text.encode(errors="replace").decode()), known_secrets(self._workspace))
        return " ".join(text.split())[:IDEA_CHARS]

    def _outputs(self, run: Run) -> set[str]:
        return {name for name, _ in list_files(self.context.store.folder(run.id) / "files")}

    # The end

    def conclude(self) -> None:
        record, workspace = self.record, self._workspace
        record.state = State.RUNNING if self._is_paused else State.SUCCEEDED
        if self._is_paused:
            self._write_briefing(record.folder(workspace) / BRIEFING)
        elif record.best:
            top = top_of(self._script.folder, workspace)
            prefix = os.path.join(self._script.folder.relative_to(top), "").removeprefix("./")
            write_atomically(record.folder(workspace) / note.PATCH, self._versions.patch(record.best, prefix))
        vars(record).update(vars(note.as_its_runs_give(record, self.context.store)))
        note.write(workspace, record)


def patch_digest(patch: str) -> str:
    return hashlib.sha256(patch.encode(errors="replace")).hexdigest()[:16]


def _raise(error: UsageError) -> None:
    raise error
