"""An instruction's calling context on the GPU: the calls, inlined or real, and the loops that lead to its line."""

from typing import NamedTuple

from agent.results.analysis.nsight.flow import Flow, Loop
from agent.results.analysis.nsight.sass import Instruction
from agent.results.analysis.source import Place, Sources
from gpuexp.capture_source import is_library

MAX_CALLERS, MAX_CALL_DEPTH = 16, 16


class Context(NamedTuple):
    steps: tuple[str, ...]
    place: Place | None  # The innermost line that is not a library's.

    def __str__(self) -> str:
        return " → ".join(self.steps)


class Contexts:
    """`start` are the steps before the kernel's own code: the Python line and the kernel's name."""

    def __init__(self, listing: list[Instruction], flow: Flow, sources: Sources, start: tuple[str, ...]) -> None:
        self._listing, self._flow, self._sources = listing, flow, sources
        self._entries = {0: [(Context(start, None), 1.0)]}
        self._known: dict[object, list[tuple[Context, float]]] = {}
        # The compiler's own routines, such as division, have no lines, and are listed under the one before them.
        ends = [*flow.functions[1:], len(listing)]
        self._routines = {
            first
            for first, end in zip(flow.functions, ends, strict=True)
            if first and {it.calls for it in listing[first:end]} <= {(), listing[first - 1].calls}
        }

    def in_routine(self, at: int) -> bool:
        return bool(self._listing[0].calls) and self._flow.function_of(at) in self._routines

    def of(self, at: int, depth: int = 0) -> list[tuple[Context, float]]:
        """Return each context with its share. A function's samples are shared among its calls by their counts."""
        function, loops = self._flow.function_of(at), tuple(self._flow.loops_of(at))
        calls = () if function in self._routines else self._listing[at].calls
        key = function, loops, calls
        if key not in self._known:
            own = next((place for place in reversed(calls) if not is_library(place.file)), None)
            while own and calls[-1] != own:  # The inside of an intrinsic such as __ldg is of no use.
                calls = calls[:-1]
            steps = self._steps(calls, loops, named=function != 0)
            self._known[key] = [
                (Context(entry.steps + steps, own or entry.place or next(iter(calls), None)), share)
                for entry, share in self._entered(function, depth)
            ]
        return self._known[key]

    def _entered(self, function: int, depth: int) -> list[tuple[Context, float]]:
        if function not in self._entries:
            self._entries[function] = self._entries[0]  # Until it is known, which ends a recursion.
            calls = [at for at in self._flow.callers[function] if self._flow.function_of(at) != function]
            ways: dict[Context, float] = {}
            for at in calls if depth < MAX_CALL_DEPTH else ():
                for context, share in self.of(at, depth + 1):
                    ways[context] = ways.get(context, 0) + share * self._listing[at].work
            kept = sorted((way for way in ways.items() if way[1]), key=lambda way: -way[1])[:MAX_CALLERS]
            if total := sum(weight for _, weight in kept):
                self._entries[function] = [(context, weight / total) for context, weight in kept]
        return self._entries[function]

    def _steps(self, calls: tuple[Place, ...], loops: tuple[Loop, ...], named: bool) -> tuple[str, ...]:
        if not calls:
            return tuple(f"loop #{loop.head + 1}" for loop in loops if not self._listing[loop.branch].calls)
        steps = []
        for depth, place in enumerate(calls):
            if (depth or named) and (function := self._sources.line(place).function):
                steps.append(function)
            for loop in loops:
                closed_at = self._listing[loop.branch].calls
                if closed_at and depth == _shared_calls(calls, closed_at):
                    steps.append(f"loop {self._sources.label(closed_at[depth])}")
            steps.append(self._sources.label(place))
        return tuple(steps)


def _shared_calls(one: tuple[Place, ...], other: tuple[Place, ...]) -> int:
    """Return the depth of the innermost function that holds both lines."""
    depth = 0
    while depth < min(len(one), len(other)) - 1 and one[depth] == other[depth]:
        depth += 1
    return depth
