"""Advice from the value patterns that gpuexp/values.py recorded."""

from typing import Annotated

import msgspec

from agent.results.analysis.report import MAX_TIPS, Analysis, Table, Tip, Unreadable, Words, cut_off, size

FORMAT, MAX_LISTED = 1, 30
_PATTERNS = {
    "redundant_write": Words("left its destination unchanged", "没有改变目标张量"),
    "dead_write": Words("filled a tensor that was overwritten unread", "填充的张量未被读取就被覆盖"),
    "repeated_copy": Words("copied values that it had copied before", "重复拷贝了相同的值"),
    "duplicate_tensor": Words("made a tensor equal to a live one", "生成了与现存张量相同的张量"),
    "all_zero": Words("worked on a tensor of zeros", "处理的是全零张量"),
    "single_value": Words("worked on a tensor of one value", "处理的张量只含一个值"),
    "wide_type": Words("worked on values that fit a narrower type", "处理的值可用更窄的类型表示"),
}
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Pattern(msgspec.Struct):
    pattern: str
    place: str
    operator: str
    tensor: str
    detail: str
    hits: _Count
    calls: _Count
    bytes: _Count


class _Report(msgspec.Struct):
    value_patterns: int
    operators: _Count
    bytes_written: _Count
    unchecked: _Count
    patterns: list[Pattern]


def read(text: str) -> Analysis:
    try:
        report = msgspec.json.decode(text, type=_Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise cut_off(f"its JSON is not valid ({error})") from error
    if report.value_patterns != FORMAT or any(found.pattern not in _PATTERNS for found in report.patterns):
        raise Unreadable("wrong_form", "was written by another release", "Upgrade gpu-experiment, or profile again.")
    patterns = sorted(report.patterns, key=lambda found: -found.bytes)
    count, written = f"{report.operators:,}", size(report.bytes_written)
    headline = Words(
        f"The values of {count} operators, which wrote {written} in tensors of 1 MiB or more.",
        f"检查了 {count} 个算子的值，它们向不小于 1 MiB 的张量写入了 {written}。",
    )
    rows: list[list[str | Words]] = [[size(p.bytes), p.pattern, p.place, p.operator, p.tensor] for p in patterns]
    columns = [Words("bytes", "字节"), Words("pattern", "模式"), Words("line", "代码行"), Words("operator", "算子")]
    table = Table(Words("Value patterns", "值模式"), [*columns, Words("tensor", "张量")], rows[:MAX_LISTED])
    remarks = [
        Words(
            "Patterns hold for the inputs seen; check that they always do.",
            "这些模式只对所见输入成立，请确认它们总是成立。",
        )
    ]
    if missed := report.unchecked:
        remarks.append(Words(f"Operators that could not be checked: {missed:,}.", f"有 {missed:,} 个算子无法检查。"))
    return Analysis(
        "value_patterns", headline, msgspec.to_builtins(report), [*map(_tip, patterns[:MAX_TIPS])], [table], remarks
    )


def _tip(found: Pattern) -> Tip:
    what, tensor = _PATTERNS[found.pattern], "; ".join(filter(None, (found.tensor, found.detail)))
    en = f"{found.operator} {what.en} in {found.hits:,} of {found.calls:,} calls ({tensor})."
    zh = f"{found.operator} 在 {found.calls:,} 次调用中有 {found.hits:,} 次{what.zh}（{tensor}）。"
    return Tip(found.pattern, en, zh, found.place, bytes_at_stake=found.bytes)
