"""Rules that check whether a job used what it requested. In these records, None means unknown.

The thresholds are those of Princeton's jobstats.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent.core.messages import Message, joined, message
from agent.results.analysis.report import AnalysisTable, Tip, labels, percent, size

GIB = 2**30
MIN_SAMPLES, MIN_COVERAGE, MIN_ELAPSED_S = 30, 0.8, 300
IDLE_PCT, LOW_PCT, SOMEWHAT_LOW_PCT, SATURATED_PCT = 0.5, 15, 25, 85
IO_WAIT_SHARE = 0.3
DUTY_CYCLE, TOO_LITTLE = message("usage.duty_cycle"), message("usage.too_little_data")


@dataclass
class GpuUsage:
    label: str
    utilization_pct: float | None = None  # The mean.
    memory_used_bytes: float | None = None  # The peak.
    memory_total_bytes: float | None = None


@dataclass
class NodeUsage:
    name: str
    cores: float | None = None  # Those that the job could use.
    cpu_pct: float | None = None  # The mean, as a share of all those cores.
    memory_used_bytes: float | None = None  # The peak.
    memory_requested_bytes: float | None = None
    gpus: list[GpuUsage] = field(default_factory=list)
    # Means that only our own telemetry has. A worker is a forked process, as a DataLoader's are.
    workers: float | None = None
    busy_workers: float | None = None
    io_wait_share: float | None = None
    network_data: str | None = None  # A folder that it had open on a network file system.


@dataclass
class JobUsage:
    nodes: list[NodeUsage]
    elapsed_s: float | None = None
    time_limit_s: float | None = None
    completed: bool = True  # A job that still runs, or failed, says nothing about the time and memory it needs.
    scheduled: bool = True  # Cores, memory and time were requested, so asking for too much costs fair share.
    samples: int | None = None
    coverage: float | None = None
    out_of_memory: bool = False  # The host's memory, not a GPU's.

    @property
    def gpus(self) -> list[GpuUsage]:
        return [gpu for node in self.nodes for gpu in node.gpus]

    @property
    def has_enough_data(self) -> bool:
        if self.samples is None:
            return (self.elapsed_s or 0) >= MIN_ELAPSED_S
        return self.samples >= MIN_SAMPLES and (self.coverage is None or self.coverage >= MIN_COVERAGE)

    def total(self, key: str) -> float | None:
        values = [getattr(node, key) for node in self.nodes]
        return None if None in values or not values else sum(values)

    @property
    def busy_cores(self) -> float | None:
        known = [node.cores * node.cpu_pct / 100 for node in self.nodes if node.cores and node.cpu_pct is not None]
        return sum(known) if known and len(known) == len(self.nodes) else None


def advise_job(job: JobUsage) -> list[Tip]:
    """Return the advice, most serious first. A healthy job gets none."""
    rules = (_idle_gpus, _low_use, _smaller_gpu, _memory, _cores, _time) if job.has_enough_data else ()
    tips = [tip for rule in rules for tip in rule(job)]
    return [_tip("killed_for_memory"), *tips] if job.out_of_memory else tips


def usage_remarks(job: JobUsage) -> list[Message]:
    """Return what a reader must know about the figures."""
    remarks = [] if job.has_enough_data else [TOO_LITTLE]
    return [*remarks, DUTY_CYCLE] if job.gpus else remarks


def _gpus_between(job: JobUsage, low_pct: float, high_pct: float) -> list[tuple[str, GpuUsage]]:
    return [
        (f"{node.name} {gpu.label}".strip(), gpu)
        for node in job.nodes
        for gpu in node.gpus
        if gpu.utilization_pct is not None and low_pct <= gpu.utilization_pct < high_pct
    ]


def _listed(gpus: list[tuple[str, GpuUsage]]) -> str:
    places = list(dict.fromkeys(place for place, _ in gpus))
    return ", ".join(places if len(places) <= 8 else [*places[:8], "…"])


def _tip(rule: str, place: str | None = None, **values: object) -> Tip:
    return Tip(rule, message(f"usage.{rule}", **values), place)


def _idle_gpus(job: JobUsage) -> Iterator[Tip]:
    if not (idle := _gpus_between(job, 0, IDLE_PCT)):
        return
    place, held = _listed(idle), max(gpu.memory_used_bytes or 0 for _, gpu in idle)
    if len(idle) < len(job.gpus):
        yield _tip("idle_gpus", place, idle=len(idle), count=len(job.gpus))
    elif held > GIB and job.busy_cores is not None and job.busy_cores < 0.1:
        yield _tip("gpu_held_idle", place, held=size(held))
    else:
        yield _tip("zero_gpu_use", place)


def _low_use(job: JobUsage) -> Iterator[Tip]:
    if not (low := _gpus_between(job, IDLE_PCT, SOMEWHAT_LOW_PCT)):
        return
    mean = sum(gpu.utilization_pct or 0 for _, gpu in low) / len(low)
    evidence = [message("usage.low" if mean <= LOW_PCT else "usage.somewhat_low", mean=mean)]
    rule, place = "low_gpu_use", _listed(low)
    busy, cores = job.busy_cores or 0, job.total("cores") or 0
    if job.busy_cores is not None and cores:
        evidence.append(message("usage.busy_cores", busy=busy, cores=cores))
    workers, busy_workers = job.total("workers"), job.total("busy_workers") or 0
    one_core_per_gpu = 0.85 <= busy / len(job.gpus) - busy_workers <= 1.3
    if node := next((node for node in job.nodes if (node.io_wait_share or 0) >= IO_WAIT_SHARE), None):
        rule, place = "slow_storage", node.network_data or place
        evidence.append(message("usage.storage_wait", share=percent(node.io_wait_share or 0)))
    elif workers is not None and workers >= 0.5 and busy_workers >= 0.7 * workers:
        rule = "starved_by_loader"
        evidence.append(message("usage.busy_workers", busy=busy_workers, workers=workers))
    elif workers is not None and one_core_per_gpu and cores > 1.5 * len(job.gpus):
        rule = "small_batches"
        evidence.append(message("usage.one_core_per_gpu"))
    elif cores and 100 * busy / cores >= SATURATED_PCT:
        rule = "starved_of_cores"
    yield Tip(rule, joined(evidence, " ", ""), place)


def _smaller_gpu(job: JobUsage) -> Iterator[Tip]:
    if len(job.gpus) != 1 or not (low := _gpus_between(job, IDLE_PCT, LOW_PCT)):
        return
    gpu, ram = low[0][1], job.total("memory_used_bytes")
    fits = (job.busy_cores or 0) <= 1.1 and (ram or 0) < 32 * GIB and (gpu.memory_total_bytes or math.inf) > 12 * GIB
    if fits and gpu.memory_used_bytes is not None and gpu.memory_used_bytes < 10 * GIB:
        yield _tip("smaller_gpu", _listed(low), pct=gpu.utilization_pct, used=size(gpu.memory_used_bytes))


def _memory(job: JobUsage) -> Iterator[Tip]:
    used, requested = job.total("memory_used_bytes"), job.total("memory_requested_bytes")
    if not (job.scheduled and job.completed and used and requested) or used >= 0.7 * requested:
        return
    # Memory is requested by the node, so the fullest one decides.
    enough = math.ceil(1.2 * max(node.memory_used_bytes or 0 for node in job.nodes) / GIB)
    if requested >= 50 * GIB * len(job.gpus) and (enough + 1) * GIB * len(job.nodes) < requested:
        yield _tip("too_much_memory", used=size(used), requested=size(requested), enough=enough)


def _cores(job: JobUsage) -> Iterator[Tip]:
    busy, cores = job.busy_cores, job.total("cores")
    if not job.scheduled or busy is None or not cores or cores <= max(1, 8 * len(job.gpus)):
        return
    # A GPU job needs spare cores for its data loaders.
    if busy / cores < (0.2 if job.gpus else 0.65):
        yield _tip("too_many_cores", busy=busy, cores=cores, share=percent(busy, cores))


def _time(job: JobUsage) -> Iterator[Tip]:
    elapsed, limit = job.elapsed_s, job.time_limit_s
    if job.scheduled and job.completed and elapsed and limit and 900 < elapsed < 0.6 * limit:
        hours, minutes = divmod(math.ceil(1.2 * elapsed / 60), 60)
        yield _tip("too_much_time", share=percent(elapsed, limit), enough=f"{hours}:{minutes:02}:00")


def usage_table(job: JobUsage) -> AnalysisTable:
    def row(name: str, pct: float | None, used: float | None, total: float | None) -> list[str]:
        memory = " / ".join("–" if amount is None else size(amount) for amount in (used, total))
        return [name, "–" if pct is None else f"{pct:.0f}%", memory]

    rows = []
    for node in job.nodes:
        rows.append(row(f"{node.name} CPU", node.cpu_pct, node.memory_used_bytes, node.memory_requested_bytes))
        for gpu in node.gpus:
            name = f"{node.name} {gpu.label}"
            rows.append(row(name, gpu.utilization_pct, gpu.memory_used_bytes, gpu.memory_total_bytes))
    return AnalysisTable(message("usage.title"), labels("device", "load", "memory"), rows)
