"""Says what a key's name means (its unit, its better direction, whether it is a timing), and formats values."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple


class Meaning(NamedTuple):
    words: str  # A regular expression.
    unit: str
    better: Literal["higher", "lower"] | None
    is_timing: bool
    words_zh: str = "(?!)"  # The default matches nothing.
    may_be_seconds: bool = False  # `tokens_s` is a rate, unless its value was measured as a time.


# The first match wins, so longer endings come first.
_MEANINGS = (
    Meaning("tok[_/]s", "tok/s", "higher", True),
    Meaning("tokens[_/]s", "tok/s", "higher", True, may_be_seconds=True),
    Meaning("samples[_/]s", "samples/s", "higher", True, may_be_seconds=True),
    Meaning("(imgs?|images)[_/]s", "img/s", "higher", True, may_be_seconds=True),
    Meaning("gb[_/]s", "GB/s", "higher", True),
    Meaning("tflops", "TFLOPS", "higher", True),
    Meaning("speedup", "x", "higher", True),
    Meaning("throughput|gflops|fps|qps|per_(s|sec|second|ms|us)", "", "higher", True, "吞吐量?"),
    Meaning("acc|accuracy", "", "higher", False, "准确率"),
    Meaning("loss", "nats", "lower", False, "损失"),
    Meaning("error", "rel. L2", "lower", False),
    Meaning("perplexity|ppl", "", "lower", False),
    Meaning("us", "us", "lower", True),
    Meaning("ms", "ms", "lower", True),
    Meaning("(time|latency|elapsed|duration)(_s)?|seconds|ns", "", "lower", True, "延迟|耗时"),
    Meaning("(?<=[_/])s(?![0-9])", "s", None, True),  # A script may mean seconds, or per second.
    Meaning("µs|secs?|second|minutes|hours|(run|wall|step)?times?|timings?", "", None, True, "用时|时间"),
    Meaning("latencies|took|ttft|tpot|itl|overhead", "", None, True, "时延"),
    Meaning("speed(up)?s?|bandwidth|bw|[tg]flop|[gmt]bps|[irt]ps|mfu", "", None, True, "速度|加速|带宽|算力"),
    Meaning("ratio", "x", None, False),
    Meaning("pct", "%", None, False),
    Meaning("bytes", "bytes", None, False),
)
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6}
_SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "bytes")),
}


def unit_of(key: str, is_time: bool = False) -> tuple[str, str | None]:
    """Return the unit and the better direction of an experiment's key: `saved_us_per_op` is in us/op."""
    head, _, per = key.partition("_per_")
    for meaning in _MEANINGS:
        if is_time and meaning.may_be_seconds:
            continue
        if meaning.unit and re.search(f"_({meaning.words})$", f"_{head}"):
            better = "lower" if meaning.unit == "s" else meaning.better
            return (f"{meaning.unit}/{per}" if per else meaning.unit), better
    return "", None


def meaning_of(key: str) -> Meaning | None:
    """Return what the last words of a plain script's key mean, however the script separates its words."""
    for meaning in _MEANINGS:
        if re.search(f"((?<![a-z])({meaning.words})|{meaning.words_zh})$", key.lower()):
            return meaning
    return None


def mentions_timing(name: str) -> bool:
    """Return whether any word in `name`, which may be in camelCase, is about time or speed."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    timings = (meaning for meaning in _MEANINGS if meaning.is_timing)
    return any(re.search(f"(?<![a-z])({timing.words})(?![a-z])|{timing.words_zh}", words) for timing in timings)


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """Return a divisor and a unit in which `value` reads well."""
    for divisor, name in _SCALES.get(unit, ()):
        if abs(value) >= divisor:
            return divisor, name
    return 1, "µs" + unit[2:] if unit.partition("/")[0] == "us" else unit


def digits(value: float) -> str:
    """Format with four significant digits. Whole numbers stay whole."""
    if not math.isfinite(value) or abs(value) >= 1e15:
        return f"{value:.4g}"
    if value == int(value) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def quantity(value: float, unit: str, high: float | None = None) -> str:
    """Format as `1.5 ms`, or with `high` as the range `1.5–1.7 ms`."""
    divisor, unit = scale_for(value, unit)
    text = "–".join(digits(v / divisor) for v in ([value] if high is None else [value, high]))
    return text + (unit if unit in ("", "x", "%") else f" {unit}")
