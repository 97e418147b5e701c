"""The profile's `on_finish` and `on_idle`, which a run's supervisor stays behind to run."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.worker.devices import gpus
from agent.worker.folder import ENDED, RunFolder, read_json, write_json
from agent.worker.locks import Locks
from agent.worker.masker import Masker
from agent.worker.protocol import Call, WorkerError
from agent.worker.pulse import Pulse
from agent.worker.run.background import Activity
from agent.worker.secrets import in_variables

TIMEOUT_S = 120
# A client that is following the run gets to fetch it before a hook can switch the box off.
CLIENT_SILENCE_S, LONGEST_FETCH_S = 5, 1800
LONGEST_LOOK_S = 15
_SAID_BYTES = 2000


def unfetched(call: Call | None, workdir: str) -> list[str]:
    """The runs that are not known to be all at home."""
    return [run.run_id for run in _runs(workdir) if not _is_fetched(run)]


def mark_fetched(call: Call, workdir: str, whole: dict[str, bool]) -> None:
    for run_id, is_whole in whole.items():
        RunFolder.of(workdir, run_id).write("fetched.json", {"whole": is_whole})


def _runs(workdir: str) -> Iterator[RunFolder]:
    """The direct runs: a cluster that shares the workdir is no concern of this box."""
    return (run for run in RunFolder.all_in(workdir) if run.claimed)


def last_failures(workdir: str) -> list[dict[str, Any]]:
    """The hooks whose last call failed. Nobody was there to see it, so `check` tells."""
    reports = (read_json(Path(workdir, "runs", f".{name}.json")) for name in ("on_finish", "on_idle"))
    return [report for report in reports if report and report["exit_code"]]


def _watchman(folder: RunFolder) -> Path:
    """Names the run whose supervisor has the idle watch. Several boxes may share a workdir."""
    return folder.top.with_name(f".idle-{socket.gethostname()}.json")


def disarm(folder: RunFolder, host: str) -> None:
    """The profile no longer has `on_idle`, so an earlier run's watch must end."""
    if (read_json(_watchman(folder)) or {}).get("host") == host:
        _watchman(folder).unlink(missing_ok=True)


def _is_fetched(folder: RunFolder) -> bool:
    return bool((folder.read("fetched.json") or {}).get("whole"))


class Hooks:
    def __init__(self, folder: RunFolder, spec: dict[str, Any], status: dict[str, Any], secrets: dict[str, str]):
        self._folder, self._spec, self._status, self._secrets = folder, spec, status, secrets
        self._hooks: dict[str, Any] = spec["hooks"]
        self._mine = {"run": folder.run_id, "host": spec["host"], "has_secrets": bool(secrets)}
        self._over: set[str] = set()
        self._hooks_ns: int = spec["submitted_ns"]

    def run(self) -> None:
        watches, recorded = bool(self._hooks["on_idle"]) and not self._leaves_the_watch(), False
        if watches:
            # On a full disk the watch cannot be recorded, and the bill should stop all the same.
            with contextlib.suppress(OSError):
                write_json(_watchman(self._folder), self._mine)
                recorded = True
        if self._hooks["on_finish"]:
            if not self._spec["job"]:  # A job would be holding its GPUs.
                self._let_the_client_fetch()
            self._call("on_finish", _is_fetched(self._folder))
        while watches and self._await_idleness(recorded):
            watches = not self._call("on_idle", not unfetched(None, self._folder.workdir))

    def _leaves_the_watch(self) -> bool:
        """A model's code runs without the secrets that the hook may need, so it displaces no watch that has them."""
        other = read_json(_watchman(self._folder)) or {}
        is_better = not self._secrets and other.get("has_secrets") and other["host"] == self._mine["host"]
        return bool(is_better) and RunFolder.of(self._folder.workdir, other["run"]).supervised

    def _let_the_client_fetch(self) -> None:
        client, give_up_at = Pulse(self._folder.path / "followed"), time.monotonic() + LONGEST_FETCH_S
        while client.age_s < CLIENT_SILENCE_S and time.monotonic() < give_up_at:
            if self._folder.read("fetched.json"):
                return
            time.sleep(0.05)

    def _follow_the_profile(self) -> None:
        """The run that was submitted last has the newest `on_idle`, though it may not be the last to end."""
        for run in _runs(self._folder.workdir):
            spec = run.run_id not in self._over and run.read("spec.json")
            if spec and spec.get("host") == self._spec["host"] and spec["submitted_ns"] > self._hooks_ns:
                newer = {"on_idle": None, "idle_s": 0, "keeps_disk": False} | (spec.get("hooks") or {})
                self._hooks = self._hooks | {key: newer[key] for key in ("on_idle", "idle_s", "keeps_disk")}
                self._hooks_ns = spec["submitted_ns"]

    def _await_idleness(self, recorded: bool) -> bool:
        """False if a later run has taken over the watch, or ended it."""
        since, activity = time.monotonic(), Activity()
        while not recorded or read_json(_watchman(self._folder)) == self._mine:
            self._follow_the_profile()
            if not self._hooks["on_idle"]:
                break
            idle_s = self._hooks["idle_s"]
            if self._in_use() or activity.seen():
                since = time.monotonic()
            quiet_s = min(time.monotonic() - since, Pulse.of_host(self._folder.workdir).age_s)
            if quiet_s >= idle_s and (self._hooks.get("keeps_disk") or not unfetched(None, self._folder.workdir)):
                return True
            time.sleep(min(max(idle_s / 10, 0.1), LONGEST_LOOK_S))
        return False

    def _in_use(self) -> bool:
        for run in _runs(self._folder.workdir):
            if run.run_id not in self._over:
                if run.status()["state"] not in ENDED:
                    return True
                self._over.add(run.run_id)
        with contextlib.suppress(WorkerError):  # A box whose driver is broken does no work.
            found = gpus.read_gpus(hidden_too=True)
            return any(gpus.why_busy(gpu) or Locks("cuda", "").is_held(gpus.lock_name(gpu)) for gpu in found)
        return False

    def _call(self, name: str, fetched: bool) -> bool:
        """Whether the hook succeeded."""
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
            ["bash", "-c", self._hooks[name]],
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
        said = (
            Masker([*self._secrets.values(), *in_variables(os.environ)])
            .whole(output)[-_SAID_BYTES:]
            .decode(errors="replace")
            .strip()
        )
        report = {"hook": name, "run": self._folder.run_id, "exit_code": child.wait(), "said": said}
        with contextlib.suppress(OSError):
            write_json(self._folder.top.with_name(f".{name}.json"), report)
        return child.returncode == 0
