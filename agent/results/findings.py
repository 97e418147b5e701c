"""Turns a run's results into `reported` findings, the headline first, and says what a finding's key means."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from agent.core.messages import Message, message
from agent.core.run import Finding, Skip
from agent.results import keys
from agent.results.keys import BEST, Kind
from agent.results.keys import Direction as Direction
from agent.results.model import Figure, Results, Series, Setting
from agent.results.numbers import is_finite, is_not_finite
from agent.worker.secrets import is_password
from gpuexp.units import meaning_of, mentions_timing

MAX_FINDINGS, MAX_SKIPS = 500, 200


def direction(finding: Finding) -> Direction | None:
    if finding.better or finding.basis != "reported":
        return finding.better
    return implied_by(finding.key)


def implied_by(key: str) -> Direction | None:
    """Return the direction of a key in a run that stored none. Stored verdicts rest on it, so it must not change."""
    meaning = meaning_of(key)
    return meaning.better if meaning else None


def sounds_timed(finding: Finding) -> bool:
    is_timing = finding.source is not None and keys.meaning(finding.key, finding.unit)[0] in (Kind.RATE, Kind.TIME)
    return is_timing or mentions_timing(f"{finding.key}_{finding.unit}")


def is_speed(finding: Finding) -> bool:
    """Return whether the finding can be a time or a rate. A loss, an accuracy or a speed-up cannot."""
    meaning = meaning_of(finding.key.removesuffix(BEST))
    if meaning and meaning.better and (not meaning.is_timing or meaning.unit == "x"):
        return False
    if finding.source is not None and keys.is_quality(finding.key):
        return False
    return re.fullmatch(r"|[mun]?s(/.+)?|.+/s(ec)?|TFLOPS", finding.unit) is not None


def matches_any(key: str, patterns: list[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def headlines(findings: list[Finding], keep: list[str]) -> list[Finding]:
    """Return the findings that get a row of their own. A series' best is shown beside its last value instead."""
    shown = {finding.key for finding in findings}
    return [
        finding
        for finding in findings
        if not finding.is_best or finding.key.removesuffix(BEST) not in shown or finding.key in keep
    ]


def better_bests(findings: list[Finding]) -> dict[str, Finding]:
    """Return each best that the last value of its series did not reach, by that series' key."""
    last = {finding.key: finding.value for finding in findings}
    bests = {finding.key.removesuffix(BEST): finding for finding in findings if finding.is_best}
    return {
        key: best
        for key, best in bests.items()
        if not math.isclose(last.get(key, best.value), best.value, rel_tol=1e-6)
    }


def last_figures(results: Results) -> Iterator[tuple[str, Figure]]:
    """Yield each result's last value, in the order of the headline. Settings and counters move or go."""
    figures = {key: series.figure() for key, series in results.series.items() if series} | results.figures
    given = {name.rpartition(".")[2].lower(): value for name, value in results.settings.items()}

    def order(key: str) -> tuple[object, ...]:
        source = PurePosixPath(family := figures[key].source).stem
        is_second = key.startswith(f"{source}.") and key.removeprefix(f"{source}.") in figures
        return key not in results.asked, is_second, *keys.rank(key, figures[key].unit), family == "log.txt"

    for key in sorted(figures, key=order):
        figure, series = figures[key], results.series.get(key)
        is_constant = series is None or series.values.count(series.values[0]) == len(series)
        is_count = not figure.unit and (keys.axis_of(key) != "step" or figure.value % 1 == 0)
        is_count = is_count or keys.words(key)[-1:] == ("eta",)
        if is_password(key) or (keys.is_counter(key) and is_count and not keys.is_total(key)):
            continue
        if key not in results.asked and _is_setting(key, figure, given, is_constant):
            if is_constant and is_finite(figure.value) and "log." not in key:
                results.settings.setdefault(key, figure.value)
        else:
            yield key, figure


def _is_setting(key: str, figure: Figure, given: dict[str, Setting], is_constant: bool) -> bool:
    name = key.rpartition(".")[2].lower()
    is_echo = is_constant and given.get(name) == figure.value and not keys.is_measure(key, figure.unit)
    is_width = name == "precision" and figure.value in (8, 16, 32, 64) and not figure.unit
    return keys.is_setting(key) or keys.is_total(key) or is_width or (is_echo and not isinstance(given[name], bool))


def findings_of(results: Results, taken: Collection[str], keep: list[str]) -> tuple[list[Finding], list[Skip]]:
    """`taken` are keys in use. Past the limit, only keys that match `keep` become findings."""
    findings, bests = list[Finding](), list[Finding]()
    skipped, left_out = list[tuple[str, Message]](), list[str]()
    for own_key, figure in last_figures(results):
        key = own_key.encode(errors="replace").decode()
        key = f"{PurePosixPath(figure.source).stem}.{key}" if key in taken else key
        is_kept = matches_any(key, keep) or matches_any(key + BEST, keep)
        if len(findings) >= MAX_FINDINGS * (1 + is_kept):
            left_out.append(figure.source)
            continue
        kind, better = keys.meaning(key, figure.unit)
        better = None if keys.is_spread(key) else better or implied_by(key)
        series = results.series.get(own_key)
        if series and series.rewinds and own_key not in results.figures:
            figure = replace(figure, label=f"{series.rewinds + 1}/{series.rewinds + 1}")
        if is_finite(figure.value):
            findings.append(_finding(key, figure, better))
        elif is_not_finite(figure.text):
            skipped.append((key, message("readers.not_finite", source=_place(figure))))
        else:
            skipped.append((key, message("readers.no_number", text=figure.text[:40], source=_place(figure))))
        has_best = series and (len(series) > 1 or kind in (Kind.QUALITY, Kind.LOSS)) and "best" not in keys.words(key)
        if series and has_best and better and key + BEST not in results.figures and not series.lacks_start:
            bests += _best(key, series, better)
    skipped = skipped[:MAX_SKIPS] + results.skipped[:MAX_SKIPS]
    if left_out:
        skipped.append((left_out[0], message("readers.too_many_findings", count=MAX_FINDINGS, more=len(left_out))))
    return findings + bests, [
        Skip(name=name, reason=why.en, reason_zh=why.zh, code=why.code.removeprefix("readers."))
        for name, why in skipped
    ]


def _place(figure: Figure) -> str:
    return f"{figure.source} ({figure.label})" if figure.label else figure.source


def _finding(key: str, figure: Figure, better: Direction | None) -> Finding:
    where = {"source": figure.source, "line": figure.line, "label": figure.label}
    return Finding.model_validate(
        {"key": key, "value": figure.value, "unit": figure.unit, "basis": "reported", "better": better, **where}
    )


def _best(key: str, series: Series, better: Direction) -> list[Finding]:
    choose = max if better == "higher" else min
    if (value := choose(filter(math.isfinite, series.values), default=None)) is None:
        return []
    at = series.values.index(value)
    best, step = _finding(key + BEST, series.figure(at), better), series.steps[at]
    best.step, best.axis = int(step) if step.is_integer() else step, series.axis
    return [best]
