"""`verify`: run what was stored with a run once more, and say of each finding whether it came back."""

import asyncio
import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from agent.core.errors import UsageError, suggest
from agent.core.events import Progress
from agent.core.files import locked
from agent.core.run import Agreed, Agreement, Run, State, Verification
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.hosts.pool import Pool
from agent.notes import Notebook
from agent.notes.agreement import TOLERANCE, agreement, differences, judge
from agent.results.findings import matches_any
from agent.runs import resume
from agent.runs.handle import RunHandle
from agent.runs.prepare import Prepared, prepare
from agent.worker.outputs import walk

_PART = "verify:"  # A rerun's `part_of`, before the id of the run that it repeats.
# One slow process must not refute a timing, so three decide. A longer run has averaged its noise out, and costs more.
RERUNS_IN_DOUBT, SHORT_S = 3, 300


async def verify(
    pool: Pool,
    run_id: str,
    host: str | None,
    progress: Progress,
    tolerance_pct: float | None = None,
    varies: Sequence[str] = (),
    allow_busy: bool = False,
) -> dict[str, Any]:
    store = RunStore(pool.workspace)
    run = store.find(run_id)
    run = store.find(repeated_by(run) or run.id)  # A rerun stands for the run that it repeats.
    tolerance = TOLERANCE if tolerance_pct is None else tolerance_pct / 100
    _require_verifiable(run, store, tolerance, varies)
    taken = UsageError("verifying", f"Another process is verifying run {run.id}.", "Let it finish, or end it.")
    with locked(store.folder(run.id) / "verifying", instead_of_waiting=taken):
        reruns = _Reruns(pool, store.load(run.id), host or run.host, allow_busy, progress)
        judged = _judged(run, await reruns.up_to(1), tolerance, varies)
        if _only_timings_differ(judged) and (reruns.done[0].wall_s or 0) < SHORT_S:
            progress.notice(f"A timing is off, so the median of {RERUNS_IN_DOUBT} processes decides.")
            judged = _judged(run, await reruns.up_to(RERUNS_IN_DOUBT), tolerance, varies)
        last, verdicts = reruns.done[-1], {one.verdict for one in judged}
        done = Verification(
            at=datetime.now(UTC),
            host=last.host,
            device=last.device,
            reruns=[rerun.id for rerun in reruns.done],
            verdict="differs" if "differs" in verdicts else "unclear" if "unclear" in verdicts else "reproduced",
            findings=judged,
            differences=differences(run, last),
        )

        def keep(stored: Run) -> None:
            stored.verifying = []
            if _has_spoken(last):
                stored.verifications = [*(v for v in stored.verifications if v.device != done.device), done]

        run = await asyncio.to_thread(_publish, store.update(run.id, keep), store)
    about = {"id": run.id, "experiment": run.experiment, "note": run.note, "state": last.state}
    return about | done.model_dump(mode="json")


def withdraw(rerun: Run, store: RunStore) -> Run | None:
    """A verification falls with a retracted rerun. Returns the run that had it."""

    def drop(run: Run) -> None:
        run.verifications = [done for done in run.verifications if rerun.id not in done.reruns]

    if rerun.retracted and (run_id := repeated_by(rerun)) and (store.folder(run_id) / "run.json").is_file():
        return _publish(store.update(run_id, drop), store)
    return None


def _publish(run: Run, store: RunStore) -> Run:
    notebook = Notebook(store.workspace)
    return notebook.update_memory(notebook.write_note(run))


def repeated_by(run: Run) -> str | None:
    return run.part_of.removeprefix(_PART) if run.part_of and run.part_of.startswith(_PART) else None


def _require_verifiable(run: Run, store: RunStore, tolerance: float, varies: Sequence[str]) -> None:
    if not (math.isfinite(tolerance) and 0 < tolerance <= 1):
        raise UsageError("usage", "The tolerance must be above 0 and at most 100.", "Give a percentage, such as 10.")
    if not run.ended:
        raise UsageError("not_ended", f"Run {run.id} is still {run.state}.", f"First: gpu-experiment wait {run.id}")
    if run.state is not State.SUCCEEDED or run.profile or not run.findings:
        why = "profiled" if run.profile else run.state
        message = f"Run {run.id} ({why}) has no findings that count, so there is nothing to verify."
        raise UsageError("no_findings", message, "`gpu-experiment runs` lists the others.")
    if run.retracted:
        hint = f"Name another run, or first: gpu-experiment forget --undo {run.id[-8:]}"
        raise UsageError("no_findings", f"Run {run.id} was retracted, so there is nothing to verify.", hint)
    keys = [finding.key for finding in run.findings]
    for wanted in (wanted for wanted in varies if not any(matches_any(key, [wanted]) for key in keys)):
        hint = f"{suggest(wanted, keys)}Its findings: {', '.join(keys[:20])}."
        raise UsageError("usage", f"--varies {wanted} matches no finding of run {run.id}.", hint)
    folder = store.folder(run.id)
    script, has_kit = folder / "source" / run.source.script, (folder / "kit/gpuexp/__init__.py").is_file()
    is_whole = script.is_file() and hashlib.sha256(script.read_bytes()).hexdigest() == run.source.sha256
    if not is_whole or (run.source.uses_kit and not has_kit):
        message = f"The source or kit stored in {run.dir} has been changed or deleted, so it is not what ran."
        raise UsageError("damaged", message, "Restore it from a backup, or run the experiment afresh.")


