"""Parses numbers and Slurm's durations from text."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable

NUMBER = re.compile(
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|\.(?=e[-+]?\d))?|\.\d+)(?:e[-+]?\d+)?"
    r"|[-+]?\b(?:nan|inf(?:inity)?)\b",
    re.IGNORECASE | re.ASCII,
)
NOT_FINITE = re.compile(r"(?i)[-+]?(nan(\(\w*\))?|inf(inity)?|1\.#(inf|ind|qnan)\d*)")
# Digit separators. The last is what is left of a no-break space in a legacy encoding.
_GAP = re.compile(r"(?<=\d)[ '\u00a0\u2009\u2019\u202f\ufffd](?=\d{3})")
_WITH_COMMA = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
# ncu's raw page prints six decimals after a point in every locale, so those tell nothing.
_WITH_POINT = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d\d)*(,\d{3})+)(\.\d{1,5})?")


def parse_number(text: str) -> int | float | None:
    """Parse `1,024`, `3e-4`, `93.5%` or `nan`. Return None for anything else."""
    text = text.strip().removesuffix("%").rstrip()
    if len(text) > 100 or not NUMBER.fullmatch(text):
        return None
    digits = text.replace(",", "")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)


def parse_reading(text: str) -> float | None:
    """Parse a tool's measurement. Commas may group its digits in any way, and an absurd value counts as unknown."""
    value = parse_number(text.replace(",", ""))
    return float(value) if value is not None and abs(value) < 1e30 else None


def is_finite(value: int | float) -> bool:
    return abs(value) < 1e308 and math.isfinite(value)


def is_not_finite(text: str) -> bool:
    """Return whether a word stands for the result of arithmetic, as NaN does and OOM does not."""
    return not text or bool(NOT_FINITE.search(text))


def slurm_seconds(text: str) -> int:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def locale_parser(cells: Iterable[str]) -> Callable[[str], float | None]:
    """Return a parser for the form that most of a file's cells have: 1,234.5 or 1.234,5 or 1 234,5 or 1'234.5."""
    sure, unsure = Counter[bool](), Counter[str]()
    for cell in map(_without_gaps, cells):
        comma, point = bool(_WITH_COMMA.fullmatch(cell)), bool(_WITH_POINT.fullmatch(cell))
        if comma != point:
            sure[comma] += 1
        elif comma:
            unsure[cell[-4:-3]] += 1
    # If all are like 628.032, that mark groups digits: ncu never prints three decimals.
    decimal_comma = (sure[True], unsure["."]) > (sure[False], unsure[","])

    def read(text: str) -> float | None:
        text = _without_gaps(text)
        if decimal_comma and _WITH_COMMA.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        return parse_reading(text)

    return read


def _without_gaps(text: str) -> str:
    return _GAP.sub("", text.strip())
