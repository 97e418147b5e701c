"""Reads Nsight Compute's instruction samples: a source page, a whole report, or what `--profile stalls` exported."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from agent.core.messages import Message, message
from agent.results.analysis.nsight import ncu
from agent.results.analysis.nsight.blame import NOT_STALLS
from agent.results.analysis.nsight.causes import MIN_SAMPLES, Causes, advise, find_causes
from agent.results.analysis.nsight.sass import Control, Instruction, Unit, parse
from agent.results.analysis.nsight.stalls import Launch, analyze_launches
from agent.results.analysis.report import MAX_ROWS, Analysis, AnalysisTable, Unreadable, cut_off, labels, percent, short
from agent.results.analysis.saved import Count, decoded, other_release
from agent.results.analysis.source import Place, SavedLine, Sources
from gpuexp import capture_stalls
from gpuexp.capture_source import is_library

PAGE_HEADER = r'^"?(Address|#|Line No)"?,.{0,20}Source"?,'
MAX_LISTINGS = capture_stalls.MAX_KERNELS
_TRANSFERS = ("L2 Theoretical Sectors Global", "L1 Wavefronts Shared")
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Kernel(msgspec.Struct):
    total_ns: _Time
    launches: Count
    metrics_page: str
    source_page: str
    lines_page: str
    controls: list[Count]
    inlined: dict[int, tuple[Place, ...]]
    stack: list[Place]


class _Export(msgspec.Struct):
    stall_samples: int
    root: str
    launches: Count
    kernel_count: Count
    total_ns: _Time
    thinned: bool
    kernels: Annotated[list[_Kernel], msgspec.Meta(min_length=1)]
    files: dict[str, list[SavedLine]]


@dataclass
class _Page:
    name: str
    instructions: dict[int, Instruction] = field(default_factory=dict)  # By address.
    files: dict[str, list[SavedLine]] = field(default_factory=dict)

    @property
    def listing(self) -> list[Instruction]:
        return [self.instructions[address] for address in sorted(self.instructions)]


def _count(cell: str) -> int:
    """Counts are whole, so any mark in one groups digits, unless --print-fp has added two decimals."""
    return int(cell[:30] if cell.isdecimal() else re.sub(r"[.,]\d\d$|\D", "", cell[:30]) or 0)


class _Columns:
    def __init__(self, header: list[str]) -> None:
        self.size = len(header)
        self._at = {name: at for at, name in enumerate(header)}  # Of two columns named Source, the last is SASS.
        self._stalls = [(name[6:], at) for name, at in self._at.items() if re.fullmatch(r"stall_\w+", name)]

    def instruction(self, row: list[str], position: int) -> Instruction | None:
        def count(name: str, default: int = 0) -> int:
            return _count(row[self._at[name]]) if name in self._at else default

        address = row[self._at["Address"]] if "Address" in self._at else hex(16 * position)
        if not re.fullmatch(r"(0x)?[0-9a-f]{1,16}", address):
            return None
        text = " ".join(row[self._at["Source"]][:400].rstrip(" ;").split())
        stalls = {reason: samples for reason, at in self._stalls if row[at] != "0" and (samples := _count(row[at]))}
        # An asynchronous copy, or a generic access, uses both memories. The more wasteful one is kept.
        counts = [(min(count(f"{name} Excessive"), count(name)), count(name)) for name in _TRANSFERS]
        (excess, transfers), in_shared = max(counts), counts[1] > counts[0]
        executed, enabled = count("Instructions Executed", 1), count("Predicated-On Thread Instructions Executed", 1)
        counted = executed, bool(enabled), transfers, excess, in_shared
        return Instruction(int(address, 16), text, parse(text), stalls, *counted)


def _pages(text: str) -> list[_Page]:
    """Read the source page in its `sass` or `cuda,sass` view. The second lists a launch once for each of its files."""
    pages: list[_Page] = []
    name, file, place, columns = "(unnamed kernel)", "", None, None
    for row in ncu.rows(text, r'^"?(Kernel Name|File Path|File Name|Function Name|Address|#|Line No)"?,'):
        if row[0] in ("Kernel Name", "Function Name"):
            name = "".join(row[1:2])
        elif row[0] in ("File Path", "File Name"):
            file = "".join(row[1:2])
        elif row[0] in ("Address", "#", "Line No") and "Source" in row:
            columns, place = _Columns(row), None
            file = file if row[0] == "Line No" else ""
            if not (file and pages and pages[-1].name == name and file not in pages[-1].files):
                pages.append(_Page(name))
            pages[-1].files[file] = []
        elif columns and len(row) < columns.size:
            raise cut_off("a row is shorter than the header")
        elif columns and file and row[0]:
            place = Place(file, _count(row[0]))
            pages[-1].files[file].append(SavedLine(place.line, row[1]))
        elif columns and (instruction := columns.instruction(row, len(pages[-1].instructions))):
            instruction = pages[-1].instructions.setdefault(instruction.address, instruction)
            if place and (not instruction.calls or is_library(instruction.calls[0].file)):
                instruction.calls = (place,)
    return [page for page in pages if page.instructions]


def read_page(text: str) -> Analysis:
    pages = _pages(text)
    if not pages:
        hint = "Analyze the .ncu-rep itself, or: ncu --import REPORT --page source --print-source cuda,sass --csv"
        raise Unreadable("cut_off", "is a page of Nsight Compute that is cut off before its first kernel", hint)
    kernels = [_Sampled(Launch(page.name, sampled=True), page.listing, Sources(page.files)) for page in pages]
    analysis = _analysis("ncu_source", kernels)
    analysis.remarks.append(message("nsight.page_only"))
    return analysis


def read_report(path: Path) -> Analysis:
    if not (program := capture_stalls.find_program("ncu")):
        hint = (
            "Install Nsight Compute, which needs no GPU for this, and put ncu on the PATH. Or, where it is installed, "
            "run `ncu --import FILE --csv --page raw` or `--page source --print-source cuda,sass`, and analyze that."
        )
        raise Unreadable("wrong_form", "is an Nsight Compute report, and this machine has no ncu to read it", hint)
    try:
        exported = capture_stalls.export(path, program)
    except capture_stalls.ExportError as error:
        hint = "Copy it again, and check that this ncu is no older than the one that wrote it."
        raise Unreadable("cut_off", f"cannot be read by ncu ({error})", hint) from error
    return read_export(msgspec.json.encode(exported))


def read_export(text: str | bytes) -> Analysis:
    export = decoded(text, _Export)
    if export.stall_samples != capture_stalls.FORMAT:
        raise other_release()
    sources = Sources(export.files, export.root)
    kernels = [_joined(kernel, sources) for kernel in export.kernels]
    analysis = _analysis("ncu_report", kernels, export.total_ns / 1000)
    analysis.facts["launches"] = [kernel.launches for kernel in export.kernels]
    analysis.headline = message(
        "nsight.hottest", launches=export.launches, kernels=export.kernel_count, shown=len(kernels)
    )
    if export.thinned and export.kernel_count > 1:
        analysis.remarks.append(message("nsight.thinned"))
    if export.thinned and export.launches >= capture_stalls.MAX_LAUNCHES:
        analysis.remarks.append(message("nsight.stopped", launches=export.launches))
    if any(kernel.lines_page and each.has_lines for kernel, each in zip(export.kernels, kernels, strict=True)):
        analysis.remarks.append(message("nsight.no_nvdisasm"))
    if any(not any(line.text for line in file.lines) for file in analysis.sources):
        analysis.remarks.append(message("nsight.no_source_text"))
    return analysis


@dataclass
class _Sampled:
    launch: Launch
    listing: list[Instruction]
    sources: Sources
    caller: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return short(re.sub(r"(?<=.)\([^()]*\)$", "", self.launch.name[:1000]), 40)

    @property
    def has_lines(self) -> bool:
        return any(instruction.calls for instruction in self.listing)


def _joined(kernel: _Kernel, sources: Sources) -> _Sampled:
    """Put together what the pages and the cubin say of one launch."""
    launch = ncu.read_launches(kernel.metrics_page)[1][0]
    launch.total_us = kernel.total_ns / 1000
    page = next(iter(_pages(kernel.source_page)), _Page(launch.name))
    launch.name, listing = page.name, page.listing
    for lines in _pages(kernel.lines_page):
        for address in lines.instructions.keys() & page.instructions.keys():
            page.instructions[address].calls = lines.instructions[address].calls
    calls: tuple[Place, ...] = ()
    for at, instruction in enumerate(listing):
        calls = kernel.inlined.get(at, calls)
        instruction.calls = calls or instruction.calls
        instruction.control = Control.of(kernel.controls[at]) if len(kernel.controls) == len(listing) else None
    own = [place for place in kernel.stack if not is_library(place.file) and "/torchinductor_" not in place.file]
    return _Sampled(launch, listing, sources, tuple(map(sources.label, own[:1])))


def _analysis(kind: str, kernels: list[_Sampled], total_us: float | None = None) -> Analysis:
    found: list[Causes] = []
    for kernel in kernels:
        found.append(find_causes(kernel.listing, kernel.sources, (*kernel.caller, kernel.name)))
        if kernel.launch.sampled or not kernel.launch.stalls:
            kernel.launch.stalls = {reason: float(count) for reason, count in _samples(kernel.listing).items()}
        if found[-1].total:
            kernel.launch.tips = advise(found[-1], kernel.launch)
    analysis = analyze_launches(kind, [kernel.launch for kernel in kernels], total_us)
    analysis.facts["stall_causes"] = [list(_worst_by_reason(causes))[:3] for causes in found]
    analysis.facts["stall_contexts"] = [list(_contexts(causes)) for causes in found]
    pairs = list(zip(kernels, found, strict=True))
    pairs.sort(key=lambda pair: -pair[0].launch.weight)
    rows = [
        [percent(context["share"]), " → ".join(context["context"]), *_instructions(context)]
        for _, causes in pairs[:MAX_LISTINGS]
        for context in list(_contexts(causes))[: max(MAX_ROWS // len(pairs), 3)]
        if context["share"] >= 0.01
    ]
    columns = labels("share", "context", "stall", "cause", "awaited_at")
    analysis.tables.append(AnalysisTable(message("nsight.stalls_by_cause"), columns, rows))
    for kernel, causes in pairs[:MAX_LISTINGS]:
        analysis.sources += kernel.sources.annotate(kernel.name, "stalls", causes.by_line, causes.stalled)
        analysis.remarks += _remarks(kernel, causes)
    return analysis


def _instructions(context: dict[str, Any]) -> list[str]:
    return [context["reason"], context["cause"], context["waiter"] or "–"]


def _samples(listing: list[Instruction]) -> Counter[str]:
    samples = Counter[str]()
    for instruction in listing:
        samples.update(instruction.stalls)
    return samples


def _worst_by_reason(causes: Causes) -> Iterator[dict[str, Any]]:
    seen = set(NOT_STALLS)
    for found in causes.blames:
        if found.reason not in seen:
            seen.add(found.reason)
            cause, waiter = causes.shown(found.cause), causes.awaited_at(found)
            yield {"reason": found.reason, "samples": round(found.samples), "cause": cause, "waiter": waiter}


def _contexts(causes: Causes) -> Iterator[dict[str, Any]]:
    stalled = causes.stalled
    for context, tally in sorted(causes.by_context.items(), key=lambda item: -item[1].samples)[:MAX_ROWS]:
        if found := tally.top:
            yield {
                "context": list(context.steps),
                "share": round(tally.samples / stalled, 4),
                "reason": found.reason,
                "cause": causes.shown(found.cause),
                "waiter": causes.awaited_at(found),
            }


def _remarks(kernel: _Sampled, causes: Causes) -> Iterator[Message]:
    """Say what could not be told of a kernel."""
    if not causes.total:
        yield message("nsight.no_samples", kernel=kernel.name)
        return
    if causes.total < MIN_SAMPLES:
        yield message("nsight.few_samples", kernel=kernel.name, count=causes.total)
    if not kernel.has_lines:
        yield message("nsight.no_lines", kernel=kernel.name)
    operations = [instruction.operation for instruction in kernel.listing if instruction.executed]
    if unknown := sorted({operation.opcode[:20] for operation in operations if operation.unit is Unit.UNKNOWN}):
        yield message("nsight.unknown_instructions", kernel=kernel.name, opcodes=", ".join(unknown[:10]))
    lost = sum(found.samples for found in causes.blames if not found.traced and found.reason not in NOT_STALLS)
    if lost > 0.01 * causes.stalled:
        yield message("nsight.untraced", kernel=kernel.name, share=percent(lost, causes.stalled))
