"""The profile's `on_finish` and `on_idle`, which a run's supervisor stays behind to run."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.worker.devices import gpus
from agent.worker.folder import ENDED, RunFolder, read_json, write_json
from agent.worker.locks import Locks, Pulse
from agent.worker.protocol import Call, HookOrder, WorkerError
from agent.worker.run.background import Activity
from agent.worker.secrets import Masker, in_variables

TIMEOUT_S = 120
# A client that is following the run gets to fetch it before a hook can switch the host off.
CLIENT_SILENCE_S, LONGEST_FETCH_S = 5, 1800
SHORTEST_LOOK_S, LONGEST_LOOK_S = 1, 15  # On a crowded host, a job may get no CPU time in a shorter look.
_SAID_BYTES = 2000


def unfetched(call: Call | None, workdir: str) -> list[str]:
    """Return the runs that are not known to be fully downloaded."""
    return [run.run_id for run in _runs(workdir) if not _is_fetched(run)]


def mark_fetched(call: Call, workdir: str, whole: dict[str, bool]) -> None:
    for run_id, is_whole in whole.items():
        RunFolder.of(workdir, run_id).write("fetched.json", {"whole": is_whole})


def _runs(workdir: str) -> Iterator[RunFolder]:
    """Yield the runs outside Slurm. A cluster that shares the workdir does not keep this host busy."""
    return (run for run in RunFolder.all_in(workdir) if run.claimed)


def last_failures(workdir: str) -> list[dict[str, Any]]:
    """Return the hooks whose last call failed, for `check` to show."""
    reports = (read_json(Path(workdir, "runs", f".{name}.json")) for name in ("on_finish", "on_idle"))
    return [report for report in reports if report and report["exit_code"]]


def _is_fetched(folder: RunFolder) -> bool:
    return bool((folder.read("fetched.json") or {}).get("whole"))


class Hooks:
    def __init__(self, folder: RunFolder, hooks: HookOrder, status: dict[str, Any], secrets: dict[str, str]):
        self._folder, self._hooks, self._status, self._secrets = folder, hooks, status, secrets
        self._mine = {"run": folder.run_id, "host": folder.order["host"], "has_secrets": bool(secrets)}
        self._ended: set[str] = set()
        self._newest = folder.order  # The order whose `on_idle` applies.

    def run(self) -> None:
        watches, recorded = bool(self._hooks["on_idle"]) and not self._leaves_the_watch(), False
        if watches:
            # On a full disk the watch cannot be recorded, and the bill should stop all the same.
            with contextlib.suppress(OSError):
                write_json(self._folder.idle_watch, self._mine)
                recorded = True
        if command := self._hooks["on_finish"]:
            if not self._folder.is_job:  # A job would be holding its GPUs.
                self._let_the_client_fetch()
            self._call("on_finish", command, _is_fetched(self._folder))
        while watches and (command := self._await_idleness(recorded)):
            watches = not self._call("on_idle", command, not unfetched(None, self._folder.workdir))

    def _leaves_the_watch(self) -> bool:
        """Whether another supervisor keeps the watch, since it has secrets that the hook may need and this has none."""
        other = read_json(self._folder.idle_watch) or {}
        is_better = not self._secrets and other.get("has_secrets") and other["host"] == self._mine["host"]
        return bool(is_better) and RunFolder.of(self._folder.workdir, other["run"]).supervised

    def _let_the_client_fetch(self) -> None:
        client, give_up_at = Pulse(self._folder.path / "followed"), time.monotonic() + LONGEST_FETCH_S
        while client.age_s < CLIENT_SILENCE_S and time.monotonic() < give_up_at:
            if self._folder.read("fetched.json"):
                return
            time.sleep(0.05)

    def _newest_hooks(self) -> HookOrder | None:
        """Return the hooks of the run that was submitted last, which need not be the last to end."""
        for run in _runs(self._folder.workdir):
            order = None if run.run_id in self._ended else run.find_order()
            if order and order["host"] == self._mine["host"] and order["submitted_ns"] > self._newest["submitted_ns"]:
                self._newest = order
        return self._newest["hooks"]

    def _await_idleness(self, recorded: bool) -> str | None:
        """Return `on_idle` once it is due. None if a later run has taken over the watch, or ended it."""
        since, activity = time.monotonic(), Activity()
        while not recorded or read_json(self._folder.idle_watch) == self._mine:
            hooks = self._newest_hooks()
            if not (hooks and hooks["on_idle"]):
                break
            if self._in_use() or activity.seen():
                since = time.monotonic()
            quiet_s = min(time.monotonic() - since, Pulse.of_host(self._folder.workdir).age_s)
            if quiet_s >= hooks["idle_s"] and (hooks["keeps_disk"] or not unfetched(None, self._folder.workdir)):
                return hooks["on_idle"]
            time.sleep(min(max(hooks["idle_s"] / 10, SHORTEST_LOOK_S), LONGEST_LOOK_S))
        return None

    def _in_use(self) -> bool:
        for run in _runs(self._folder.workdir):
            if run.run_id not in self._ended:
                if run.direct_status()["state"] not in ENDED:
                    return True
                self._ended.add(run.run_id)
        with contextlib.suppress(WorkerError):  # A host whose driver is broken does no work.
            found = gpus.read_gpus(hidden_too=True)
            return any(gpus.why_busy(gpu) or Locks("cuda", "").is_held(gpus.lock_name(gpu)) for gpu in found)
        return False

    def _call(self, name: str, command: str, fetched: bool) -> bool:
        """Run a hook, and return whether it succeeded."""
        code = self._status.get("exit_code")
        told = {
            "RUN": self._folder.run_id,
            "EXPERIMENT": self._hooks["experiment"],
            "STATE": self._status["state"],
            "EXIT_CODE": "" if code is None else code,
            "FETCHED": int(fetched),
            "UNFETCHED": len(unfetched(None, self._folder.workdir)),
            "FOLDER": self._folder.top,
        }
        child = subprocess.Popen(
            ["bash", "-c", command],
            cwd=self._folder.workdir,
            env={**os.environ, **self._secrets, **{f"GPU_EXPERIMENT_{key}": str(value) for key, value in told.items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            output = child.communicate(timeout=TIMEOUT_S)[0]
        except subprocess.TimeoutExpired:
            output = f"stopped after {TIMEOUT_S} s".encode()
            if child.poll() is None:  # Otherwise it has only left something in the background.
                os.killpg(child.pid, signal.SIGKILL)
        masked = Masker([*self._secrets.values(), *in_variables(os.environ)]).whole(output)
        said = masked[-_SAID_BYTES:].decode(errors="replace").strip()
        report = {"hook": name, "run": self._folder.run_id, "exit_code": child.wait(), "said": said}
        with contextlib.suppress(OSError):
            write_json(self._folder.top.with_name(f".{name}.json"), report)
        return child.returncode == 0
