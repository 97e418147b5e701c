"""Runs the script on one node, within its limits, until it and the work that it started have ended."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agent.worker.devices import gpus
from agent.worker.devices.telemetry import Telemetry, Watch, reported_use
from agent.worker.files import views
from agent.worker.folder import BEAT_S, MAX_LISTED, PACKAGES, READY, RunFolder, read_json, telemetry_name
from agent.worker.proc import cpu_name
from agent.worker.protocol import WorkerError
from agent.worker.run import crashes, processes
from agent.worker.run.allocation import Allocation
from agent.worker.run.processes import Ranks
from agent.worker.run.state import Clock, NodeState

TICK_S = 0.1
FULL_BYTES = 64 * 2**10  # A disk with less room than this counts as full.
OTHER_RANKS_WAIT_S = 1  # After one rank fails, the others get this long to say why they did too.
SIGNAL_WAIT_S = 0.2  # Slurm's SIGTERM may reach the script before the supervisor.


class Execution:
    """Fills in the `status` and `outcome` of its node's state."""

    def __init__(self, state: NodeState, allocation: Allocation, alive: int | None) -> None:
        self.state, self.allocation, self.alive = state, allocation, alive
        self.folder, self.order, self.outcome = state.folder, state.order, state.outcome
        argv = [_python(self.folder), *state.argv] if self.order["python"] else state.argv
        self.ranks = Ranks(self.folder, argv, [*allocation.locks, *filter(None, [alive])], state.hidden)
        name = f"{state.nodes.attempt}-{state.nodes.index}"
        self.witnesses = crashes.Witnesses(self.folder, name, self.order["script"])
        self.watching = self.witnesses.variables(for_bash=not self.order["only_python"])
        self.lock_stamps, self.oom_kills = self._lock_stamps(), processes.oom_kills()
        self.new_signals: Callable[[], list[int]] = list
        if state.in_step:
            from agent.worker.slurm.tasks import BatchSignals

            self.new_signals = BatchSignals(self.folder).new
        self._announce_start()
        self.watch = Watch(self.folder.mark, allocation.gpus, self.order["stall_s"])
        self.clock = Clock(self.folder.is_job)

    def _announce_start(self) -> None:
        gpus, disturbed = self.allocation.gpus, self.allocation.disturbed
        self.state.publish(state="running", reason=None, gpus=gpus, started_at=self.state.now(), disturbed=disturbed)
        if self.folder.is_job:  # The survey saw only the login node.
            machine = {"node": platform.node(), "cpu": cpu_name(), "python": platform.python_version()}
            self.state.publish(machine=machine)

    def run(self) -> None:
        ranks, nodes = self.ranks, self.state.nodes
        path = self.folder.path / telemetry_name(nodes.index)
        telemetry = Telemetry(path, nodes.count, self.allocation.gpus, self.clock.now)
        try:
            for rank in _rank_variables(self.state):
                environment = _environment(self.state, self.allocation, rank) | self.watching
                with processes.marking(self.folder.mark):
                    ranks.spawn(int(rank.get("RANK", 0)), environment)
            self.watch.start()
            telemetry.follow([child.pid for child in ranks.children])
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's usual warning to save a checkpoint.
                signal.signal(number, lambda number, _: ranks.signal(number))
            self._follow()
        finally:
            self.watch.done.set()
            telemetry.stop()
            self._end_processes()
        self._record()

    def _follow(self) -> None:
        ranks = self.ranks
        self._wait(lambda: ranks.ended)
        exited_well = ranks.children and ranks.ended and not (ranks.failures or self.outcome["stopped"])
        alive, followed = self._follow_background() if exited_well else (set(), set())
        if self.folder.is_job or not (ranks.ended or self.outcome["stopped"]):
            time.sleep(OTHER_RANKS_WAIT_S if ranks.failures or not ranks.ended else SIGNAL_WAIT_S)
        if exited_well:
            self.outcome["crashes"] = self._hidden_crashes(alive, followed)
        self.outcome["failures"] = ranks.failures

    def _wait(self, done: Callable[[], bool]) -> None:
        self.outcome["stopped"] = self._why_stop(done)
        self.state.status["wall_s"] = self.clock.elapsed_s

    def _why_stop(self, done: Callable[[], bool]) -> str | None:
        """Wait until the work is done, or a rank fails anywhere. Return why they must be stopped, if they must."""
        ranks, limit_s, beat_at = self.ranks, self.order["timeout_s"], self.clock.started
        # Only the first node looks for a stall, since the others' ranks are often silent.
        stall_s = self.order["stall_s"] if self.state.is_first else None
        while not (done() or ranks.failures or self.state.nodes.any_failed()):
            for number in self.new_signals():
                if number == signal.SIGTERM:
                    signal.raise_signal(number)
                else:
                    ranks.signal(number)
            if self.state.interrupted():
                return "cancelled"
            if limit_s is not None and self.clock.elapsed_s >= limit_s:
                return "timed_out"
            idle_s = self.clock.since(max(ranks.printed_at, self.watch.worked_at))
            if stall_s is not None and idle_s >= stall_s:
                self.state.status["stalled"] = True
                return "timed_out"
            if self.alive is not None and time.monotonic() >= beat_at:
                os.utime(self.alive)
                beat_at += BEAT_S
            ranks.changed.wait(TICK_S)
            ranks.changed.clear()
        return None

    def _living(self) -> processes.Family:
        return processes.family(self.folder.mark, self.ranks.children[0].pid, {})

    def _follow_background(self) -> tuple[set[int], set[int]]:
        """Wait for work that the script left running. Return the pids that were last seen alive, and those awaited."""
        followed: set[int] = set()
        while (members := self._living()) and not self.outcome["stopped"]:
            from agent.worker.run import background

            time.sleep(background.SETTLE_S)
            records = crashes.records(self.witnesses.path)
            work, others = background.classify(self._living(), self.order["script"], self.witnesses.scripts(), records)
            self.state.status["stopped_jobs"] = [self.state.masked(job.name) for job in others]
            if not work:
                break
            roots, name = {job.root for job in work}, self.state.masked(work[0].name)
            followed |= roots
            self.state.publish(reason=f"the script has ended; waiting for {name}, which it started")
            self._wait(partial(background.have_ended, roots))
        return set(members), followed

    def _hidden_crashes(self, alive: set[int], followed: set[int]) -> list[dict[str, Any]]:
        if self.outcome["stopped"] or self.state.interrupted():  # Then the work was cut short, and did not crash.
            followed = set()
        known = {*alive, *(child.pid for child in self.ranks.children)} - followed
        found = self.witnesses.crashes(known, followed, processes.oom_kills() > self.oom_kills)
        masked, allowed = self.state.masked, self.order["allow_crashes"]
        return [
            {"program": masked(crash.program), "what": masked(crash.what), "caught": crash.caught or allowed}
            for crash in found[:MAX_LISTED]
        ]

    def _end_processes(self) -> None:
        stopped = self.outcome["stopped"]
        if stopped and self.folder.is_job and not self.state.in_step:
            from agent.worker.slurm.commands import command

            with contextlib.suppress(WorkerError):  # The job's tasks on other nodes are out of our reach.
                command("scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"])
        self.ranks.end(self.order["grace_s"] if stopped else processes.GRACE_S)

    def _lock_stamps(self) -> list[int]:
        return [os.fstat(lock).st_mtime_ns for lock in self.allocation.locks]

    def _disturbance(self) -> str | None:
        if self.clock.suspended_s:
            return f"Slurm suspended the job for {self.clock.suspended_s:.0f} s"
        if self.allocation.disturbed:
            return self.allocation.disturbed
        if self._lock_stamps() != self.lock_stamps:
            return "another run was started beside it, with --allow-busy"
        return self.watch.disturbed

    def _record(self) -> None:
        killed = any(failure["code"] in (-9, 137) for failure in self.outcome["failures"])
        self.outcome["oom_killed"] = killed and processes.oom_kills() > self.oom_kills
        disk = shutil.disk_usage(self.folder.path)
        self.state.status.update(
            code=self.ranks.children[0].poll() if self.ranks.children else None,
            disk_full=self.ranks.disk_full or (disk.total > 0 and disk.free < FULL_BYTES),
            disturbed=self._disturbance(),
            packages=_packages(self.folder),
            **reported_use(self.folder.path / "usage.jsonl", self.watch.users, only_python=self.order["only_python"]),
        )


