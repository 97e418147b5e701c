"""Traces a stall from the instruction that waits back to the one that it waits for.

The cause is taken to be the nearest earlier writer of an operand, of a kind that can cause that stall. Branches are
not followed, so this is an approximation.
"""

import re
from collections import Counter
from dataclasses import dataclass

# Stalls that are waits for a result, and the instructions whose results they wait for.
_PRODUCERS = {
    "long_sb": re.compile(r"LD(G|L|$)|TEX|TLD|SULD|ATOM(G|$)"),
    "short_sb": re.compile(r"LDS|LDC|MUFU|S2R|SHFL|ATOMS|[FI]2[FI]|D(ADD|MUL|FMA|SETP)"),
    "wait": re.compile(""),
}
_NO_RESULT = re.compile(r"ST|RED$|BRA|BAR|EXIT|RET|CALL|NOP|MEMBAR|BSYNC|WARPSYNC|LDGSTS")
_REGISTER = re.compile(r"\b(U?[RP])(\d{1,3})(\.64)?")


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
