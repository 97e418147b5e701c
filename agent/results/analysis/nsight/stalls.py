"""What limits each kernel that Nsight Compute measured, and the optimisation that matches."""

from collections import defaultdict
from dataclasses import dataclass, field

from agent.core.messages import Message, joined, message
from agent.results.analysis.report import (
    MAX_ROWS,
    MAX_TIPS,
    Analysis,
    AnalysisTable,
    Tip,
    duration,
    labels,
    percent,
    short,
    speedup,
)
from agent.results.analysis.trace.rules import MIN_GAIN

# Nsight Compute's own thresholds.
STALL_SHARE, BUSY_ISSUE_RATE, SATURATED_PCT, LATENCY_PCT = 0.3, 0.8, 80, 60
# A rule, and its reasons as the raw and the source page spell them.
REASONS = {
    "memory_latency": ("long_scoreboard", "long_sb"),
    "shared_memory": ("short_scoreboard", "short_sb", "mio_throttle", "mio"),
    "memory_queue": ("lg_throttle", "lg", "drain"),
    "texture_queue": ("tex_throttle", "tex"),
    "math_pipe": ("math_pipe_throttle", "math"),
    "barriers": ("barrier", "membar"),
    "dependencies": ("wait",),
    "instruction_fetch": ("no_instruction", "no_inst", "branch_resolving", "imc_miss", "imc"),
}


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
    dram_bytes_per_s: float | None = None
    total_us: float | None = None  # Of all the launches that this one stands for.
    tips: list[Tip] | None = None  # From its instructions' samples, if it has any.

    @property
    def weight(self) -> float:
        return sum(self.stalls.values()) if self.sampled else self.total_us or self.duration_us or 0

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
        """Limit a speed-up to what the memory's bandwidth allows."""
        return min(times, 100 / self.dram_pct) if self.dram_pct else times


def stall(launch: Launch) -> Tip | None:
    rule, reasons = max(REASONS.items(), key=lambda item: launch.share(*item[1]))
    share = launch.share(*reasons)
    issue_rate = launch.issue_rate or 0
    if share <= STALL_SHARE or issue_rate >= BUSY_ISSUE_RATE or launch.limiter == "grid":
        return None
    named = ", ".join(reason for reason in reasons if launch.share(reason) > 0.05)
    evidence = [message("nsight.stalled", share=percent(share), reasons=named)]
    # Consumer cards queue their fp64 work where textures and special functions go.
    if (launch.fp64_pct or 0) > LATENCY_PCT and rule in ("texture_queue", "shared_memory", "math_pipe"):
        rule = "double_precision"
        evidence.append(message("nsight.fp64_busy", pct=launch.fp64_pct))
    return Tip(rule, joined(evidence, " ", ""), max_speedup=launch.capped(1 / max(1 - share, 0.01)))


def small_grid(launch: Launch) -> Tip | None:
    if not (launch.blocks and launch.sms and launch.limiter == "grid"):
        return None
    why = message("nsight.small_grid", blocks=launch.blocks, sms=launch.sms)
    return Tip("low_occupancy", why, max_speedup=launch.capped(launch.sms / launch.blocks))


def occupancy(launch: Launch) -> Tip | None:
    if launch.limiter != "latency" or not launch.occupancy_pct or launch.occupancy_pct >= 50:
        return None
    why = message("nsight.low_occupancy", pct=launch.occupancy_pct)
    if launch.possible_occupancy_pct:
        why = message("nsight.possible_occupancy", before=why, pct=launch.possible_occupancy_pct)
    busiest = max(launch.compute_pct or 0, launch.memory_pct or 0, 1)
    # Hiding latency can at best double the speed.
    return Tip("occupancy_limit", why, max_speedup=min(2, 100 / launch.occupancy_pct, 100 / busiest))


def bandwidth(launch: Launch) -> Tip | None:
    if not launch.dram_pct or launch.dram_pct < SATURATED_PCT:
        return None
    return Tip("bandwidth_bound", message("nsight.bandwidth", pct=launch.dram_pct), max_speedup=launch.capped(100))


def _tips(launch: Launch) -> list[Tip]:
    of_stalls = [bandwidth(launch) or stall(launch)] if launch.tips is None else [*launch.tips, bandwidth(launch)]
    return [tip for tip in (*of_stalls, small_grid(launch), occupancy(launch)) if tip]


def _advice(launches: list[Launch], total: float) -> list[Tip]:
    """Return one tip for each kernel and rule. Gains are relative to all the measured kernels together."""
    tips: dict[tuple[str, str], Tip] = {}
    saved: dict[tuple[str, str], float] = defaultdict(float)
    for launch in sorted(launches, key=lambda launch: -launch.weight):
        for tip in _tips(launch):
            times = max(tip.max_speedup or 1, 1)
            saved[launch.name, tip.rule] += launch.weight * (1 - 1 / times)
            tips.setdefault((launch.name, tip.rule), tip)
            tip.place, tip.estimated = tip.place or short(launch.name), True
            if launch.weight < total:
                tip.why = message("nsight.gain_alone", before=tip.why, times=times)
    for key, tip in tips.items():
        tip.max_speedup = speedup(total, saved[key])
        tip.saving_us = None if launches[0].sampled else round(saved[key], 3)
    return [tips[key] for key in sorted(tips, key=lambda key: -saved[key]) if saved[key] > MIN_GAIN * total][:MAX_TIPS]


def analyze_launches(kind: str, launches: list[Launch], total_us: float | None = None) -> Analysis:
    """`total_us` also counts the kernels that were measured but are not among `launches`."""
    facts = {
        "kernel_names": [launch.name for launch in launches],
        "duration_us": [launch.duration_us for launch in launches],
        "top_stall_reason": [launch.top_stall for launch in launches],
        "limiter": [launch.limiter for launch in launches],
        "stall_causes": [[] for _ in launches],
    }
    advice = _advice(launches, max(total_us or 0, sum(launch.weight for launch in launches)))
    tables = [] if launches[0].sampled else [_metrics(launches)]
    remarks = [] if any(launch.stalls for launch in launches) else [message("nsight.no_stalls")]
    return Analysis(kind, message("nsight.launches", count=len(launches)), facts, advice, tables, remarks)


def _metrics(launches: list[Launch]) -> AnalysisTable:
    rows: list[list[str | Message]] = []
    for launch in sorted(launches, key=lambda launch: -(launch.duration_us or 0))[:MAX_ROWS]:
        time = "–" if launch.duration_us is None else duration(launch.duration_us)
        limiter = message(f"nsight.limited_by_{launch.limiter}") if launch.limiter else "–"
        percentages = (launch.compute_pct, launch.memory_pct, launch.occupancy_pct)
        loads = ["–" if pct is None else f"{pct:.0f}%" for pct in percentages]
        top_stall = f"{launch.top_stall} ({percent(launch.share(launch.top_stall))})" if launch.top_stall else "–"
        rows.append([short(launch.name, 40), time, limiter, *loads, top_stall])
    columns = labels("kernel", "time", "limiter", "compute", "memory_throughput", "occupancy", "top_stall")
    return AnalysisTable(message("nsight.longest_launches"), columns, rows)
