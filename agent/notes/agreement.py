"""Whether later runs bear a run's findings out: exactly, or for timings within a tolerance.

The runs are unpaired, so this is coarse on purpose. Whether a difference of a few percent is real is for `compare`.
"""

import math
import re
from collections.abc import Sequence
from statistics import median_low

from agent.core.run import Agreed, Agreement, Finding, Remark, Run
from agent.core.spec import same_work
from agent.core.store import RunStore
from agent.notes.changes import changed_between
from agent.notes.figures import both_figures
from agent.results.findings import matches_any

TOLERANCE = 0.25  # The least slowdown that separate processes show reliably.
START_UP_S = 2  # Starting Python and importing torch can vary by this much, whatever the script.
ROUNDING, OTHER_DEVICE = 1e-9, 1e-3  # Another device adds in another order.
NAMED = 3

_TIMED_WORD = re.compile(
    r"(?<![a-z])([mnuµ]s|secs?|seconds?|minutes|hours|(run|wall|step)?times?|timings?|latenc(y|ies)|elapsed|duration"
    r"|took|throughput|speed(up)?s?|bandwidth|bw|[tg]flops?|[gmt]bps|[fiqrt]ps|ttft|tpot|itl|mfu|overhead)(?![a-z])"
    r"|[_/]s(?![a-z0-9])|耗时|用时|时间|延迟|时延|吞吐|速度|加速|带宽|算力"
)
_CIRCUMSTANCES = {"torch": "torch", "python": "Python", "cuda": "CUDA", "driver": "driver", "threads": "threads"}


def _sounds_timed(finding: Finding) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", f"{finding.key}_{finding.unit}").lower()
    return _TIMED_WORD.search(words) is not None


def timings_of(run: Run) -> set[str]:
    """The keys that a clock has a part in. A script does not say which they are, so names and units must."""
    timed = {
        f.key for f in run.findings if f.low is not None or (f.basis in ("measured", "reported") and _sounds_timed(f))
    }
    if not timed - {"wall_time"}:
        return timed
    # A ratio, a share or a formula beside timings is most often computed from them.
    return timed | {
        f.key
        for f in run.findings
        if isinstance(f.value, float)
        and not f.unit.startswith(("bytes", "nats"))
        and (f.unit in ("x", "%") or f.basis == "modelled" or _sounds_timed(f))
    }


def judge(run: Run, reruns: Sequence[Run], tolerance: float = TOLERANCE, varies: Sequence[str] = ()) -> list[Agreement]:
    """`varies` are further keys, or globs, to treat as timings."""
    timings, results = timings_of(run), [{f.key: f for f in rerun.findings} for rerun in reruns]
    elsewhere = any(rerun.device.name != run.device.name for rerun in reruns)
    disturbed = any(one.disturbed for one in (run, *reruns))
    judged = []
    for stored in run.findings:
        again = [result[stored.key] for result in results if stored.key in result]
        if len(again) < len(reruns):
            judged.append(agreement(stored, None, 0, "differs", "the rerun did not report it", "重跑没有给出这一项"))
        elif stored.key in timings or matches_any(stored.key, list(varies)):
            judged.append(_timing(stored, again, tolerance, elsewhere and stored.key in timings, disturbed))
        else:
            judged.append(_exact(stored, again, OTHER_DEVICE if elsewhere and isinstance(stored.value, float) else 0))
        judged[-1].rerun_host_bound = len(again) == len(reruns) and any(f.host_bound for f in again)
    return judged


def agreement(stored: Finding, value: float | None, tolerance: float, verdict: Agreed, en: str, zh: str) -> Agreement:
    facts = {"key": stored.key, "unit": stored.unit, "stored": stored.value, "rerun": value, "tolerance": tolerance}
    facts["stored_host_bound"] = stored.host_bound
    return Agreement.model_validate(facts | {"verdict": verdict, "reason": en, "reason_zh": zh})


def _change(stored: float, value: float) -> str:
    return f"{100 * (value - stored) / abs(stored):+.3g}%" if stored else f"{value:+.3g}"


def _exact(stored: Finding, again: list[Finding], tolerance: float) -> Agreement:
    value = max((f.value for f in again), key=lambda value: abs(value - stored.value))
    is_count = isinstance(value, int) and isinstance(stored.value, int)
    if value == stored.value or (not is_count and math.isclose(value, stored.value, rel_tol=ROUNDING)):
        return agreement(stored, value, tolerance, "reproduced", "the same value", "数值相同")
    off = _change(stored.value, value)
    if abs(value - stored.value) <= tolerance * abs(stored.value):
        en, zh = f"{off}, within rounding on another device", f"{off}，在不同设备的舍入误差之内"
        return agreement(stored, value, tolerance, "reproduced", en, zh)
    return agreement(stored, value, tolerance, "differs", f"{off}, and it is no timing", f"{off}，且不是计时数据")


