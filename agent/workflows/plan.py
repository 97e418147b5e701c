"""Prepares a run without storing it, and describes it. A host that cannot be used is assumed instead."""

import asyncio
import json
import shlex
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.errors import HostError, UsageError
from agent.core.profile import Profile
from agent.core.replies import EMPTY_FOLDER, Survey
from agent.core.run import Run, State
from agent.core.spec import RunSpec, same_work
from agent.results.analysis.report import size
from agent.runs import launch
from agent.runs.command import command_line
from agent.runs.context import Context
from agent.runs.prepare import Prepared, Program, prepare
from agent.runs.upload.datasets import Wanted
from agent.workflows.studies.batch import specs_of_group
from agent.workflows.studies.runner import FATAL_ERROR_KINDS

# The count is of tensors alone. These are allowances, not measurements: for the allocator, and for CUDA's context.
MARGIN, CONTEXT_BYTES = 1.2, 2**30
EXTRA_POINTS_FROM_BYTES = 40e9  # As in Lab.extra_points.


def fit(prepared: Prepared, earlier: list[Run]) -> dict[str, Any]:
    """`earlier` are the host's runs, newest first. `fits` is None unless both the need and the GPU are known."""
    peaks = json.loads(Path(__file__).with_name("peaks.json").read_bytes())["experiments"]
    counted = peaks.get(prepared.script.name) if prepared.script.shipped else None
    have, seen_in = _gpu_bytes(prepared, earlier)
    answer = {"verdict": "unknown", "fits": None, "peak_bytes": None, "needed_bytes": None}
    known = {"device_bytes": have, "from_run": seen_in}
    if counted is None:
        return answer | known | {"reason": "Memory use is known only for the catalog's experiments."}
    peak = counted["peak_bytes"]
    if other := _not_what_was_counted(prepared):
        reason = f"{other}. With its defaults at full size on one GPU, its tensors peak at {size(peak)}."
        return answer | known | {"reason": reason}
    needed, verdict = _needed(peak), "unknown"
    reason = f"Its tensors peak at {size(peak)}, counted without a GPU, so allow {size(needed)}."
    if have is None:
        reason += " The GPU's memory is not known until the host has been seen."
    else:
        verdict = "fits" if needed <= have else "tight" if peak <= have else "too_large"
        reason += f" The GPU had {size(have)} in run {seen_in}." if seen_in else f" The GPU has {size(have)}."
        if have >= EXTRA_POINTS_FROM_BYTES and (extra := counted.get("with_extra_points_bytes")):
            skipped = "" if _needed(extra) <= have else "; those that run out of memory are skipped"
            reason += f" A card this large gets more or larger points, with a peak of {size(extra)}{skipped}."
    fits = {"fits": True, "too_large": False}.get(verdict)
    return {"verdict": verdict, "fits": fits, "peak_bytes": peak, "needed_bytes": needed, **known, "reason": reason}


def _needed(peak_bytes: int) -> int:
    return round(peak_bytes * MARGIN) + CONTEXT_BYTES


def _not_what_was_counted(prepared: Prepared) -> str | None:
    run = prepared.run
    if run.device.kind != "cuda":
        return f"It was not counted for {run.device.kind.upper()}"
    if run.size != "full":
        return "The quick size was not counted"
    defaults = json.loads(json.dumps(prepared.script.resolve({}, "full")))
    if changed := [name for name, value in run.parameters.items() if value != defaults[name]]:
        return f"It was not counted with another {' or '.join(changed)}"
    if run.profile:
        return "It was not counted under a profiler"
    return "It was not counted on more than two GPUs" if run.total_gpus > 2 else None


def _gpu_bytes(prepared: Prepared, earlier: list[Run]) -> tuple[int | None, str | None]:
    """The smallest card that the run might get; else the one that an earlier run saw, with that run's id."""
    if gpus := prepared.survey.gpus:
        # The driver gives a partitioned card's whole memory, of which a run has one slice.
        sizes = [0 if gpu.mig else gpu.memory_total_mib or 0 for gpu in gpus]
        if all(sizes):
            return int(min(sizes) * 2**20), None
    for run in earlier:
        sampled = [(gpu.get("memory_total_mib") or 0) * 2**20 for node in run.usage for gpu in node.get("gpus", ())]
        had = run.environment.get("memory_bytes") or ("MIG" not in run.device.name and min(sampled, default=0))
        if run.device.kind == "cuda" and had and isinstance(had, int | float):
            return int(had), run.id
    return None, None


RECENT_RUNS = 500  # How far back to look for the host's memory, and for a like run's time.
_ANSWERED = ("busy", "absent", "no_nvcc")
_SHOWN = {"experiment", "host", "device", "gpus", "nodes", "size", "parameters", "slurm", "price_per_hour"}


