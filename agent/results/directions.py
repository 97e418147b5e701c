"""Which way a finding is better. A plain script cannot say, but the last words of a key often do."""

import re
from typing import Literal

from agent.core.run import Finding

Direction = Literal["higher", "lower"]
# Only endings that leave no doubt: `_s` alone may be a time or a rate.
_ENDINGS: dict[Direction, tuple[str, str]] = {
    "higher": (
        "acc|accuracy|throughput|speedup|[tg]flops|fps|qps|(tok|tokens|gb)[_/]s|per_(s|sec|second|ms|us)",
        "准确率|吞吐量?",
    ),
    "lower": ("(time|latency|elapsed|duration)(_s)?|seconds|ms|us|ns|loss|error|perplexity|ppl", "损失|延迟|耗时"),
}


def direction(finding: Finding) -> Direction | None:
    if finding.better or finding.basis != "reported":
        return finding.better
    return implied_by(finding.key)


def implied_by(key: str) -> Direction | None:
    key = key.lower()
    return next((way for way, (en, zh) in _ENDINGS.items() if re.search(f"((^|[^a-z])({en})|{zh})$", key)), None)
