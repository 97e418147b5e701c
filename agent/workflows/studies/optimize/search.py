"""The course of an optimisation: the baseline, the trials, and the last comparison.

It asks for runs, and is sent what they showed. It reads no file and no clock, so a resumed study replays it from the
stored runs, and a simulation can drive it with made-up ones.
"""

import math
from collections.abc import Collection, Generator
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Literal, TypeVar

from agent.core.errors import UsageError, suggest
from agent.core.messages import Message, message
from agent.results.findings import direction, matches_any, sounds_timed
from agent.workflows.studies.compare.record import Judged
from agent.workflows.studies.optimize import evidence
from agent.workflows.studies.optimize.evidence import Measured
from agent.workflows.studies.optimize.record import ORIGINAL, Baseline, Idea, Optimization
from agent.workflows.studies.optimize.rules import Pair, Rules, noise_of
from agent.workflows.studies.pairs import order_of_sides
from gpuexp.units import quantity

BASELINE_RUNS, RECENT_VALUES = 4, 12
FIRST = "baseline/0"
Stage = Literal["baseline", "search", "last"]


@dataclass(frozen=True)
class Want:
    """A run that the search needs next."""

    key: str
    title: str
    version: int
    stage: Stage = "search"
    kind: Literal["measure", "inspect", "profile", "check"] = "measure"
    seed: int | None = None  # None is a new one, drawn only now, so that no proposer can have known it.
    outputs_of: str | None = None  # The run whose files a check gets.


T = TypeVar("T")
# It yields None to ask for a new trial. It is sent None for that, and for a run that the budget has no room for.
Steps = Generator[Want | None, Measured | None, T]


class OutOfBudget(Exception):
    pass


class Refused(Exception):
    def __init__(self, why: Message) -> None:
        self.why = why


class BaselineFailed(UsageError):
    exit_status = 1


def last_key(best: int, number: int, side: int) -> str:
    return f"last/{best}/{number}/{side}"


def _run(want: Want) -> Steps[Measured]:
    if (measured := (yield want)) is None:
        raise OutOfBudget
    return measured


def _figures(entry: Judged) -> dict[str, str]:
    _, _, change, interval = entry.cells_in("en")
    return {"key": entry.key, "change": change, "interval": "" if interval == "–" else f" ({interval})"}


