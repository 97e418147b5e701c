"""The figures in a piece of English or Chinese text, with their units and how finely they were written."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# For each dimension, its units by their size in the first one.
_DIMENSIONS: dict[str, dict[str, float]] = {
    "time": {"s sec secs second seconds 秒": 1, "ms millisecond milliseconds 毫秒": 1e-3}
    | {"us μs microsecond microseconds 微秒": 1e-6, "ns nanosecond nanoseconds 纳秒": 1e-9}
    | {"min mins minute minutes 分钟": 60, "h hour hours 小时": 3600},
    "ratio": {"x × times fold 倍": 1},
    "share": {"% percent": 1},
    "bytes": {"byte bytes 字节": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    "bandwidth": {"mb/s": 1e6, "gb/s": 1e9, "tb/s": 1e12, "mib/s": 2**20, "gib/s": 2**30},
    "flops": {f"{p}flops {p}flop/s {p}f/s": 1000.0**power for power, p in enumerate("mgtp", 2)},
    "power": {"w watt watts 瓦": 1, "kw": 1e3},
    "frequency": {"mhz": 1e6, "ghz": 1e9},
    "rate": {"samples/s images/s img/s it/s steps/s req/s fps qps": 1},
    "tokens": {"tok/s token/s tokens/s": 1},
}
_UNITS = {
    name: (dimension, size)
    for dimension, units in _DIMENSIONS.items()
    for names, size in units.items()
    for name in names.split()
}
_MAGNITUDES = {"k": 1e3, "K": 1e3, "thousand": 1e3, "千": 1e3, "万": 1e4, "M": 1e6, "million": 1e6, "亿": 1e8}
_MAGNITUDES |= {"B": 1e9, "billion": 1e9}
_NUMERALS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_NUMERALS |= {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "hundred": 100}
_HANZI = dict(zip("零一二两三四五六七八九十百千", [0, 1, 2, *range(2, 11), 100, 1000], strict=True))
_SIGNS = {"": 0, "+": 1, "-": -1, "−": -1, "负": -1}
_SIGN = re.compile(r"(?<![A-Za-z0-9_/+)正-])(?<!\d[\u4e00-\u9fff])[-+−负]")  # 8卡-16卡 is a range.
_RANGE = re.compile(r" ?(?:[-–—~]|to|到|至) ?")


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


# Digits that follow a Latin letter are part of a name, such as A16 or fp16; but x8 is a ratio.
_FIGURE = re.compile(
    rf"""(?<![A-Za-z0-9_])(?<!\d\.)(?:(?P<prefix>[x×])?
    (?P<digits>(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d{{1,30}})(?:\.\d{{1,30}})?|\.\d{{1,30}})
    (?:[eE](?P<exponent>[-+]?\d{{1,2}}))?
    (?:\ ?(?P<magnitude>{_any_of(_MAGNITUDES)})(?![A-Za-z]))?
    |(?P<numeral>(?i:{_any_of(_NUMERALS)}))(?=[ -]?(?:times|fold)))
    (?:[ -]?(?P<unit>(?i:{_any_of(_UNITS)}))(?![A-Za-z]))?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Quantity:
    value: float  # As written, before `size`.
    dimension: str | None = None
    size: float = 1
    slack: float = 0  # How far rounding may have moved `value`.
    text: str = ""
    sign: int = 0  # 0 if none was written.

    @classmethod
    def of(cls, value: float, unit: str) -> "Quantity":
        known = _UNITS.get(unit.lower()) or _UNITS.get(unit.lower().partition("/")[0])
        dimension, size = known or (None, 1)
        return cls(abs(value), dimension, size, sign=-1 if value < 0 else 1)


def _from_hanzi(numeral: re.Match[str]) -> str:
    total = digit = 0
    for value in map(_HANZI.__getitem__, numeral[0]):
        total, digit = (total, value) if value < 10 else (total + (digit or 1) * value, 0)
    return str(total + digit)


def quantities_in(text: str) -> Iterator[Quantity]:
    text = re.sub(r"[*`]", "", unicodedata.normalize("NFKC", text))
    numeral = f"[{''.join(_HANZI)}]{{1,9}}"
    text = re.sub(rf"(?<=百分之){numeral}|{numeral}(?=倍)", _from_hanzi, text)
    text = re.sub(r"百分之([\d.]+)", r"\1%", text)
    matches = list(_FIGURE.finditer(text))
    ends = {match.end() for match in matches}
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        # In 0.27-0.28 ms, the unit is both figures'.
        in_range = following and _RANGE.fullmatch(text, match.end(), following.start())
        unit = match["unit"] or match["prefix"] or (following["unit"] if following and in_range else None)
        digits = (match["digits"] or str(_NUMERALS[match["numeral"].lower()])).replace(",", "")
        scale = 10.0 ** int(match["exponent"] or 0) * _MAGNITUDES.get(match["magnitude"], 1)
        whole, point, decimals = digits.partition(".")
        slack = 0.5 * 10.0 ** -len(decimals)
        if not point:  # 13,000 may be 13,190 rounded; but 100 is not 149.
            slack = max(slack, min(0.5 * 10.0 ** (len(whole) - len(whole.rstrip("0"))), 0.025 * float(whole)))
        dimension, size = _UNITS.get((unit or "").lower(), (None, 1))
        # Straight after a figure, a dash makes a range.
        signed = match.start() - 1 not in ends and _SIGN.match(text, max(match.start() - 1, 0), match.start())
        sign = signed[0] if signed else ""
        yield Quantity(float(digits) * scale, dimension, size, slack * scale, sign + match[0], _SIGNS[sign])
