"""Owns one run, detached from any connection: waits for its devices, runs the script, records its end.

In a Slurm job there is one on each node, and the first speaks for them all.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from . import allocation, background, crashes, gpus, hooks, masker, outputs, processes, slurm, views
from .calls import Refusal, as_refusal
from .clock import Clock
from .folder import BEAT_S, MAX_LISTED, RunFolder, telemetry_name
from .nodes import Nodes
from .probe import cpu_name
from .ranks import Ranks, path_with_python, quote_logs, torchrun_variables
from .secrets import in_variables
from .telemetry import Telemetry
from .waiting import Seat, allocated_seat, take_seat
from .watch import Watch, usage

TICK_S = 0.1
RESERVE_BYTES = 64 * 2**10
# After one rank fails, the others get this long to say why they did too.
AFTERSHOCK_S = 1


class Supervisor:
    def __init__(self, folder: RunFolder, alive: int | None) -> None:
        self.folder, self.alive = folder, alive
        self.spec: dict[str, Any] = folder.read("spec.json")
        self.in_job = self.spec["job"] is not None
        self.in_step = self.in_job and self.spec["job"]["own"] is None  # Started by our srun.
        self.nodes = Nodes(folder, self.spec["nodes"], self.in_job)
        self.status: dict[str, Any] = {"attempt": self.nodes.attempt}
        self.outcome: dict[str, Any] = {"failures": [], "stopped": None, "problem": None, "oom_killed": False}
        self.signalled = False
        self.secrets = masker.unpack()
        self.has_its_secrets = self.secrets.keys() >= set(self.spec["secret_env"])
        withheld = json.loads(self.secrets.pop(masker.WITHHELD, "{}"))
        self.argv, self.env = withheld.get("argv", self.spec["argv"]), self.spec["env"] | withheld.get("env", {})
        self.hidden = {*self.secrets.values(), *withheld.get("values", ()), *in_variables(os.environ)}

    def now(self) -> float:
        return time.time() + float(self.spec["clock_offset_s"])

    def publish(self, **changes: Any) -> None:
        if any(self.status.get(key) != value for key, value in changes.items()):
            self.status.update(changes)
            if self.nodes.index == 0:
                self.folder.write("state.json", self.status)

    def interrupted(self) -> bool:
        return self.signalled or self.folder.cancel_marker.exists()

    def supervise(self) -> None:
        # Given back at the end, so that the exit record fits on a disk that the script has filled.
        reserve = self.folder.path / f"reserve-{self.nodes.index}.part"
        seat = None
        try:
            reserve.write_bytes(os.urandom(RESERVE_BYTES))
            if not self.has_its_secrets:
                raise Refusal("secret", "The secrets did not reach the job.", "Remove --export from its directives.")
            if not (self.spec["hooks"] or {}).get("on_idle"):
                hooks.disarm(self.folder, self.spec["host"])
            if self.in_job:
                signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
                seat = allocated_seat(self.spec)
            else:
                seat = take_seat(self.folder, self.spec, lambda why: self.publish(state="queued", reason=why))
            if seat and not self.interrupted():
                self.execute(seat)
        except Exception as error:
            refusal = as_refusal(error)
            self.outcome["problem"] = f"{refusal.message} {refusal.hint}"
        try:
            self.record_end(seat, reserve)
        finally:  # Even on a disk that takes no exit record, the box must be switched off.
            if self.nodes.index == 0 and self.spec["hooks"]:
                state = (
                    "stopped" if self.undecided else self.status["state"] if "exit_code" in self.status else "failed"
                )
                hooks.Hooks(self.folder, self.spec, {**self.status, "state": state}, self.secrets).run()

    @property
    def undecided(self) -> bool:
        """Only the scheduler knows whether its signal means a time limit, a cancel or a requeue."""
        return self.signalled and not self.folder.cancel_marker.exists()

    def record_end(self, seat: Seat | None, reserve: Path) -> None:
        try:
            self.nodes.report(self.outcome)
            if self.nodes.index == 0:
                self.conclude([self.outcome, *self.nodes.others(self.interrupted)])
        finally:
            for lock in seat.locks if seat else ():
                os.close(lock)
            reserve.unlink(missing_ok=True)
        if self.nodes.index == 0:
            self.folder.write(
                "stopped.json" if self.undecided else "exit.json", {**self.status, "ended_at": self.now()}
            )

    def execute(self, seat: Seat) -> None:
        if self.nodes.index == 0 and self.folder.read("before.json") is None:
            self.folder.write("before.json", outputs.matching(self.spec["collect"]))
        if self.nodes.index == 0 and self.nodes.attempt == 1:
            views.require_intact(self.folder)
        witnesses = crashes.Witnesses(self.folder, f"{self.nodes.attempt}-{self.nodes.index}", self.spec["script"])
        watching = witnesses.variables(for_bash=not self.spec["only_python"]) | self.view_variables()
        stamps, oom_kills = _stamps(seat), processes.oom_kills()
        self.publish(state="running", reason=None, gpus=seat.gpus, started_at=self.now(), disturbed=seat.disturbed)
        if self.in_job:  # The survey saw only the login node.
            self.publish(machine={"node": platform.node(), "cpu": cpu_name(), "python": platform.python_version()})
        argv = [sys.executable] * self.spec["python"] + self.argv
        ranks = Ranks(self.folder, argv, [*seat.locks, *filter(None, [self.alive])], self.hidden)
        self.batch_signals = allocation.BatchSignals(self.folder) if self.in_step else None
        watch, clock = Watch(self.folder.mark, seat.gpus, self.spec["stall_s"]), Clock(self.in_job)
        telemetry = Telemetry(self.folder.path / telemetry_name(self.nodes.index), self.nodes.count, seat.gpus)
        try:
            for variables in self.rank_variables():
                with processes.marking(self.folder.mark):
                    ranks.spawn(int(variables.get("RANK", 0)), self.environment(seat, variables) | watching)
            watch.start()
            telemetry.follow([child.pid for child in ranks.children])
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's usual warning to save a checkpoint.
                signal.signal(number, lambda number, _: ranks.signal(number))
            self.outcome["stopped"] = self.wait(ranks, watch, clock, lambda: ranks.ended)
            self.status["wall_s"] = clock.elapsed_s
            if ranks.children and ranks.ended and not (ranks.failures or self.outcome["stopped"]):
                known, followed = self.follow_background(ranks, watch, clock, witnesses)
                found = witnesses.crashes(known, followed, processes.oom_kills() > oom_kills)
                self.outcome["crashes"] = [self.reported(crash) for crash in found[:MAX_LISTED]]
            if self.in_job or not (ranks.ended or self.outcome["stopped"]):
                time.sleep(
                    AFTERSHOCK_S if ranks.failures or not ranks.ended else 0.2
                )  # Slurm's signal may be on its way.
            self.outcome["failures"] = ranks.failures
        finally:
            watch.done.set()
            telemetry.stop()
            if self.outcome["stopped"] and self.in_job and not self.in_step:
                with contextlib.suppress(Refusal):  # Its tasks on other nodes are out of our reach.
                    slurm.command("scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"])
            ranks.end(self.spec["grace_s"] if self.outcome["stopped"] else processes.GRACE_S)
        killed = any(failure["code"] in (-9, 137) for failure in self.outcome["failures"])
        self.outcome["oom_killed"] = killed and processes.oom_kills() > oom_kills
        intruded = "another run was started beside it, with --allow-busy" if _stamps(seat) != stamps else None
        paused = f"Slurm suspended the job for {clock.suspended_s:.0f} s" if clock.suspended_s else None
        self.status.update(
            code=ranks.children[0].poll() if ranks.children else None,
            disk_full=ranks.disk_full or _is_full(self.folder.path),
            disturbed=paused or seat.disturbed or intruded or watch.disturbed,
            **usage(self.folder.path / "usage.jsonl", watch.users, only_python=self.spec["only_python"]),
        )

    def view_variables(self) -> dict[str, str]:
        """`witness` watches writes only where it matters who made them."""
        places = [f"{(self.folder.source / place).resolve()}/" for place in self.spec.get("views", ())]
        return {"GPU_EXPERIMENT_VIEWS": "\n".join(places)} if places or self.spec["collect"] else {}

    def follow_background(
        self, ranks: Ranks, watch: Watch, clock: Clock, witnesses: crashes.Witnesses
    ) -> tuple[set[int], set[int]]:
        """Wait for work that the script left running. Returns the pids that cannot hide a crash, and those followed."""
        followed: set[int] = set()

        def alive() -> processes.Family:
            return processes.family(self.folder.mark, ranks.children[0].pid, {})

        while (members := alive()) and not self.outcome["stopped"]:
            time.sleep(background.SETTLE_S)
            work, others = background.sort_out(
                alive(), self.spec["script"], witnesses.scripts(), crashes.records(witnesses.path)
            )
            self.status["stopped_jobs"] = [self.masked(job.name) for job in others]
            if not work:
                break
            followed |= (roots := {job.root for job in work})
            self.publish(reason=f"the script has ended; waiting for {self.masked(work[0].name)}, which it started")
            self.outcome["stopped"] = self.wait(ranks, watch, clock, partial(background.have_ended, roots))
            self.status["wall_s"] = clock.elapsed_s
        return {*members, *(child.pid for child in ranks.children)} - followed, followed

    def masked(self, text: str) -> str:
        return masker.Masker(self.hidden).whole(text.encode(errors="replace")).decode(errors="replace")[:500]

    def reported(self, crash: crashes.Crash) -> dict[str, Any]:
        caught = crash.caught or self.spec.get("allow_crashes", False)
        return {"program": self.masked(crash.program), "what": self.masked(crash.what), "caught": caught}

    def rank_variables(self) -> list[dict[str, str]]:
        if not self.spec["torchrun"]:
            return [{}]
        master = self.nodes.master(self.interrupted)
        per_node = max(self.spec["gpu_count"], 1)
        return (
            torchrun_variables(self.folder.run_id, self.nodes.index, self.nodes.count, per_node, master)
            if master
            else []
        )

    def environment(self, seat: Seat, rank: dict[str, str]) -> dict[str, str]:
        hide = self.spec["hide_env"]
        inherited = {name: value for name, value in os.environ.items() if not (hide and re.search(hide, name))}
        if self.in_step:
            inherited = allocation.describe_tasks(inherited, self.spec["gpu_count"], rank, self.nodes)
        env = {**inherited, "PATH": path_with_python(self.folder.path / "kit/.bin"), **self.env, **self.secrets}
        path = [self.folder.path / "kit", *[self.folder.source] * self.spec["from_root"], env.get("PYTHONPATH")]
        # A run that was given the CPU holds no GPU's lock, so it must touch none.
        devices = {} if seat.allocated else gpus.selection(seat.gpus)
        devices |= {"SLURM_SUBMIT_DIR": str(self.folder.source)} if self.in_job else {}
        return {
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",
            **env,
            **devices,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "PWD": str(self.folder.source),
            "GPU_EXPERIMENT_USAGE": "" if self.nodes.index else str(self.folder.path / "usage.jsonl"),
            "GPU_EXPERIMENT_RUN": self.folder.run_id,
            "GPU_EXPERIMENT_RESUMED": self.spec["resume"] or "",
            "GPU_EXPERIMENT_DATA": str(
                outputs.data_root(self.folder.workdir) if self.folder.is_flat else self.folder.top / views.DATA
            ),
            "GPU_EXPERIMENT_PYTHON": sys.executable,
            processes.MARK_VARIABLE: self.folder.mark,
            **rank,
        }

    def wait(self, ranks: Ranks, watch: Watch, clock: Clock, done: Callable[[], bool]) -> str | None:
        """Wait until the work is done, or a rank fails anywhere. Returns why they must be stopped, if they must."""
        limit_s, beat_at = self.spec["timeout_s"], clock.started
        while not (done() or ranks.failures or self.nodes.any_failed()):
            for number in self.batch_signals.new() if self.batch_signals else ():
                (signal.raise_signal if number == signal.SIGTERM else ranks.signal)(number)
            if self.interrupted():
                return "cancelled"
            if limit_s is not None and clock.elapsed_s >= limit_s:
                return "timed_out"
            if self.has_stalled(clock.since(max(ranks.printed_at, watch.worked_at))):
                self.status["stalled"] = True
                return "timed_out"
            if self.alive is not None and time.monotonic() >= beat_at:
                os.utime(self.alive)
                beat_at += BEAT_S
            ranks.changed.wait(TICK_S)
            ranks.changed.clear()
        return None

    def has_stalled(self, idle_s: float) -> bool:
        """The first node decides, since the others' ranks are often silent."""
        stall_s = self.spec["stall_s"]
        return stall_s is not None and self.nodes.index == 0 and idle_s >= stall_s

    def conclude(self, outcomes: list[dict[str, Any]]) -> None:
        failures = sorted((f for outcome in outcomes for f in outcome["failures"]), key=lambda failure: failure["at"])
        problem, stopped = (next(filter(None, (o[key] for o in outcomes)), None) for key in ("problem", "stopped"))
        code = self.status.pop("code", None)
        code = failures[0]["code"] if failures else code
        if self.folder.cancel_marker.exists() and (code != 0 or self.in_job):
            stopped = "cancelled"
        with contextlib.suppress(OSError):
            if not self.undecided:  # A requeued job needs its data again.
                overwritten, conflict = views.release(self.folder, has_run="wall_s" in self.status)
                self.status["overwritten"], problem = dict(islice(overwritten.items(), 1000)), conflict or problem
        found = [crash for outcome in outcomes for crash in outcome.get("crashes", ())]
        is_whole = not (problem or self.status.get("disk_full") or any(not crash["caught"] for crash in found))
        self.status.update(
            state=stopped or ("succeeded" if code == 0 and is_whole else "failed"),
            crashes=found,
            reason=problem,
            exit_code=None if problem else 128 - code if code and code < 0 else code,
            signal=-code if code and code < 0 else None,
            failed_rank=failures[0]["rank"] if failures and self.spec["torchrun"] else None,
            oom_killed=any(outcome["oom_killed"] for outcome in outcomes),
        )
        with contextlib.suppress(OSError):
            if not (stopped or self.signalled):  # The first to fail goes last, where the tail shows it.
                quote_logs(self.folder, [failure["rank"] for failure in failures[:4]][::-1])
            self.status["left_on_host"] = outputs.collect(self.folder)
            outputs.hide_names(self.folder, self.hidden)
            self.status["secret_files"] = outputs.holding_secrets(self.folder, self.hidden)


def _stamps(seat: Seat) -> list[int]:
    return [os.fstat(lock).st_mtime_ns for lock in seat.locks]


def _is_full(path: Path) -> bool:
    disk = shutil.disk_usage(path)
    return disk.total > 0 and disk.free < RESERVE_BYTES


def main(path: str) -> None:
    folder = RunFolder(Path(path))
    if folder.read("spec.json")["job"] is None:
        alive = folder.keep_alive()
        if folder.claim() is not None:
            Supervisor(folder, alive).supervise()
    elif folder.claim_for_job(slurm.own_job()) and not folder.read("exit.json"):
        Supervisor(folder, None).supervise()
