"""`--metric`: numbers picked out of a log by regular expressions."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.text import decode, printable
from agent.results.series import NUMBER, Series, axis_among, last_lines, parse_number

MAX_LOG_BYTES = 64 * 2**20
TIMEOUT_S = 60
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "万": 1e4, "亿": 1e8}  # B may be bytes.
_MAGNITUDE = re.compile(f"[{''.join(_MAGNITUDES)}](?![A-Za-z])")
_MAIN = "import sys; sys.path.insert(0, sys.argv[1]); from agent.results.readers.log import _main; _main()"


def refuse_bare(patterns: dict[str, str]) -> None:
    """`loss=(\\S+)` reads like a pattern, but its `loss=` is the name, and the rest takes any number for the loss."""
    for name, pattern in patterns.items():
        alone = [number for number in ("1", "1.5") if re.fullmatch(pattern, number)]
        if any(number in match[0] for number in alone for match in re.finditer(pattern, f"a {number} b")):
            hint = f"Put the words before the number in it too: --metric {shlex.quote(f'{name}={name}={pattern}')}"
            raise UsageError("usage", f"The pattern of {name}, {pattern}, would match any number in the log.", hint)


def scan(log: Path, patterns: dict[str, str]) -> dict[str, Series]:
    """The series that were found. A pattern can backtrack for ever, and only a process can be stopped."""
    command = [sys.executable, "-I", "-S", "-c", _MAIN, str(Path(__file__).parents[2]), str(log)]
    try:
        done = subprocess.run(command, input=json.dumps(patterns).encode(), capture_output=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"the patterns took over {TIMEOUT_S} s") from error
    return {name: Series(**fields) for name, fields in json.loads(done.stdout).items()}


def _main() -> None:
    patterns = {name: re.compile(pattern) for name, pattern in json.load(sys.stdin).items()}
    axis = axis_among(list(patterns))
    found: dict[str, Series] = {}
    for line in last_lines(Path(sys.argv[2]), MAX_LOG_BYTES):
        text = printable(decode(line))
        for name in sorted(patterns, key=lambda name: name != axis):
            for match in patterns[name].finditer(text):
                if (value := _value(match)) is None:
                    continue
                if "step" in match.re.groupindex:
                    label, x = "step", parse_number(match["step"] or "")
                else:
                    label, x = (axis, found[axis].last) if axis and axis in found and name != axis else ("", None)
                found.setdefault(name, Series(label)).add(x, value)
    json.dump({name: asdict(found[name]) for name in patterns if name in found}, sys.stdout)


def _value(match: re.Match[str]) -> int | float | None:
    """The group named `value`, else the first other than `step`, else the last number in the whole match."""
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
