"""What a run used on each node and GPU, from its telemetry, and the advice that follows."""

import re
from pathlib import Path
from typing import Any

from agent.core.messages import message
from agent.core.run import Advice, Run, State
from agent.core.text import decode, tail
from agent.results.analysis.report import Tip
from agent.results.analysis.usage import GpuUsage, JobUsage, NodeUsage, advise_job
from agent.results.numbers import slurm_seconds
from agent.results.telemetry import POWER_CAP_BIT, Node, Part

MIB = 2**20
_DRIVER_MISMATCH = (
    r"driver (on your system is too old|version is insufficient)|Driver/library version mismatch|Error 80[34]"
)


def steady_from(node: Node) -> float:
    """Return when start-up ended: when a GPU first worked, if that was in the first half of the run."""
    firsts = (next((at for at, _, pct in gpu.rows("utilization_pct") if pct), node.elapsed_s) for gpu in node.gpus)
    first = min(firsts, default=0)
    return first if first <= node.elapsed_s / 2 else 0


def _rounded(value: float | None, digits: int = 1) -> float | None:
    return None if value is None else round(value, digits)


def summarise(node: Node) -> dict[str, Any]:
    """Return a node's entry in a run's `usage`. Means leave out the start-up; peaks do not."""
    start_s = steady_from(node)

    def of_gpu(gpu: Part) -> dict[str, Any]:
        known = bool(gpu.values("throttle"))
        return {
            **{key: gpu.about.get(key) for key in ("index", "uuid", "name")},
            **{key: _rounded(gpu.mean(key, start_s)) for key in ("utilization_pct", "power_w", "clock_mhz")},
            **{f"peak_{key}": gpu.peak(key) for key in ("memory_used_mib", "power_w", "temperature_c")},
            **{key: gpu.fact(key) for key in ("memory_total_mib", "power_limit_w")},
            "power_capped_s": gpu.throttled_s(POWER_CAP_BIT) if known else None,
            "throttle_reasons": [reason.en for reason in gpu.throttle_reasons()] if known else None,
        }

    return {
        "node": node.name,
        "seconds": node.elapsed_s,
        "cores": node.cores,
        "cpu_cores": _rounded(node.mean("cpu_cores", start_s), 2),
        "memory_total_mib": node.memory_total_mib,
        "peak_memory_mib": node.peak("memory_mib"),
        "gpus": [of_gpu(gpu) for gpu in node.gpus],
    }


def _bytes(mib: float | None) -> float | None:
    return None if mib is None else mib * MIB


def _node_usage(node: Node) -> NodeUsage:
    start_s = steady_from(node)
    cores, workers = node.mean("cpu_cores", start_s), node.mean("workers", start_s)
    return NodeUsage(
        node.name,
        node.cores,
        None if cores is None or not node.cores else 100 * cores / node.cores,
        _bytes(node.peak("memory_mib")),
        _bytes(node.memory_total_mib if node.about.get("requested") else None),
        [
            GpuUsage(
                f"GPU {gpu.about['index']}",
                gpu.mean("utilization_pct", start_s),
                _bytes(gpu.peak("memory_used_mib")),
                _bytes(gpu.fact("memory_total_mib")),
            )
            for gpu in node.gpus
        ],
        workers=workers,
        busy_workers=node.mean("busy_workers", start_s),
        io_wait_share=node.mean("io_wait", start_s),
        network_data=next((str(each["network_data"]) for each in node.changes if "network_data" in each), None),
    )


def job_usage(run: Run, nodes: list[Node]) -> JobUsage:
    spans = []
    for node in nodes:
        start_s = steady_from(node)
        whole_gpus = [gpu for gpu in node.gpus if not gpu.about.get("mig")]  # A slice reports no utilisation.
        sampled = [gpu.seconds("utilization_pct", start_s) for gpu in whole_gpus]
        sampled = sampled or [node.seconds("cpu_cores", start_s)]
        spans += [(seconds, node.elapsed_s - start_s) for seconds in sampled]
    limit = (run.slurm or {}).get("time")
    return JobUsage(
        [_node_usage(node) for node in nodes],
        elapsed_s=max((node.elapsed_s for node in nodes), default=None),
        time_limit_s=slurm_seconds(limit) if limit else None,
        completed=run.state is State.SUCCEEDED,
        scheduled=run.slurm is not None,
        samples=int(min((seconds for seconds, _ in spans), default=0)),
        coverage=min((seconds / max(whole, 1) for seconds, whole in spans), default=0),
    )


def _why_no_gpu(run: Run, folder: Path) -> Tip | None:
    """Find why a run left its GPU idle."""
    with (folder / "log.txt").open("rb") as log:
        lines = decode(log.read(2**18)).splitlines() + tail(folder / "log.txt", 60)
    if said := next((line.strip()[:200] for line in lines if re.search(_DRIVER_MISMATCH, line)), None):
        return Tip("driver_mismatch", message("usage.driver_mismatch", line=said))
    facts = run.environment
    if facts.get("torch") and "cuda" in facts and not (facts["cuda"] or facts.get("hip")) and run.device.kind != "mps":
        return Tip("cpu_only_torch", message("usage.cpu_only_torch", version=facts["torch"]))
    return None


def diagnose_use(run: Run, nodes: list[Node], folder: Path) -> list[Advice]:
    """Return the run's own advice, and then advice on its use of the hardware. A healthy run has none."""
    tips = advise_job(job_usage(run, nodes))
    if run.source.uses_kit or run.profile:  # Low utilisation is often the very thing that an experiment measures.
        tips = [tip for tip in tips if tip.rule in ("too_much_memory", "too_many_cores", "too_much_time")]
    given = {advice.rule for advice in run.advice}
    is_idle = "unused_gpu" in run.environment or any(tip.rule == "zero_gpu_use" for tip in tips)
    cause = _why_no_gpu(run, folder) if is_idle else None
    if cause or "ran_on_cpu" in given:  # Either says more than that the GPU was idle.
        given.add("zero_gpu_use")
    return [*run.advice, *(tip.as_advice() for tip in (cause, *tips) if tip and tip.rule not in given)]
