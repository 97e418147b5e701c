"""Slurm's commands, and their output as data."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from .calls import Refusal
from .folder import read_json, write_json

COMMAND_TIMEOUT_S = 60
# squeue prints every one of the user's jobs at once, and all runs and clients share its last answer.
QUEUE_FIELDS = {"id": "%i", "state": "%T", "reason": "%r", "start": "%S", "nodes": "%N", "name": "%j"}
_NODE_FIELDS = "nodehost:100,gres:1000,gresused:1000,statelong:40,partitionname:100"
# The user's filters would hide our jobs, and an enclosing allocation would tie new jobs to itself.
_INTERFERING = re.compile("(SQUEUE|SINFO|SACCT|SCANCEL)_|SLURM_(?!CONF)")
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE)
_asking = threading.Lock()


def command(
    *words: str, cwd: Path | None = None, extra_env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not _INTERFERING.match(name)}
    options: dict[str, Any] = {"env": env | (extra_env or {}), "cwd": cwd, "capture_output": True, "errors": "replace"}
    try:
        return subprocess.run(words, timeout=COMMAND_TIMEOUT_S, **options)
    except FileNotFoundError as error:
        hint = "Point the profile at a login node, or add Slurm's folder to PATH in `setup`."
        raise Refusal("no_slurm", f"{words[0]} was not found.", hint) from error
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, "", f"{words[0]} timed out after {COMMAND_TIMEOUT_S} s")


def output(*words: str) -> str:
    done = command(*words)
    if done.returncode:
        hint = "Check `cluster` in [slurm], or try" if "sacctmgr list cluster" in done.stderr else "Try"
        raise Refusal("scheduler", f"{words[0]} failed: {gist(done.stderr)}", f"{hint} again when Slurm answers.")
    return done.stdout


def on(clusters: str | None) -> list[str]:
    """The option that sends a command to other clusters than the login node's."""
    return [f"--clusters={clusters}"] if clusters else []


def chosen_clusters(asked: str | None) -> str | None:
    """Where sbatch would submit. It takes the first to start the job, if there are several."""
    clusters = asked or os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS") or None
    if clusters == "all":
        return ",".join(output("sacctmgr", "--noheader", "--parsable2", "list", "clusters", "format=cluster").split())
    return clusters


def own_job() -> str:
    """The job that this process is in, as `sbatch --parsable` would name it."""
    return f"{os.environ['SLURM_JOB_ID']};{os.environ.get('SLURM_CLUSTER_NAME', '')}"


def gist(text: str) -> str:
    return " | ".join(line.strip() for line in text.strip().splitlines()[-4:] if line.strip())[-600:]


def _gpu_counts(gres: str) -> dict[str, int]:
    """`gpu:a100:2(S:2,7),gpu:4,nsight:1` by type, where no type is ""."""
    counts: dict[str, int] = {}
    for item in re.sub(r"\([^)]*\)?", "", gres).split(","):
        if match := re.fullmatch(r"gpu(?::([^:]*))??(?::no_consume)?:(\d{1,6})", item):
            counts[match[1] or ""] = counts.get(match[1] or "", 0) + int(match[2])
    return counts


def parse_gpu_types(text: str, partition: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    """The GPUs by type, and the partitions. sinfo lists a node once for each partition that it is in."""
    rows = [row for row in map(str.split, text.splitlines()) if len(row) in (4, 5)]
    wanted = partition.split(",") if partition else None
    nodes = {row[0]: row for row in rows if wanted is None or row[-1] in wanted}
    types: dict[str, dict[str, Any]] = {}
    for _, gres, used, state, *_ in nodes.values():
        # A star means that the node does not respond.
        usable = re.fullmatch(r"(idle|mixed|allocated|completing|planned)[-+~#%]?", state) is not None
        for name, count in _gpu_counts(gres).items():
            entry = types.setdefault(name, {"type": name, "total": 0, "free": 0, "per_node": 0})
            entry["total"] += count
            entry["free"] += max(count - _gpu_counts(used).get(name, 0), 0) if usable else 0
            entry["per_node"] = max(entry["per_node"], count)
    return [types[name] for name in sorted(types)], sorted({row[4] for row in rows if len(row) == 5})


def survey(partition: str | None, cluster: str | None) -> dict[str, Any]:
    name = chosen_clusters(cluster)
    text = output("sinfo", *on(name), "--all", "--noheader", "--Node", "--Format", _NODE_FIELDS)
    types, partitions = parse_gpu_types(text, partition)
    return {"name": name, "gpu_types": types, "partitions": partitions, "gres": bool(parse_gpu_types(text, None)[0])}


def jobs(clusters: str | None) -> list[dict[str, Any]]:
    """The user's jobs, including those that ended in the last few minutes. An id is unique only in its cluster."""
    found, form = [], "|".join(QUEUE_FIELDS.values())
    for name in (clusters or "").split(","):
        options = (*on(name), "--all", "--noheader", f"--user={os.getuid()}", "--states=all", f"--format={form}")
        rows = (line.strip().split("|", len(QUEUE_FIELDS) - 1) for line in output("squeue", *options).splitlines())
        found += [dict(zip(QUEUE_FIELDS, row), cluster=name or None) for row in rows if len(row) == len(QUEUE_FIELDS)]
    return found


def recent_jobs(
    workdir: str, cluster: str | None, max_age_s: float, after: float
) -> tuple[list[dict[str, Any]] | None, float]:
    """The jobs (None if Slurm did not answer) and when it was asked: within `max_age_s`, and `after` a time."""
    # Two clusters may share a home folder.
    path = Path(workdir, "runs", f".squeue-{socket.gethostname()}-{cluster or ''}.json")
    with _asking:
        last = read_json(path)
        if last is None or last["at"] < after or abs(time.time() - last["at"]) > max_age_s:
            last = {"at": time.time(), "jobs": None}
            with contextlib.suppress(Refusal):
                last["jobs"] = jobs(cluster)
            with contextlib.suppress(OSError):
                write_json(path, last)
    return last["jobs"], last["at"]


def accounted_state(job_id: str, cluster: str | None) -> str | None:
    """None where accounting is off, or has not heard of the job."""
    with contextlib.suppress(Refusal):
        options = (*on(cluster), "--noheader", "--parsable2", "--allocations", "--format=State")
        words = output("sacct", *options, "-j", job_id).split()
        return words[0] if words else None
    return None


def parse_job_id(text: str) -> str | None:
    """The id among whatever notices a site adds; None unless there is exactly one."""
    ids = {job_id for job_id, _ in _SUBMITTED.findall(text)}
    return ids.pop() if len(ids) == 1 else None


def parse_cluster(text: str) -> str | None:
    """sbatch names the job's cluster only if it was told where to submit."""
    return next((cluster for _, cluster in _SUBMITTED.findall(text) if cluster), None)
