"""Advice from a timeline. Each rule names a place and the most time that mending it can remove."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from statistics import median

from agent.results.analysis.report import MAX_TIPS, Tip, duration, percent, speedup
from agent.results.analysis.trace.context import Activity, Frame
from agent.results.analysis.trace.events import Kind, Work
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


def _tip(rule: str, cost: Cost, line: Timeline, en: str, zh: str, saving: float | None = None) -> Tip:
    """At the place that costs the most. `{time}` and `{share}` are the whole cost, as `saving` is unless given."""
    places: dict[str | None, float] = defaultdict(float)
    blamed = set()
    for frame, us in cost:
        places[frame.place if frame else None] += us
        blamed.add(frame)
    total = min(sum(places.values()), line.span_us)
    en, zh = (
        text.replace("{time}", duration(total)).replace("{share}", percent(total, line.span_us)) for text in (en, zh)
    )
    place = max(filter(None, places), key=places.__getitem__, default=None)
    saving = round(total if saving is None else min(saving, line.span_us), 3)
    # The mended program runs without the profiler, so what is left of it is shorter than it was recorded.
    others = () if line.work else (frame for frame in line.host if frame not in blamed)
    recording = sum(min(frame.own_us, RECORDING_US * frame.events) for frame in others)
    return Tip(rule, en, zh, place, saving, speedup(line.span_us - recording, saving))


def _times(work: Iterable[Work]) -> list[tuple[Frame | None, float]]:
    return [(piece.frame, piece.end - piece.start) for piece in work]


def _own(frames: Iterable[Frame]) -> list[tuple[Frame | None, float]]:
    return [(frame, frame.own_us) for frame in frames if frame.own_us]


def _sum(cost: Cost) -> float:
    return sum(us for _, us in cost)


def _calls(frames: Iterable[Frame], names: set[str] | None = None) -> int:
    return sum(f.calls for f in frames if f.operator is f and not f.backward and (names is None or f.name in names))


def _by_caller(line: Timeline) -> list[list[Frame]]:
    """The frames of each function, costliest first. The loader and the optimizer have rules of their own."""
    callers: dict[str | None, list[Frame]] = defaultdict(list)
    for frame in line.frames:
        if frame.activity is None:
            callers[frame.caller].append(frame)
    return sorted(callers.values(), key=lambda frames: -_sum(_own(frames)))


def input_pipeline(line: Timeline) -> Tip | None:
    cost = [(frame, us) for frame, us in line.host.items() if frame.activity is Activity.INPUT]
    if _sum(cost) <= 0.1 * line.span_us:
        return None
    en, zh = ("The GPU waited", "GPU ") if line.work else ("The program waited", "程序")
    en, zh = (
        en + " {time} for the DataLoader, {share} of the window.",
        zh + "等待 DataLoader {time}，占窗口的 {share}。",
    )
    tip = _tip("input_pipeline", cost, line, en, zh)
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
    count, each = f"{len(line.kernels):,}", duration(typical)
    en = f"The GPU idled {{share}} of the window while the host launched {count} kernels of {each} (median)."
    zh = f"主机启动了 {count} 个内核（中位耗时 {each}），其间 GPU 空闲了窗口的 {{share}}。"
    return _tip("launch_bound", cost, line, en, zh)


def host_sync(line: Timeline) -> Tip | None:
    repeated = {frame: waits for frame, waits in line.after_sync.items() if len(waits) > 1}
    count = sum(map(len, repeated.values()))
    en = f"The host waited for the GPU {count:,} times, after which the GPU idled for {{time}}."
    zh = f"主机等待 GPU {count:,} 次，之后 GPU 共空闲 {{time}}。"
    return _tip("host_sync", ((frame, sum(waits)) for frame, waits in repeated.items()), line, en, zh)


def allocator_churn(line: Timeline) -> Tip | None:
    # Allocation alone is warm-up. It is churn when memory is given back too.
    cost = [(frame, us) for frame, us in line.host.items() if cause(frame) == "allocation"]
    if not any(frame.calls >= 5 for frame, _ in cost if "Free" in frame.name):
        return None
    en, zh = (
        "The GPU idled {time} while the driver allocated and freed memory.",
        "驱动分配和释放内存时，GPU 空闲 {time}。",
    )
    return _tip("allocator_churn", cost, line, en, zh)


def pageable_copies(line: Timeline) -> Tip | None:
    def pageable(work: Work) -> bool:
        return "Pageable" in work.name and work.kind is Kind.COPY

    cost = _times(filter(pageable, line.work))
    if not _sum(cost):
        return None
    exposed = covered(line.work) - covered(work for work in line.work if not pageable(work))
    en, zh = f"{len(cost):,} copies of pageable memory took {{time}}.", f"{len(cost):,} 次可分页内存拷贝耗时 {{time}}。"
    return _tip("pageable_copies", cost, line, en, zh, saving=exposed)


def exposed_transfers(line: Timeline) -> Tip | None:
    def transfer(work: Work) -> bool:
        return work.kind is Kind.COPY and work.name[7:11] in ("HtoD", "DtoH") and "Pageable" not in work.name

    cost = _times(filter(transfer, line.work))
    exposed = covered(line.work) - covered(work for work in line.work if not transfer(work)) if cost else 0
    if exposed <= 0.1 * line.span_us:
        return None
    en = f"Copies between host and GPU ran for {duration(exposed)} with no kernel beside them."
    zh = f"主机与 GPU 之间的拷贝有 {duration(exposed)} 未与内核重叠。"
    return _tip("exposed_transfers", cost, line, en, zh, saving=exposed)


def exposed_communication(line: Timeline) -> Tip | None:
    cost = _times(work for work in line.work if work.kind is Kind.KERNEL and is_communication(work.name))
    if not _sum(cost):
        return None
    exposed = line.split["communication"]
    en = f"Collectives ran for {duration(exposed)} with no compute beside them, which includes waiting for other ranks."
    zh = f"集合通信有 {duration(exposed)} 未与计算重叠（含等待其他 rank 的时间）。"
    return _tip("exposed_communication", cost, line, en, zh, saving=exposed)


@functools.lru_cache(maxsize=2**12)
def is_plain_fp32(kernel: str) -> bool:
    """A matrix product or convolution on the ordinary cores."""
    return _PLAIN_FP32.search(kernel) is not None and not re.search("tf32|tensorop|1688|884", kernel)


def tensor_cores(line: Timeline) -> Tip | None:
    if (line.device.capability or 7) < 7 or "GTX" in (line.device.name or ""):
        return None
    cost = _times(kernel for kernel in line.kernels if is_plain_fp32(kernel.name))
    if _sum(cost) <= 0.3 * line.split["compute"]:
        return None
    en = "Matrix products and convolutions in plain fp32 took {time}, {share} of the window."
    zh = "普通 fp32 的矩阵乘和卷积耗时 {time}，占窗口的 {share}。"
    return _tip("tensor_cores", cost, line, en, zh, saving=_sum(cost) * (1 - 1 / TENSOR_CORE_RATIO))


def unaligned_gemm(line: Timeline) -> Tip | None:
    names = {name for name in {k.name for k in line.kernels} if re.search(r"f16.*_align[12](?!\d)", name[:500])}
    en, zh = (
        "16-bit matrix products took {time} in kernels for unaligned sizes.",
        "16 位矩阵乘在未对齐内核中耗时 {time}。",
    )
    return _tip("unaligned_gemm", _times(k for k in line.kernels if k.name in names), line, en, zh)


def low_occupancy(line: Timeline) -> Tip | None:
    cost = [
        (kernel.frame, (kernel.end - kernel.start) * (1 - kernel.blocks_per_sm))
        for kernel in line.kernels
        if kernel.blocks_per_sm and 0 < kernel.blocks_per_sm < 1
    ]
    en = f"{len(cost):,} launches had fewer blocks than the GPU has SMs, which wasted up to {{time}}."
    zh = f"{len(cost):,} 次启动的线程块数少于 SM 数，最多浪费 {{time}}。"
    return _tip("low_occupancy", cost, line, en, zh)


def fusion(line: Timeline) -> Tip | None:
    def elementwise(kernel: Work) -> bool:
        return "elementwise_kernel" in kernel.name and not (kernel.frame and kernel.frame.activity)

    # A graph between two kernels ends their chain.
    compute = (work for work in line.work if work.kind is not Kind.COPY and not is_communication(work.name))
    runs = (_times(run) for fusable, run in groupby(compute, elementwise) if fusable)
    chains = [sorted(run, key=lambda item: item[1]) for run in runs if len(run) >= 3]
    en = f"{len(chains):,} chains of three or more elementwise kernels took {{time}} beyond their longest one."
    zh = f"{len(chains):,} 串连续（至少 3 个）的逐元素内核，除去各自最长的一个，共耗时 {{time}}。"
    return _tip("fusion", (item for chain in chains for item in chain[:-1]), line, en, zh)


def unfused_attention(line: Timeline) -> Tip | None:
    cost = []
    for frame in line.frames:
        called = frame.children.values()
        if (softmaxes := _calls(called, {"aten::softmax"})) and _calls(called, _PRODUCTS) >= 2 * softmaxes:
            # The scaling, mask and dropout between the products go too.
            parts = (part for part in called if part.operator is part and part.name != "aten::linear")
            cost += _own(inner for part in parts for inner in part.walk())
    en = "Attention written as product, softmax, product took {time}, {share} of the window."
    zh = "按“矩阵乘、softmax、矩阵乘”写成的注意力耗时 {time}，占窗口的 {share}。"
    return _tip("unfused_attention", cost, line, en, zh)


def _repeated(rule: str, line: Timeline, operators: set[str], en: str, zh: str) -> Tip | None:
    """The cost of these operators, where they are called again and again. Transfers have their own rules."""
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
    return _tip(
        rule,
        cost,
        line,
        f"{en} took {{time}}, {{share}} of the window.",
        f"{zh}耗时 {{time}}，占窗口的 {{share}}。",
        saving,
    )


def copy_churn(line: Timeline) -> Tip | None:
    return _repeated("copy_churn", line, _COPIES, "Repeated casts and layout copies", "反复的类型和布局转换")


def repeated_cat(line: Timeline) -> Tip | None:
    return _repeated("repeated_cat", line, _CATS, "Repeated concatenation", "反复拼接张量")


def unfused_optimizer(line: Timeline) -> Tip | None:
    frames = [frame for frame in line.frames if frame.activity is Activity.OPTIMIZER]
    if _calls(frames) < MANY or any("_foreach_" in frame.name or "_fused_" in frame.name for frame in frames):
        return None
    waits = [(frame, line.host.get(frame, 0)) for frame in frames]
    en = f"The optimizer ran {_calls(frames):,} operators, one parameter at a time, at a cost of {{time}}."
    zh = f"优化器逐个参数执行了 {_calls(frames):,} 个算子，耗时 {{time}}。"
    return _tip("unfused_optimizer", [*_own(frames), *waits], line, en, zh)


def small_operators(line: Timeline) -> Tip | None:
    for frames in _by_caller(line):
        count, inside = _calls(frames), _sum(_own(f for f in frames if f.operator and not f.backward))
        if count < 10 * MANY or inside >= SMALL_US * count or _sum(_own(frames)) > 10 * SMALL_US * count:
            continue
        if (reads := _calls(frames, _SCALAR_READS)) >= count / 4:
            en = f"{reads:,} numbers were read out of tensors one by one, in code that took {{share}} of the window."
            zh = f"逐个从张量中读出了 {reads:,} 个数，这段代码占窗口的 {{share}}。"
            return _tip("scalar_reads", _own(frames), line, en, zh)
        en = f"{count:,} operators of {duration(inside / count)} (mean) ran in code that took {{share}} of the window."
        zh = f"执行了 {count:,} 个算子（平均 {duration(inside / count)}），这段代码占窗口的 {{share}}。"
        return _tip("small_operators", _own(frames), line, en, zh)
    return None


def host_code(line: Timeline) -> Tip | None:
    """One function's time outside torch, where it is not just the cost of calling many operators."""
    for frames in _by_caller(line):
        cost = [(frame, line.host.get(frame, 0)) for frame in frames if cause(frame) == "host_code"]
        if frames[0].source and _sum(cost) > max(0.2 * line.span_us, 10 * SMALL_US * _calls(frames)):
            en, zh = (
                "Python spent {time} outside torch here, {share} of the window.",
                "此处 Python 在 torch 之外耗时 {time}，占窗口的 {share}。",
            )
            return _tip("host_code", cost, line, en, zh)
    return None


FEEDING: tuple[Rule, ...] = (input_pipeline, launch_bound, host_sync, allocator_churn, host_code, pageable_copies)
SHARED: tuple[Rule, ...] = (unfused_attention, copy_churn, repeated_cat)
KERNELS: tuple[Rule, ...] = (
    exposed_communication,
    exposed_transfers,
    tensor_cores,
    unaligned_gemm,
    low_occupancy,
    fusion,
)


def advise(line: Timeline) -> list[Tip]:
    """By what each can gain; but while the GPU is starved, what feeds it comes first."""

    def ranked(*rules: Rule) -> list[Tip]:
        tips = [tip for rule in rules if (tip := rule(line)) and (tip.saving_us or 0) > MIN_GAIN * line.span_us]
        return sorted(tips, key=lambda tip: -(tip.saving_us or 0))

    if not line.work:
        return ranked(input_pipeline, small_operators, host_code, *SHARED)
    if line.split["idle"] > STARVED * line.span_us:
        return (ranked(*FEEDING) + ranked(*SHARED, *KERNELS, unfused_optimizer))[:MAX_TIPS]
    return ranked(*FEEDING, *SHARED, *KERNELS, unfused_optimizer)[:MAX_TIPS]
