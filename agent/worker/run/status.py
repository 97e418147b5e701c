"""The status of a run, whether it runs directly or as a Slurm job."""

from __future__ import annotations

from typing import Any

from agent.worker.folder import RunFolder


def status_of(folder: RunFolder) -> dict[str, Any]:
    if not folder.is_job:
        return folder.direct_status()
    from agent.worker.slurm import jobs

    return jobs.status(folder)
