"""From the runs of a comparison to a ratio, an interval and a verdict for each finding and race.

It looks after 6 fresh processes and, only if that cannot tell, once more after 18.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, mean, stdev
from typing import Literal, TypeVar

from agent.core.errors import suggest
from agent.core.messages import message
from agent.core.run import Finding, Remark, Run
from agent.core.store import RunStore
from agent.results.findings import Direction, direction, matches_any
from agent.results.keys import BEST
from agent.results.records import Race, read_records
from agent.workflows.studies.compare.record import Change, Judged, Terms, is_checksum

LOOKS = FIRST_LOOK, LAST_LOOK = 6, 18
RISK = 0.05  # That any interval of a comparison misses, at either look.

T = TypeVar("T")
_SIDES: tuple[Literal["A", "B"], ...] = ("A", "B")
_LARGEST_LOG = 700  # Of a float.


@dataclass(frozen=True)
class Estimate:
    low: float
    high: float
    change: Change | None  # None is "cannot tell".


def estimate(d: Sequence[float], margin: float, findings: int) -> Estimate:
    """`d` has one paired difference for each process or pair of them, at one of the looks.

    The looks and the `findings` share the risk equally (Bonferroni), which holds however they are correlated.
    """
    return _estimate(d, margin, RISK / len(LOOKS) / findings)


def _estimate(d: Sequence[float], margin: float, risk: float) -> Estimate:
    centre = fmean(d)
    half = _student_t(risk, len(d) - 1) * stdev(d) / math.sqrt(len(d))
    low, high = centre - half, centre + half
    if -margin < low and high < margin:
        return Estimate(low, high, "same")
    if high < 0 and centre <= -margin:
        return Estimate(low, high, "lower")
    return Estimate(low, high, "higher" if low > 0 and centre >= margin else None)


@cache
def _student_t(risk: float, freedom: int) -> float:
    """The t that |T| exceeds with the chance `risk`. For odd degrees of freedom that chance is a finite series."""
    assert freedom % 2
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        series, term = 0.0, math.cos(angle)
        for power in range(1, freedom - 1, 2):
            series, term = series + term, term * math.cos(angle) ** 2 * (power + 1) / (power + 2)
        beyond = 1 - (angle + math.sin(angle) * series) * 2 / math.pi
        low, high = (angle, high) if beyond > risk else (low, angle)
    return math.tan(high) * math.sqrt(freedom)


@dataclass(frozen=True)
class _Sample:
    """A finding's paired differences: of logarithms, or of its values in units of `scale`."""

    entry: Judged
    d: Sequence[float]
    margin: float
    scale: float | None = None
    identical: bool = False  # Each side gave one value every time.


def is_settled(rounds: Sequence[Sequence[Run]], store: RunStore, terms: Terms) -> bool:
    """Whether to stop: at the last look, when the first leaves nothing open, or when there is nothing to judge."""
    if len(rounds) not in (1, FIRST_LOOK):
        return len(rounds) == LAST_LOOK
    whole = [entry for entry in judge_rounds(rounds, store, terms, final=True) if entry.n == len(rounds)]
    return all(entry.change or (len(rounds) > 1 and _is_exact(entry.key, terms)) for entry in whole)


def judge_rounds(rounds: Sequence[Sequence[Run]], store: RunStore, terms: Terms, final: bool) -> list[Judged]:
    """A round is a run of each side: a pair, or one process with its races."""
    if all(len(runs) == 2 for runs in rounds):
        return judge_pairs([(a, b) for a, b in rounds], terms, final)
    runs = [run for (run,) in rounds]
    return judge_races(runs, [read_records(store.folder(run.id)).races for run in runs], terms, final)


def unmatched(rounds: Sequence[Sequence[Run]], store: RunStore, terms: Terms) -> list[Remark]:
    """A caution for each key in `terms` that names nothing, as a mistyped one does."""
    if not (rounds and (terms.findings or terms.better or terms.margins)):
        return []
    keys = [entry.key for entry in judge_rounds(rounds, store, Terms(findings=["*"]), final=False)]
    listed = ", ".join(keys[:20]) or "-"
    return [
        Remark.of(message("compare.unmatched", flag=flag, wanted=wanted, suggestion=suggest(wanted, keys), keys=listed))
        for flag, named in {"--finding": terms.findings, "--better": terms.better, "--margin": terms.margins}.items()
        for wanted in named
        if not any(matches_any(key, [wanted]) for key in keys)
    ]


