"""Matches the causes of a kernel's stalls to optimisations, and estimates what each would gain."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent.core.messages import Message, joined, message
from agent.results.analysis.nsight.blame import NOT_STALLS, Blame, blame
from agent.results.analysis.nsight.contexts import Context, Contexts
from agent.results.analysis.nsight.flow import Flow
from agent.results.analysis.nsight.sass import Instruction, Unit
from agent.results.analysis.nsight.stalls import BUSY_ISSUE_RATE, REASONS, SATURATED_PCT, Launch
from agent.results.analysis.report import Tip, percent
from agent.results.analysis.source import Place, Sources

MIN_SAMPLES, MIN_SHARE = 100, 0.1
SECTOR_BYTES = 32
# These fixes remove their stalls. Any other is taken to halve them, as when two waits overlap.
_REMOVING = {"uncoalesced_access", "bank_conflicts", "register_spills", "double_precision", "slow_math"}
_BY_REASON = {reason: rule for rule, reasons in REASONS.items() for reason in reasons}
_MEMORY_REASONS = {"long_sb", "short_sb", "lg", "mio", "drain"}
_ARITHMETIC = (Unit.FIXED, Unit.SPECIAL, Unit.QUEUED, Unit.CONTROL)
# The first steps of an exact division of floats and of integers, and of expf.
_EXACT_STEP = re.compile(r"\b(FCHK|FFMA\.RM|I2F(\.\w+)*\.RP)\b")
# These are polynomials, with no instruction to know them by. Fast math makes each a few instructions around _FAST_STEP.
_EXACT_CALL = re.compile(
    r"(?<![\w.])(?:libdevice\.|tl\.(?:math\.)?|std::)?(?:a?sin|a?cos|a?tanh?|sincos|log|erf|pow)f?\("
)
_FAST_STEP = re.compile(r"\bMUFU\.(SIN|COS|LG2|TANH)\b")
POLYNOMIAL_INSTRUCTIONS = 6


@dataclass
class Tally:
    """Samples, and the largest single part of them."""

    samples: float = 0
    most: float = 0
    top: Blame | None = None

    def add(self, found: Blame, samples: float) -> None:
        self.samples += samples
        if samples > self.most:
            self.most, self.top = samples, found


@dataclass
class Causes:
    """One kernel's samples, by what caused them."""

    listing: list[Instruction]
    blames: list[Blame]
    total: int  # All samples, also those of warps that were ready to run.
    by_context: dict[Context, Tally] = field(default_factory=lambda: defaultdict(Tally))
    by_rule: dict[str, dict[Context, Tally]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(Tally)))

    @property
    def stalled(self) -> float:
        return sum(tally.samples for tally in self.by_context.values())

    @property
    def by_line(self) -> dict[Place, float]:
        lines: dict[Place, float] = defaultdict(float)
        for context, tally in self.by_context.items():
            if context.place:
                lines[context.place] += tally.samples
        return lines

    def shown(self, at: int) -> str:
        return f"#{at + 1} {self.listing[at].text[:80]}"

    def awaited_at(self, found: Blame) -> str | None:
        return None if found.waiter == found.cause else self.shown(found.waiter)


def find_causes(listing: list[Instruction], sources: Sources, start: tuple[str, ...]) -> Causes:
    flow = Flow(listing)
    contexts, exact = Contexts(listing, flow, sources, start), _exact_math(listing, sources)
    causes = Causes(listing, blame(listing, flow), sum(sum(it.stalls.values()) for it in listing))
    for found in causes.blames:
        cause = listing[found.cause]
        is_exact = cause.calls in exact or contexts.in_routine(found.cause)
        rules = list(_rules(found, cause, bool(flow.loops_of(found.cause)), is_exact))
        for context, share in contexts.of(found.cause):
            if found.reason not in NOT_STALLS:
                causes.by_context[context].add(found, found.samples * share)
            for rule, part in rules:
                causes.by_rule[rule][context].add(found, found.samples * share * part)
    return causes


def _exact_math(listing: list[Instruction], sources: Sources) -> set[tuple[Place, ...]]:
    """Return the lines that expand to a long sequence for a division, a root or a transcendental function."""
    lines: dict[tuple[Place, ...], list[Instruction]] = defaultdict(list)
    for instruction in listing:
        if instruction.calls and instruction.executed:
            lines[instruction.calls].append(instruction)
    return {calls for calls, code in lines.items() if _is_exact(code, sources.line(calls[-1]).text)}


