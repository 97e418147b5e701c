"""Advice from the loads and stores that gpuexp/capture_accesses.py counted in Triton kernels."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec

from agent.core.messages import Message, message
from agent.results.analysis.report import MAX_TIPS, Analysis, AnalysisTable, Tip, labels, size
from agent.results.analysis.saved import Count, decoded, other_release
from agent.results.analysis.source import Place, SavedLine, Sources
from agent.results.analysis.trace.values import MAX_LISTED, Pattern
from gpuexp.capture_source import is_library

FORMAT, SECTOR_BYTES = 1, 32
MIN_BYTES = 1024
UNCHANGED_SHARE = 0.9  # Half of a ReLU's results equal the zeros that they replace.
_BYTES = {"uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4}


class _Counts(msgspec.Struct):
    accesses: Count
    lanes: Count
    masked: Count
    elements: Count
    sectors: Count
    needed_sectors: Count
    repeated: Count
    overwritten: Count
    compared: Count
    unchanged: Count
    outside: Count
    first_outside: str
    examined: Count
    value: str | None
    fits: list[Literal["uint8", "int16", "float16", "bfloat16", "int32", "float32"]]


class _Site(msgspec.Struct):
    calls: Annotated[list[Place], msgspec.Meta(min_length=1)]
    access: Literal["load", "store", "atomic"]
    tensor: str
    dtype: str
    element_bytes: Count
    counts: _Counts

    @property
    def place(self) -> Place:
        return next((place for place in reversed(self.calls) if not is_library(place.file)), self.calls[-1])


class _Kernel(msgspec.Struct):
    name: str
    caller: str
    launches: Count
    programs: Count
    recorded: Count
    skipped: Count
    error: tuple[str, str] | None
    sites: list[_Site]


class _Report(msgspec.Struct):
    kernel_accesses: int
    root: str
    spent_in: str | None
    remarks: list[Literal["autotuned", "on_cpu"]]
    kernels: list[_Kernel]
    files: dict[str, list[SavedLine]]


class _Waste(NamedTuple):
    rule: str
    hits: int
    calls: int  # What `hits` is a part of: elements, lanes or sectors.
    bytes: int
    detail: str = ""


def _candidates(site: _Site) -> Iterator[_Waste]:
    counts, width = site.counts, site.element_bytes
    excess = counts.sectors - counts.needed_sectors
    if excess >= counts.needed_sectors:
        yield _Waste("uncoalesced_access", excess, counts.sectors, excess * SECTOR_BYTES)
    if 2 * counts.repeated >= counts.elements:
        yield _Waste("repeated_load", counts.repeated, counts.elements, counts.repeated * width)
    if 2 * counts.overwritten >= counts.elements:
        yield _Waste("dead_write", counts.overwritten, counts.elements, counts.overwritten * width)
    if counts.unchanged >= UNCHANGED_SHARE * counts.compared:
        yield _Waste("redundant_write", counts.unchanged, counts.compared, counts.unchanged * width)
    if 2 * counts.masked > counts.lanes:  # Rounding a size up to a power of two masks less than half.
        yield _Waste("masked_lanes", counts.masked, counts.lanes, counts.masked * width)
    seen = counts.examined
    if counts.value is None and counts.fits:
        yield _Waste("wide_type", seen, seen, seen * (width - _BYTES[counts.fits[0]]), counts.fits[0])
    elif counts.value is not None and site.access == "load":  # Storing one value is how a tensor is filled.
        is_zero = counts.value in ("0", "0.0", "-0.0", "False")
        yield _Waste("all_zero" if is_zero else "single_value", seen, seen, seen * width, counts.value)


def _wastes(site: _Site) -> list[_Waste]:
    found, outside = [waste for waste in _candidates(site) if waste.bytes >= MIN_BYTES], site.counts.outside
    if outside:
        found.append(_Waste("out_of_bounds", outside, outside, outside * site.element_bytes, site.counts.first_outside))
    return found


def read(text: str) -> Analysis:
    report = decoded(text, _Report)
    if report.kernel_accesses != FORMAT:
        raise other_release()
    sources, kernels = Sources(report.files, report.root), report.kernels
    found = [(kernel, site, waste) for kernel in kernels for site in kernel.sites for waste in _wastes(site)]
    found.sort(key=lambda each: (each[2].rule != "out_of_bounds", -each[2].bytes))
    facts = {
        "basis": "counted",
        "kernel_names": [kernel.name for kernel in kernels],
        "programs": [kernel.programs for kernel in kernels],
        "recorded_programs": [kernel.recorded for kernel in kernels],
        "skipped_programs": [kernel.skipped for kernel in kernels],
        "complete": report.spent_in is None and not any(kernel.error for kernel in kernels),
        "patterns": [msgspec.to_builtins(_pattern(site, waste, sources)) for _, site, waste in found],
        "accesses": [_facts(kernel, site, sources) for kernel in kernels for site in kernel.sites],
    }
    recorded, programs = sum(kernel.recorded for kernel in kernels), sum(kernel.programs for kernel in kernels)
    headline = message("accesses.headline", recorded=recorded, programs=programs, kernels=len(kernels))
    advice = [_tip(kernel, site, waste, sources) for kernel, site, waste in found[:MAX_TIPS]]
    tables = [_by_line(kernels, sources), _by_kernel(kernels)]
    analysis = Analysis("kernel_accesses", headline, facts, advice, tables, list(_remarks(report)))
    for kernel in {id(kernel): kernel for kernel, _, _ in found[:MAX_TIPS]}.values():
        wasted = _wasted(kernel)
        analysis.sources += sources.annotate(kernel.name, "wasted_bytes", wasted, wasted.total())
    return analysis


def _wasted(kernel: _Kernel) -> Counter[Place]:
    """The patterns of one access overlap, so only its largest counts."""
    wasted = Counter[Place]()
    for site in kernel.sites:
        wasted[site.place] += max((waste.bytes for waste in _wastes(site)), default=0)
    return +wasted


def _pattern(site: _Site, waste: _Waste, sources: Sources) -> Pattern:
    place, tensor = sources.label(site.place), f"{site.tensor} ({site.dtype})"
    return Pattern(waste.rule, place, site.access, tensor, waste.detail, waste.hits, waste.calls, waste.bytes)


def _facts(kernel: _Kernel, site: _Site, sources: Sources) -> dict[str, object]:
    counts = site.counts
    names = ("accesses", "elements", "lanes", "masked", "repeated", "overwritten", "unchanged", "outside")
    return {
        "kernel": kernel.name,
        "place": sources.label(site.place),
        "access": site.access,
        "tensor": site.tensor,
        "used_bytes": counts.elements * site.element_bytes,
        "sector_bytes": counts.sectors * SECTOR_BYTES,
        **{name: getattr(counts, name) for name in names},
    }


def _tip(kernel: _Kernel, site: _Site, waste: _Waste, sources: Sources) -> Tip:
    used = size(site.counts.elements * site.element_bytes)
    what = message(f"accesses.{waste.rule}", **waste._asdict(), used=used, rest=waste.calls - waste.hits)
    access = message(f"accesses.{site.access}")
    why = message("accesses.evidence", access=access, tensor=f"{site.tensor} ({site.dtype})", what=what)
    steps = [kernel.caller, kernel.name]
    for depth, place in enumerate(site.calls):
        steps += [sources.line(place).function if depth else "", sources.label(place)]
    return Tip(waste.rule, why, " → ".join(filter(None, steps)), bytes_at_stake=waste.bytes)


def _by_line(kernels: list[_Kernel], sources: Sources) -> AnalysisTable:
    sites = [site for kernel in kernels for site in kernel.sites]
    sites.sort(key=lambda site: (not _wastes(site), -site.counts.sectors))
    rows: list[list[str | Message]] = []
    for site in sorted(sites[:MAX_LISTED], key=lambda site: site.place):
        counts = site.counts
        moved = size(counts.elements * site.element_bytes), size(counts.sectors * SECTOR_BYTES)
        lanes = counts.masked, counts.repeated, counts.overwritten, counts.unchanged, counts.outside
        access = message(f"accesses.{site.access}")
        rows.append([sources.label(site.place), access, site.tensor, *moved, *(f"{count:,}" for count in lanes)])
    names = ("line", "access", "tensor", "used", "fetched", "masked", "repeated", "overwritten", "unchanged", "outside")
    return AnalysisTable(message("accesses.by_line"), labels(*names), rows)


def _by_kernel(kernels: list[_Kernel]) -> AnalysisTable:
    rows = [
        [kernel.name, *(f"{count:,}" for count in (kernel.launches, kernel.programs, kernel.recorded, kernel.skipped))]
        for kernel in kernels[:MAX_LISTED]
    ]
    columns = labels("kernel", "launches", "programs", "recorded", "skipped")
    return AnalysisTable(message("accesses.kernels"), columns, rows)


def _remarks(report: _Report) -> Iterator[Message]:
    for kernel in report.kernels:
        if kernel.error:
            yield message("accesses.failed", kernel=kernel.name, place=kernel.error[0], error=kernel.error[1])
    if report.spent_in:
        yield message("accesses.incomplete", kernel=report.spent_in)
    if any(site.counts.outside for kernel in report.kernels for site in kernel.sites):
        yield message("accesses.left_out")
    yield from (message(f"accesses.{name}") for name in report.remarks)
    yield message("accesses.only_the_sample")
