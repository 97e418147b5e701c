"""Runs the sides' fresh processes in turns. The same call goes on from where an earlier one was cut off."""

import asyncio
import hashlib
import json
import random
import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES
from agent.core.errors import LabError, UsageError
from agent.core.events import Progress, Step
from agent.core.files import locked
from agent.core.replies import Survey
from agent.core.run import Run, State
from agent.core.store import RunStore, new_id, read_stored
from agent.hosts.pool import Pool
from agent.hosts.slurm import Slurm
from agent.notes.changes import changed_since
from agent.runs import check
from agent.runs.handle import RunHandle
from agent.runs.policy import ModelPolicy
from agent.runs.prepare import Prepared, admit
from agent.worker.blobs import file_digest
from agent.worker.outputs import walk
from agent.workflows.studies.compare.record import RECORD, Comparison, Side, Terms
from agent.workflows.studies.compare.rule import FIRST_LOOK, LAST_LOOK
from agent.workflows.studies.compare.seeds import with_seed
from agent.workflows.studies.compare.statistics import is_settled, unmatched
from agent.workflows.studies.compare.summary import fill
from agent.workflows.studies.runner import RESUME_HINT

# What makes another comparison. A longer time limit, or --allow-busy, is a way to get through the same one.
_IDENTITY = {"host", "size", "seed", "parameters", "arguments", "env", "setup", "metrics", "data", "name"}
_IDENTITY |= {"gpus", "nodes", "torchrun"}
_CODE_AND_SETTINGS = (*SUFFIXES, *SETTINGS_SUFFIXES)


class _Quiet(Progress):
    """Thirty-six logs would bury the result, so only a wait is passed on."""

    def __init__(self, outer: Progress) -> None:
        self._outer = outer

    def step(self, step: Step, detail: str) -> None:
        if step == "run" and self.run and self.run.state is State.QUEUED:
            self._outer.step(step, detail)

    def following(self, run: Run) -> None:
        self.run = run
        self._outer.following(run)

    def notice(self, text: str) -> None:
        self._outer.notice(text)


