"""Runs as Slurm jobs: submitted once, and judged by the exit record first and the scheduler second."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from . import slurm
from .calls import Call, Refusal
from .folder import RunFolder
from .locks import exclusive

POLL_S, ENDING_POLL_S = 15, 2
# How long a shared file system may take to show an exit record that another node wrote.
VISIBLE_AFTER_S = 60
LOOK_UPS, LOOK_UP_PAUSE_S = 5, 2
_UNSURE = re.compile(r"timed out|timeout|Unable to contact|Zero Bytes|Connection reset", re.IGNORECASE)
ENDINGS = {
    "TIMEOUT": ("timed_out", "the job reached Slurm's time limit"),
    "DEADLINE": ("timed_out", "the job passed its deadline"),
    "CANCELLED": ("cancelled", "the job was cancelled in Slurm"),
    "PREEMPTED": ("cancelled", "the job was pre-empted, and not requeued"),
    "OUT_OF_MEMORY": ("failed", "the job used more memory than it asked for"),
    "NODE_FAIL": ("lost", "one of the job's nodes failed"),
    "BOOT_FAIL": ("lost", "one of the job's nodes did not boot"),
    "FAILED": ("failed", "the job failed outside the script"),
    "COMPLETED": ("lost", "the job ended and left no exit record"),
}
_VANISHED = "lost", "the job left the queue before it started, and Slurm no longer knows why"
_SILENT_FAILURE = "failed", "the job failed before it wrote any output; check that its nodes can write to `workdir`"
_PAUSED = ("SUSPENDED", "STOPPED")
# For a supervisor that recorded a SIGTERM, where the scheduler's own word explains nothing.
_AFTER_SIGTERM = {
    "COMPLETED": ("cancelled", "the script was stopped by a SIGTERM from Slurm"),  # As --signal=TERM@60 sends.
    None: ("lost", "Slurm stopped the job, and no longer knows why; a node may have failed"),
}
# What slurmd writes in the job's output. With accounting off, nothing else outlasts MinJobAge.
_LAST_WORDS = {
    "TIMEOUT": "DUE TO TIME LIMIT",
    "PREEMPTED": "DUE TO PREEMPTION",
    "NODE_FAIL": "DUE TO NODE FAILURE|Node failure on",
    "OUT_OF_MEMORY": "oom[-_]kill event|[Ee]xceeded (job |step )?memory limit",
    "CANCELLED": r"CANCELLED AT \S+ \*\*\*|DUE to SIGNAL",
    "FAILED": "gpu-experiment: .* failed",
    "COMPLETED": "gpu-experiment: done",
}


def submit(call: Call, folder: RunFolder, carried_env: dict[str, str]) -> None:
    job = folder.read("spec.json")["job"]
    if job["pull"] and not folder.read("job.json"):
        _pull(call, job["pull"], Path(job["image"]))
    script = folder.path / "job.sh"
    with exclusive(folder.path / "alive"):
        if folder.read("job.json") or folder.cancel_marker.exists():
            return
        # The script is there only if an earlier try may have reached sbatch.
        found = _look_up(folder) if script.exists() else None
        if found is None:
            script.touch(0o600)  # It has the profile's `setup`, which may hold a token.
            script.write_text(job["script"], encoding="utf-8")
            found = _sbatch(folder, script, job, carried_env)
        folder.write("job.json", {**found, "at": time.time()})


def _look_up(folder: RunFolder) -> dict[str, Any] | None:
    """The job's `id` and `cluster`."""
    clusters = folder.read("spec.json")["job"].get("cluster")
    for entry in slurm.jobs(clusters):
        if entry["name"] == folder.run_id:
            return {"id": entry["id"], "cluster": entry["cluster"]}
    job_id, _, cluster = (folder.claiming_job or "").partition(";")
    return {"id": job_id, "cluster": clusters and (cluster or clusters)} if job_id else None


