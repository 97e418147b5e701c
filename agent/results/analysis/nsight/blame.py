"""Moves each stall sample from the instruction that waited to those that made it wait. The method follows GPA's.

- A wait for a result is traced backward along every path of the control flow. A path ends where the result is known
  to have arrived. The scoreboards in the cubin say that exactly; without them, it is worked out from the registers.
- A wait at a barrier is sampled just after it.
- A wait for room in a queue is shared among the instructions that fill that queue, by how much each puts in.
"""

import heapq
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from agent.results.analysis.nsight.flow import Flow, Loop
from agent.results.analysis.nsight.sass import STORES, Instruction, Unit

NOT_STALLS = ("selected", "not_selected")
MAX_CAUSES = 64  # For one wait.
_COPIES = "copies"  # Stands for the asynchronous copies in flight, as a register stands for a load.


class _Wait(NamedTuple):
    units: Collection[Unit]  # Those that can cause it.
    reach: int  # After this many instructions, the latency has passed.


_FAR = {Unit.GLOBAL, Unit.LOCAL, Unit.TEXTURE}
_NEAR = {Unit.SHARED, Unit.DOUBLE, Unit.SPECIAL, Unit.QUEUED}
_WAITS = {"long_sb": _Wait(_FAR, 2048), "short_sb": _Wait(_NEAR, 512), "wait": _Wait({Unit.FIXED}, 16)}
_JUST_BEFORE = {"barrier": Unit.BARRIER, "membar": Unit.FENCE, "branch_resolving": Unit.CONTROL}
_QUEUES: dict[str, Callable[[Instruction], bool]] = {
    "lg": lambda it: it.operation.unit in (Unit.GLOBAL, Unit.LOCAL),
    "mio": lambda it: it.operation.unit in (Unit.SHARED, Unit.SPECIAL, Unit.QUEUED, Unit.GLOBAL, Unit.LOCAL),
    # Cards with little fp64 hardware queue that work where textures go.
    "tex": lambda it: it.operation.unit in (Unit.TEXTURE, Unit.DOUBLE),
    "drain": lambda it: it.operation.opcode in STORES,
}
SECTORS_IN_A_WAVEFRONT = 4


@dataclass(slots=True)
class Blame:
    cause: int
    reason: str
    traced: bool  # If not, no cause was found, and `cause` is only where the samples fell.
    samples: float = 0
    waiter: int = 0  # Where most of them fell.
    most: float = 0


class _Tracer:
    def __init__(self, listing: list[Instruction], flow: Flow) -> None:
        self._listing, self._flow = listing, flow
        self._uses: dict[str | int, list[int]] = defaultdict(list)  # By register or scoreboard.
        for at, instruction in enumerate(listing):
            operation, control = instruction.operation, instruction.control
            used: set[str | int | None] = {*operation.reads, *operation.writes}
            if control:
                used |= {control.on_result, control.on_operands, *control.awaits}
            if operation.opcode in ("LDGSTS", "DEPBAR"):
                used.add(_COPIES)
            for resource in used:
                if resource is not None:
                    self._uses[resource].append(at)

    def causes(self, at: int, reason: str) -> dict[int, float]:
        """Return the instructions that this one can have waited for, each with its weight."""
        waiter, (units, reach) = self._listing[at], _WAITS[reason]

        def able(found: dict[int, int]) -> dict[int, int]:
            return {n: far for n, far in found.items() if self._listing[n].operation.unit in units}

        if waiter.operation.opcode == "DEPBAR" and (copies := able(self._copies(at, reach))):
            found = copies
        elif waiter.control and reason != "wait":
            holders = self._holders(at, reach)
            # Of results that arrive in order, only the last may hold a scoreboard.
            silent = {n: far for n, far in self._writers(at, reach).items() if self._holds_none(n)} if holders else {}
            found = able(holders | silent) or holders
        else:
            found = able(self._writers(at, reach)) or ({} if reason == "wait" else able(self._readers(at, reach)))
        return {n: weight for n, far in found.items() if (weight := self._weight(n, waiter, far / (reach + 1)))}

    def _weight(self, at: int, waiter: Instruction, elapsed: float) -> float:
        """How often it ran before the waiter, times its work each time, times the part of its latency that is left."""
        cause = self._listing[at]
        if not cause.executed:
            return 0
        return min(cause.executed, waiter.executed or cause.executed) * cause.work / cause.executed * (1 - elapsed)

    def _holds_none(self, at: int) -> bool:
        control = self._listing[at].control
        return control is None or control.on_result is None

    def _holders(self, at: int, reach: int) -> dict[int, int]:
        """Those that took a scoreboard that it awaits, since that scoreboard was last awaited."""
        waiter, found = self._listing[at], dict[int, int]()
        boards = [*(waiter.control.awaits if waiter.control else ())]
        boards += map(int, re.findall(r"\bSB(\d)", waiter.text)) if waiter.operation.opcode == "DEPBAR" else ()
        for board in boards:

            def visit(other: Instruction, guards: set[str], board: int = board) -> tuple[bool, bool]:
                assert other.control
                return board in (other.control.on_result, other.control.on_operands), board in other.control.awaits

            found |= self._walk(at, board, reach, visit)
        return found

    def _writers(self, at: int, reach: int) -> dict[int, int]:
        """Those that wrote its operands, which nothing has read since."""
        waiter, found = self._listing[at].operation, dict[int, int]()
        for register in waiter.reads:

            def visit(other: Instruction, guards: set[str], register: str = register) -> tuple[bool, bool]:
                guard = other.operation.guard
                if register not in other.operation.writes:
                    return False, True
                # A guarded write hides earlier ones only if the waiter has the same guard, or its opposite follows.
                opposite = guard[1:] if guard.startswith("!") else f"!{guard}"
                hides = guard in ("", waiter.guard) or opposite in guards or register in other.operation.reads
                guards.add(guard)
                return True, hides

            found |= self._walk(at, register, reach, visit)
        return found

    def _readers(self, at: int, reach: int) -> dict[int, int]:
        """Those that last used a register that it overwrites. A load or store reads its operands late."""
        found: dict[int, int] = {}
        for register in self._listing[at].operation.writes:
            found |= self._walk(at, register, reach, lambda other, guards: (True, True))
        return found

    def _copies(self, at: int, reach: int) -> dict[int, int]:
        def visit(other: Instruction, guards: set[str]) -> tuple[bool, bool]:
            return other.operation.opcode == "LDGSTS", other.operation.operands[:2] == ("SB0", "0x0")

        return self._walk(at, _COPIES, reach, visit)

    def _walk(
        self, at: int, resource: str | int, reach: int, visit: Callable[[Instruction, set[str]], tuple[bool, bool]]
    ) -> dict[int, int]:
        """Go backward through the uses of a resource, and return the causes with their distances.

        `visit` says whether a use is a cause, and whether the path ends there. It may note a path's guards in the set.
        """
        flow, uses, found, seen = self._flow, self._uses.get(resource, []), dict[int, int](), set[int]()
        paths = [(0, at, flow.block_of(at), set[str]())]
        while paths and len(found) < MAX_CAUSES:
            distance, end, block, guards = heapq.heappop(paths)
            start, position, ended = flow.starts[block], bisect_left(uses, end), False
            while not ended and position and uses[position - 1] >= start and len(found) < MAX_CAUSES:
                position -= 1
                far = distance + end - uses[position]
                is_cause, ended = visit(self._listing[uses[position]], guards) if far <= reach else (False, True)
                if is_cause:
                    found.setdefault(uses[position], far)
            distance += end - start
            for before in () if ended or distance >= reach else flow.predecessors[block]:
                if before not in seen and self._listing[flow.starts[before]].executed:
                    seen.add(before)
                    heapq.heappush(paths, (distance, flow.ends[before], before, set(guards)))
        return found


