"""Did a job use what it asked for? Pure rules over a record in which None means unknown.

The thresholds are those of Princeton's jobstats.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from agent.results.analysis.report import Table, Tip, Words, percent, size

GIB = 2**30
MIN_SAMPLES, MIN_COVERAGE, MIN_ELAPSED_S = 30, 0.8, 300
IDLE_PCT, LOW_PCT, SOMEWHAT_LOW_PCT, SATURATED_PCT = 0.5, 15, 25, 85
IO_WAIT_SHARE = 0.3
DUTY_CYCLE = Words(
    "GPU utilisation is a duty cycle: the share of time in which any kernel ran. It is not efficiency.",
    "GPU 利用率是占空比，即有内核在运行的时间占比，并不代表效率。",
)
TOO_LITTLE = Words(
    "There is too little data to judge how the job used its resources.", "数据太少，无法判断作业的资源使用情况。"
)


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
    torch_sees_gpu: bool | None = None
    out_of_memory: Literal["host", "gpu"] | None = None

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
    """The gravest first. A healthy job gets none."""
    rules = (_idle_gpus, _low_use, _smaller_gpu, _memory, _cores, _time) if job.has_enough_data else ()
    return [*_out_of_memory(job), *(tip for rule in rules for tip in rule(job))]


def _where(job: JobUsage, low: float, high: float) -> list[tuple[str, GpuUsage]]:
    return [
        (f"{node.name} {gpu.label}".strip(), gpu)
        for node in job.nodes
        for gpu in node.gpus
        if gpu.utilization_pct is not None and low <= gpu.utilization_pct < high
    ]


def _listed(gpus: list[tuple[str, GpuUsage]]) -> str:
    places = list(dict.fromkeys(place for place, _ in gpus))
    return ", ".join(places[:8]) + ", …" * (len(places) > 8)


def _out_of_memory(job: JobUsage) -> Iterator[Tip]:
    if job.out_of_memory == "gpu":
        yield Tip("cuda_out_of_memory", "The job ran out of GPU memory.", "作业耗尽了显存。")
    if job.out_of_memory == "host":
        yield Tip("killed_for_memory", "The job ran out of RAM.", "作业耗尽了主机内存。")


def _idle_gpus(job: JobUsage) -> Iterator[Tip]:
    if not (idle := _where(job, 0, IDLE_PCT)):
        return
    place, held = _listed(idle), max(gpu.memory_used_bytes or 0 for _, gpu in idle)
    if len(idle) < len(job.gpus):
        en, zh = (
            f"{len(idle)} of {len(job.gpus)} GPUs did no work.",
            f"{len(job.gpus)} 块 GPU 中有 {len(idle)} 块没有工作。",
        )
        yield Tip("idle_gpus", en, zh, place)
    elif job.torch_sees_gpu is False:
        yield Tip(
            "gpu_not_visible", "GPU use was 0%, and torch saw no GPU.", "GPU 利用率为 0%，且 torch 看不到 GPU。", place
        )
    elif held > GIB and job.busy_cores is not None and job.busy_cores < 0.1:
        en, zh = (
            f"The job held {size(held)} on a GPU, and used neither it nor the CPU.",
            f"作业占着 {size(held)} 显存，但 GPU 和 CPU 都闲着。",
        )
        yield Tip("gpu_held_idle", en, zh, place)
    else:
        yield Tip("zero_gpu_use", "GPU use was 0%.", "GPU 利用率为 0%。", place)


def _low_use(job: JobUsage) -> Iterator[Tip]:
    if not (low := _where(job, IDLE_PCT, SOMEWHAT_LOW_PCT)):
        return
    mean = sum(gpu.utilization_pct or 0 for _, gpu in low) / len(low)
    en, zh = ("low", "偏低") if mean <= LOW_PCT else ("somewhat low", "略低")
    en, zh = f"GPU use was {en}, at {mean:.0f}%.", f"GPU 利用率{zh}，为 {mean:.0f}%。"
    busy, cores = job.busy_cores, job.total("cores")
    if busy is not None and cores:
        en, zh = f"{en} Busy cores: {busy:.1f} of {cores:g}.", f"{zh}{cores:g} 个核中平均有 {busy:.1f} 个繁忙。"
    if node := next((node for node in job.nodes if (node.io_wait_share or 0) >= IO_WAIT_SHARE), None):
        share, where = percent(node.io_wait_share or 0), node.network_data or _listed(low)
        yield Tip(
            "slow_storage",
            f"{en} It waited for storage {share} of the time.",
            f"{zh}有 {share} 的时间在等待存储。",
            where,
        )
        return
    workers, at_work = job.total("workers") or 0, job.total("busy_workers") or 0
    if workers >= 0.5 and at_work >= 0.7 * workers:
        en, zh = (
            f"{en} {at_work:.1f} of {workers:.1f} workers were busy.",
            f"{zh}{workers:.1f} 个加载进程中有 {at_work:.1f} 个满负荷。",
        )
        yield Tip("starved_by_loader", en, zh, _listed(low))
        return
    if (
        job.total("workers") is not None
        and 0.85 <= (busy or 0) / len(job.gpus) - at_work <= 1.3
        and (cores or 0) > 1.5 * len(job.gpus)
    ):
        yield Tip("small_batches", f"{en} One core fed each GPU.", f"{zh}每块 GPU 只靠一个核供给。", _listed(low))
        return
    starved = busy is not None and cores and 100 * busy / cores >= SATURATED_PCT
    yield Tip("starved_of_cores" if starved else "low_gpu_use", en, zh, _listed(low))


def _smaller_gpu(job: JobUsage) -> Iterator[Tip]:
    if len(job.gpus) != 1 or not (low := _where(job, IDLE_PCT, LOW_PCT)):
        return
    gpu, ram = low[0][1], job.total("memory_used_bytes")
    fits = (job.busy_cores or 0) <= 1.1 and (ram or 0) < 32 * GIB and (gpu.memory_total_bytes or math.inf) > 12 * GIB
    if fits and gpu.memory_used_bytes is not None and gpu.memory_used_bytes < 10 * GIB:
        use, used = f"{gpu.utilization_pct:.0f}%", size(gpu.memory_used_bytes)
        en, zh = f"It used {use} of one GPU and {used} of its memory.", f"作业只用了一块 GPU 的 {use} 和 {used} 显存。"
        yield Tip("smaller_gpu", en, zh, _listed(low))


def _memory(job: JobUsage) -> Iterator[Tip]:
    used, requested = job.total("memory_used_bytes"), job.total("memory_requested_bytes")
    if not (job.scheduled and job.completed and used and requested) or used >= 0.7 * requested:
        return
    # Memory is requested by the node, so the fullest one decides.
    enough = math.ceil(1.2 * max(node.memory_used_bytes or 0 for node in job.nodes) / GIB)
    if requested >= 50 * GIB * len(job.gpus) and (enough + 1) * GIB * len(job.nodes) < requested:
        en = f"It used {size(used)} of the {size(requested)} requested; --mem={enough}G would do."
        yield Tip("too_much_memory", en, f"申请了 {size(requested)} 内存，只用了 {size(used)}；--mem={enough}G 即可。")


def _cores(job: JobUsage) -> Iterator[Tip]:
    busy, cores = job.busy_cores, job.total("cores")
    if not job.scheduled or busy is None or not cores or cores <= max(1, 8 * len(job.gpus)):
        return
    # A GPU job is meant to keep cores in hand for its loaders.
    if busy / cores < (0.2 if job.gpus else 0.65):
        en = f"It kept {busy:.1f} of {cores:g} cores busy ({percent(busy, cores)})."
        yield Tip("too_many_cores", en, f"{cores:g} 个核中平均只有 {busy:.1f} 个繁忙（{percent(busy, cores)}）。")


def _time(job: JobUsage) -> Iterator[Tip]:
    elapsed, limit = job.elapsed_s, job.time_limit_s
    if job.scheduled and job.completed and elapsed and limit and 900 < elapsed < 0.6 * limit:
        share, minutes = percent(elapsed, limit), math.ceil(1.2 * elapsed / 60)
        enough = f"--time={minutes // 60}:{minutes % 60:02}:00"
        yield Tip(
            "too_much_time",
            f"It needed {share} of its time limit; {enough} would do.",
            f"只用了时限的 {share}；{enough} 即可。",
        )


def usage_table(job: JobUsage) -> Table:
    def row(name: str, pct: float | None, used: float | None, total: float | None) -> list[str | Words]:
        memory = " / ".join("–" if amount is None else size(amount) for amount in (used, total))
        return [name, "–" if pct is None else f"{pct:.0f}%", memory]

    rows = []
    for node in job.nodes:
        rows.append(row(f"{node.name} CPU", node.cpu_pct, node.memory_used_bytes, node.memory_requested_bytes))
        rows += [
            row(f"{node.name} {g.label}", g.utilization_pct, g.memory_used_bytes, g.memory_total_bytes)
            for g in node.gpus
        ]
    return Table(
        Words("Use", "使用情况"), [Words("part", "部件"), Words("load", "利用率"), Words("memory", "内存")], rows
    )
