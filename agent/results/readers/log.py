"""Checks the patterns of `--metric` before a run. patterns.py applies them to its log."""

import re
import shlex

from agent.core.errors import UsageError


def refuse_bare(patterns: dict[str, str]) -> None:
    """Reject a pattern that matches any number. In `--metric 'loss=(\\S+)'`, `loss=` is only the name."""
    for name, pattern in patterns.items():
        alone = [number for number in ("1", "1.5") if re.fullmatch(pattern, number)]
        if any(number in match[0] for number in alone for match in re.finditer(pattern, f"a {number} b")):
            hint = f"Include the text that comes before the number: --metric {shlex.quote(f'{name}={name}={pattern}')}"
            raise UsageError("usage", f"The pattern of {name}, {pattern}, would match any number in the log.", hint)
