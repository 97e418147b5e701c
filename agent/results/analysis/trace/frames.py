"""Fixes the names of the Python frames that were already running when recording began.

torch names a frame by the line that it is on when first seen. For a call that is the function's first line; for these
it is wherever they happened to be, which says nothing of where their time went.
"""

import re
from collections import defaultdict
from collections.abc import Hashable

from agent.results.analysis.trace.events import HostCall, Kind

NO_LINE = "(0): "
_LINE = re.compile(r"\((\d{1,9})\): ")


def fix_line_numbers(calls: list[HostCall]) -> None:
    """Rename the calls in place. They must be in order of their start, callers first."""
    threads: dict[Hashable, list[HostCall]] = defaultdict(list)
    python = Kind.PYTHON
    for call in calls:
        if call.kind is python:
            threads[call.thread].append(call)
    for frames in threads.values():
        # They are recorded first, each inside the one before.
        count = next((n for n in range(1, len(frames)) if frames[n].start >= frames[n - 1].end), len(frames))
        for call, names in zip(frames, _called_again(frames, count), strict=False):
            fitting = [name for name in names if _line(name) <= _line(call.name)]
            call.name = fitting[0] if len(fitting) == 1 else _function(call.name)


def _called_again(frames: list[HostCall], count: int) -> list[set[str]]:
    """Return each running frame's names in later calls from the same callers. A file may define `forward` twice."""
    path = [_function(call.name) for call in frames[:count]]
    names: list[set[str]] = [set() for _ in path]
    ends, skip_until = [call.end for call in frames[:count]], float("-inf")
    for call in frames[count:]:
        if call.start < skip_until:
            continue
        while ends and ends[-1] <= call.start:
            ends.pop()
        if len(ends) < count and _function(call.name) == path[len(ends)]:
            names[len(ends)].add(call.name)
            ends.append(call.end)
        else:
            skip_until = call.end
    return names


def _function(name: str) -> str:
    return _LINE.sub(NO_LINE, name)


def _line(name: str) -> int:
    found = _LINE.search(name)
    return int(found[1]) if found else 0
