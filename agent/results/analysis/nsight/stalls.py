"""What limits each kernel that Nsight Compute measured, and the optimisation that matches.

A stall is traced from the instruction that waits back to its cause: the nearest earlier writer of an operand, of a
kind that can cause that stall. Branches are not followed, so this is an approximation.
"""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field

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

# Stalls that are waits for a result, and the instructions whose results they wait for.
_PRODUCERS = {
    "long_sb": re.compile(r"LD(G|L|$)|TEX|TLD|SULD|ATOM(G|$)"),
    "short_sb": re.compile(r"LDS|LDC|MUFU|S2R|SHFL|ATOMS|[FI]2[FI]|D(ADD|MUL|FMA|SETP)"),
    "wait": re.compile(""),
}
_NO_RESULT = re.compile(r"ST|RED$|BRA|BAR|EXIT|RET|CALL|NOP|MEMBAR|BSYNC|WARPSYNC|LDGSTS")
_REGISTER = re.compile(r"\b(U?[RP])(\d{1,3})(\.64)?")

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


@dataclass
class Instruction:
    text: str
    stalls: Counter[str]


@dataclass
class Blame:
    reason: str
    samples: int
    cause: str
    waiter: str | None  # None where the instruction holds itself up.


def _registers(text: str, width: int = 1) -> set[str]:
    return {
        f"{bank}{int(first) + n}"
        for bank, first, pair in _REGISTER.findall(text)
        for n in range(1 if "P" in bank else 2 if pair else width)
    }


def _parse(text: str) -> tuple[str, set[str], set[str]]:
    """Return the opcode, the registers written, and those read."""
    guard, _, body = text.partition(" ") if text.startswith("@") else ("", "", text)
    mnemonic, _, operands = body.partition(" ")
    opcode, *modifiers = mnemonic.split(".")
    double = opcode in ("DADD", "DMUL", "DFMA", "DSETP")
    width = 4 if "128" in modifiers else 2 if double or {"64", "WIDE"} & set(modifiers) else 1
    if _NO_RESULT.match(opcode):
        address, _, value = operands.rpartition("]")
        return opcode, set(), _registers(f"{guard} {address}") | _registers(value, width)
    # SHFL and ATOMG write a predicate and then a register.
    *results, sources = operands.split(",", 2 if opcode in ("SHFL", "ATOMG", "ATOM") else 1)
    written = _registers(",".join(results), width)
    return opcode, written, _registers(f"{guard} {sources}", 2 if double else 1)


def blame(listing: list[Instruction]) -> list[Blame]:
    """Return, for each reason, the instruction that causes the most of it."""
    parsed = [_parse(instruction.text) for instruction in listing]
    # In a loop, a register's last writer may come later in the listing.
    writer = {register: at for at, (_, written, _) in enumerate(parsed) for register in written}
    waits: dict[tuple[str, int], Counter[int]] = {}
    for at, (instruction, (_, written, read)) in enumerate(zip(listing, parsed, strict=True)):
        nearest = sorted({writer[r] for r in read if r in writer}, key=lambda n: (at - n - 1) % len(listing))
        for reason, samples in instruction.stalls.items():
            producer = _PRODUCERS.get(reason)
            cause = next((n for n in nearest if producer and producer.match(parsed[n][0])), at)
            if reason == "barrier" and at and parsed[at - 1][0] == "BAR":  # Sampled at the next instruction.
                cause = at - 1
            waits.setdefault((reason, cause), Counter())[at] += samples
        writer |= dict.fromkeys(written, at)

    def shown(at: int) -> str:
        return f"#{at + 1} {listing[at].text[:80]}"

    worst: dict[str, Blame] = {}
    for (reason, cause), waiters in sorted(waits.items(), key=lambda item: -item[1].total()):
        waiter = waiters.most_common(1)[0][0]
        worst.setdefault(
            reason, Blame(reason, waiters.total(), shown(cause), None if waiter == cause else shown(waiter))
        )
    return list(worst.values())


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
        """Limit a speed-up to what the memory's bandwidth allows."""
        return min(times, 100 / self.dram_pct) if self.dram_pct else times


def stall(launch: Launch) -> Tip | None:
    rule, reasons = max(_REASONS.items(), key=lambda item: launch.share(*item[1]))
    share = launch.share(*reasons)
    issue_rate = launch.issue_rate or 0
    if share <= STALL_SHARE or issue_rate >= BUSY_ISSUE_RATE or launch.limiter == "grid":
        return None
    named = ", ".join(reason for reason in reasons if launch.share(reason) > 0.05)
    evidence = [message("nsight.stalled", share=percent(share), reasons=named)]
    if worst := next((blame for blame in launch.blame if blame.reason in reasons), None):
        code = "nsight.cause_and_waiter" if worst.waiter else "nsight.cause"
        evidence.append(message(code, cause=worst.cause, waiter=worst.waiter))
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


def _advice(launches: list[Launch]) -> list[Tip]:
    """Return one tip for each kernel and rule. Gains are relative to all the measured kernels together."""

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
                tip.why = message("nsight.gain_alone", before=tip.why, times=times)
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
    headline, remarks = message("nsight.launches", count=len(launches)), []
    if not any(launch.stalls for launch in launches):
        remarks.append(message("nsight.no_stalls"))
    elif launches[0].sampled:
        remarks.append(message("nsight.approximate"))
    table = _causes(launches) if launches[0].sampled else _metrics(launches)
    return Analysis(kind, headline, facts, _advice(launches), [table], remarks)


def _harmful(launch: Launch) -> list[Blame]:
    return [blame for blame in launch.blame if blame.reason not in ("selected", "not_selected")][:3]


def _causes(launches: list[Launch]) -> AnalysisTable:
    rows = []
    for launch in sorted(launches, key=lambda launch: -sum(launch.stalls.values())):
        for blame in _harmful(launch):
            share = percent(blame.samples, sum(launch.stalls.values()))
            rows.append([short(launch.name, 40), blame.reason, share, blame.cause, blame.waiter or "–"])
    columns = labels("kernel", "stall", "samples", "cause", "awaited_at")
    return AnalysisTable(message("nsight.stalls_by_instruction"), columns, rows[:MAX_ROWS])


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
