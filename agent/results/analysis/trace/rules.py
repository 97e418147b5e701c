"""Advice from a timeline. Each rule names a place and the most time that fixing it can remove."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import groupby
from statistics import median

from agent.core.messages import message
from agent.results.analysis.report import MAX_TIPS, Tip, duration, percent, speedup
from agent.results.analysis.trace.context import Activity, Frame, Kind, Work
from agent.results.analysis.trace.timeline import Timeline, cause, covered, is_communication

MIN_GAIN = 0.03
STARVED = 0.3  # With this share idle, faster kernels would only make the GPU wait longer.
SMALL_US = 20
MANY = 50
RECORDING_US = 2  # What the profiler adds to a call: measured medians were 0.7 to 1.6.
# The widest gap on NVIDIA's datasheets between fp32 and 16-bit tensor cores (A100: 19.5 and 312 TFLOPS).
TENSOR_CORE_RATIO = 16
_PLAIN_FP32 = re.compile(
    r"sgemm|scudnn|_ffma_|dgrad_engine<float|wgrad_alg\d_engine(_NHWC)?<float|f32f32_f32f32_f32|Cijk_\w{4}_\w{4}_SB?_"
)
_COPIES = {"aten::to", "aten::_to_copy", "aten::contiguous", "aten::clone", "aten::reshape", "aten::type_as"}
_CATS = {"aten::cat", "aten::concat", "aten::vstack", "aten::hstack"}
_PRODUCTS = {"aten::matmul", "aten::bmm", "aten::baddbmm", "aten::einsum"}
_SCALAR_READS = {"aten::item", "aten::is_nonzero"}

Cost = Iterable[tuple[Frame | None, float]]
Rule = Callable[[Timeline], Tip | None]


def _tip(rule: str, cost: Cost, line: Timeline, saving: float | None = None, **values: object) -> Tip:
    """Make a tip at the place that costs the most. Its `{time}`, `{share}` and default saving are the whole cost."""
    places: dict[str | None, float] = defaultdict(float)
    blamed = set()
    for frame, us in cost:
        places[frame.place if frame else None] += us
        blamed.add(frame)
    total = min(sum(places.values()), line.span_us)
    why = message(f"trace.{rule}", time=duration(total), share=percent(total, line.span_us), **values)
    place = max(filter(None, places), key=places.__getitem__, default=None)
    saving = round(total if saving is None else min(saving, line.span_us), 3)
    # The fixed program runs without the profiler, so what is left of it is shorter than it was recorded.
    others = () if line.work else (frame for frame in line.host if frame not in blamed)
    recording = sum(min(frame.own_us, RECORDING_US * frame.events) for frame in others)
    return Tip(rule, why, place, saving, speedup(line.span_us - recording, saving))


def _times(work: Iterable[Work]) -> list[tuple[Frame | None, float]]:
    return [(piece.frame, piece.end - piece.start) for piece in work]


def _own(frames: Iterable[Frame]) -> list[tuple[Frame | None, float]]:
    return [(frame, frame.own_us) for frame in frames if frame.own_us]


def _sum(cost: Cost) -> float:
    return sum(us for _, us in cost)


def _calls(frames: Iterable[Frame], names: set[str] | None = None) -> int:
    return sum(f.calls for f in frames if f.operator is f and not f.backward and (names is None or f.name in names))


def _by_caller(line: Timeline) -> list[list[Frame]]:
    """Return the frames of each function, costliest first. The loader and the optimizer have rules of their own."""
    callers: dict[str | None, list[Frame]] = defaultdict(list)
    for frame in line.frames:
        if frame.activity is None:
            callers[frame.caller].append(frame)
    return sorted(callers.values(), key=lambda frames: -_sum(_own(frames)))


def input_pipeline(line: Timeline) -> Tip | None:
    cost = [(frame, us) for frame, us in line.host.items() if frame.activity is Activity.INPUT]
    if _sum(cost) <= 0.1 * line.span_us:
        return None
    tip = _tip("input_pipeline", cost, line, waiter=message("trace.the_gpu" if line.work else "trace.the_program"))
    callers: dict[str | None, float] = defaultdict(float)
    for frame, us in cost:
        callers[frame.caller] += us
    tip.place = max(callers, key=callers.__getitem__)
    return tip


def launch_bound(line: Timeline) -> Tip | None:
    cost: list[tuple[Frame | None, float]] = [
        (frame, us) for frame, us in line.host.items() if cause(frame) in ("launching", "host_code")
    ]
    cost.append((None, line.idle.get("between_kernels", 0)))
    # A few kernels in a long wait are not held up by their launches.
    if len(line.kernels) < 10 or not STARVED * line.span_us < _sum(cost) < 1000 * len(line.kernels):
        return None
    if (typical := median(kernel.end - kernel.start for kernel in line.kernels)) >= SMALL_US:
        return None
    return _tip("launch_bound", cost, line, count=len(line.kernels), each=duration(typical))


def host_sync(line: Timeline) -> Tip | None:
    repeated = {frame: waits for frame, waits in line.after_sync.items() if len(waits) > 1}
    count = sum(map(len, repeated.values()))
    return _tip("host_sync", ((frame, sum(waits)) for frame, waits in repeated.items()), line, count=count)


def allocator_churn(line: Timeline) -> Tip | None:
    # Allocation alone is warm-up. It is churn when memory is given back too.
    cost = [(frame, us) for frame, us in line.host.items() if cause(frame) == "allocation"]
    if not any(frame.calls >= 5 for frame, _ in cost if "Free" in frame.name):
        return None
    return _tip("allocator_churn", cost, line)


def pageable_copies(line: Timeline) -> Tip | None:
    def pageable(work: Work) -> bool:
        return "Pageable" in work.name and work.kind is Kind.COPY

    cost = _times(filter(pageable, line.work))
    if not _sum(cost):
        return None
    exposed = covered(line.work) - covered(work for work in line.work if not pageable(work))
    return _tip("pageable_copies", cost, line, saving=exposed, count=len(cost))


def exposed_transfers(line: Timeline) -> Tip | None:
    def transfer(work: Work) -> bool:
        return work.kind is Kind.COPY and work.name[7:11] in ("HtoD", "DtoH") and "Pageable" not in work.name

    cost = _times(filter(transfer, line.work))
    exposed = covered(line.work) - covered(work for work in line.work if not transfer(work)) if cost else 0
    if exposed <= 0.1 * line.span_us:
        return None
    return _tip("exposed_transfers", cost, line, saving=exposed, exposed=duration(exposed))


def exposed_communication(line: Timeline) -> Tip | None:
    cost = _times(work for work in line.work if work.kind is Kind.KERNEL and is_communication(work.name))
    exposed = line.split["communication"]
    return _tip("exposed_communication", cost, line, saving=exposed, exposed=duration(exposed))


@lru_cache(maxsize=2**12)
def is_plain_fp32(kernel: str) -> bool:
    """Return whether it is a matrix product or a convolution that uses no tensor cores."""
    return _PLAIN_FP32.search(kernel) is not None and not re.search("tf32|tensorop|1688|884", kernel)


def tensor_cores(line: Timeline) -> Tip | None:
    if (line.device.compute_major or 7) < 7 or "GTX" in (line.device.name or ""):
        return None
    cost = _times(kernel for kernel in line.kernels if is_plain_fp32(kernel.name))
    if _sum(cost) <= 0.3 * line.split["compute"]:
        return None
    return _tip("tensor_cores", cost, line, saving=_sum(cost) * (1 - 1 / TENSOR_CORE_RATIO))


def unaligned_gemm(line: Timeline) -> Tip | None:
    names = {name for name in {k.name for k in line.kernels} if re.search(r"f16.*_align[12](?!\d)", name[:500])}
    return _tip("unaligned_gemm", _times(k for k in line.kernels if k.name in names), line)


def low_occupancy(line: Timeline) -> Tip | None:
    cost = [
        (kernel.frame, (kernel.end - kernel.start) * (1 - kernel.blocks_per_sm))
        for kernel in line.kernels
        if kernel.blocks_per_sm and 0 < kernel.blocks_per_sm < 1
    ]
    return _tip("low_occupancy", cost, line, count=len(cost))


def fusion(line: Timeline) -> Tip | None:
    def elementwise(kernel: Work) -> bool:
        return "elementwise_kernel" in kernel.name and not (kernel.frame and kernel.frame.activity)

    # A graph between two kernels ends their chain.
    compute = (work for work in line.work if work.kind is not Kind.COPY and not is_communication(work.name))
    runs = (_times(run) for fusable, run in groupby(compute, elementwise) if fusable)
    chains = [sorted(run, key=lambda item: item[1]) for run in runs if len(run) >= 3]
    return _tip("fusion", (item for chain in chains for item in chain[:-1]), line, count=len(chains))


def unfused_attention(line: Timeline) -> Tip | None:
    cost = []
    for frame in line.frames:
        called = frame.children.values()
        if (softmaxes := _calls(called, {"aten::softmax"})) and _calls(called, _PRODUCTS) >= 2 * softmaxes:
            # The scaling, mask and dropout between the products go too.
            parts = (part for part in called if part.operator is part and part.name != "aten::linear")
            cost += _own(inner for part in parts for inner in part.walk())
    return _tip("unfused_attention", cost, line)


def _repeated(rule: str, operators: set[str], line: Timeline) -> Tip | None:
    """Report the cost of these operators where they are called repeatedly. Transfers have their own rules."""
    frames = [
        frame
        for frame in line.frames
        if frame.operator and frame.operator.name in operators and frame.operator.calls > 1
        if frame.activity is None and "HtoD" not in frame.name and "DtoH" not in frame.name
    ]
    cost = _own(frames)
    if _sum(cost) <= 0.1 * line.span_us:
        return None
    # What they made is freed after they return, in the caller's own time.
    callers = {frame.operator.parent for frame in frames if frame.operator and not frame.backward} - {line.root}
    saving = _sum(cost) + _sum(_own(filter(None, callers)))
    return _tip(rule, cost, line, saving)


def unfused_optimizer(line: Timeline) -> Tip | None:
    frames = [frame for frame in line.frames if frame.activity is Activity.OPTIMIZER]
    if _calls(frames) < MANY or any("_foreach_" in frame.name or "_fused_" in frame.name for frame in frames):
        return None
    waits = [(frame, line.host.get(frame, 0)) for frame in frames]
    return _tip("unfused_optimizer", [*_own(frames), *waits], line, count=_calls(frames))


def small_operators(line: Timeline) -> Tip | None:
    for frames in _by_caller(line):
        count, inside = _calls(frames), _sum(_own(f for f in frames if f.operator and not f.backward))
        if count < 10 * MANY or inside >= SMALL_US * count or _sum(_own(frames)) > 10 * SMALL_US * count:
            continue
        if (reads := _calls(frames, _SCALAR_READS)) >= count / 4:
            return _tip("scalar_reads", _own(frames), line, count=reads)
        return _tip("small_operators", _own(frames), line, count=count, each=duration(inside / count))
    return None


def host_code(line: Timeline) -> Tip | None:
    """Report one function's time outside torch, where it is not just the cost of calling many operators."""
    for frames in _by_caller(line):
        cost = [(frame, line.host.get(frame, 0)) for frame in frames if cause(frame) == "host_code"]
        if frames[0].source and _sum(cost) > max(0.2 * line.span_us, 10 * SMALL_US * _calls(frames)):
            return _tip("host_code", cost, line)
    return None


FEEDING = (input_pipeline, launch_bound, host_sync, allocator_churn, host_code, pageable_copies)
SHARED = (unfused_attention, partial(_repeated, "copy_churn", _COPIES), partial(_repeated, "repeated_cat", _CATS))
KERNELS = (exposed_communication, exposed_transfers, tensor_cores, unaligned_gemm, low_occupancy, fusion)


def advise(line: Timeline) -> list[Tip]:
    """Return the tips, largest gain first. If the GPU is often idle, the tips that keep it busy come first."""

    def ranked(*rules: Rule) -> list[Tip]:
        tips = [tip for rule in rules if (tip := rule(line)) and (tip.saving_us or 0) > MIN_GAIN * line.span_us]
        return sorted(tips, key=lambda tip: -(tip.saving_us or 0))

    if not line.work:
        return ranked(input_pipeline, small_operators, host_code, *SHARED)
    if line.split["idle"] > STARVED * line.span_us:
        return (ranked(*FEEDING) + ranked(*SHARED, *KERNELS, unfused_optimizer))[:MAX_TIPS]
    return ranked(*FEEDING, *SHARED, *KERNELS, unfused_optimizer)[:MAX_TIPS]