def _has_spoken(rerun: Run) -> bool:
    """A rerun that was cancelled or lost says nothing about the findings."""
    return rerun.state not in (State.CANCELLED, State.LOST) and rerun.started_at is not None


def _judged(run: Run, reruns: list[Run], tolerance: float, varies: Sequence[str]) -> list[Agreement]:
    if (last := reruns[-1]).state is State.SUCCEEDED:
        return judge(run, reruns, tolerance, varies)
    verdict: Agreed = "differs" if _has_spoken(last) else "unclear"
    en, zh = f"the rerun did not succeed ({last.state})", f"重跑未成功（{last.state}）"
    return [agreement(finding, None, 0, verdict, en, zh) for finding in run.findings]


def _only_timings_differ(judged: list[Agreement]) -> bool:
    off = [one for one in judged if one.verdict == "differs"]
    return bool(off) and all(one.tolerance for one in off)


class _Reruns:
    """Those of an interrupted verification on the same host are taken up, and not paid for again."""

    def __init__(self, pool: Pool, run: Run, host: str, allow_busy: bool, progress: Progress) -> None:
        self.done: list[Run] = []
        self._pool, self._run, self._host, self._allow_busy, self._progress = pool, run, host, allow_busy, progress
        self._store, self._left = RunStore(pool.workspace), list[Run]()
        for run_id in run.verifying:
            with suppress(FileNotFoundError, UsageError):
                left = self._store.load(run_id)
                if left.host == host and not left.retracted and (_has_spoken(left) or not left.ended):
                    self._left.append(left)

    async def up_to(self, count: int) -> list[Run]:
        """Fewer, if one does not succeed."""
        while len(self.done) < count and all(rerun.state is State.SUCCEEDED for rerun in self.done):
            self._progress.heading(f"Rerun {len(self.done) + 1} of run {self._run.id}")
            new = None if self._left else await self._store_one()
            driver = RunHandle(self._pool, new.run if new else self._left.pop(0), self._progress)
            await driver.carry_on(detach=False, found=new.found if new else None)
            self.done.append(driver.run)
        return self.done

    async def _store_one(self) -> Prepared:
        run, folder, workspace = self._run, self._store.folder(self._run.id), self._pool.workspace
        given = RunSpec(allow_busy=self._allow_busy, timeout_s=run.timeout_s, resume=run.resumed_from)
        options = resume.inherit(given, run, workspace, self._host == run.host)
        # The script is not where it was, so each data folder is told its place.
        data = [_placed(origin, one.at[0]) for origin, one in zip(options.data, run.data, strict=True)]
        nodes = options.nodes or (run.nodes if run.nodes > 1 and not run.directives else None)
        options = options.model_copy(update={"root": str(folder / "source"), "data": data, "nodes": nodes})
        script = None if run.source.command is not None else folder / "source" / run.source.script
        prepared = await prepare(self._pool, script, self._host, options, self._progress)

        rerun = prepared.run
        rerun.part_of, rerun.experiment, rerun.source = _PART + run.id, run.experiment, run.source
        rerun.why = f"To verify run {run.id[-8:]}." if run.lang == "en" else f"验证运行 {run.id[-8:]}。"
        rerun.placement.edited = run.placement.edited
        rerun.secret_env = [] if run.source.by_model else rerun.secret_env
        for then, now in zip(run.data, rerun.data, strict=True):
            now.origin, now.at = then.origin, then.at
        files = {name: path for name, path in prepared.files.items() if name.startswith("carried/")}
        files |= {f"{part}/{name}": path for part in ("source", "kit") for name, path in walk(folder / part)}
        pending = [*(earlier.id for earlier in self.done), rerun.id]
        self._store.update(run.id, lambda stored: setattr(stored, "verifying", pending))
        await asyncio.to_thread(replace(prepared, files=files).store, workspace)
        return prepared


def _placed(origin: str, place: str) -> str:
    _, colon, given = origin.rpartition(":")
    return origin if colon and PurePosixPath(given) == PurePosixPath(place) else f"{origin}:{place}"