def _sbatch(folder: RunFolder, script: Path, job: dict[str, Any], env: dict[str, str]) -> dict[str, Any]:
    # The script has the same flags, but SBATCH_ variables would outrank them there.
    done = slurm.command("sbatch", "--parsable", *job["flags"], script.name, cwd=folder.path, extra_env=env)
    said = slurm.gist(done.stderr or done.stdout)
    if done.returncode and not _UNSURE.search(done.stderr):
        asked = " ".join(job["flags"][1:-2] + (job["own"] or []))
        hint = f"It asked for {asked}. Change that with --cpus, --memory and so on, or in [slurm]."
        raise Refusal("rejected", f"Slurm refused the job: {said}", hint)
    job_id, cluster = slurm.parse_job_id(done.stdout), slurm.parse_cluster(done.stdout)
    is_whole = job_id and (cluster or not job.get("cluster"))  # A site's wrapper may print the id alone.
    found = {"id": job_id, "cluster": cluster} if is_whole and not done.returncode else None
    for attempt in range(0 if found else LOOK_UPS):  # sbatch can time out on a job that was accepted.
        time.sleep(LOOK_UP_PAUSE_S if attempt else 0)
        with contextlib.suppress(Refusal):
            if found := _look_up(folder):
                break
    if found is None:
        raise Refusal("scheduler", f"sbatch gave no job id, and the queue has no such job: {said}", "Try again later.")
    return found


def _pull(call: Call, reference: str, image: Path) -> None:
    image.parent.mkdir(exist_ok=True)
    with exclusive(image.with_suffix(".lock")):
        if image.exists():
            return
        call.emit("notice", text=f"Pulling {reference}, once, into {image}.")
        part = image.with_suffix(f".{os.getpid()}.part")
        tool = shutil.which("apptainer")
        if tool is None:
            raise Refusal("rejected", "apptainer was not found.", "Load it with `modules` or `setup`.")
        # Its cache would otherwise fill the home folder, outside the workdir.
        command = [tool, "pull", "--force", "--disable-cache", str(part), reference]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if done.returncode:
            part.unlink(missing_ok=True)
            raise Refusal("rejected", f"{reference} could not be pulled: {slurm.gist(done.stderr)}", "Check `image`.")
        os.replace(part, image)


def cancel(folder: RunFolder) -> None:
    """The marker is already there, so a job that is submitted after this ends as soon as it starts."""
    with exclusive(folder.path / "alive"):
        job = folder.read("job.json") or _look_up(folder)
        if job is None:
            folder.write("exit.json", {"state": "cancelled"})
        elif not folder.read("exit.json"):
            folder.write("job.json", {"at": time.time(), **job})
            # A supervisor sees the marker, and gives the script longer to save than Slurm's KillWait would.
            if not (_is_supervised(folder, job) and _grace_left_s(folder) > 0):
                slurm.output("scancel", *slurm.on(job.get("cluster")), job["id"])


def _is_supervised(folder: RunFolder, job: dict[str, Any]) -> bool:
    running = any(one["id"] == job["id"] and one["state"] == "RUNNING" for one in slurm.jobs(job.get("cluster")))
    return running and folder.read("state.json") is not None


def _grace_left_s(folder: RunFolder) -> float:
    """A run from before there were grace periods has none."""
    grace_s = folder.read("spec.json").get("grace_s")
    return 0 if grace_s is None else folder.cancel_marker.stat().st_mtime + grace_s + VISIBLE_AFTER_S - time.time()


def status(folder: RunFolder) -> dict[str, Any]:
    job = folder.read("job.json")
    if job is None:
        return folder.read("exit.json") or {"state": "unstarted"}
    where = {"job_id": job["id"], "cluster": job.get("cluster")}
    return {**(folder.read_fresh("exit.json") or _unfinished(folder, job)), **where}