def _timing(stored: Finding, again: list[Finding], tolerance: float, elsewhere: bool, disturbed: bool) -> Agreement:
    value = median_low(f.value for f in again)
    off, limit, gap = _change(stored.value, value), f"{100 * tolerance:g}%", abs(value - stored.value)
    low = min(f.value if f.low is None else f.low for f in again)
    high = max(f.value if f.high is None else f.high for f in again)
    own_low, own_high = (stored.value if edge is None else edge for edge in (stored.low, stored.high))
    if not gap:
        return agreement(stored, value, tolerance, "reproduced", "the same value", "数值相同")
    said: tuple[Agreed, str, str]
    if elsewhere:
        said = "unclear", "but timed on another device", "但计时来自另一种设备"
    elif gap <= tolerance * min(abs(value), abs(stored.value)):  # Of the smaller, so a time and its rate fare alike.
        said = "reproduced", f"within {limit}", f"在 {limit} 之内"
    elif stored.key == "wall_time" and gap <= START_UP_S:
        said = "reproduced", f"within {START_UP_S} s for start-up", f"在启动耗时的 {START_UP_S} 秒余量之内"
    elif disturbed:
        said = "unclear", "but timings were disturbed", "但计时受到了干扰"
    elif low <= own_high and own_low <= high:
        said = "unclear", "but within the spread of the timings", "但未超出计时本身的波动"
    else:
        said = "differs", f"beyond {limit}", f"超出 {limit}"
    return agreement(stored, value, tolerance, said[0], f"{off}, {said[1]}", f"{off}，{said[2]}")


def differences(run: Run, later: Run) -> list[Remark]:
    """What may explain a disagreement."""
    pairs: dict[str, tuple[object, object]] = {"device": (run.device.name, later.device.name)}
    pairs |= {name: (run.environment.get(key), later.environment.get(key)) for key, name in _CIRCUMSTANCES.items()}
    found = [
        Remark(text=f"{name}: {then} then, {now} now.", text_zh=f"{name}：当时为 {then}，现在为 {now}。")
        for name, (then, now) in pairs.items()
        if then and now and then != now
    ]
    if run.source.sha256 != later.source.sha256:
        found.append(Remark(text="The source has changed.", text_zh="源码已有改动。"))
    for then, now in zip(run.data, later.data, strict=False):
        if then.digest != now.digest:
            found.append(Remark(text=f"The data {now.name} has changed.", text_zh=f"数据 {now.name} 已有改动。"))
    return found


def contradiction(earlier: Run, run: Run, store: RunStore) -> Remark | None:
    """A caution for `run`, if it had `earlier`'s settings and found otherwise."""
    if not same_work(earlier, run):
        return None
    off = [one for one in judge(earlier, [run]) if one.verdict == "differs" and one.rerun is not None]
    if not off:
        return None
    named = off[:NAMED]
    en = "; ".join("{} was {} and is now {} ({})".format(o.key, *both_figures(o), o.reason) for o in named)
    zh = "；".join("{} 原为 {}，现为 {}（{}）".format(o.key, *both_figures(o, "zh"), o.reason_zh) for o in named)
    if more := len(off) - len(named):
        en, zh = f"{en}; and {more} more", f"{zh}；另有 {more} 项"
    causes, which = differences(earlier, run), earlier.id[-8:]
    if files := ", ".join(changed_between(earlier, run, store)[:10]):
        causes.append(Remark(text=f"Files that it uses have changed: {files}.", text_zh=f"所用文件已有改动：{files}。"))
    if any(one.tolerance for one in off):
        causes.append(Remark(text="One process's timing can be noise.", text_zh="单个进程的计时可能只是噪声。"))
    lead = f"This contradicts run {which}, which MEMORY.md had for the same device and settings: {en}."
    lead_zh = f"本次结果与 MEMORY.md 原先记录的运行 {which}（设备和设置相同）矛盾：{zh}。"
    return Remark(
        text=" ".join([lead, *(cause.text for cause in causes)]),
        text_zh="".join([lead_zh, *(cause.text_zh or "" for cause in causes)]),
    )
