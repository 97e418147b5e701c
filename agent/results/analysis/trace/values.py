"""Advice from the value patterns that gpuexp/values.py recorded."""

import msgspec

from agent.core.messages import message
from agent.results.analysis.report import MAX_TIPS, Analysis, AnalysisTable, Tip, labels, size
from agent.results.analysis.saved import Count, decoded, other_release

FORMAT, MAX_LISTED = 1, 30
_PATTERNS = {
    "redundant_write",
    "dead_write",
    "repeated_copy",
    "duplicate_tensor",
    "all_zero",
    "single_value",
    "wide_type",
}


class Pattern(msgspec.Struct):
    pattern: str
    place: str
    operator: str
    tensor: str
    detail: str
    hits: Count
    calls: Count
    bytes: Count


class _Report(msgspec.Struct):
    value_patterns: int
    operators: Count
    bytes_written: Count
    unchecked: Count
    patterns: list[Pattern]


def read(text: str) -> Analysis:
    report = decoded(text, _Report)
    if report.value_patterns != FORMAT or any(found.pattern not in _PATTERNS for found in report.patterns):
        raise other_release()
    patterns = sorted(report.patterns, key=lambda found: -found.bytes)
    headline = message("analysis.values_checked", count=report.operators, written=size(report.bytes_written))
    rows = [[size(p.bytes), p.pattern, p.place, p.operator, p.tensor] for p in patterns[:MAX_LISTED]]
    columns = labels("bytes", "pattern", "line", "operator", "tensor")
    table = AnalysisTable(message("analysis.value_patterns"), columns, rows)
    remarks = [message("analysis.only_these_inputs")]
    if report.unchecked:
        remarks.append(message("analysis.unchecked", count=report.unchecked))
    advice = [_tip(found) for found in patterns[:MAX_TIPS]]
    return Analysis("value_patterns", headline, msgspec.to_builtins(report), advice, [table], remarks)


def _tip(found: Pattern) -> Tip:
    what, tensor = message(f"analysis.{found.pattern}"), "; ".join(filter(None, (found.tensor, found.detail)))
    why = message(
        "analysis.pattern", operator=found.operator, what=what, hits=found.hits, calls=found.calls, tensor=tensor
    )
    return Tip(found.pattern, why, found.place, bytes_at_stake=found.bytes)