def _just_before(listing: list[Instruction], at: int, unit: Unit) -> dict[int, float]:
    found = [n for n in (at - 1, at) if n >= 0 and listing[n].operation.unit is unit and listing[n].executed]
    return dict.fromkeys(found[:1], 1)


def _queue_users(listing: list[Instruction], flow: Flow, reason: str) -> dict[Loop | None, dict[int, float]]:
    """Return what each instruction puts in the queue: for each outermost loop, and under None for the whole kernel."""
    users: dict[Loop | None, dict[int, float]] = defaultdict(dict)
    for at, instruction in enumerate(listing):
        if instruction.work and _QUEUES[reason](instruction):
            is_global = instruction.operation.unit in (Unit.GLOBAL, Unit.LOCAL)
            work = max(instruction.work / (SECTORS_IN_A_WAVEFRONT if is_global else 1), instruction.executed)
            for scope in (None, *flow.loops_of(at)[:1]):
                users[scope][at] = work
    return users


def blame(listing: list[Instruction], flow: Flow) -> list[Blame]:
    """Return the samples by cause and reason. None is lost, and none is counted twice."""
    tracer, blames = _Tracer(listing, flow), dict[tuple[int, str, bool], Blame]()

    def share(weights: dict[int, float], waiter: int, reason: str, samples: float, traced: bool = True) -> None:
        total = sum(weights.values())
        for cause, weight in weights.items():
            part = samples * weight / total
            found = blames.setdefault((cause, reason, traced), Blame(cause, reason, traced))
            found.samples += part
            if part > found.most:
                found.waiter, found.most = waiter, part

    users = {reason: _queue_users(listing, flow, reason) for reason in _QUEUES}
    queued: dict[tuple[str, Loop | None], Counter[int]] = defaultdict(Counter)
    for sampled, instruction in enumerate(listing):
        # A warp that has jumped or ended is still sampled at the next address, which may never run.
        at = sampled - 1 if sampled and not instruction.executed and listing[sampled - 1].executed else sampled
        for reason, samples in instruction.stalls.items():
            weights: dict[int, float] = {}
            if instruction.operation.unit is Unit.UNKNOWN and not instruction.control:
                pass
            elif reason in _WAITS:
                # With no operand to wait for, a fixed delay is the instruction's own.
                weights = tracer.causes(at, reason) or ({at: 1} if reason == "wait" else {})
            elif reason in _JUST_BEFORE:
                weights = _just_before(listing, at, _JUST_BEFORE[reason])
                weights = weights or ({at: 1} if reason == "branch_resolving" else {})  # The target of a jump.
            elif reason not in _QUEUES:
                weights = {at: 1}
            elif users[reason]:
                loop = next((loop for loop in flow.loops_of(at)[:1] if loop in users[reason]), None)
                queued[reason, loop][at] += samples
                continue
            share(weights or {at: 1}, at, reason, samples, traced=bool(weights))
    for (reason, loop), waiters in queued.items():
        share(users[reason][loop], waiters.most_common(1)[0][0], reason, waiters.total())
    return sorted(blames.values(), key=lambda found: -found.samples)
