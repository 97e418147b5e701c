"""Parses a number as scripts and spreadsheets write it: with a unit, inside `tensor(...)`, or with a decimal comma."""

import math
import re
import unicodedata
from typing import Literal

from agent.results.model import Cell, Figure, Number
from agent.results.numbers import NOT_FINITE

Mark = Literal[".", ","]
MAX_CHARS = 200
DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d{1,3}(?:_\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
NO_NUMBER = r"[-+]?\b(?:nan|NaN|NAN|inf|Inf|INF|[Ii]nfinity|OOM|N/A|n/a|None)\b"
# A number in running text. The digits of fp16, top-1, acc@5 and 1.2.3 are none.
TOKEN = re.compile(rf"(?=[-+−.\dnNiIO])((?<![\w.@])(?<![A-Za-z]-)[-+−]?{DIGITS}(?!\.?\d)|{NO_NUMBER})", re.ASCII)
MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "万": 1e4, "亿": 1e8}  # B may be bytes.
_UNITS = (
    r"(?:(?:total |input |output )?[A-Za-z]+|[^\W\x00-\xff]{1,2})/(?:s|sec|second|秒)(?:/GPU)?|[mµμun]?s/[a-z]+"
    r"|[mµμun]?s|secs?|seconds?|mins?|minutes?|h|hours?|毫秒|微秒|秒|分钟|小时"
    r"|[KMGT]i?B|[KMGT]?FLOPS?|[TG]FLOPs|[MG]Hz|[MG]bps|dB|W|°C|[%％]|[x×倍]"
)
# What may follow a number. A word before a colon is the next name, as in `loss 0.3 min: 0.1`.
UNIT = re.compile(rf"(?P<magnitude>[{''.join(MAGNITUDES)}](?![A-Za-z]))? ?(?P<unit>(?:{_UNITS})(?![A-Za-z_/:=]))?")
_SAME_UNITS = {"sec": "s", "secs": "s", "second": "s", "seconds": "s", "秒": "s", "毫秒": "ms", "微秒": "us"}
_SAME_UNITS |= {"μs": "us", "µs": "us", "×": "x", "倍": "x", "％": "%"}
_SAME_UNITS |= {"mins": "min", "minute": "min", "minutes": "min", "分钟": "min"}
_SAME_UNITS |= {"hour": "h", "hours": "h", "小时": "h"}
_WRAPPED = re.compile(
    r"(?:[\w.]*(?:[Tt]ensor|[Aa]rray|float\d*|int\d*|Decimal))\(['\[]*([^,()\[\]']+)['\]]*(?:, ?\w+=.*)?\)"
)
_CELL = re.compile(r"[$€£¥]?([-+]?[\d.,](?:[\d.,_]|[ '’](?=\d{3}(?!\d)))*(?:[eE][-+]?\d+)?)(.*)", re.ASCII | re.DOTALL)
_WITH_POINT = re.compile(rf"[-+]?{DIGITS}")
_WITH_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_SPREAD = re.compile(r" ?(?:±|\+/?-) ?[\d.,e-]+| \([-+±]?[\d.,e]+ ?[%x]?\)")
_DURATION = re.compile(
    r"(?<![\w.])(?=\d+ ?[hm小分])(?:(\d{1,4}) ?(?:h|小时) ?)?(?:(\d{1,4}) ?(?:min|m|分钟?) ?)?"
    r"(?:(\d{1,2}(?:\.\d{1,9})?) ?(?:sec|s|秒))?(?<! )(?![\w/])",
    re.ASCII,
)
_MISSING = re.compile(
    r"(?i)oom|n/?a|#n/a|<na>|(?-i:None)|null|[-–—]+|#\w+[/!?]\S*|(cuda )?out of memory.*"
    r"|fail(ed)?|error.*|timeout|skip(ped)?|显存不足|失败|跳过"
)


def to_number(text: str) -> Number:
    """Convert a match of `TOKEN`. A word gives NaN."""
    try:
        if text[-1].isdigit() and "." not in text and text.lstrip("+-").isdigit() and len(text) < 100:
            return int(text)
        return float(text)
    except ValueError:
        plain = text.replace(",", "").replace("−", "-")
        return to_number(plain) if plain != text else math.nan


def with_seconds(text: str) -> str:
    """Write each time of several parts, such as `1m 23s`, as one number."""

    def in_seconds(match: re.Match[str]) -> str:
        parts = [float(part) * size for part, size in zip(match.groups(), (3600, 60, 1), strict=True) if part]
        return f"{sum(parts):.12g}s" if len(parts) > 1 else match[0]

    return _DURATION.sub(in_seconds, text)


def scaled(value: Number, magnitude: str | None) -> Number:
    return float(f"{value * MAGNITUDES[magnitude]:.15g}") if magnitude else value


def unit_named(text: str | None) -> str:
    return _SAME_UNITS.get(text or "", text or "")


def mark_of(text: str) -> Mark | Literal["either"] | None:
    """Return the decimal mark that a cell shows. `1,200` and `1.200` can have either."""
    if not (match := _CELL.match(text.strip())) or not re.search("[.,]", digits := re.sub("[ '’]", "", match[1])):
        return None
    point, comma = bool(_WITH_POINT.fullmatch(digits)), bool(_WITH_COMMA.fullmatch(digits))
    return "either" if point and comma else "." if point else "," if comma else None


def parse_cell(text: str, mark: Mark = ".") -> Cell:
    """Return a cell's number, with its unit if it has one; or None if it is empty; or else its text."""
    if not (text := text.strip()):
        return None
    if len(text) > MAX_CHARS:
        return text[:MAX_CHARS]
    if mark == "." and text[-1] in "0123456789" and "_" not in text:
        try:
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        except ValueError:
            pass
    plain = with_seconds(unicodedata.normalize("NFKC", text)).replace("−", "-").strip("*`'\"= ")
    if wrapped := _WRAPPED.fullmatch(plain):
        plain = wrapped[1].strip()
    if NOT_FINITE.fullmatch(plain.removesuffix("%")):
        return math.nan
    if _MISSING.fullmatch(plain):
        return Figure(math.nan, text=text)
    if not (match := _CELL.fullmatch(plain)) or (value := _number(match[1].rstrip(","), mark)) is None:
        return text
    rest = _SPREAD.sub("", match[2])
    if suffix := UNIT.fullmatch(rest.replace(" ", "")):
        value, unit = scaled(value, suffix["magnitude"]), unit_named(suffix["unit"])
    elif re.fullmatch(r" (?:[^\W\d]|[/€$£]){1,12}", rest):
        unit = rest.strip()
    else:
        return text
    return Figure(value, unit, text) if rest else value


def _number(digits: str, mark: Mark) -> Number | None:
    digits = re.sub("[ '’]", "", digits)
    point = _WITH_POINT.fullmatch(digits)
    if _WITH_COMMA.fullmatch(digits) and (mark == "," or not point):
        return to_number(digits.replace(".", "").replace(",", "."))
    return to_number(digits) if point else None
