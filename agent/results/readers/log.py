"""Reads the numbers that the patterns of `--metric` match in a log."""

import math
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from agent.core.errors import UsageError
from agent.core.messages import message
from agent.core.text import END_BYTES, decode, printable, with_the_end
from agent.results.curves import Series, axis_among
from agent.results.numbers import NUMBER, parse_number
from agent.results.readers.base import FileResults, ReadOptions, last_lines

if TYPE_CHECKING:
    import regex

MAX_LOG_BYTES = 64 * 2**20
TIMEOUT_S = 60
MAX_REPEATS = 10**6  # `regex` unrolls x{n}, which takes about 300 bytes for each repeat.
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "万": 1e4, "亿": 1e8}  # B may be bytes.
_MAGNITUDE = re.compile(f"[{''.join(_MAGNITUDES)}](?![A-Za-z])")


def refuse_bare(patterns: dict[str, str]) -> None:
    """Reject a pattern that matches any number. In `--metric 'loss=(\\S+)'`, `loss=` is only the name."""
    for name, pattern in patterns.items():
        alone = [number for number in ("1", "1.5") if re.fullmatch(pattern, number)]
        if any(number in match[0] for number in alone for match in re.finditer(pattern, f"a {number} b")):
            hint = f"Include the text that comes before the number: --metric {shlex.quote(f'{name}={name}={pattern}')}"
            raise UsageError("usage", f"The pattern of {name}, {pattern}, would match any number in the log.", hint)


@dataclass
class MetricReader:
    options: ReadOptions
    max_files: int = 1

    def accepts(self, path: Path) -> bool:
        return bool(self.options.patterns)

    def read(self, path: Path) -> FileResults:
        patterns, end = self.options.patterns, with_the_end(path)
        axis = axis_among(list(patterns))
        try:
            found = _scan(end, patterns, axis)
        except TimeoutError:
            return FileResults(skipped=[("--metric", message("readers.pattern_timeout", seconds=TIMEOUT_S))])
        results = FileResults.of_series({name: found[name] for name in patterns if name in found}, axis)
        max_bytes = MAX_LOG_BYTES if end == path else END_BYTES
        if path.stat().st_size > max_bytes:
            results.skipped.append((None, message("readers.log_cut", mib=max_bytes / 2**20)))
        results.skipped += [(name, message("readers.no_match")) for name in patterns if name not in found]
        return results


def _scan(log: Path, patterns: dict[str, str], axis: str | None) -> dict[str, Series]:
    import regex  # Unlike `re`, it can stop a pattern that backtracks for ever.

    for name in patterns:
        if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", patterns[name])) > MAX_REPEATS:
            raise ValueError(f"the --metric pattern of {name} has too many counted repeats; use + or * instead")
    try:
        compiled = {name: regex.compile(patterns[name]) for name in sorted(patterns, key=lambda name: name != axis)}
    except regex.error as error:
        raise ValueError(f"a --metric pattern is not valid: {error}") from error
    deadline = time.monotonic() + TIMEOUT_S
    found: dict[str, Series] = {}
    for line in last_lines(log, MAX_LOG_BYTES):
        text = printable(decode(line))
        for name, pattern in compiled.items():
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for match in pattern.finditer(text, timeout=seconds_left):
                if (value := _value(match)) is None:
                    continue
                if "step" in pattern.groupindex:
                    label, x = "step", parse_number(match["step"] or "")
                elif axis and axis in found and name != axis:
                    label, x = axis, found[axis].last
                else:
                    label, x = "", None
                found.setdefault(name, Series(label)).add(x, value)
    return found


def _value(match: "regex.Match[str]") -> int | float | None:
    """Parse the group named `value`, or else the first other than `step`, or else the match's last number."""
    names = match.re.groupindex
    numbers = [names["value"]] if "value" in names else range(1, match.re.groups + 1)
    groups = [match[number] for number in numbers if number != names.get("step")]
    text = (next(filter(None, groups), "") if groups else match[0]).replace("−", "-")
    text = re.sub(r"(?<![\w.])\d{1,3}(_\d{3})+(?!\w)", lambda digits: digits[0].replace("_", ""), text)
    if not (found := list(NUMBER.finditer(text))):
        return None
    number = found[0 if groups else -1]
    value, suffix = parse_number(number[0]), _MAGNITUDE.match(text, number.end())
    return float(f"{value * _MAGNITUDES[suffix[0]]:.15g}") if suffix and value else value