def _is_exact(code: list[Instruction], source: str) -> bool:
    units, text = Counter(it.operation.unit for it in code), "\n".join(it.text for it in code)
    if units[Unit.DOUBLE]:
        return False
    # An exact root or reciprocal branches around a routine for its rare cases.
    if _EXACT_STEP.search(text) or ("BRA" in text and re.search(r"\bMUFU\.(RSQ|RCP)\b", text)):
        return True
    is_long = units[Unit.FIXED] >= POLYNOMIAL_INSTRUCTIONS
    return is_long and bool(_EXACT_CALL.search(source)) and not _FAST_STEP.search(text)


def _rules(found: Blame, cause: Instruction, in_loop: bool, is_exact: bool) -> Iterator[tuple[str, float]]:
    """Yield the rules that match, each with the part of the samples that it accounts for."""
    unit, reason = cause.operation.unit, found.reason
    if not found.traced or unit is Unit.UNKNOWN:
        return
    if unit is Unit.DOUBLE and reason not in NOT_STALLS:
        yield "double_precision", 1
    elif is_exact and unit in _ARITHMETIC:  # A faster function also has fewer instructions to issue.
        yield "slow_math", 1
    elif unit is Unit.LOCAL:
        yield "register_spills", 1
    elif rule := _BY_REASON.get(reason):
        waste = cause.excess / cause.transfers if cause.transfers and reason in _MEMORY_REASONS else 0
        if waste:
            yield "bank_conflicts" if cause.in_shared else "uncoalesced_access", waste
        if rule == "shared_memory" and unit is not Unit.SHARED:
            rule = "memory_queue" if unit is Unit.GLOBAL else "math_pipe" if reason == "mio" else "dependencies"
        yield "unroll_loop" if in_loop and rule in ("memory_latency", "dependencies") else rule, 1 - waste


def advise(causes: Causes, launch: Launch) -> list[Tip]:
    """Return a tip for each rule that accounts for enough samples, with the gain of this kernel alone."""
    tips = []
    # A kernel that keeps the memory or the schedulers busy already hides its waits.
    is_busy = (launch.dram_pct or 0) >= SATURATED_PCT or (launch.issue_rate or 0) >= BUSY_ISSUE_RATE
    for rule, tallies in causes.by_rule.items() if causes.total >= MIN_SAMPLES else ():
        share = sum(tally.samples for tally in tallies.values()) / causes.total
        if share < MIN_SHARE or (is_busy and rule not in _REMOVING):
            continue
        context, tally = max(tallies.items(), key=lambda item: item[1].samples)
        assert tally.top
        waiter = causes.awaited_at(tally.top)
        evidence = [
            message("nsight.caused", share=percent(share), here=percent(tally.samples, causes.total)),
            message(f"nsight.cause{'_and_waiter' * bool(waiter)}", cause=causes.shown(tally.top.cause), waiter=waiter),
            *_details(rule, causes.listing[tally.top.cause], causes.listing),
        ]
        times = _gain(rule, share, launch, causes.listing)
        tips.append(Tip(rule, joined(evidence, " ", ""), str(context), max_speedup=times))
    return tips


def _details(rule: str, cause: Instruction, listing: list[Instruction]) -> Iterator[Message]:
    if rule in ("uncoalesced_access", "bank_conflicts"):
        yield message(f"nsight.{rule}", times=cause.transfers / max(cause.transfers - cause.excess, 1))
    elif rule == "double_precision" and any(it.executed and "F2F.F64.F32" in it.text for it in listing):
        yield message("nsight.widened")


def _gain(rule: str, share: float, launch: Launch, listing: list[Instruction]) -> float:
    """Apply Amdahl's law to the samples, within what the memory and the schedulers allow."""
    if rule not in _REMOVING:
        return min(launch.capped(1 / (1 - share / 2)), 100 / max(launch.compute_pct or 0, 1))
    times = 1 / max(1 - share, 0.01)
    if rule != "slow_math" and launch.issue_rate:
        times = min(times, 1 / launch.issue_rate)
    spared = 1.0
    if rule == "uncoalesced_access" and launch.dram_bytes_per_s and launch.duration_us:
        # The caches may already absorb the excess. Only what reached the memory itself can be spared there.
        needed = SECTOR_BYTES * sum(it.transfers - it.excess for it in listing if it.operation.unit is Unit.GLOBAL)
        spared = max(launch.dram_bytes_per_s * launch.duration_us / 1e6 / max(needed, 1), 1)
    return spared * launch.capped(times / spared)
