"""Numbers as Nsight prints them, which follows the locale: 1,234.5 or 1.234,5 or 1 234,5 or 1'234.5."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from agent.results.analysis.report import number

Reader = Callable[[str], float | None]
# The last is what is left of a no-break space in a legacy encoding.
_GAP = re.compile(r"(?<=\d)[ '\u00a0\u2009\u2019\u202f\ufffd](?=\d{3})")
_WITH_COMMA = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
# ncu's raw page prints six decimals after a point in every locale, so those tell nothing.
_WITH_POINT = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d\d)*(,\d{3})+)(\.\d{1,5})?")


def reader(cells: Iterable[str]) -> Reader:
    """Reads numbers by the convention that most of a file's cells show."""
    sure, unsure = Counter[bool](), Counter[str]()
    for cell in map(_closed, cells):
        comma, point = bool(_WITH_COMMA.fullmatch(cell)), bool(_WITH_POINT.fullmatch(cell))
        if comma != point:
            sure[comma] += 1
        elif comma:
            unsure[cell[-4:-3]] += 1
    # If all are like 628.032, that mark groups digits: ncu never prints three decimals.
    decimal_comma = (sure[True], unsure["."]) > (sure[False], unsure[","])

    def read(text: str) -> float | None:
        text = _closed(text)
        if decimal_comma and _WITH_COMMA.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        return number(text)

    return read


def _closed(text: str) -> str:
    return _GAP.sub("", text.strip())