class Search:
    _rules: Rules
    _traced: Measured

    def __init__(self, record: Optimization) -> None:
        self._record = record
        self._original: list[Measured] = []

    def steps(self) -> Steps[None]:
        record = self._record
        record.withdraw("optimize.last_")  # They told how an earlier call ended.
        try:
            yield from self._baseline()
        except OutOfBudget:
            record.warn("optimize.last_no_baseline")
            return
        while True:
            if record.open_trial is None:
                yield from self._profile()
                count = len(record.trials)
                yield None
                if len(record.trials) == count:
                    break
            if trial := record.open_trial:
                try:
                    yield from self._try(trial)
                except Refused as refused:
                    trial.close(refused.why)
                except OutOfBudget:
                    trial.close(message("optimize.out_of_budget"))
                    break
        yield from self._last()

    # The baseline

    def _of_original(self, want: Want) -> Steps[Measured]:
        run = yield from _run(want)
        if run.failure:
            what = "--check" if want.kind == "check" else "original"
            hint = f"Make it pass first. It runs without your secrets. Its log: gpu-experiment logs {run.run_id[-8:]}"
            raise BaselineFailed("baseline", f"The {what} does not pass before any change: {run.failure.en}", hint)
        return run

    def _baseline(self) -> Steps[None]:
        record, runs = self._record, self._original
        for number in range(BASELINE_RUNS):
            title = f"baseline, run {number + 1} of {BASELINE_RUNS}"
            runs.append((yield from self._of_original(Want(f"baseline/{number}", title, ORIGINAL, "baseline"))))
            self._settle_keys(runs[-1])
            if number == 0 and record.check:
                check = Want(
                    "baseline/check", "baseline, the check", ORIGINAL, "baseline", "check", runs[0].seed, FIRST
                )
                yield from self._of_original(check)
        again = Want("baseline/again", "baseline, the first seed again", ORIGINAL, "baseline", "inspect", runs[0].seed)
        self._traced = yield from self._of_original(again)
        if changed := evidence.changed_result(record.same, runs[0], self._traced):
            hint = "Seed it from GPU_EXPERIMENT_SEED or {seed}, or allow for the difference with --same KEY=TOLERANCE."
            raise UsageError("baseline", f"The original does not repeat itself with one seed: {changed.en}", hint)
        self._rules = Rules(record.goal, record.margin_pct)
        if record.baseline is None:
            values = [run.value(record) or 0 for run in runs]
            record.reference, record.recent = f"baseline/{BASELINE_RUNS - 1}", values
            record.baseline = Baseline(
                value=median(values),
                noise_pct=100 * noise_of(values),
                wall_s=max(run.wall_s for run in runs),
                ignores_seed=self._caution(values),
            )

    def _settle_keys(self, run: Measured) -> None:
        goal = self._record.goal
        wanted: list[tuple[str, str, Collection[str]]] = [
            ("--goal", goal.key, run.findings),
            *(("--same", one.key, run.results) for one in self._record.same),
        ]
        for flag, key, known in wanted:
            if not (key in known if flag == "--goal" else any(matches_any(name, [key]) for name in known)):
                hint = f"{suggest(key, known)}It has: {', '.join(list(known)[:20]) or 'none'}. --metric reads others."
                raise UsageError("baseline", f"The original has no result {key!r} for {flag}.", hint)
        if any(matches_any(goal.key, [one.key]) for one in self._record.same):
            raise UsageError("usage", f"{goal.key} cannot both improve and stay the same.", "Take it out of --same.")
        if len(self._original) == 1:
            found = run.findings[goal.key]
            goal.better, goal.unit, goal.basis = goal.better or direction(found), found.unit, found.basis
            goal.is_speed = found.low is not None or sounds_timed(found)
        if goal.better is None:
            hint = f"Write --goal {goal.key}:max or --goal {goal.key}:min."
            raise UsageError("baseline", f"It is not known whether more {goal.key} is better.", hint)

    def _caution(self, values: list[float]) -> bool:
        """Say before the search what it cannot guard against. Return whether the goal ignores the seed."""
        record, first, goal = self._record, self._original[0], self._record.goal
        kept = [key for key in first.results if matches_any(key, [one.key for one in record.same])]
        ignores_seed, again = not goal.is_speed and len(set(values)) == 1, self._traced.value(record)
        if ignores_seed:
            record.warn("optimize.goal_ignores_seed", key=goal.key, count=BASELINE_RUNS)
        elif not goal.is_speed and not math.isclose(again or 0, values[0], rel_tol=1e-6):
            record.warn("optimize.seed_not_repeated", key=goal.key, a=values[0], b=again)
        elif kept and all(run.results.get(key) == first.results[key] for run in self._original for key in kept):
            record.warn("optimize.same_ignores_seed", keys=", ".join(kept[:5]), count=BASELINE_RUNS)
        if keys := evidence.own_reports(record, first, first.seen.notes, ("",)):
            record.warn("optimize.reports_itself", keys=", ".join(keys))
        if ("ended", "") not in first.seen.notes:
            record.warn("optimize.unguarded")
        return ignores_seed

    def _profile(self) -> Steps[None]:
        """Advice about the best version, for the next proposal. A profile that fails only leaves it without."""
        record, best = self._record, self._record.best
        if self._original[0].can_profile and record.profiled != best and len(record.trials) != record.budget.trials:
            with suppress(OutOfBudget):
                run = yield from _run(Want(f"profile/{best}", "a profile", best, kind="profile"))
                record.profiled, record.advice = best, [] if run.failure else run.advice[:5]

    # A trial

    def _value(self, run: Measured) -> float:
        if (value := run.value(self._record)) is None:
            raise Refused(message("optimize.no_goal", key=self._record.goal.key))
        return value

    def _of_change(self, want: Want) -> Steps[Measured]:
        run = yield from _run(want)
        if why := run.failure or evidence.shortcut(self._record, self._original, run):
            raise Refused(why)
        return run

    def _of_rival(self, want: Want) -> Steps[Measured]:
        run, key = (yield from _run(want)), self._record.goal.key
        if why := run.failure or (key not in run.findings and message("optimize.no_goal", key=key)):
            raise Refused(message("optimize.best_failed", why=why))
        return run

    def _values(self, before: Measured, after: Measured) -> Pair:
        if changed := evidence.changed_result(self._record.same, before, after):
            raise Refused(changed)
        return self._value(before), self._value(after)

    def _pair(self, keys: list[str], title: str, versions: tuple[int, int], stage: Stage) -> Steps[Pair]:
        """Two fresh processes, in random order, with a new seed that they share."""
        runs, seed = dict[int, Measured](), None
        for side in order_of_sides(f"{self._record.id} {keys[0]}", 0, 2):
            want = Want(keys[side], f"{title}, {'AB'[side]}", versions[side], stage, seed=seed)
            runs[side] = yield from (self._of_change if side else self._of_rival)(want)
            seed = runs[side].seed
        return self._values(runs[0], runs[1])

    def _try(self, trial: Idea) -> Steps[None]:
        record, rules, number = self._record, self._rules, trial.number
        attempt, noise = 1 + sum(one.pairs > 0 for one in record.trials[:-1]), noise_of(record.recent)
        # The screen is one run, against one that the best version has made already.
        before = yield from self._of_rival(Want(record.reference, "the best so far", trial.parent))
        after = yield from self._of_change(
            Want(f"{number}/screen", f"trial {number}, screen", number, seed=before.seed)
        )
        screen, pairs, is_inspected, is_checked = self._values(before, after), list[Pair](), False, False
        while True:
            gains = [rules.gain(*pair) for pair in (screen, *pairs)]
            verdict, outlook = rules.judge(pairs, attempt, noise), rules.outlook(gains, noise)
            trial.measured = verdict or rules.measure([screen, *pairs])
            is_better = trial.measured.verdict == "better"
            if not is_better and (verdict or outlook == "hopeless"):
                break
            if not is_inspected and (is_better or outlook == "promising"):
                yield from self._inspect(number)
                is_inspected = True
            if is_inspected and pairs and not is_checked:  # Only a pair has a seed that the proposer cannot know.
                yield from self._check(f"{number}/check", number, "search", f"{number}/0/1")
                is_checked = True
            if is_better:
                break
            trial.pairs = len(pairs) + 1
            keys, title = [f"{number}/{len(pairs)}/{side}" for side in (0, 1)], f"trial {number}, pair {trial.pairs}"
            pairs.append((yield from self._pair(keys, title, (trial.parent, number), "search")))
        ending = "kept" if is_better else "worse" if rules.is_loss(gains, noise) else "no_gain"
        if verdict and not verdict.change:
            ending = "unclear"
        trial.close(message(f"optimize.{ending}", **_figures(trial.measured), pairs=len(pairs)))
        if is_better:
            record.best, record.recent = number, []
        if pairs:
            record.reference = f"{number}/{len(pairs) - 1}/{int(is_better)}"
            record.recent = [*record.recent, *(pair[is_better] for pair in pairs)][-RECENT_VALUES:]

    def _inspect(self, number: int) -> Steps[None]:
        """Against the original, so that differences within the tolerance cannot add up from change to change."""
        first = self._original[0]
        want = Want(f"{number}/inspect", f"trial {number}, inspection", number, kind="inspect", seed=first.seed)
        run = yield from self._of_change(want)
        self._values(first, run)
        if why := evidence.shortcut_in_calls(self._traced.seen, run.seen):
            raise Refused(why)

    def _check(self, key: str, version: int, stage: Stage, outputs_of: str) -> Steps[None]:
        """It gets the seed of the run whose outputs it reads."""
        if self._record.check:
            title = f"trial {version}, the check"
            seed = (yield from _run(Want(outputs_of, title, version, stage))).seed
            run = yield from _run(Want(key, title, version, stage, "check", seed, outputs_of))
            if run.failure:
                raise Refused(message("optimize.check_failed", why=run.failure))

    # The last comparison

    def _last(self) -> Steps[None]:
        """The pairs that chose the best version flatter it, so its gain is measured again."""
        record, rules, pairs = self._record, self._rules, list[Pair]()
        record.last = record.gain = None
        if (best := record.best) == ORIGINAL:
            return
        try:
            while len(pairs) < rules.last_looks[-1] and not (record.last and record.last.change):
                keys, title = [last_key(best, len(pairs), side) for side in (0, 1)], f"last pair {len(pairs) + 1}"
                pairs.append((yield from self._pair(keys, title, (ORIGINAL, best), "last")))
                if len(pairs) == 1:
                    yield from self._check(f"last/{best}/check", best, "last", keys[1])
                if len(pairs) in rules.last_looks:
                    record.last = rules.judge_last(pairs)
        except Refused as refused:
            if refused.why.code == "optimize.best_failed":
                record.warn("optimize.last_original_failed", why=refused.why)
            else:
                record.warn("optimize.last_refused", why=refused.why)
        except OutOfBudget:
            record.warn("optimize.last_out_of_budget")
        else:
            if record.last and record.last.verdict == "better":
                record.gain = record.last
            elif record.last:
                record.warn("optimize.last_unconfirmed", **_figures(record.last))


def baseline_in_words(record: Optimization) -> str:
    found = record.baseline
    return f"{record.goal.key} {quantity(found.value, record.goal.unit)}, noise {found.noise_pct:.2g}%" if found else ""