class Turns:
    """Two sides are compared pair by pair. One side alone is repeated, for the races inside it."""

    def __init__(
        self, pool: Pool, sides: list[Prepared], terms: Terms, progress: Progress, guard: ModelPolicy | None
    ) -> None:
        self._pool, self._sides, self._terms, self._progress, self._guard = pool, sides, terms, progress, guard
        self._workspace, self._store = pool.workspace, RunStore(pool.workspace)
        self._rounds: list[list[Run]] = []

    async def run(self, labels: list[str], fresh: bool, deadline: float | None) -> Comparison:
        """At `deadline`, on the loop's clock, the comparison comes back still running."""
        key = await asyncio.to_thread(self._key)
        taken = UsageError("comparison_running", "Another process is making this comparison.", "Let it finish.")
        with locked(self._workspace.comparisons / ".locks" / key, instead_of_waiting=taken):
            self._record = record = self._open(key, labels, fresh)
            await asyncio.to_thread(self._freeze)
            try:
                state = await self._take_turns(deadline)
            except TimeoutError:
                return record
            except LabError as error:
                if not any(self._store.folder(one).exists() for side in record.sides for one in side.runs):
                    shutil.rmtree(self._frozen(record).parent, ignore_errors=True)  # Nothing has begun.
                    raise
                error.hint = f"{error.hint.partition(' To carry on with the run')[0].rstrip('.')}. {RESUME_HINT}"
                error.context = {"comparison": record.as_json()}
                raise
            await asyncio.to_thread(self._conclude, state)
        return record

    def _key(self) -> str:
        """Edited code or settings make a new one. Not every file does: a log beside a script changes all the time."""
        sides = [
            [
                side.run.model_dump(mode="json", include=_IDENTITY),
                [side.run.source.origin, side.run.source.sha256, side.run.placement.endpoint],
                side.run.slurm and [side.run.slurm["gpu_type"], side.run.slurm["modules"]],
                {name: file_digest(path) for name, path in side.files.items() if path.suffix in _CODE_AND_SETTINGS},
            ]
            for side in self._sides
        ]
        identity = [sides, self._terms.model_dump(), self._guard is not None]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]

    def _open(self, key: str, labels: list[str], fresh: bool) -> Comparison:
        earlier = [read_stored(path, Comparison) for path in self._workspace.comparisons.glob(f"*-{key}/{RECORD}")]
        for record in (record for record in earlier if record.state is State.RUNNING):
            if not fresh and (edited := self._edited(record)):
                self._progress.notice(f"{', '.join(edited)} changed since comparison {record.id} began. Starting over.")
            elif not fresh:
                self._progress.notice(f"Going on with comparison {record.id}, and the files that it began with.")
                return record
            record.state = State.CANCELLED
            record.save(self._workspace)
            shutil.rmtree(self._frozen(record), ignore_errors=True)
        now, runs = datetime.now(UTC), [side.run for side in self._sides]
        name = " vs ".join(dict.fromkeys(run.experiment.removeprefix("gpu_") for run in runs))
        folder = self._workspace.comparisons / f"{new_id(name, now)[:-4]}-{key}"
        record = Comparison(
            id=folder.name,
            kind="fresh" if len(runs) == 2 else "repeat",
            sides=[
                Side(label=label, host=run.host, device=run.device) for label, run in zip(labels, runs, strict=True)
            ],
            terms=self._terms.model_dump(),
            by_model=self._guard is not None,
            lang=runs[0].lang,
            dir=self._workspace.relative(folder),
            created_at=now,
        )
        if count := sum(one.state is State.SUCCEEDED and one.n >= FIRST_LOOK for one in earlier):
            record.warn(
                f"The same comparison was made {count} time(s) before. Picking among them breaks the 5% bound.",
                f"同样的比较之前已做过 {count} 次；从中挑选结果会使 5% 的误报上限失效。",
            )
        return record

    def _edited(self, record: Comparison) -> list[str]:
        """The files that its scripts name, and that are no longer as they were."""
        names = set()
        for run_id in (run_id for side in record.sides for run_id in side.runs[:1]):
            with suppress(FileNotFoundError):
                names |= set(changed_since(self._store.load(run_id), self._workspace))
        return sorted(names)

    def _frozen(self, record: Comparison) -> Path:
        return self._workspace.comparisons / record.id / "frozen"

    def _freeze(self) -> None:
        """Every process gets the files as they were at the start, though the user may be editing meanwhile."""
        for number, side in enumerate(self._sides):
            folder = self._frozen(self._record) / str(number)
            for name, path in () if self._record.sides[number].runs else side.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, folder / name)
            self._sides[number] = replace(side, files=dict(walk(folder)) or side.files)

    async def _take_turns(self, deadline: float | None) -> State:
        while not await asyncio.to_thread(is_settled, self._rounds, self._store, self._terms):
            number = len(self._rounds)
            # Seeded by the id, so that a comparison that goes on keeps the order that it had drawn.
            order = random.Random(f"{self._record.id} {number}").sample(range(len(self._sides)), len(self._sides))
            runs = {}
            for side in order:
                runs[side] = await self._one(side, number, deadline)
                if runs[side].state is not State.SUCCEEDED:
                    return self._stop_for(side, runs[side])
            self._rounds.append([runs[side] for side in sorted(runs)])
            self._record.n = count = len(self._rounds)
            if count == 1 and unmatched(self._rounds, self._store, Terms(findings=self._terms.findings)):
                return State.FAILED  # Or a mistyped key would pass every gate.
        return State.SUCCEEDED

    async def _one(self, side: int, number: int, deadline: float | None) -> Run:
        ids, run, found = self._record.sides[side].runs, None, None
        with suppress(IndexError, FileNotFoundError):
            run = self._store.load(ids[number])
        if run is None or not run.ended:
            total = FIRST_LOOK if number < FIRST_LOOK else LAST_LOOK
            turn = (
                f"pair {number + 1} of {total}, {'AB'[side]}" if self._sides[1:] else f"process {number + 1} of {total}"
            )
            self._progress.step("run", f"{turn}: {self._record.sides[side].label}")
        if run is None:
            run, found = await self._store_next(side, number)
        driver = RunHandle(self._pool, run, _Quiet(self._progress))
        await (driver.start(found) if found else driver.refresh())
        if not driver.run.ended:
            async with asyncio.timeout_at(deadline):  # Only the waiting, so that even the shortest call gets on.
                await driver.wait()
        await driver.finish()
        return driver.run

    async def _store_next(self, side: int, number: int) -> tuple[Run, Survey]:
        first, ids = self._sides[side], self._record.sides[side].runs
        request = Slurm.model_validate(first.run.slurm) if first.run.slurm else None
        found = await self._pool.use(first.profile, lambda channel: check.survey(channel, first.profile, request))
        check.require_usable(found, first.profile.name, first.run.allow_busy, first.run.gpus)
        prepared = with_seed(first, ((first.run.seed or 0) + number) % 2**32)
        run = prepared.run
        run.created_at = datetime.now(UTC)
        run.id = new_id(run.experiment, run.created_at)
        run.dir = self._workspace.relative(self._store.folder(run.id))
        # `run --repeat` is still `run`: its first process writes the note and MEMORY.md.
        run.part_of = self._record.id if number or self._sides[1:] else None
        # The record first: a kill in between then leaves an id with no run, and never a run that it lacks.
        ids[number : number + 1] = [run.id]
        self._record.save(self._workspace)
        if self._guard:
            await admit(self._pool, prepared, self._guard)
        else:
            await asyncio.to_thread(prepared.store, self._workspace)
        return run, found

    def _stop_for(self, side: int, run: Run) -> State:
        """Leaving a failed process out would bias the rest, and trying again could go on for ever."""
        who, why = self._record.sides[side].label, f" ({run.reason})" if run.reason else ""
        self._record.warn(
            f"There is no verdict: a run of {who} ended as {run.state}{why}. See: gpu-experiment status {run.id}",
            f"没有结论：{who} 的一次运行以 {run.state} 结束{why}。详见：gpu-experiment status {run.id}",
        )
        return State.CANCELLED if run.state is State.CANCELLED else State.FAILED

    def _conclude(self, state: State) -> None:
        record, runs = self._record, [run for runs in self._rounds for run in runs]
        fill(record, self._rounds, self._store, state)
        for side, own in zip(record.sides, zip(*self._rounds, strict=True), strict=False):
            if len(names := dict.fromkeys(run.device.name for run in own)) > 1:
                record.warn(f"{side.label} ran on {', '.join(names)}.", f"{side.label} 分别运行于 {'、'.join(names)}。")
        if count := sum(run.disturbed for run in runs):
            record.warn(f"{count} of {len(runs)} runs were disturbed.", f"{len(runs)} 次运行中有 {count} 次受到干扰。")
        record.warnings += unmatched(self._rounds, self._store, self._terms)
        if state is State.SUCCEEDED and record.n < FIRST_LOOK:
            what = ("finding that both sides have", "双方共有的结果") if self._sides[1:] else ("race", "竞速")
            record.warn(f"It stopped early: there is no {what[0]} to judge.", f"已提前结束：没有可判定的{what[1]}。")
        record.conclude(self._workspace, state)
        shutil.rmtree(self._frozen(record), ignore_errors=True)