def _python(folder: RunFolder) -> str:
    built = folder.order["environment"]
    if built and not read_json(Path(built, READY)):
        raise WorkerError("environment", "Its environment was removed before it started.", "Run it again.")
    return f"{built}/bin/python" if built else sys.executable


def _packages(folder: RunFolder) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError):
        return dict(line.split("==", 1) for line in (folder.path / PACKAGES).read_text("utf-8").splitlines())
    return {}


def _environment(state: NodeState, allocation: Allocation, rank: dict[str, str]) -> dict[str, str]:
    """Return the environment of one process. `rank` has torchrun's variables, or none."""
    folder, order = state.folder, state.order
    hide = order["hide_env"]
    inherited = {name: value for name, value in os.environ.items() if not (hide and re.search(hide, name))}
    if state.in_step:
        from agent.worker.slurm.tasks import describe_tasks

        inherited = describe_tasks(inherited, order["gpu_count"], rank, state.nodes)
    env = {**inherited, "PATH": processes.path_with_python(folder.path / "kit/.bin"), **state.env, **state.secrets}
    if not allocation.by_slurm:  # Even a run on the CPU needs this: it holds no GPU's lock, so it must see none.
        env |= gpus.selection(allocation.gpus)
    if folder.is_job:
        env["SLURM_SUBMIT_DIR"] = str(folder.cwd)
    path = [folder.path / "kit", *(folder.source / name for name in order["import_path"])]
    if built := order["environment"]:
        env |= {"VIRTUAL_ENV": built, "PATH": f"{built}/bin{os.pathsep}{env['PATH']}"}
        # The host's own programs, such as torchrun, start the host's Python, which must see these packages too.
        ready = read_json(Path(built, READY))
        path.append(ready["site"])
        env["GPU_EXPERIMENT_SITE"] = os.pathsep.join([ready["site"], *ready["prefixes"]])
    return {
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        **env,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*path, env.get("PYTHONPATH")]))),
        "PWD": str(folder.cwd),
        "GPU_EXPERIMENT_USAGE": "" if state.nodes.index else str(folder.path / "usage.jsonl"),
        "GPU_EXPERIMENT_RUN": folder.run_id,
        "GPU_EXPERIMENT_RESUMED": order["resume"] or "",
        "GPU_EXPERIMENT_DATA": str(folder.top / views.DATA),
        "GPU_EXPERIMENT_PYTHON": _python(folder),
        processes.MARK_VARIABLE: folder.mark,
        **rank,
        **_view_variables(folder),
    }


def _view_variables(folder: RunFolder) -> dict[str, str]:
    """Have `witness` watch the script's writes, if it matters who made them."""
    places = [f"{(folder.source / place).resolve()}/" for place in folder.order["views"]]
    return {"GPU_EXPERIMENT_VIEWS": "\n".join(places)} if places or folder.order["collect"] else {}


def _rank_variables(state: NodeState) -> list[dict[str, str]]:
    """Return what torchrun would give each of this node's processes. A plain script is one process with nothing."""
    if not state.order["torchrun"]:
        return [{}]
    master = state.nodes.master(state.interrupted)
    if master is None:
        return []
    node, per_node = state.nodes.index, max(state.order["gpu_count"], 1)
    shared = {
        "WORLD_SIZE": str(state.nodes.count * per_node),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(state.nodes.count),
        "MASTER_ADDR": master["address"],
        "MASTER_PORT": str(master["port"]),
        "TORCHELASTIC_RUN_ID": state.folder.run_id,
    }
    if per_node > 1:
        shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return [{**shared, "RANK": str(node * per_node + local), "LOCAL_RANK": str(local)} for local in range(per_node)]