def judge_pairs(pairs: Sequence[tuple[Run, Run]], terms: Terms, final: bool) -> list[Judged]:
    """Every finding of either side. Only a `final` look gives verdicts."""
    a, b = ([{finding.key: finding for finding in pair[side].findings} for pair in pairs] for side in (0, 1))
    not_finite = [{skip.name for pair in pairs for skip in pair[side].skipped if skip.not_finite} for side in (0, 1)]
    judged, samples = [], []
    for key in _wanted([key for found in (*a, *b) for key in found], terms):
        ours, theirs = ([found[key] for found in side if key in found] for side in (a, b))
        first = (ours or theirs)[0]
        entry = Judged(key=key, unit=first.unit, basis=first.basis, better=_better(first, terms))
        entry.host_bound_sides = [
            side for side, found in zip(_SIDES, (ours, theirs), strict=True) if any(f.host_bound for f in found)
        ]
        entry.host_bound = bool(entry.host_bound_sides)
        both = [(x[key].value, y[key].value) for x, y in zip(a, b, strict=True) if key in x and key in y]
        if not both:
            entry.a, entry.b = (mean(f.value for f in side) if side else None for side in (ours, theirs))
            entry.explain("compare.one_side_only", side="A" if ours else "B")
        elif len(kinds := dict.fromkeys(f"{f.unit} {f.basis}".strip() for f in ours + theirs)) > 1:
            entry.explain("compare.other_unit", kinds=", ".join(kinds))
        else:
            if _is_exact(key, terms):
                entry.n, (entry.a, entry.b) = len(both), next(((x, y) for x, y in both if x != y), both[0])
                entry.verdict = "same" if final and entry.n == len(pairs) else "unclear"  # Unless it is `changed`.
            else:
                samples.append(_of_values(entry, both, terms))
            _say_if_missing(entry, len(pairs))
        entry.not_finite = [side for side, keys in zip(_SIDES, not_finite, strict=True) if key in keys]
        if sides := entry.not_finite:
            entry.reason, entry.reason_zh, entry.reason_codes = None, None, []  # NaN explains any missing values.
            entry.explain("compare.not_finite_in_both" if sides[1:] else "compare.not_finite", side=sides[0])
        judged.append(entry)
    if final:
        _give_verdicts(samples, len(pairs))
        for entry in (sample.entry for sample in samples if sample.identical and sample.entry.change):
            unseeded = "compare.identical_repeats" if entry.a == entry.b else "compare.one_seed_only"
            entry.explain("compare.identical_at_every_seed" if are_seeded(pairs) else unseeded)
    return judged


def judge_races(runs: Sequence[Run], races: Sequence[Sequence[Race]], terms: Terms, final: bool) -> list[Judged]:
    """Each finding that is a ratio of timings, against 1; then each rival's time against the first of its race."""
    entries: dict[str, Judged] = {}
    logs = defaultdict(list)
    for run, its_races in zip(runs, races, strict=True):
        for one, d in _ratios(run, its_races, terms):
            entries.setdefault(one.key, one).host_bound |= one.host_bound
            logs[one.key].append(d)
    judged = [entries[key] for key in _wanted(list(entries), terms)]
    samples = [_of_ratios(entry, logs[entry.key], terms) for entry in judged]
    for entry in judged:
        _say_if_missing(entry, len(runs))
    if final:
        _give_verdicts(samples, len(runs))
    return judged


def judge_values(entry: Judged, pairs: Sequence[tuple[float, float]], terms: Terms, risk: float | None) -> Judged:
    """Fill in one finding, for a study with looks of its own. `risk` is this look's, and None between looks."""
    sample = _of_values(entry, pairs, terms)
    if risk is not None:
        _give_verdict(sample, _estimate(sample.d, sample.margin, risk))
    return entry


def are_seeded(pairs: Sequence[tuple[Run, Run]]) -> bool:
    """Whether both sides surely took their seeds. Nothing shows whether a script reads the variable."""
    return all(
        side[0].source.uses_kit or len({repr((run.arguments, run.env, run.source.command)) for run in side}) > 1
        for side in zip(*pairs, strict=True)
    )


