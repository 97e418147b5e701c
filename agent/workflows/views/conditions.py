"""What `--where` and `--sort` mean."""

import math
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agent.core.errors import UsageError, suggest
from agent.results.model import converted
from agent.workflows.views.rows import RESULT, SETTING, Column, Row, Value, value_of

MAX_CHARS = 2000
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "~": operator.contains,
}
_QUOTED = r"""("[^"]*"|'[^']*')"""
_CONDITION = re.compile(rf"({_QUOTED}|[^<>=!~]+?) *({'|'.join(_TESTS)}) *({_QUOTED}|[^<>=!~\"']+)")
_AMOUNT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *(\D*)")
_SIGNS = str.maketrans({"≤": "<=", "≥": ">=", "≠": "!=", "“": '"', "”": '"', "‘": "'", "’": "'", "−": "-"})
_UNITS = {"bytes": "B", "m": "min", "μs": "us"}
_DESCENDING = {"max": True, "desc": True, "min": False, "asc": False}
_EXAMPLE = "Write it like 'val_loss<0.5 and lr=3e-4', with <, <=, >, >=, =, != or ~ for \"contains\"."


def column_named(name: str, columns: Mapping[str, Column]) -> Column:
    """A bare name is a fact, else a finding, else a setting."""
    for key in (name, SETTING + name, SETTING + name.lstrip("-").replace("-", "_"), name.removeprefix(RESULT)):
        if key in columns:
            return columns[key]
    labels = list(dict.fromkeys(column.label for column in columns.values()))
    hint = f"{suggest(name, labels)}Known: {', '.join(labels[:40])}{' …' * (len(labels) > 40)}."
    raise UsageError("usage", f"No run has a setting or a finding {name!r}.", hint)


def is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Condition:
    column: Column
    sign: str
    text: str
    number: float | None

    def holds(self, row: Row) -> bool:
        """A run that lacks the value meets no condition on it."""
        value = value_of(row, self.column)
        if value is None:
            return False
        if self.number is not None and self.sign != "~" and is_number(value):
            return _TESTS[self.sign](value, self.number)
        return self.sign[0] not in "<>" and _TESTS[self.sign](str(value).casefold(), self.text.casefold())


def parse(where: Sequence[str], columns: Mapping[str, Column]) -> list[Condition]:
    """Conditions are joined by `and` or commas, and all must hold."""
    text = _as_ascii(",".join(where))
    if len(text) > MAX_CHARS:
        raise UsageError("too_large", f"The filter is over {MAX_CHARS:,} characters.", "Use fewer conditions.")
    text = re.sub(rf"(?i)({_QUOTED}|\[[^\]]*\])| and |&&|,", lambda found: found[1] or "\n", text)
    return [_condition(part.strip(), columns) for part in text.split("\n") if part.strip()]


def _as_ascii(text: str) -> str:
    """Undo what a Chinese keyboard or a word processor makes of signs, quotes and spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_SIGNS).split())


def _condition(text: str, columns: Mapping[str, Column]) -> Condition:
    if not (found := _CONDITION.fullmatch(text)):
        raise UsageError("usage", f"{text!r} is not a condition.", _EXAMPLE)
    column, sign, wanted = column_named(found[1].strip("\"'"), columns), found[3], found[4].strip("\"'")
    number = _amount(wanted, column.unit)
    if number is None and (sign[0] in "<>" or (column.kind == "figure" and sign != "~")):
        unit = f" It is in {column.unit}." if column.unit else ""
        raise UsageError("usage", f"{wanted!r} is not a number that {column.label} can have.{unit}", _EXAMPLE)
    return Condition(column, sign, wanted, number)


def _amount(text: str, unit: str) -> float | None:
    """Read a number, which may have a unit of time or size, in the column's unit."""
    if not (found := _AMOUNT.fullmatch(text)) or not math.isfinite(number := float(found[1])):
        return None
    given, unit = _UNITS.get(found[2], found[2]), _UNITS.get(unit, unit)
    if given in ("", unit):
        return int(found[1]) if found[1].isdigit() else number  # A checksum has more digits than a float.
    if given == "d":
        number, given = 24 * number, "h"
    return converted(number, given, unit) if given == unit or converted(1, given, unit) != 1 else None


def order_of(sort: str, columns: Mapping[str, Column]) -> tuple[Column, bool]:
    """Return the column, and whether it descends. `KEY` alone puts the best first, or else the lowest."""
    sort = _as_ascii(sort)
    name, _, word = sort.rpartition(":")
    if word in _DESCENDING and name:
        return column_named(name, columns), _DESCENDING[word]
    column = column_named(sort.removeprefix("-"), columns)
    return column, sort.startswith("-") or column.better == "higher"


def in_order(rows: Sequence[Row], column: Column, descending: bool) -> list[Row]:
    """Numbers come before text, and runs that lack the value last. Equal ones stay newest first."""
    groups: list[list[tuple[Any, Row]]] = [[], [], []]
    for row in rows:
        value = value_of(row, column)
        kind = 0 if is_number(value) else 2 if value is None else 1
        groups[kind].append((value if kind == 0 else str(value).casefold(), row))
    return [row for group in groups for _, row in sorted(group, key=lambda pair: pair[0], reverse=descending)]
