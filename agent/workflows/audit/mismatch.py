"""Finds where a block in a file differs from what its runs would give today."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest

from agent.notes.blocks import STAMP
from agent.notes.markdown import excerpt

_MASK = re.compile(r"(?:\\?\*){3}")
_FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?(?:[x%]| (?:[mµn]?s|[KMG]iB)\b)?(?!\w)")
QUOTED_CHARS = 70


def _lines(body: str) -> dict[int, str]:
    """Return the lines by number, without blank lines and repeated spaces, which editors may change."""
    lines = (" ".join(line.split()) for line in STAMP.sub("", body).split("\n"))
    return {number: line for number, line in enumerate(lines) if line}


def _is_masked(found: str, due: str) -> bool:
    """Whether the lines differ only in a secret that was masked then, and that this shell does not know."""
    parts = _MASK.split(found)
    return 1 < len(parts) < 6 and re.fullmatch(r"\S+".join(map(re.escape, parts)), due) is not None


def differing_lines(body: str, expected: str) -> Iterator[tuple[int, str | None, str | None]]:
    """Yield each wrong line's number from 0, its text, and the right text. None stands for an absent line."""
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
    """Yield the figures that no rendering has. This checks a block from other templates, whose wording differs."""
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
        return f"“{excerpt(line, start, QUOTED_CHARS)}”"

    if found and due:
        return f"This line says {quoted(found)}, but the stored runs give {quoted(due)}."
    return (
        f"This line comes from no stored run: {quoted(found)}." if found else f"A line is missing: {quoted(due or '')}."
    )