async def plan_group(context: Context, group: str | None, host: str | None, spec: RunSpec) -> dict[str, Any]:
    """An experiment that cannot run is listed in `errors`, as a batch lists it."""
    planner, plans, errors = Planner(context, context.profile(host).name), [], []
    for name, own in specs_of_group(context.workspace, group, spec).items():
        try:
            plans.append(await planner.plan(name, own))
        except UsageError as error:
            if error.kind in FATAL_ERROR_KINDS:
                raise
            errors.append({"experiment": name, **error.as_json()["error"]})
    return {"plans": plans, "errors": errors}


class Planner:
    def __init__(self, context: Context, host: str | None) -> None:
        self._context, self._host = context, host
        self._no_answer: HostError | None = None  # Otherwise each plan would wait out the time limit.

    @cached_property
    def _recent(self) -> list[Run]:
        return list(islice(self._context.store.newest_first(), RECENT_RUNS))

    async def plan(self, program: Program, spec: RunSpec) -> dict[str, Any]:
        context, host, problem = self._context, self._host, None
        try:
            if self._no_answer:
                raise self._no_answer
            prepared = await prepare(context, program, host, spec, dry_run=True)
        except HostError as error:
            problem, self._no_answer = error.as_json()["error"], None if error.kind in _ANSWERED else error
            name = host or (context.store.find(spec.resume).host if spec.resume else None)
            assumed = await _assume(context, context.profile(name), spec, error)
            prepared = await prepare(context.silent(), program, host, spec, dry_run=True, assumed=assumed)
        recent = await asyncio.to_thread(lambda: self._recent)
        return _describe(prepared, [run for run in recent if _same_place(run, prepared.run)]) | {"problem": problem}


async def _assume(context: Context, profile: Profile, spec: RunSpec, error: HostError) -> Survey:
    """A host that answered can still say what it has. Of any other, only the profile is known."""
    if error.kind in _ANSWERED:
        with suppress(HostError):
            return await context.on_host(profile, lambda client: client.survey())
    gpus = spec.gpus if spec.gpus is not None else profile.slurm.gpus if profile.slurm else 1
    device = "cpu" if not gpus else "cuda" if profile.device == "auto" else profile.device
    unknown: dict[str, Any] = dict.fromkeys(("python", "os", "cpu"), "not seen")
    return Survey(
        state="absent", problem=None, device=device, gpus=[], cluster=None, workdir=profile.workdir, **unknown
    )


def _same_place(earlier: Run, run: Run) -> bool:
    kinds = [(one.host, one.device.kind, one.slurm and one.slurm["gpu_type"]) for one in (earlier, run)]
    return kinds[0] == kinds[1]


def _describe(prepared: Prepared, earlier: list[Run]) -> dict[str, Any]:
    run, sizes = prepared.run, {name: path.stat().st_size for name, path in prepared.files.items()}
    python, argv = command_line(run, prepared.script.source)
    # The job script needs the site's own name for the GPU type, and its path to the workdir.
    job = launch.job_of(run, prepared.profile) if prepared.survey.cluster else None
    return {
        **run.model_dump(mode="json", include=_SHOWN),
        "endpoint": run.placement.endpoint,
        "workdir": run.placement.workdir,
        "files": len(sizes),
        "bytes": sum(sizes.values()),
        "bundle": [{"path": name.removesuffix(EMPTY_FOLDER), "bytes": count} for name, count in sorted(sizes.items())],
        "data": list(map(_data, prepared.data)),
        "cwd": run.source.cwd,
        "environment": "to build" if prepared.builds_environment else "built" if run.placement.environment else "host",
        "command": argv,
        "python": python,
        "program": run.source.command or shlex.join([run.source.script, *run.arguments]),
        "script": job and job["script"],
        "memory": fit(prepared, earlier),
        "cost": _cost(prepared, earlier),
    }


def _data(one: Wanted) -> dict[str, Any]:
    """Data that only the host has is not sent, and so has no count."""
    sizes = [stamp[0] for stamp in (one.listing or {}).values()]
    return {"name": one.name, "at": one.at[0], "files": len(sizes) or None, "bytes": sum(sizes) if sizes else None}


def _cost(prepared: Prepared, earlier: list[Run]) -> dict[str, Any] | None:
    """Nothing predicts a run's time but a like run, and nothing bounds it but its time limit."""
    run = prepared.run
    if run.price_per_hour is None:
        return None

    def is_like(other: Run) -> bool:
        same_device = not prepared.survey.gpus or other.device == run.device
        same_code = other.source.sha256 == run.source.sha256
        return other.state is State.SUCCEEDED and same_device and same_code and same_work(other, run)

    per_s, like = run.price_per_hour / 3600, next(filter(is_like, earlier), None)
    return {
        "estimate": like and like.wall_s and like.wall_s * per_s,
        "from_run": like and like.id,
        "at_timeout": run.timeout_s and run.timeout_s * per_s,
    }
