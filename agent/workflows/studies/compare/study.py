"""Runs the sides of a comparison in turns, each time in a fresh process."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from agent.core.catalog import SUFFIXES
from agent.core.errors import LabError, UsageError
from agent.core.files import file_digest, list_files, locked
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.run import Run, State
from agent.core.spec import RunSpec
from agent.core.store import RunStore, new_id, read_stored
from agent.core.text import counted
from agent.runs.context import Context
from agent.runs.prepare import Prepared, prepare
from agent.workflows.studies.compare.record import RECORD, Comparison, Side, Terms
from agent.workflows.studies.compare.statistics import FIRST_LOOK, LAST_LOOK, is_settled, unmatched
from agent.workflows.studies.compare.summary import fill
from agent.workflows.studies.inputs import edited_files
from agent.workflows.studies.pairs import another_run, order_of_sides
from agent.workflows.studies.patches import with_patch
from agent.workflows.studies.runner import run_study
from agent.workflows.studies.study import RESUME_HINT, Study, Trial
from gpuexp.signature import as_typed

# A stored comparison is found by a hash of these fields of its runs, so the set can never change.
_FOLDER_FIELDS = {"host", "size", "seed", "parameters", "arguments", "env", "setup", "metrics", "data", "name"}
_FOLDER_FIELDS |= {"gpus", "nodes", "torchrun"}


@dataclass(frozen=True)
class Entrant:
    """A side that is to be run."""

    program: str | None
    host: str | None
    spec: RunSpec
    patch: str | None = None

    @property
    def label(self) -> str:
        options = self.spec
        variables = without_secrets([f"{name}={value}" for name, value in options.env.items()])
        settings = [f"{name}={as_typed(value)}" for name, value in options.parameters.items()]
        program = self.program or line_without_secrets(options.command or "")
        words = [*variables, program, *settings, *without_secrets(options.arguments)]
        return " ".join([*words, "(patched)"] if self.patch else words)

    async def patched(self, context: Context, prepared: Prepared) -> Prepared:
        return await with_patch(context, prepared, self.patch)


async def run_sides(
    context: Context, entrants: list[Entrant], terms: Terms, fresh: bool, wait_s: float | None
) -> Comparison:
    """Compare two sides pair by pair, or repeat one for the races inside it. After `wait_s`, return it unfinished."""
    context.policy.require_asked()
    deadline = None if wait_s is None else asyncio.get_running_loop().time() + wait_s
    # Each side is checked once, and both before either costs anything.
    sides = [await prepare(context, one.program, one.host, one.spec) for one in entrants]
    sides = [await one.patched(context, side) for side, one in zip(sides, entrants, strict=True)]
    study = await asyncio.to_thread(_CompareStudy, context, entrants, sides, terms)
    try:
        with suppress(TimeoutError):
            await run_study(study, fresh=fresh, deadline=deadline)
    except LabError as error:
        if study.runs:
            error.resume_hint, error.context = RESUME_HINT, {"comparison": study.record.as_json()}
        elif hasattr(study, "record"):  # Nothing has run, so there is nothing to resume.
            shutil.rmtree(context.workspace.comparisons / study.record.id, ignore_errors=True)
        raise
    return study.record


def trial_key(number: int, side: int) -> str:
    return f"{number}/{side}"


class Turns:
    """Decides which side runs next, and when to stop. A round is one run of each side."""

    def __init__(self, seed: str, sides: int, terms: Terms, store: RunStore) -> None:
        self._seed, self._sides, self._terms, self._store = seed, sides, terms, store
        self.rounds: list[list[Run]] = []
        self.state = State.RUNNING
        self.failed: tuple[int, Run] | None = None  # The side and the run that ended the comparison.

    def next_side(self, runs: Mapping[str, Run]) -> int | None:
        """Take in the runs that have ended. Return the side that is due in round `len(rounds)`, or None to stop."""
        while self.state is State.RUNNING:
            number = len(self.rounds)
            for side in order_of_sides(self._seed, number, self._sides):
                run = runs.get(trial_key(number, side))
                if run is None or not run.ended:
                    return side
                # Leaving a failed run out would bias the rest, and trying again could go on for ever.
                if run.state is not State.SUCCEEDED:
                    self.state = State.CANCELLED if run.state is State.CANCELLED else State.FAILED
                    self.failed = side, run
                    return None
            self.rounds.append([runs[trial_key(number, side)] for side in range(self._sides)])
            if number == 0 and unmatched(self.rounds, self._store, Terms(findings=self._terms.findings)):
                self.state = State.FAILED  # Otherwise a mistyped --finding would pass every check.
            elif is_settled(self.rounds, self._store, self._terms):
                self.state = State.SUCCEEDED
        return None


class _CompareStudy(Study):
    record: Comparison

    def __init__(self, context: Context, entrants: list[Entrant], sides: list[Prepared], terms: Terms) -> None:
        super().__init__(context)
        self._entrants, self._sides, self._terms, self._workspace = entrants, sides, terms, context.workspace
        self._hash = _folder_hash(sides, terms, context.policy.is_model)

    def lock(self) -> AbstractContextManager[None]:
        taken = UsageError("comparison_running", "Another process is making this comparison.", "Let it finish.")
        return locked(self._workspace.comparisons / ".locks" / self._hash, instead_of_waiting=taken)

    async def load(self, fresh: bool) -> None:
        self.record = record = await asyncio.to_thread(self._open, fresh)
        self._turns = Turns(record.id, len(self._sides), self._terms, self.context.store)
        for side, stored in enumerate(record.sides):
            self.runs |= self.context.store.load_each(
                {trial_key(number, side): run_id for number, run_id in enumerate(stored.runs)}
            )
        await asyncio.to_thread(self._freeze)

    async def next_trials(self) -> list[Trial]:
        side = await asyncio.to_thread(self._turns.next_side, self.runs)
        self.record.n = number = len(self._turns.rounds)
        if side is None:
            return []
        turn = f"{number + 1} of {FIRST_LOOK if number < FIRST_LOOK else LAST_LOOK}"
        turn = f"pair {turn}, {'AB'[side]}" if self._sides[1:] else f"process {turn}"
        entrant, stored = self._entrants[side], self.record.sides[side]
        return [
            Trial(trial_key(number, side), f"{turn}: {stored.label}", entrant.program, entrant.spec, (stored.host,))
        ]

    async def prepare(self, context: Context, trial: Trial, host: str) -> Prepared:
        """Copy the side's first run, with a new id and this round's seed."""
        number, side = map(int, trial.key.split("/"))
        first = self._sides[side]
        # A pair shares its seed and the next has another, so no verdict rests on one initialisation or race order.
        prepared = await another_run(context, first, ((first.run.seed or 0) + number) % 2**32)
        # `run --repeat` is still `run`: its first process writes the note and MEMORY.md.
        prepared.run.part_of = self.record.id if number or self._sides[1:] else None
        return prepared

    def save_member(self, key: str, run_id: str) -> None:
        number, side = map(int, key.split("/"))
        self.record.sides[side].runs[number : number + 1] = [run_id]
        self.record.save(self._workspace)

    def conclude(self) -> None:
        record, rounds, state = self.record, self._turns.rounds, self._turns.state
        if self._turns.failed:
            side, run = self._turns.failed
            reason = f" ({run.reason})" if run.reason else ""
            record.warn("compare.run_failed", side=record.sides[side].label, state=run.state, reason=reason, run=run.id)
        fill(record, rounds, self.context.store, state)
        for stored, own in zip(record.sides, zip(*rounds, strict=True), strict=False):
            if len(names := dict.fromkeys(run.device.name for run in own)) > 1:
                record.warn("compare.several_devices", side=stored.label, devices=", ".join(names))
        if count := sum(run.disturbed for runs in rounds for run in runs):
            record.warn("compare.disturbed", count=count, total=len(rounds) * len(self._sides))
        record.warnings += unmatched(rounds, self.context.store, self._terms)
        if state is State.SUCCEEDED and record.n < FIRST_LOOK:
            record.warn("compare.no_common_finding" if self._sides[1:] else "compare.no_race")
        record.conclude(self._workspace, state)
        shutil.rmtree(self._frozen(record), ignore_errors=True)

    def _open(self, fresh: bool) -> Comparison:
        """Return the unfinished comparison of these sides, or a new one."""
        paths = sorted(path for path in self._workspace.comparisons.glob(f"*/{RECORD}") if self._is_ours(path.parent))
        earlier, notice = [read_stored(path, Comparison) for path in paths], self.context.progress.notice
        for record in (record for record in earlier if record.state is State.RUNNING):
            if not fresh and (edited := self._edited(record)):
                notice(f"{', '.join(edited)} changed since comparison {record.id} began. Starting over.")
            elif not fresh:
                notice(f"Resuming comparison {record.id}, with the files that it began with.")
                return record
            record.state = State.CANCELLED
            record.save(self._workspace)
            shutil.rmtree(self._frozen(record), ignore_errors=True)
        record = self._new_record()
        if count := sum(
            one.state is State.SUCCEEDED and one.n >= FIRST_LOOK and not self._edited(one) for one in earlier
        ):
            record.warn("compare.repeated", count=count, times=counted(count, "time"))
        return record

    def _is_ours(self, folder: Path) -> bool:
        """The hash covers the kit, which an upgrade changes. So it is taken again with any kit that was frozen."""
        if (is_same := folder.name.endswith(f"-{self._hash}")) or not (folder / "frozen").exists():
            return is_same
        sides = []
        for number, side in enumerate(self._sides):
            kit = {f"kit/{name}": path for name, path in list_files(folder / f"frozen/{number}/kit")}
            own = {name: path for name, path in side.files.items() if not name.startswith("kit/")}
            sides.append(replace(side, files=own | kit))
        return folder.name.endswith(_folder_hash(sides, self._terms, self.context.policy.is_model))

    def _new_record(self) -> Comparison:
        now, runs = datetime.now(UTC), [side.run for side in self._sides]
        name = " vs ".join(dict.fromkeys(run.experiment.removeprefix("gpu_") for run in runs))
        folder = self._workspace.comparisons / f"{new_id(name, now)[:-4]}-{self._hash}"
        two_hosts = len({run.host for run in runs}) > 1
        return Comparison(
            id=folder.name,
            kind="fresh" if len(runs) == 2 else "repeat",
            sides=[
                Side(label=f"{one.label} on {run.host}" if two_hosts else one.label, host=run.host, device=run.device)
                for one, run in zip(self._entrants, runs, strict=True)
            ],
            terms=self._terms.model_dump(),
            by_model=self.context.policy.is_model,
            lang=runs[0].lang,
            dir=self._workspace.relative(folder),
            created_at=now,
        )

    def _edited(self, record: Comparison) -> list[str]:
        names, store = set(), self.context.store
        for stored, side in zip(record.sides, self._sides, strict=True):
            with suppress(IndexError, FileNotFoundError, UsageError):
                edited = edited_files(store.load(stored.runs[0]), side.script, side.files, store)
                names |= set(edited).difference(side.run.source.patched)  # Those are in the hash.
        return sorted(names)

    def _frozen(self, record: Comparison) -> Path:
        return self._workspace.comparisons / record.id / "frozen"

    def _freeze(self) -> None:
        """Give every process the files as they were at the start, since the user may be editing them meanwhile."""
        for number, side in enumerate(self._sides):
            folder = self._frozen(self.record) / str(number)
            for name, path in () if self.record.sides[number].runs else side.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, folder / name)
            self._sides[number] = replace(side, files=dict(list_files(folder)) or side.files)


def _folder_hash(sides: list[Prepared], terms: Terms, by_model: bool) -> str:
    """Identify a comparison by its settings and its code. An edit of any other input is found by `_edited`."""
    described = [
        [
            side.run.model_dump(mode="json", include=_FOLDER_FIELDS),
            [side.run.source.origin, side.run.source.sha256, side.run.placement.endpoint],
            side.run.slurm and [side.run.slurm["gpu_type"], side.run.slurm["modules"]],
            {name: file_digest(path) for name, path in side.files.items() if path.suffix in SUFFIXES},
            *(hashlib.sha256(side.made[f"source/{name}"]).hexdigest() for name in side.run.source.patched),
        ]
        for side in sides
    ]
    identity = json.dumps([described, terms.model_dump(), by_model], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
