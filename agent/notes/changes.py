"""What has changed since a run: the files that it used, and its findings when it is run again.

Findings must match exactly, or for timings within a tolerance. The runs are unpaired, so this is coarse on purpose.
Whether a difference of a few percent is real is for `compare`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low

import gpuexp
from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.files import list_files
from agent.core.messages import Message, joined, message
from agent.core.packages import changed_packages, read_packages
from agent.core.run import Agreed, Agreement, Finding, Remark, Run
from agent.core.spec import same_work
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.render import both_figures
from agent.results.findings import matches_any, sounds_timed
from agent.results.keys import is_counter, is_setting
from agent.results.model import converted

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+\S+[ \t]+import[ \t]*\([^)]*|(?:from|import)[ \t].*)|-m[ \t]+\S+", re.MULTILINE
)

TOLERANCE = 0.25  # The least slowdown that separate processes show reliably.
START_UP_S = 2  # Starting Python and importing torch can vary by this much, whatever the script.
ROUNDING, OTHER_DEVICE = 1e-9, 1e-3  # Another device adds in another order.
NAMED = 3  # How many findings a warning names.


def changed_since(run: Run, workspace: Workspace) -> list[str]:
    folder = RunStore(workspace).folder(run.id)
    try:
        script = _script_today(run, workspace)
    except UsageError:  # It is gone, or no longer parses.
        return [run.source.script]
    root = script.parent if run.source.root is None and script else workspace.root / (run.source.root or "")
    stored, kit = _stored(folder), Path(gpuexp.__file__).parent

    def today(name: str) -> Path:
        return kit / stored[name].name if stored[name].is_relative_to(folder / "kit") else root / name

    used = (name for name in _used(run, stored) if script or name != run.source.script)
    return [name for name in used if not is_same_file(stored[name], today(name))]


def changed_between(earlier: Run, run: Run, store: RunStore) -> list[str]:
    """Return the files that `run` used, besides its script, that differ from those of `earlier`."""
    then, now = (_stored(store.folder(one.id)) for one in (earlier, run))
    used = (name for name in _used(run, now) if name != run.source.script and name in then)
    return [name for name in used if not is_same_file(then[name], now[name])]


def _stored(folder: Path) -> dict[str, Path]:
    """Return a run's stored source files, by the names that a script would use for them."""
    # Without __init__.py, only the building blocks that a script imports by name count, and not all of the harness.
    kit = {f"gpuexp/{name}": path for name, path in list_files(folder / "kit/gpuexp") if name != "__init__.py"}
    return dict(list_files(folder / "source")) | kit


def _script_today(run: Run, workspace: Workspace) -> Path | None:
    """Return where the script is now; or None for a command, which has no file."""
    if run.source.command is not None:
        return None
    path = workspace.root / run.source.origin
    if path.is_file() or catalog.is_path(run.source.origin):
        return path
    return catalog.find(workspace, run.source.origin).path


def _used(run: Run, stored: dict[str, Path]) -> Iterator[str]:
    """Yield the script and, recursively, the files that it imports or names. Other uploaded files do not count."""
    pending = [run.source.script] if run.source.script in stored else []
    rest = stored.keys() - {run.source.script}
    while pending:
        yield (name := pending.pop(0))
        if name != run.source.script and Path(name).suffix not in catalog.SUFFIXES:
            continue
        text = stored[name].read_text("utf-8", errors="replace")
        imported = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
        named = set(re.findall(r"[\w.+-]+", " ".join([text, *run.arguments, run.setup or ""])))
        imported |= {"gpuexp"} if name.startswith("gpuexp/") else set()
        found = sorted(other for other in rest if _is_asked_for(Path(other), imported, named))
        pending, rest = pending + found, rest - set(found)


