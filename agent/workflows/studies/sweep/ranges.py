"""The ranges that a search draws from, such as `log(1e-5,1e-1)`, and the slips in typing one."""

import math
import re
import unicodedata
from dataclasses import dataclass

from agent.core.errors import UsageError, suggest

KINDS = ("float", "log", "int", "logint")
_OTHER_NAMES = {"uniform": "float", "linear": "float", "loguniform": "log", "randint": "int", "range": "int"}
_FORMS = (
    "A range is float(0,1), log(1e-5,1e-1), int(2,12) or logint(16,512). Put any other such value in double quotes."
)
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_CALL = re.compile(r"([a-z_]+)\s*[(\[]([^()\[\]]*)[)\]]?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def is_log(self) -> bool:
        return self.kind.startswith("log")

    def __str__(self) -> str:
        return f"{self.kind}({self.low:.15g},{self.high:.15g})"

    def rounded(self, value: float) -> float:
        """To about a thousandth of the range, so that a point's label can be read and typed."""
        if self.is_whole:
            return round(value)
        width = min(self.high - self.low, value) if self.is_log else self.high - self.low
        return float(min(max(round(value, 2 - math.floor(math.log10(width))), self.low), self.high))

    @property
    def samples(self) -> list[float]:
        """Values with which to check that the program can take all the others."""
        return [self.rounded(at) for at in (self.low, self.low + (self.high - self.low) / math.pi, self.high)]


def range_of(name: str, given: object, searching: bool) -> Range | None:
    """Return None for a list of values. What looks like a range and is none would waste a whole sweep."""
    if not isinstance(given, str):
        return None
    text = unicodedata.normalize("NFKC", given).strip().lower()

    def wrong(why: str, hint: str = _FORMS) -> UsageError:
        return UsageError("parameter", f"{name}={given[:80]} {why}.", hint)

    if re.fullmatch(rf"{_NUMBER}\s*(\.\.\.?{'|:|~|-|to' if searching else ''})\s*{_NUMBER}", text):
        raise wrong("is not how a range is written")
    if not (call := _CALL.fullmatch(text)):
        if re.search(rf",\s*({'|'.join(KINDS)})\s*\(", text):
            raise wrong("mixes a range with other values", "Give one range, or a list of values.")
        return None
    kind, inside, rest = call.groups()
    if kind not in KINDS:
        near = suggest(_OTHER_NAMES.get(kind.replace("_", ""), kind), KINDS)
        if not rest and re.fullmatch(rf"\s*{_NUMBER}(\s*,\s*{_NUMBER})+\s*", inside) and (near or searching):
            raise wrong("is no known range", near + _FORMS)
        return None
    if rest or not re.fullmatch(rf"\w+\s*\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)", text):
        raise wrong("needs two numbers in round brackets, and nothing else")
    found = Range(kind, *map(float, inside.split(",")))
    if not -1e15 < found.low < found.high < 1e15:
        raise wrong("needs its smaller end first, and both within 1e15", f"Write it like {kind}(1,8).")
    if found.is_log and found.low <= 0:
        raise wrong("has no logarithm at its lower end", "Start it above 0, or use float() or int().")
    if found.is_whole and not (found.low.is_integer() and found.high.is_integer()):
        raise wrong("needs whole numbers", "For fractions, use float() or log().")
    if not searching:
        raise wrong("is a range, which only a search can use", "Say how many points to try, as in --trials 40.")
    return found