def _ratios(run: Run, races: Sequence[Race], terms: Terms) -> Iterator[tuple[Judged, float]]:
    """Each ratio's logarithm. A rival's key, such as `ops=10: replay / eager`, is the same in every process."""
    for f in run.findings:
        if f.unit == "x" and f.n and f.value > 0:
            entry = Judged(key=f.key, unit="x", basis=f.basis, better=_better(f, terms), host_bound=f.host_bound)
            yield entry, math.log(f.value)
    seen = Counter[str]()
    for race in races:
        alike = Counter(race.names)
        names = [name.strip("<>") + (f"#{at}" if alike[name] > 1 else "") for at, name in enumerate(race.names, 1)]
        for name, d in zip(names[1:], race.d, strict=False):
            key = f"{race.point}: {name} / {names[0]}" if race.point else f"{name} / {names[0]}"
            seen[key] += 1
            if d is not None:
                key = f"{key} (race {seen[key]})" if seen[key] > 1 else key
                yield Judged(key=key, unit="x", better="lower", host_bound=race.host_bound), d


def _is_exact(key: str, terms: Terms) -> bool:
    """A ratio of checksums means nothing, unless the user says how far they may be apart."""
    return is_checksum(key) and _setting(key, terms.margins) is None


def _of_values(entry: Judged, pairs: Sequence[tuple[float, float]], terms: Terms) -> _Sample:
    a, b = zip(*pairs, strict=True)
    margin, identical = _setting(entry.key, terms.margins), len(set(pairs)) == 1
    if min(*a, *b) > 0 and margin is None:
        entry.a, entry.b = _geometric_mean(a), _geometric_mean(b)
        return _of_ratios(entry, [math.log(y) - math.log(x) for x, y in pairs], terms, identical)
    # Zero and negative values have no logarithm. Scaling keeps the largest floats from overflowing.
    scale = max(map(abs, a + b)) or 1
    size = fmean(abs(x) / scale for x in a) or 1
    d = [y / scale - x / scale for x, y in pairs]
    entry.a, entry.b, entry.n, entry.difference = mean(a), mean(b), len(pairs), _finite(fmean(d) * scale)
    entry.ratio = _finite(entry.b / entry.a) if entry.a > 0 and entry.b >= 0 else None
    return _Sample(entry, d, size * terms.margin_pct / 100 if margin is None else margin / scale, scale, identical)


def _of_ratios(entry: Judged, d: Sequence[float], terms: Terms, identical: bool = False) -> _Sample:
    entry.n, entry.ratio = len(d), _exp(fmean(d))
    return _Sample(entry, d, math.log1p(terms.margin_pct / 100), identical=identical)


def _give_verdicts(samples: Sequence[_Sample], count: int) -> None:
    """Between the looks there are none. What never varies cannot be a false alarm, and takes no share of the risk."""
    whole = [sample for sample in samples if len(sample.d) == count and count in LOOKS]
    varying = sum(len(set(sample.d)) > 1 for sample in whole)
    for sample in whole:
        _give_verdict(sample, estimate(sample.d, sample.margin, max(varying, 1)))


def _give_verdict(sample: _Sample, found: Estimate) -> None:
    entry = sample.entry
    ends = (found.low, found.high)
    if sample.scale and not sample.identical:
        entry.difference_low, entry.difference_high = (_finite(end * sample.scale) for end in ends)
    elif not sample.identical:
        entry.low, entry.high = map(_exp, ends)
    entry.change = found.change
    if found.change == "same":
        entry.verdict = "same"
    elif found.change and entry.better:
        entry.verdict = "better" if found.change == entry.better else "worse"
    elif found.change and not sample.identical:
        entry.explain(f"compare.{found.change}")


def _say_if_missing(entry: Judged, count: int) -> None:
    if entry.n < count:
        entry.explain("compare.partly_recorded", count=entry.n, total=count)


def _wanted(keys: list[str], terms: Terms) -> list[str]:
    """A series' best is judged only if it is asked for, since each further finding widens every interval."""
    unasked = set() if terms.findings else {key + BEST for key in keys}
    keys = [key for key in dict.fromkeys(keys) if key not in unasked]
    return [key for key in keys if not terms.findings or matches_any(key, terms.findings)]


def _setting(key: str, by_glob: Mapping[str, T]) -> T | None:
    return next((value for glob, value in by_glob.items() if matches_any(key, [glob])), None)


def _better(finding: Finding, terms: Terms) -> Direction | None:
    return _setting(finding.key, terms.better) or direction(finding)


def _geometric_mean(values: Sequence[float]) -> float | None:
    return values[0] if len(set(values)) == 1 else _exp(fmean(map(math.log, values)))


def _exp(log: float) -> float | None:
    # Twelve digits, so that twice as much is 2 and not 1.9999999999999998.
    return float(f"{math.exp(log):.12g}") if log < _LARGEST_LOG else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