def _is_asked_for(path: Path, imported: set[str], named: set[str]) -> bool:
    if path.parts[0] == "gpuexp":
        return {"gpuexp", path.stem} <= imported
    module = path.parent.name if path.name == "__init__.py" else path.stem
    return path.name in named or (path.suffix == ".py" and module in imported)


def is_same_file(stored: Path, today: Path) -> bool:
    """Compare two files. A checkout with other line endings is no change."""
    if stored == today:
        return True
    return today.is_file() and stored.read_bytes().replace(b"\r\n", b"\n") == today.read_bytes().replace(b"\r\n", b"\n")


def timings_of(run: Run) -> set[str]:
    """Return the keys of findings that depend on timing. For a plain script, guess from the name and unit."""
    timed = {
        f.key for f in run.findings if f.low is not None or (f.basis in ("measured", "reported") and sounds_timed(f))
    }
    if not timed - {"wall_time"}:
        return timed
    # A ratio, a share or a formula beside timings is most often computed from them.
    return timed | {
        f.key
        for f in run.findings
        if isinstance(f.value, float)
        and not f.unit.startswith(("bytes", "nats"))
        and (f.unit in ("x", "%") or f.basis == "modelled" or sounds_timed(f))
    }


def judge(run: Run, reruns: Sequence[Run], tolerance: float = TOLERANCE, varies: Sequence[str] = ()) -> list[Agreement]:
    """Compare each finding with the reruns'. `varies` are further keys, or globs, to treat as timings."""
    timings, results = timings_of(run), [{f.key: f for f in rerun.findings} for rerun in reruns]
    elsewhere = any(rerun.device.name != run.device.name for rerun in reruns)
    disturbed = any(one.disturbed for one in (run, *reruns))
    judged = []
    for stored in run.findings:
        again = [_in_unit_of(stored, result[stored.key]) for result in results if stored.key in result]
        if len(again) < len(reruns) and stored.basis == "reported" and stored.source is None:
            if not (is_setting(stored.key) or is_counter(stored.key)):  # An earlier release read it, by other rules.
                judged.append(agreement(stored, None, 0, "unclear", message("verify.read_otherwise")))
            continue
        if len(again) < len(reruns):
            judged.append(agreement(stored, None, 0, "differs", message("verify.not_reported")))
            continue
        if stored.key in timings or matches_any(stored.key, list(varies)):
            judged.append(_timing(stored, again, tolerance, elsewhere and stored.key in timings, disturbed))
        else:
            judged.append(_exact(stored, again, OTHER_DEVICE if elsewhere and isinstance(stored.value, float) else 0))
        judged[-1].rerun_host_bound = any(f.host_bound for f in again)
    return judged


def _in_unit_of(stored: Finding, again: Finding) -> Finding:
    """A script may print 900 ms once, and 1.1 s the next time."""
    return again.model_copy(update={"value": converted(again.value, again.unit, stored.unit)})


def agreement(stored: Finding, value: float | None, tolerance: float, verdict: Agreed, why: Message) -> Agreement:
    return Agreement(
        key=stored.key,
        unit=stored.unit,
        stored=stored.value,
        stored_host_bound=stored.host_bound,
        rerun=value,
        tolerance=tolerance,
        verdict=verdict,
        reason=why.en,
        reason_zh=why.zh,
    )


def _reason(code: str, stored: float, value: float, tolerance: float) -> Message:
    change = f"{100 * (value - stored) / abs(stored):+.3g}%" if stored else f"{value:+.3g}"
    return message(code, change=change, tolerance=f"{100 * tolerance:g}%", seconds=START_UP_S)


def _exact(stored: Finding, again: list[Finding], tolerance: float) -> Agreement:
    value = max((f.value for f in again), key=lambda value: abs(value - stored.value))
    is_count = isinstance(value, int) and isinstance(stored.value, int)
    verdict: Agreed
    if value == stored.value or (not is_count and math.isclose(value, stored.value, rel_tol=ROUNDING)):
        verdict, code = "reproduced", "verify.identical"
    elif abs(value - stored.value) <= tolerance * abs(stored.value):
        verdict, code = "reproduced", "verify.rounding"
    else:
        verdict, code = "differs", "verify.not_identical"
    return agreement(stored, value, tolerance, verdict, _reason(code, stored.value, value, tolerance))


