"""A run's folder on the host, which holds all that is known about the run."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from agent.worker.locks import lock, try_lock
from agent.worker.protocol import StoredOrder

STREAMS = ("log.txt", "records.jsonl")
OWN = ".run"  # Holds our files, apart from what a script writes as ../NAME.
# A run that release 22abbdf started is flat: it has our files beside `source`, and lacks these keys in its order.
_FLAT_FILES = {
    *STREAMS,
    *("kit", "collected", "alive", "claim", "cancel", "supervisor.py", "supervisor.log"),
    *("spec.json", "state.json", "exit.json", "pushed.json", "before.json", "usage.jsonl"),
    *("job.sh", "job.json", "slurm.log", "stopped.json", "nodes", "telemetry"),
    *("carried", "carried.json", "outside.json", "followed", "fetched.json"),
}
_ADDED_KEYS: dict[str, Any] = {"project": "", "allow_crashes": False, "edited": [], "carried_links": {}, "views": {}}
_ADDED_KEYS |= {"cwd": "", "import_path": [], "environment": None, "exclude": []}
_ADDED_PARTS: dict[str, Any] = {"job": {"cluster": None, "without_gres": False}, "hooks": {"keeps_disk": False}}
EMPTY_FOLDER = ".gpu-experiment-empty"  # A pushed file of this name only asks for its folder.
BEAT_S = 5  # How often a supervisor dates the `alive` file, which tells when a lost run died.
MAX_LISTED = 100  # Of the outputs that stay on the host.
UNSURE = "maybe-another-runs"  # The folder of collected files that an overlapping run may have written.
NOT_A_FILE = "a link or special file"  # Why an output stays on the host, when nothing is lost by that.
EXCLUDED = "matches --exclude"  # Why an output stays on the host, when the user wants that.
PACKAGES = "packages.txt"  # What the script's Python had installed.
READY = "ready.json"  # The last file of an environment, which describes it.
SIGNALS = "signals"  # Where a job's batch shell notes the signals that it gets.
STARTING = "starting"
ENDED = ("succeeded", "failed", "cancelled", "timed_out", "lost")


OF_A_PROJECT = re.compile(r"(?P<name>.+)@(?P<project>[0-9a-f]{8})")


def streams(nodes: int) -> list[str]:
    """Return the files of a run that only grow, and so are fetched while it runs."""
    return [*STREAMS, *(telemetry_name(node) for node in range(nodes))]


def telemetry_name(node: int) -> str:
    return f"telemetry/{node}.jsonl"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # A power cut can leave a renamed file empty.
        return None


def write_json(path: Path, value: object) -> None:
    part = path.with_name(f"{os.urandom(4).hex()}.part")
    part.write_text(json.dumps(value))
    os.replace(part, path)


def read_end(path: Path, most_bytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - most_bytes, 0))
        return file.read(most_bytes)


def data_root(workdir: str) -> Path:
    return Path(workdir, "data")


def _upgraded(stored: dict[str, Any]) -> StoredOrder:
    parts = {key: added | stored[key] for key, added in _ADDED_PARTS.items() if stored.get(key)}
    return cast(StoredOrder, _ADDED_KEYS | stored | parts)


class RunFolder:
    def __init__(self, top: Path) -> None:
        self.is_flat = not (top / OWN).is_dir() and any((top / name).exists() for name in ("spec.json", "claim"))
        self.top, self.path = top, top if self.is_flat else top / OWN
        self.own_names = _FLAT_FILES if self.is_flat else {OWN}
        self.run_id = top.name
        self.mark = f"{top.name}/{os.environ.get('SLURM_NODEID', 0)}"  # Tells its processes on this node.
        self.workdir = str(top.parent.parent)
        self.source = top / "source"  # The copy of what was sent.
        self.collected = self.path / "collected"
        self.cancel_marker = self.path / "cancel"
        self._order: StoredOrder | None = None

    @classmethod
    def of(cls, workdir: str, run_id: str) -> RunFolder:
        return cls(Path(workdir, "runs", run_id))

    @classmethod
    def all_in(cls, workdir: str) -> Iterator[RunFolder]:
        return map(cls, Path(workdir).glob("runs/[!.]*"))

    def find_order(self) -> StoredOrder | None:
        """Return the run's order, or None if its files have not been put in place."""
        if self._order is None and (stored := self.read("spec.json")):
            self._order = _upgraded(stored)
        return self._order

    @property
    def order(self) -> StoredOrder:
        order = self.find_order()
        assert order, f"{self.path} has no spec.json"
        return order

    @property
    def cwd(self) -> Path:
        """The script's working directory."""
        return self.source / self.order["cwd"]

    @property
    def is_job(self) -> bool:
        return bool(self.find_order() and self.order["job"])

    @property
    def idle_watch(self) -> Path:
        """The file that names the run whose supervisor will call `on_idle`. Several hosts may share a workdir."""
        return self.top.with_name(f".idle-{os.uname().nodename}.json")

    def read(self, name: str) -> Any:
        return read_json(self.path / name)

    def read_fresh(self, name: str) -> Any:
        """Read a file that another node writes. Opening its folder makes NFS forget that it was absent."""
        with contextlib.suppress(OSError):
            os.close(os.open((self.path / name).parent, os.O_RDONLY))
        return self.read(name)

    def write(self, name: str, value: object) -> None:
        write_json(self.path / name, value)

    def keep_alive(self) -> int:
        """Return a descriptor that marks the run as alive for as long as any process has it open."""
        fd = os.open(self.path / "alive", os.O_RDWR | os.O_CREAT, 0o600)
        lock(fd, fcntl.LOCK_SH)
        return fd

    def claim(self) -> int | None:
        """Become the run's one owner, for ever. None if another came first."""
        try:
            fd = os.open(self.path / "claim", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            return None
        lock(fd, fcntl.LOCK_SH)
        return fd

    def claim_for_job(self, job_id: str) -> bool:
        """Whether this Slurm job owns the run. All its nodes and attempts do, and no second job does."""
        with contextlib.suppress(FileExistsError):
            os.symlink(job_id, self.path / "claim")  # Atomic with its content, on NFS too.
        return self.claiming_job == job_id

    @property
    def claiming_job(self) -> str | None:
        return os.readlink(self.path / "claim") if (self.path / "claim").is_symlink() else None

    @property
    def claimed(self) -> bool:
        return (self.path / "claim").exists()

    @property
    def supervised(self) -> bool:
        return self._locked("claim")

    def _locked(self, name: str) -> bool:
        # Unlike a pid, a lock cannot be mistaken for another process after a reboot.
        try:
            # NFS needs write access for this lock, and a disk that has turned read-only refuses it.
            with open(self.path / name, "r+b" if os.access(self.path / name, os.W_OK) else "rb") as file:
                return not try_lock(file.fileno())
        except FileNotFoundError:
            return False

    def direct_status(self) -> dict[str, Any]:
        """Return the status of a run outside Slurm. It may also be "absent", or "unstarted" if nobody claimed it."""
        # The order matters. An owner is alive before it claims, and writes the exit record before it dies.
        claimed = self.claimed
        alive = self._locked("alive")
        record: dict[str, Any] | None = self.read("exit.json")
        if record:
            return record
        progress: dict[str, Any] = self.read("state.json") or {"state": "queued", "reason": STARTING}
        if alive:
            return progress
        if not claimed:
            return {"state": "unstarted" if self.path.is_dir() else "absent"}
        if self.cancel_marker.exists():
            return {**progress, "state": "cancelled", "reason": None}
        reason = "its processes are gone and left no exit record: the host restarted, or they were killed"
        return {**progress, "state": "lost", "reason": reason}


def status_of(folder: RunFolder) -> dict[str, Any]:
    if not folder.is_job:
        return folder.direct_status()
    from agent.worker.slurm import jobs

    return jobs.status(folder)
