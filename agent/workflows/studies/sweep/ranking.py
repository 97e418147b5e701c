"""Which finding ranks a sweep's points, and which points have diverged and so cannot win."""

import re
from dataclasses import dataclass

from agent.core.errors import UsageError, suggest
from agent.core.run import Finding, Run
from agent.results.failures import divergence
from agent.results.findings import Direction, direction, implied_by
from agent.results.keys import BEST, Kind, is_quality, meaning
from agent.workflows.studies.sweep.grid import Point

Done = list[tuple[Point, Run]]  # The points that succeeded.
BLOWN_UP = 100  # A loss that ends this many times over its best, and over 1, has diverged.
_DIRECTIONS: dict[str, Direction] = {"max": "higher", "higher": "higher", "min": "lower", "lower": "lower"}


@dataclass(frozen=True)
class Objective:
    key: str
    better: Direction

    def of(self, run: Run) -> Finding | None:
        return finding_of(run, self.key)


@dataclass(frozen=True)
class Ranked:
    point: Point
    run: Run
    finding: Finding


def finding_of(run: Run, key: str) -> Finding | None:
    return next((finding for finding in run.findings if finding.key == key), None)


def findings(done: Done) -> list[Finding]:
    """One of each key, in the runs' order, less those that only echo a setting."""
    first: dict[str, Finding] = {}
    # The fullest run sets the order: a point that diverged has no loss.
    for point, run in sorted(done, key=lambda one: -len(one[1].findings)):
        for finding in run.findings:
            if finding.basis != "reported" or finding.key.rpartition(".")[2] not in point.axes:
                first.setdefault(finding.key, finding)
    return list(first.values())


def key_and_direction(typed: str, flag: str) -> tuple[str, Direction | None]:
    """Read KEY, KEY:min or KEY:max. A key may have a colon of its own."""
    key, colon, word = (part.strip() for part in typed.replace("：", ":").rpartition(":"))
    if colon and word.lower() in _DIRECTIONS:
        return key, _DIRECTIONS[word.lower()]
    if colon and re.fullmatch(r"(?i)|m[inax]{1,3}|m(in|ax)im\w+|low(est)?|high(est)?", word):
        raise UsageError(
            "best", f"{flag} {typed} ends in no direction.", f"Write {flag} {key}:min or {flag} {key}:max."
        )
    return typed.strip(), None


def objective(done: Done, wanted: str | None) -> Objective | None:
    """`wanted` is KEY, KEY:min or KEY:max. Without it, the first finding that has a direction."""
    if wanted is None or not done:
        last = (one for one in findings(done) if not one.is_best or one.key in done[0][1].keep)
        found = next((Objective(one.key, better) for one in last if (better := direction(one))), None)
        # Where every point diverged, the fastest is no winner.
        return None if found and found.key == "wall_time" and all(_diverged(run) for _, run in done) else found
    key, better = key_and_direction(wanted, "--best")
    known, again = {one.key: one for _, run in done for one in run.findings}, "No finished point is run again."
    if key not in known:
        hint = f"{suggest(key, known)}The findings: {', '.join(list(known)[:20]) or 'none'}. {again}"
        raise UsageError("best", f"No point has a finding {key!r}.", hint)
    if not (better := better or direction(known[key])):
        hint = f"Write --best {key}:max or --best {key}:min. {again}"
        raise UsageError("best", f"It is not known whether more {key} is better.", hint)
    return Objective(key, better)


def _diverged(run: Run) -> bool:
    """Whether a finding that might have ranked it is not finite."""
    return any(skip.not_finite and implied_by(skip.name) for skip in run.skipped)


def ended_badly(one: Ranked) -> bool:
    """Whether its loss turned NaN, or its quality is from before that series itself turned NaN."""
    if divergence(one.run, []):
        return True
    if one.finding.source is None or not is_quality(one.finding.key):
        return False
    lost = [skip.name for skip in one.run.skipped if skip.not_finite]
    return one.finding.key.removesuffix(BEST) in lost


def blown_up(run: Run) -> str | None:
    """Return a loss that ran away without reaching infinity."""
    last = {finding.key: finding.value for finding in run.findings}
    bests = {f.key.removesuffix(BEST): f.value for f in run.findings if f.is_best and meaning(f.key)[0] is Kind.LOSS}
    return next((key for key, best in bests.items() if last.get(key, 0) > BLOWN_UP * max(abs(best), 1)), None)