def _timing(stored: Finding, again: list[Finding], tolerance: float, elsewhere: bool, disturbed: bool) -> Agreement:
    value = median_low(f.value for f in again)
    gap = abs(value - stored.value)
    low = min(f.value if f.low is None else f.low for f in again)
    high = max(f.value if f.high is None else f.high for f in again)
    own_low, own_high = (stored.value if edge is None else edge for edge in (stored.low, stored.high))
    verdict: Agreed
    if not gap:
        verdict, code = "reproduced", "verify.identical"
    elif elsewhere:
        verdict, code = "unclear", "verify.other_device"
    elif gap <= tolerance * min(abs(value), abs(stored.value)):  # Of the smaller, so a time and its rate agree.
        verdict, code = "reproduced", "verify.within_tolerance"
    elif stored.key == "wall_time" and gap <= START_UP_S:
        verdict, code = "reproduced", "verify.start_up"
    elif disturbed:
        verdict, code = "unclear", "verify.disturbed"
    elif low <= own_high and own_low <= high:
        verdict, code = "unclear", "verify.overlapping"
    else:
        verdict, code = "differs", "verify.beyond_tolerance"
    return agreement(stored, value, tolerance, verdict, _reason(code, stored.value, value, tolerance))


def explanations(run: Run, later: Run, store: RunStore) -> Iterator[Message]:
    """Yield what changed between two runs, and may explain why they disagree."""
    then, now = (one.environment | {"device": one.device.name} for one in (run, later))
    products = {"torch": "torch", "python": "Python", "cuda": "CUDA"}
    for key in ("device", *products, "driver", "threads"):
        if then.get(key) and now.get(key) and then[key] != now[key]:
            name = products.get(key) or message(f"verify.{key}")
            yield message("verify.environment_changed", name=name, then=then[key], now=now[key])
    if changed := changed_packages(*(read_packages(store.folder(one.id)) for one in (run, later))):
        changes = [f"{name} {old or '–'} → {new or '–'}" for name, (old, new) in changed.items()]
        yield message(
            "environment.packages_changed", changes=", ".join([*changes[:10], *(["…"] if changes[10:] else [])])
        )
    if run.source.sha256 != later.source.sha256:
        yield message("verify.source_changed")
    for old, new in zip(run.data, later.data, strict=False):
        if old.digest != new.digest:
            yield message("verify.data_changed", name=new.name)


def contradiction(earlier: Run, run: Run, store: RunStore) -> Remark | None:
    """Return a warning if `run` had the same settings as `earlier`, but different findings."""
    judged = judge(earlier, [run]) if same_work(earlier, run) else []
    differing = [one for one in judged if one.verdict == "differs" and one.rerun is not None]
    if not differing:
        return None
    named = [_described(one) for one in differing[:NAMED]]
    if len(differing) > NAMED:
        named.append(message("verify.more", count=len(differing) - NAMED))
    sentences = [
        message("verify.contradiction", run=earlier.id[-8:], findings=joined(named)),
        *explanations(earlier, run, store),
    ]
    if files := changed_between(earlier, run, store):
        sentences.append(message("verify.files_changed", files=", ".join(files[:10])))
    if any(one.tolerance for one in differing):
        sentences.append(message("verify.timing_noise"))
    return Remark.of(joined(sentences, " ", ""))


def _described(one: Agreement) -> Message:
    then, now = (Message("", en, zh) for en, zh in zip(both_figures(one), both_figures(one, "zh"), strict=True))
    reason = Message("", one.reason, one.reason_zh)
    return message("verify.finding_changed", key=one.key, then=then, now=now, reason=reason)
