"""What limits each kernel that Nsight Compute measured, and the optimisation that matches."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field

from agent.results.analysis.nsight.sass import Blame
from agent.results.analysis.report import (
    KERNEL,
    MAX_ROWS,
    MAX_TIPS,
    TIME,
    Analysis,
    Table,
    Tip,
    Words,
    duration,
    percent,
    short,
    speedup,
)
from agent.results.analysis.trace.rules import MIN_GAIN

# Nsight Compute's own thresholds.
STALL_SHARE, BUSY_ISSUE_RATE, SATURATED_PCT, LATENCY_PCT = 0.3, 0.8, 80, 60
# A rule, and its reasons as the raw and the source page spell them.
_REASONS = {
    "memory_latency": ("long_scoreboard", "long_sb"),
    "shared_memory": ("short_scoreboard", "short_sb", "mio_throttle", "mio"),
    "memory_queue": ("lg_throttle", "lg", "drain"),
    "texture_queue": ("tex_throttle", "tex"),
    "math_pipe": ("math_pipe_throttle", "math"),
    "barriers": ("barrier", "membar"),
    "dependencies": ("wait",),
    "instruction_fetch": ("no_instruction", "no_inst", "branch_resolving", "imc_miss", "imc"),
}
_LIMITERS = {
    "grid": Words("too few blocks", "线程块太少"),
    "latency": Words("latency", "延迟"),
    "memory": Words("memory", "访存"),
    "compute": Words("compute", "计算"),
    None: Words("–", "–"),
}
_NO_STALLS = Words(
    "This page has no stall reasons. Collect with `ncu --set full`, and export with `--page raw --csv`.",
    "此页面没有停顿原因。请用 `ncu --set full` 采集，并用 `--page raw --csv` 导出。",
)
_APPROXIMATE = Words(
    "A stall's cause is taken to be the nearest earlier writer of an operand, which is an approximation. "
    "This page has no bandwidth figures to cap its estimates; the raw page has.",
    "停顿的来源取为操作数最近一次的写入指令，这只是近似。此页面没有可用来限制估计值的带宽数据，raw 页面才有。",
)


@dataclass
class Launch:
    name: str
    duration_us: float | None = None
    compute_pct: float | None = None
    memory_pct: float | None = None
    dram_pct: float | None = None
    occupancy_pct: float | None = None
    possible_occupancy_pct: float | None = None
    fp64_pct: float | None = None
    blocks: float | None = None
    sms: float | None = None
    issue_rate: float | None = None
    warp_latency: float | None = None
    stalls: dict[str, float] = field(default_factory=dict)
    sampled: bool = False  # `stalls` counts samples, not cycles.
    blame: list[Blame] = field(default_factory=list)

    @property
    def top_stall(self) -> str | None:
        stalled = (reason for reason, value in self.stalls.items() if value and reason != "selected")
        return max(stalled, key=self.stalls.__getitem__, default=None)

    @property
    def limiter(self) -> str | None:
        if self.blocks and self.sms and self.blocks < self.sms:
            return "grid"
        if self.compute_pct is None or self.memory_pct is None:
            return None
        if max(self.compute_pct, self.memory_pct) < LATENCY_PCT:
            return "latency"
        return "compute" if self.compute_pct > self.memory_pct else "memory"

    def share(self, *reasons: str) -> float:
        whole = max(self.warp_latency or 0, sum(self.stalls.values()))
        return sum(self.stalls.get(reason, 0) for reason in reasons) / whole if whole else 0

    def capped(self, times: float) -> float:
        """No kernel runs faster than its bytes can move."""
        return min(times, 100 / self.dram_pct) if self.dram_pct else times


def stall(launch: Launch) -> Tip | None:
    rule, reasons = max(_REASONS.items(), key=lambda item: launch.share(*item[1]))
    share = launch.share(*reasons)
    issue_rate = launch.issue_rate or 0
    if share <= STALL_SHARE or issue_rate >= BUSY_ISSUE_RATE or launch.limiter == "grid":
        return None
    named = " and ".join(reason for reason in reasons if launch.share(reason) > 0.05)
    en, zh = (
        f"Warps spent {percent(share)} of their time stalled on {named}.",
        f"warp 有 {percent(share)} 的时间因 {named} 停顿。",
    )
    if worst := next((blame for blame in launch.blame if blame.reason in reasons), None):
        en += f" The most comes from instruction {worst.cause}" + (
            f", awaited at {worst.waiter}." if worst.waiter else "."
        )
        zh += f"最大的来源是指令 {worst.cause}" + (f"，等待发生在 {worst.waiter}。" if worst.waiter else "。")
    # Consumer cards queue their fp64 work where textures and special functions go.
    if (launch.fp64_pct or 0) > LATENCY_PCT and rule in ("texture_queue", "shared_memory", "math_pipe"):
        rule = "double_precision"
        en, zh = (
            f"{en} The fp64 pipe was {launch.fp64_pct:.0f}% busy.",
            f"{zh}fp64 流水线的利用率为 {launch.fp64_pct:.0f}%。",
        )
    return Tip(rule, en, zh, max_speedup=launch.capped(1 / max(1 - share, 0.01)))


def small_grid(launch: Launch) -> Tip | None:
    if not (launch.blocks and launch.sms and launch.limiter == "grid"):
        return None
    blocks, sms = f"{launch.blocks:.0f}", f"{launch.sms:.0f}"
    en, zh = f"Its grid can occupy only {blocks} of the {sms} SMs.", f"它的网格只能占用 {sms} 个 SM 中的 {blocks} 个。"
    return Tip("low_occupancy", en, zh, max_speedup=launch.capped(launch.sms / launch.blocks))


def occupancy(launch: Launch) -> Tip | None:
    if launch.limiter != "latency" or not launch.occupancy_pct or launch.occupancy_pct >= 50:
        return None
    achieved = f"{launch.occupancy_pct:.0f}%"
    en, zh = f"Latency limits it, at an occupancy of {achieved}.", f"它受延迟限制，占用率只有 {achieved}。"
    if possible := launch.possible_occupancy_pct:
        en, zh = (
            f"{en} Its block size and resources allow {possible:.0f}%.",
            f"{zh}其线程块大小和资源允许 {possible:.0f}%。",
        )
    busiest = max(launch.compute_pct or 0, launch.memory_pct or 0, 1)
    # Hiding latency can at best double the speed.
    return Tip("occupancy_limit", en, zh, max_speedup=min(2, 100 / launch.occupancy_pct, 100 / busiest))


def bandwidth(launch: Launch) -> Tip | None:
    if not launch.dram_pct or launch.dram_pct < SATURATED_PCT:
        return None
    used = f"{launch.dram_pct:.0f}%"
    en, zh = f"It uses {used} of the memory's bandwidth.", f"它已用到显存带宽的 {used}。"
    return Tip("bandwidth_bound", en, zh, max_speedup=launch.capped(100))


def _advice(launches: list[Launch]) -> list[Tip]:
    """Launches of one kernel share a tip. Gains are of all the measured kernels together."""

    def weight(launch: Launch) -> float:
        return sum(launch.stalls.values()) if launch.sampled else launch.duration_us or 0

    total = sum(map(weight, launches))
    tips: dict[tuple[str, str], Tip] = {}
    saved: dict[tuple[str, str], float] = defaultdict(float)
    for launch in sorted(launches, key=weight, reverse=True):
        for tip in filter(None, [bandwidth(launch) or stall(launch), small_grid(launch), occupancy(launch)]):
            times = max(tip.max_speedup or 1, 1)
            saved[launch.name, tip.rule] += weight(launch) * (1 - 1 / times)
            tips.setdefault((launch.name, tip.rule), tip)
            tip.place, tip.estimated = short(launch.name), True
            if len(launches) > 1:
                tip.evidence += f" This kernel alone could gain {times:.2f}x."
                tip.evidence_zh += f"仅此内核可加速 {times:.2f}x。"
    for key, tip in tips.items():
        tip.max_speedup = speedup(total, saved[key])
        tip.saving_us = None if launches[0].sampled else round(saved[key], 3)
    return [tips[key] for key in sorted(tips, key=lambda key: -saved[key]) if saved[key] > MIN_GAIN * total][:MAX_TIPS]


def analyze_launches(kind: str, launches: list[Launch]) -> Analysis:
    facts = {
        "kernel_names": [launch.name for launch in launches],
        "duration_us": [launch.duration_us for launch in launches],
        "top_stall_reason": [launch.top_stall for launch in launches],
        "limiter": [launch.limiter for launch in launches],
        "stall_causes": [[asdict(blame) for blame in _harmful(launch)] for launch in launches],
    }
    headline = Words(
        f"Kernel launches measured by Nsight Compute: {len(launches):,}.",
        f"Nsight Compute 测量了 {len(launches):,} 次内核启动。",
    )
    remarks = [_NO_STALLS] if not any(launch.stalls for launch in launches) else [_APPROXIMATE] * launches[0].sampled
    table = _causes(launches) if launches[0].sampled else _metrics(launches)
    return Analysis(kind, headline, facts, _advice(launches), [table], remarks)


def _harmful(launch: Launch) -> list[Blame]:
    return [blame for blame in launch.blame if blame.reason not in ("selected", "not_selected")][:3]


def _causes(launches: list[Launch]) -> Table:
    rows: list[list[str | Words]] = [
        [
            short(k.name, 40),
            blame.reason,
            percent(blame.samples, sum(k.stalls.values())),
            blame.cause,
            blame.waiter or "–",
        ]
        for k in sorted(launches, key=lambda launch: -sum(launch.stalls.values()))
        for blame in _harmful(k)
    ]
    columns = [
        KERNEL,
        Words("stall", "停顿"),
        Words("samples", "样本"),
        Words("cause", "来源"),
        Words("awaited at", "等待处"),
    ]
    return Table(Words("Stalls by instruction", "各指令的停顿"), columns, rows[:MAX_ROWS])


def _metrics(launches: list[Launch]) -> Table:
    rows: list[list[str | Words]] = [
        [
            short(launch.name, 40),
            "–" if launch.duration_us is None else duration(launch.duration_us),
            _LIMITERS[launch.limiter],
            *(
                "–" if pct is None else f"{pct:.0f}%"
                for pct in (launch.compute_pct, launch.memory_pct, launch.occupancy_pct)
            ),
            f"{launch.top_stall} ({percent(launch.share(launch.top_stall))})" if launch.top_stall else "–",
        ]
        for launch in sorted(launches, key=lambda launch: -(launch.duration_us or 0))[:MAX_ROWS]
    ]
    columns = [KERNEL, TIME, Words("limiter", "瓶颈"), _LIMITERS["compute"], _LIMITERS["memory"]]
    columns += [Words("occupancy", "占用率"), Words("top stall", "主要停顿")]
    return Table(Words("The longest launches", "耗时最长的启动"), columns, rows)