def _unfinished(folder: RunFolder, job: dict[str, Any]) -> dict[str, Any]:
    progress, stopped = folder.read("state.json") or {}, folder.read("stopped.json")
    stopped = stopped if stopped and stopped["attempt"] >= progress.get("attempt", 0) else None
    just_stopped = stopped and time.time() - (folder.path / "stopped.json").stat().st_mtime < 60
    ending = just_stopped or folder.cancel_marker.exists()
    # A new job's first minute is when a failed set-up shows.
    soon = ending or (not progress and time.time() - job["at"] < 60)
    max_age_s = ENDING_POLL_S if ending else POLL_S / 3 if soon else POLL_S
    cluster = job.get("cluster")
    queue, asked_at = slurm.recent_jobs(folder.workdir, cluster, max_age_s, job["at"])
    entry = next((entry for entry in queue or () if entry["id"] == job["id"]), None)
    if queue is None or (entry and entry["state"] not in ENDINGS):
        if entry and folder.cancel_marker.exists() and not job.get("cancelled") and _grace_left_s(folder) < 0:
            # Its supervisor is stuck.
            job["cancelled"] = slurm.command("scancel", *slurm.on(cluster), job["id"]).returncode == 0
            folder.write("job.json", job)
        # An answer from before the job started says PENDING too.
        is_newer = progress and asked_at > (folder.path / "state.json").stat().st_mtime + 1
        requeued = is_newer and entry and entry["state"] == "PENDING"
        if requeued and job.get("requeued") != progress["attempt"]:
            folder.write("job.json", {**job, "requeued": progress["attempt"]})
        if progress and not (stopped or requeued or (entry and entry["state"] in _PAUSED)):
            return progress
        return {**progress, "state": "queued", "reason": _why_waiting(job, entry, bool(progress))}
    if record := folder.read_fresh("exit.json"):  # Written while the scheduler was being asked.
        return dict(record)
    return _settle(folder, job, entry["state"] if entry else None, stopped or progress)


def _why_waiting(job: dict[str, Any], entry: dict[str, str] | None, stopped: bool) -> str:
    name = f"Slurm job {job['id']}" + (f" on {job['cluster']}" if job.get("cluster") else "")
    if entry is None:
        return f"{name}; the scheduler does not answer"
    if entry["state"] in _PAUSED:
        return f"{name} is suspended, and goes on when Slurm resumes it"
    if entry["state"] in ("RUNNING", "CONFIGURING", "COMPLETING"):
        return f"{name} is {'being stopped or requeued' if stopped else 'starting'}"
    reason = "" if entry["reason"] in ("None", "") else f" ({entry['reason']})"
    start = "not known yet" if entry["start"] in ("N/A", "Unknown", "") else entry["start"]
    return f"{name} is {'requeued' if stopped else entry['state'].lower()}{reason}; expected start: {start}"


def _settle(folder: RunFolder, job: dict[str, Any], ending: str | None, known: dict[str, Any]) -> dict[str, Any]:
    """The job is over and no supervisor recorded why. Decide, and keep the verdict before Slurm forgets."""
    said = _end_of_output(folder)
    if "over_at" not in job:
        accounted = None if ending else slurm.accounted_state(job["id"], job.get("cluster"))
        job.update(over_at=time.time(), ending=ending or (accounted if accounted in ENDINGS else None))
        folder.write("job.json", job)
    written = next((name for name, words in _LAST_WORDS.items() if re.search(words, said)), None)
    ending = "OUT_OF_MEMORY" if written == "OUT_OF_MEMORY" else job["ending"] or written
    has_output = (folder.path / "slurm.log").exists()
    was_pending = job.get("requeued") == known["attempt"] if known else not has_output
    ending = "CANCELLED" if folder.cancel_marker.exists() else ending
    if was_pending and not (job["ending"] or folder.cancel_marker.exists()):
        state, reason = _VANISHED
    elif ending == "FAILED" and not has_output:
        state, reason = _SILENT_FAILURE
    elif ending in _AFTER_SIGTERM and "ended_at" in known:
        state, reason = _AFTER_SIGTERM[ending]
    elif ending in (None, "COMPLETED") and time.time() - job["over_at"] < VISIBLE_AFTER_S:
        return {**known, "state": "running" if known else "queued", "reason": "the job has ended; awaiting its record"}
    else:
        state, reason = ENDINGS[ending or "COMPLETED"]
    reason = f"{reason}: {slurm.gist(said)}" if ending == "FAILED" and said.strip() else reason
    verdict = {**known, "state": state, "reason": reason, "exit_code": None, "oom_killed": ending == "OUT_OF_MEMORY"}
    folder.write("exit.json", verdict)
    return verdict


def _end_of_output(folder: RunFolder) -> str:
    """What Slurm and the set-up printed in the job's last attempt."""
    with contextlib.suppress(OSError), (folder.path / "slurm.log").open("rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - 2**16, 0))
        return log.read().decode(errors="replace").rpartition("gpu-experiment: attempt\n")[2]
    return ""
