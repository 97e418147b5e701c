"""Reads the numbers that the patterns of `--metric` match in a log."""

import math
import re
import time
from typing import TYPE_CHECKING

from agent.core.messages import Message, message
from agent.results import keys
from agent.results.cells import NO_NUMBER, TOKEN, UNIT, scaled, to_number, unit_named
from agent.results.model import Clock, Figure, Number, Results, Series, number_in
from agent.results.numbers import NUMBER

if TYPE_CHECKING:
    import regex

    Match = regex.Match[str]

TIMEOUT_S = 60
MAX_REPEATS = 10**6  # `regex` unrolls x{n}, which takes about 300 bytes for each repeat.
# What a pattern is shown in place of nan or OOM, to learn whether that word stands where its number would.
_STAND_INS = ("7.0707", "70707", "7.0707e+00")


class Patterns:
    def __init__(self, patterns: dict[str, str], source: str) -> None:
        import regex  # Unlike `re`, it can stop a pattern that backtracks for ever.

        self._names, self._source, self._spent_s = list(patterns), source, 0.0
        self._series: dict[str, Series] = {}
        self._clock = Clock()  # Moved by the patterns that are named like a counter.
        self._problems: dict[str, Message] = {}
        self._compiled: dict[str, regex.Pattern[str]] = {}
        for name in sorted(patterns, key=lambda name: keys.axis_of(name) or "value"):
            try:
                if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", patterns[name])) > MAX_REPEATS:
                    raise regex.error("it has too many counted repeats; use + or * instead")
                self._compiled[name] = regex.compile(patterns[name])
            except regex.error as error:
                self._problems[name] = message("readers.unreadable", error=error)

    def read(self, text: str, line: int, clock: Clock, seconds: float | None) -> None:
        """Read one line. `clock` is where the log's own counters are."""
        started = time.monotonic()
        has_word = re.search(NO_NUMBER, text) is not None
        for name, pattern in list(self._compiled.items()):
            try:
                for match, value in self._matches(pattern, text, has_word):
                    self._add(name, match, value, line, clock, seconds)
            except TimeoutError:
                self._problems[name], self._spent_s = message("readers.pattern_timeout", seconds=TIMEOUT_S), 0
                del self._compiled[name]
                return
        self._spent_s += time.monotonic() - started

    def _matches(self, pattern: "regex.Pattern[str]", text: str, has_word: bool) -> "list[tuple[Match, Figure]]":
        def found(text: str) -> "list[tuple[Match, Figure]]":
            if self._spent_s >= TIMEOUT_S:
                raise TimeoutError
            matches = pattern.finditer(text, timeout=TIMEOUT_S - self._spent_s)
            return [(match, value) for match in matches if (value := _value(match)) is not None]

        for stand_in in _STAND_INS if has_word else ():
            probed = found(re.sub(NO_NUMBER, stand_in, text))
            if any(value.value == float(stand_in) for _, value in probed):
                word = Figure(math.nan, text=re.findall(NO_NUMBER, text)[0])
                return [(match, word if value.value == float(stand_in) else value) for match, value in probed]
        return found(text)

    def _add(self, name: str, match: "Match", value: Figure, line: int, clock: Clock, seconds: float | None) -> None:
        step: Number | None
        if axis := keys.axis_of(name):
            count = number_in(value)
            self._clock.move(count if axis == "step" else None, count if axis == "epoch" else None)
        clock = self._clock if self._clock.axis else clock
        if "step" in match.re.groupindex:
            series = self._series.setdefault(name, Series("step", self._source))
            step = number_in(to_number(match["step"])) if match["step"] else None
        else:
            series = self._series.setdefault(name, Series(clock.axis, self._source))
            step = clock.on(series.axis)
        series.add(step, value, line, seconds)

    def fill(self, results: Results) -> None:
        """Add the series. They replace what was recognised under the same name, or on the same line."""
        for name in self._names:
            if name in self._problems or name not in self._series:
                results.skipped.append((name, self._problems.get(name) or message("readers.no_match")))
        asked = {name: self._series[name] for name in self._names if name in self._series.keys() - self._problems}
        places = {(last.line, last.value) for last in (series.figure() for series in asked.values())}

        def is_other(key: str, figure: Figure) -> bool:
            return key not in self._names and (figure.line, figure.value) not in places

        results.series = asked | {key: it for key, it in results.series.items() if is_other(key, it.figure())}
        results.figures = {key: figure for key, figure in results.figures.items() if is_other(key, figure)}
        results.unread = [offer for offer in results.unread if not any(offer.line in it.lines for it in asked.values())]
        results.asked, results.clock = set(asked), self._clock if self._clock.axis else results.clock


def _value(match: "Match") -> Figure | None:
    """Parse the group named `value`, or else the first other than `step`, or else the match's last number."""
    names, text = match.re.groupindex, match.string
    groups = [names["value"]] if "value" in names else range(1, match.re.groups + 1)
    groups = [group for group in groups if group != names.get("step")]
    group = next((group for group in groups if match[group]), None if groups else 0)
    if group is None or not (found := list(NUMBER.finditer(text.replace("−", "-"), *match.span(group)))):
        return None
    start, end = found[0 if groups else -1].span()
    # A pattern such as [\d.]+ takes only a part of 2.7e-05 or 1,204.5, unless it means to split at the comma.
    others = [match.span(other) for other in range(1, match.re.groups + 1) if other != group and match[other]]
    splits = "," in re.sub(r"\[.*?\]|\{.*?\}", "", match.re.pattern)
    for token in TOKEN.finditer(text, max(start - 40, 0), end + 40):
        left, right = token.span()
        is_shared = any(left < b and a < right and not (a <= start and end <= b) for a, b in others)
        is_split = splits and "," in text[max(left, match.start()) : start] + text[end : min(right, match.end())]
        if left <= start < right and right >= end and not is_shared and not is_split:
            start, end = left, right
    suffix = UNIT.match(text, end, max(match.end(group), end))
    assert suffix
    return Figure(scaled(to_number(text[start:end]), suffix["magnitude"]), unit_named(suffix["unit"]))
