"""Owns one run, detached from any connection: waits for its devices, runs the script, records its end.

In a Slurm job there is one on each node, and the first records the outcome of all.
"""

from __future__ import annotations

import contextlib
import os
import signal
from itertools import islice
from pathlib import Path
from typing import Any

from agent.worker import secrets
from agent.worker.files import outputs, stream, views
from agent.worker.folder import RunFolder, read_json
from agent.worker.protocol import WorkerError, as_worker_error
from agent.worker.run.allocation import Allocation, allocate, allocation_of_job
from agent.worker.run.execution import FULL_BYTES, Execution
from agent.worker.run.processes import quote_logs
from agent.worker.run.state import NodeState
from agent.worker.secrets import Masker


def main(path: str) -> None:
    folder = RunFolder(Path(path))
    if not folder.order["job"]:
        alive = folder.keep_alive()
        if folder.claim() is not None:
            _supervise(NodeState(folder), alive)
        return
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # These are for the script, and are dropped until it has started.
        signal.signal(number, lambda *_: None)
    job = f"{os.environ['SLURM_JOB_ID']};{os.environ.get('SLURM_CLUSTER_NAME', '')}"  # As sbatch --parsable names it.
    if folder.claim_for_job(job) and not folder.read("exit.json"):
        _supervise(NodeState(folder), None)


def _supervise(state: NodeState, alive: int | None) -> None:
    # Given back at the end, so that the exit record fits on a disk that the script has filled.
    reserve = state.folder.path / f"reserve-{state.nodes.index}.part"
    allocation = None
    try:
        reserve.write_bytes(os.urandom(FULL_BYTES))
        if not state.has_its_secrets:
            raise WorkerError("secret", "The secrets did not reach the job.", "Remove --export from its directives.")
        _end_stale_idle_watch(state.folder)
        allocation = _allocate(state)
        if allocation and not state.interrupted():
            _prepare_files(state)
            Execution(state, allocation, alive).run()
    except Exception as error:
        problem = as_worker_error(error)
        state.outcome["problem"] = f"{problem.message} {problem.hint}"
    try:
        _record_end(state, allocation, reserve)
    finally:  # Even on a disk that takes no exit record, the host must be switched off.
        _run_hooks(state)


def _end_stale_idle_watch(folder: RunFolder) -> None:
    """End an earlier run's watch, if the profile no longer has `on_idle`."""
    hooks, watch = folder.order["hooks"], read_json(folder.idle_watch)
    if not (hooks and hooks["on_idle"]) and watch and watch["host"] == folder.order["host"]:
        folder.idle_watch.unlink(missing_ok=True)


def _allocate(state: NodeState) -> Allocation | None:
    if job := state.order["job"]:
        signal.signal(signal.SIGTERM, lambda *_: setattr(state, "signalled", True))
        return allocation_of_job(state.order, job)
    return allocate(state.folder, lambda why: state.publish(state="queued", reason=why))


def _prepare_files(state: NodeState) -> None:
    if state.is_first and state.folder.read("before.json") is None:
        state.folder.write("before.json", before := outputs.matching(state.order["collect"]))
        if before:
            state.folder.write("fingerprints.json", stream.fingerprints(before))
    if state.is_first and state.nodes.attempt == 1:
        views.require_intact(state.folder)


def _record_end(state: NodeState, allocation: Allocation | None, reserve: Path) -> None:
    try:
        state.nodes.report(state.outcome)
        if state.is_first:
            _conclude(state, [state.outcome, *state.nodes.others(state.interrupted)])
    finally:
        for lock in allocation.locks if allocation else ():
            os.close(lock)
        reserve.unlink(missing_ok=True)
    if state.is_first:
        name = "stopped.json" if state.undecided else "exit.json"
        state.folder.write(name, {**state.status, "ended_at": state.now()})


def _conclude(state: NodeState, outcomes: list[dict[str, Any]]) -> None:
    """Put the verdict of all nodes in the status, and make the run's files ready to be fetched."""
    folder, status = state.folder, state.status
    failures = sorted((one for outcome in outcomes for one in outcome["failures"]), key=lambda one: one["at"])
    problem = next((outcome["problem"] for outcome in outcomes if outcome["problem"]), None)
    stopped = next((outcome["stopped"] for outcome in outcomes if outcome["stopped"]), None)
    code = status.pop("code", None)
    code = failures[0]["code"] if failures else code
    if folder.cancel_marker.exists() and (code != 0 or folder.is_job):
        stopped = "cancelled"
    with contextlib.suppress(OSError):
        if not state.undecided:  # A requeued job needs its data again.
            overwritten, conflict = views.release(folder, has_run="wall_s" in status)
            status["overwritten"], problem = dict(islice(overwritten.items(), 1000)), conflict or problem
    crashes = [crash for outcome in outcomes for crash in outcome.get("crashes", ())]
    is_whole = not (problem or status.get("disk_full") or any(not crash["caught"] for crash in crashes))
    killed_by = -code if code and code < 0 else None
    exit_code = 128 + killed_by if killed_by else code
    status.update(
        state=stopped or ("succeeded" if code == 0 and is_whole else "failed"),
        crashes=crashes,
        reason=problem,
        exit_code=None if problem else exit_code,
        signal=killed_by,
        failed_rank=failures[0]["rank"] if failures and state.order["torchrun"] else None,
        oom_killed=any(outcome["oom_killed"] for outcome in outcomes),
    )
    with contextlib.suppress(OSError):
        if not (stopped or state.signalled):  # The first to fail goes last, where the tail shows it.
            quote_logs(folder, [failure["rank"] for failure in failures[:4]][::-1])
        status["left_on_host"] = outputs.copy_changed(folder)
        _hide_secrets_in_names(folder, state.hidden)
        status["secret_files"] = _files_with_secrets(folder, state.hidden)


def _hide_secrets_in_names(folder: RunFolder, values: set[str]) -> None:
    """Rename the outputs whose names hold a secret, since the client that finishes the run may not know it."""
    masker = Masker(values)
    for path in outputs.written(folder).values() if values else ():
        name = os.fsencode(path.relative_to(folder.top))
        hidden = os.fsdecode(masker.whole(name))
        if os.fsencode(hidden) != name:
            while os.path.lexists(folder.top / hidden):
                hidden = hidden.replace("***", "****", 1)
            os.renames(path, folder.top / hidden)


def _files_with_secrets(folder: RunFolder, values: set[str]) -> list[str]:
    """Name the outputs, such as a saved configuration, that hold a secret. Later clients may not know the values."""
    known, names = secrets.as_printed(values), []
    for name, path in outputs.readable(outputs.written(folder)).items() if known else ():
        with contextlib.suppress(OSError):
            is_small = path.is_file() and not path.is_symlink() and path.stat().st_size <= secrets.MAX_SEARCHED_BYTES
            if is_small and secrets.holds(path.read_bytes(), known):
                names.append(name)
    return names


def _run_hooks(state: NodeState) -> None:
    hooks = state.order["hooks"]
    if not (hooks and state.is_first):
        return
    from agent.worker.run.hooks import Hooks

    ending = state.status["state"] if "exit_code" in state.status else "failed"
    Hooks(state.folder, hooks, {**state.status, "state": "stopped" if state.undecided else ending}, state.secrets).run()
