"""Advice from the summaries of `nsys stats`."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent.results.analysis.nsight import numerals
from agent.results.analysis.nsight.nsys_tables import tables
from agent.results.analysis.report import (
    MAX_ROWS,
    SHARE,
    TIME,
    Analysis,
    Table,
    Tip,
    Words,
    cut_off,
    duration,
    percent,
    short,
    speedup,
)
from agent.results.analysis.trace.rules import TENSOR_CORE_RATIO, is_plain_fp32
from agent.results.analysis.trace.timeline import is_communication

_NANOSECONDS = {
    "ns": 1,
    "nsec": 1,
    "us": 1e3,
    "μs": 1e3,
    "µs": 1e3,
    "usec": 1e3,
    "ms": 1e6,
    "msec": 1e6,
    "s": 1e9,
    "sec": 1e9,
}
_ONLY_TOTALS = Words(
    "A summary has no timeline, so gains are of kernel time alone. For idle time, analyze the SQLite export.",
    "汇总没有时间线，因此加速比只针对内核时间。要分析空闲时间，请使用 SQLite 导出文件。",
)


class _Row(NamedTuple):
    name: str
    total_ns: int
    instances: int


def kernel_facts(count: int | None, total_ns: int | None, top: str | None, top_ns: int | None) -> dict[str, Any]:
    return {"kernel_count": count, "kernel_total_ns": total_ns, "top_kernel": top, "top_kernel_total_ns": top_ns}


def read_summary(text: str) -> Analysis:
    """The kernel summary, or else the first one; `nsys stats` prints several."""
    summaries = list(_summaries(text))
    if not summaries:
        raise cut_off("its summary has no rows")
    of_kernels, rows = max(summaries, key=lambda summary: summary[0])
    # Rows are not merged by name, since the column format cuts different names to the same text.
    rows.sort(key=lambda row: -row.total_ns)
    (top, top_ns, _), total, count = rows[0], sum(row.total_ns for row in rows), sum(row.instances for row in rows)
    cells: list[list[str | Words]] = [
        [duration(ns / 1e3), percent(ns, total), short(name, 100)] for name, ns, _ in rows[:MAX_ROWS]
    ]
    table = Table(Words("The largest totals", "总耗时最多的项"), [TIME, SHARE, Words("name", "名称")], cells)
    facts = {"top_row": top, "top_row_total_ns": top_ns}
    if not of_kernels:
        facts |= kernel_facts(None, None, None, None)
        headline = Words("An Nsight Systems summary, but not of kernels.", "Nsight Systems 汇总，但不是内核汇总。")
        remark = Words("For advice, use --report cuda_gpu_kern_sum.", "如需建议，请使用 --report cuda_gpu_kern_sum。")
        return Analysis("nsys_summary", headline, facts, [], [table], [remark])
    time = duration(total / 1e3)
    headline = Words(f"Nsight Systems counted {count:,} kernels, {time} in all.", f"共 {count:,} 个内核，总计 {time}。")
    advice = sorted(_summary_tips(rows, total), key=lambda tip: -(tip.saving_us or 0))
    return Analysis(
        "nsys_summary", headline, kernel_facts(count, total, top, top_ns) | facts, advice, [table], [_ONLY_TOTALS]
    )


def _summaries(text: str) -> Iterator[tuple[bool, list[_Row]]]:
    for title, (header, *body) in tables(text):
        share, timed = _column(header, r"Time ?\(%\)", 0), _column(header, "Total Time.*", 1)
        counted = _column(header, "Instances|Num Calls|Count|Operations", 2)
        named = _column(header, "(Kernel )?Name|Operation|Range", -1)
        unit = re.search(r"Total Time ?\((\w+)\)", " ".join(header))
        scale, rows, shares = _NANOSECONDS.get(unit[1] if unit else "ns", 1), [], []
        number = numerals.reader(cell for cells in body for cell in cells)
        for cells in body:
            if all(number(cell) is None for cell in cells):
                break  # A message follows the table.
            total, count = (number(cells[n]) if n < len(cells) == len(header) else None for n in (timed, counted))
            if total is None or count is None or not cells[named]:
                raise cut_off("a row of its summary is incomplete")
            rows.append(_Row(cells[named], round(total * scale), int(count)))
            shares.append(number(cells[share]) or 0.0)
        # Each share is rounded to a tenth; but under a decimal comma, nsys drops its fraction.
        lost = 1 if all(part.is_integer() for part in shares) else 0.05
        if rows and sum(shares) < 99 - lost * len(rows):
            raise cut_off("the shares in its summary do not add up to 100%")
        if rows:
            yield "Instances" in header and "Name" in header[named] and "nvtx" not in title.lower(), rows


def _column(header: list[str], names: str, usual: int) -> int:
    return next((n for n, name in enumerate(header) if re.fullmatch(names, name.strip())), usual)


def _summary_tips(rows: list[_Row], total: int) -> Iterator[Tip]:
    kinds = (
        ("tensor_cores", is_plain_fp32, 0.3, 1 / TENSOR_CORE_RATIO, "Plain fp32 products", "普通 fp32 矩阵乘"),
        (
            "exposed_communication",
            is_communication,
            0.2,
            0,
            "Collectives, overlapped or not,",
            "集合通信（无论是否重叠）",
        ),
        ("fusion", lambda name: "elementwise_kernel" in name, 0.3, 0, "Elementwise kernels", "逐元素内核"),
    )
    for rule, matches, least, kept, en, zh in kinds:
        chosen = [row for row in rows if matches(row.name)]
        if (ns := sum(row.total_ns for row in chosen)) > max(least * total, 0):
            share, saving = percent(ns, total), ns * (1 - kept)
            place = short(max(chosen, key=lambda row: row.total_ns).name)
            evidence = f"{en} took {share} of kernel time.", f"{zh}占内核时间的 {share}。"
            yield Tip(rule, *evidence, place, round(saving / 1e3, 3), speedup(total, saving))
