"""How a block in a file departs from what its runs would give today."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest

from agent.notes.sheets import STAMP

_MASK = re.compile(r"(?:\\?\*){3}")
_FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?(?:[x%]| (?:[mµn]?s|[KMG]iB)\b)?(?!\w)")
QUOTED_CHARS = 70


def _lines(body: str) -> dict[int, str]:
    """Blank lines and runs of spaces are left out: editors change them, and they say nothing."""
    lines = (" ".join(line.split()) for line in STAMP.sub("", body).split("\n"))
    return {number: line for number, line in enumerate(lines) if line}


def _is_masked(found: str, due: str) -> bool:
    """A secret was hidden when the block was written, though this shell may not know it."""
    parts = _MASK.split(found)
    return 1 < len(parts) < 6 and re.fullmatch(r"\S+".join(map(re.escape, parts)), due) is not None


def departures(body: str, expected: str) -> Iterator[tuple[int, str | None, str | None]]:
    """Each as its line in `body`, from 0, what it says, and what it should. None is no line."""
    numbered, due = _lines(body), list(_lines(expected).values())
    numbers, found = [*numbered, body.count("\n")], list(numbered.values())
    if found == due:
        return
    for tag, start, end, due_start, due_end in SequenceMatcher(None, found, due, autojunk=False).get_opcodes():
        pairs = zip_longest(found[start:end], due[due_start:due_end]) if tag != "equal" else ()
        for at, (line, right) in enumerate(pairs, start):
            if not (line and right and _is_masked(line, right)):
                yield numbers[min(at, end)], line, right


def _figures(text: str) -> list[str]:
    return _FIGURE.findall(re.sub(r"\]\([^()\s]*\)", "]", text))


def unknown_figures(body: str, renderings: list[str]) -> Iterator[tuple[int, str]]:
    """For a block from other templates, whose wording cannot be compared: its figures that no rendering has."""
    left: Counter[str] = Counter()
    for rendering in renderings:
        left |= Counter(_figures(rendering))
    for number, line in _lines(body).items():
        for figure in _figures(line):
            left[figure] -= 1
            if left[figure] < 0:
                yield number, figure


def described(found: str | None, due: str | None) -> str:
    alike = next((at for at, pair in enumerate(zip_longest(found or "", due or "")) if pair[0] != pair[1]), 0)
    start = max(alike - QUOTED_CHARS // 2, 0)

    def quoted(line: str) -> str:
        return f"“{'…' * bool(start)}{line[start : start + QUOTED_CHARS]}{'…' * (len(line) > start + QUOTED_CHARS)}”"

    if found and due:
        return f"It says {quoted(found)}, but the runs give {quoted(due)}."
    return f"No run gives {quoted(found)}." if found else f"It lacks {quoted(due or '')}."
