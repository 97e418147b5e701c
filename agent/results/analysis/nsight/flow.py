"""A kernel's control flow: its basic blocks, loops and called functions."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from agent.results.analysis.nsight.sass import Instruction

MAX_LOOP_DEPTH = 16
_JUMPS, _TABLE_JUMPS, _ENDS = {"BRA", "JMP"}, {"BRX", "BRXU", "JMX", "JMXU"}, {"EXIT", "RET", "KILL"}
_LEAVING = {*_JUMPS, *_TABLE_JUMPS, *_ENDS, "CALL"}


@dataclass(frozen=True)
class Loop:
    head: int  # Its first instruction.
    branch: int  # The one that goes back there.


def _is_conditional(instruction: Instruction) -> bool:
    operation = instruction.operation
    if operation.opcode in _JUMPS:
        return bool(operation.guard or len(operation.operands) > 1 or {"DIV", "CONV"} & set(operation.modifiers))
    return bool(operation.guard or (operation.opcode == "EXIT" and operation.operands))


class Flow:
    """Instructions are known by their position in the listing, and blocks by theirs in `starts`."""

    def __init__(self, listing: list[Instruction]) -> None:
        self._listing = listing
        targets = self._targets()
        ends = [at for at, instruction in enumerate(listing) if instruction.operation.opcode in _LEAVING]
        self.starts = sorted({0, *targets.values(), *(at + 1 for at in ends)} - {len(listing)})
        self.ends = [*self.starts[1:], len(listing)] if listing else []
        self.callers: dict[int, list[int]] = defaultdict(list)  # By a function's first instruction.
        for at, target in targets.items():
            if listing[at].operation.opcode == "CALL":
                self.callers[target].append(at)
        self.functions = sorted({0, *self.callers})

        following = self._following(targets)
        self.predecessors: list[list[int]] = [[] for _ in self.starts]
        for block, successors in enumerate(following):
            for successor in successors:
                self.predecessors[successor].append(block)
        self._loops = self._find_loops(following)
        self._link_calls()  # After the loops, since two calls of one function would look like one.

    def block_of(self, at: int) -> int:
        return bisect_right(self.starts, at) - 1

    def function_of(self, at: int) -> int:
        return self.functions[bisect_right(self.functions, at) - 1]

    def loops_of(self, at: int) -> list[Loop]:
        """Outermost first."""
        return self._loops[self.block_of(at)]

    def _targets(self) -> dict[int, int]:
        positions = {instruction.address: at for at, instruction in enumerate(self._listing)}
        targets = {}
        for at, instruction in enumerate(self._listing):
            opcode = instruction.operation.opcode
            found = (opcode in _JUMPS or opcode == "CALL") and re.search(r"0x[0-9a-f]+$", instruction.text)
            if found and int(found[0], 16) in positions:
                targets[at] = positions[int(found[0], 16)]
        return targets

    def _following(self, targets: dict[int, int]) -> list[list[int]]:
        """Return each block's successors within its function."""
        following: list[list[int]] = []
        for block, end in enumerate(self.ends):
            last = self._listing[end - 1]
            opcode = last.operation.opcode
            goes_on = opcode not in _LEAVING or opcode == "CALL" or _is_conditional(last)
            following.append([block + 1] if goes_on and end < len(self._listing) else [])
            if opcode in _JUMPS and end - 1 in targets:
                following[block].append(self.block_of(targets[end - 1]))
        # A listing does not show a jump table. Its cases are the later blocks that nothing else reaches.
        reached = {*map(self.block_of, self.functions), *(block for blocks in following for block in blocks)}
        table = None
        for block, end in enumerate(self.ends):
            if table is not None and block not in reached:
                following[table].append(block)
            if self._listing[end - 1].operation.opcode in _TABLE_JUMPS:
                table = block
        return following

    def _find_loops(self, following: list[list[int]]) -> list[list[Loop]]:
        """A loop is an edge back to a block that a depth-first search has not yet left."""
        entered: dict[int, int] = {}
        left: dict[int, int] = {}
        tails: dict[int, list[int]] = defaultdict(list)
        for root in map(self.block_of, self.functions) if following else ():
            entered.setdefault(root, len(entered))
            path = [(root, iter(following[root]))]
            while path:
                block, successors = path[-1]
                successor = next(successors, None)
                if successor is None:
                    left[path.pop()[0]] = len(entered)
                elif successor not in entered:
                    entered[successor] = len(entered)
                    path.append((successor, iter(following[successor])))
                elif successor not in left:
                    tails[successor].append(block)
        loops: list[list[Loop]] = [[] for _ in self.starts]
        for head in sorted(tails, key=entered.__getitem__):
            if len(loops[head]) >= MAX_LOOP_DEPTH:
                continue
            loop, body, waiting = Loop(self.starts[head], self.ends[max(tails[head])] - 1), {head}, tails[head]
            while waiting:
                block = waiting.pop()
                if block not in body and entered[head] < entered.get(block, -1) < left[head]:
                    body.add(block)
                    waiting += self.predecessors[block]
            for block in body:
                loops[block].append(loop)
        return loops

    def _link_calls(self) -> None:
        returns = defaultdict(list)
        for block, end in enumerate(self.ends):
            if self._listing[end - 1].operation.opcode == "RET":
                returns[self.function_of(end - 1)].append(block)
        for function, calls in self.callers.items():
            self.predecessors[self.block_of(function)] += map(self.block_of, calls)
            for call in calls:
                if call + 1 < len(self._listing):
                    self.predecessors[self.block_of(call + 1)] += returns[function]
