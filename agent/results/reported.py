"""What a run's script reported, with secrets taken out: at its end, or so far."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from agent.core.placeholders import at_hand
from agent.core.replies import well_formed
from agent.core.run import Finding, Latest, Run, Skip, Stored
from agent.core.secrets import known_secrets, masked
from agent.core.workspace import Workspace
from agent.results import keys
from agent.results.curves import earlier_series, resumed, save_series
from agent.results.findings import findings_of, last_figures, matches_any
from agent.results.model import Clock, Results, Series, Setting
from agent.results.numbers import is_finite
from agent.results.reading import Reading
from agent.results.settings import given_settings
from agent.results.stored import StoredResults
from agent.worker.secrets import is_password

MAX_SETTINGS, MAX_TABLES, MAX_LATEST = 2000, 100, 8
_TOTALS = {
    "step": r"(max|total|num|n|train)?_?(steps|iters|iterations)",
    "epoch": r"(max|total|num|n|num_train)?_?epochs",
}


@dataclass
class Reported:
    run: Run
    folder: Path
    results: Results

    @classmethod
    def read(cls, run: Run, folder: Path, reading: Reading | None = None) -> "Reported":
        """Read an ended run; or, with the `reading` that follows it, what a running one has written so far."""
        results = reading.read(final=False) if reading else Reading.of(run, folder).read()
        given = given_settings(run, folder)
        results.settings = given | results.settings | given
        past = earlier_series(run, folder)
        appended = {name for name, why in results.skipped if why.code == "readers.earlier_rows"} | {"log.txt"}
        results.series = {key: resumed(it, past.get(key), it.source in appended) for key, it in results.series.items()}
        return cls(run, folder, results)

    @cached_property
    def _secrets(self) -> list[str]:
        """The host masks the log, but not the files that names and settings are read from."""
        workspace = Workspace(self.folder.parent.parent.parent)
        own = [value.strip() for value in at_hand([*self.run.secret_env, *self.run.withheld]).values()]
        return own + (known_secrets(workspace) if self.folder.parent == workspace.runs else [])

    def _clean(self, value: Any) -> Any:
        return masked(well_formed(value), self._secrets) if value else value

    def findings(self, taken: Collection[str]) -> tuple[list[Finding], list[Skip]]:
        findings, skipped = findings_of(self.results, taken, self.run.keep)
        for one in findings:
            one.key, one.label, one.source, one.axis = self._clean([one.key, one.label, one.source, one.axis])
        for skip in skipped:
            skip.name, skip.reason, skip.reason_zh = self._clean([skip.name, skip.reason, skip.reason_zh])
        return findings, skipped

    @property
    def series(self) -> dict[str, Series]:
        """Those of findings come first, in their order. Counters are left out."""
        found = self.results.series
        order = [key for key, _ in last_figures(self.results) if key in found]
        order.sort(key=lambda key: not (matches_any(key, self.run.keep) or key + keys.BEST in self.run.keep))
        order += [key for key in found if keys.is_setting(key) and not is_password(key) and key not in order]
        return {
            self._clean(key): replace(
                found[key], source=self._clean(found[key].source), axis=self._clean(found[key].axis)
            )
            for key in order
        }

    @property
    def settings(self) -> dict[str, Setting]:
        list(last_figures(self.results))  # It moves the settings that were written among the results.
        return dict(self._clean(dict(list(self.results.settings.items())[:MAX_SETTINGS])))

    @property
    def stored(self) -> StoredResults:
        parts: dict[str, Sequence[Stored]] = {"tables": self.results.tables[:MAX_TABLES], "unread": self.results.unread}
        cleaned = {name: self._clean([one.model_dump() for one in each]) for name, each in parts.items()}
        return StoredResults.model_validate({"settings": self.settings, **cleaned})

    def save(self) -> None:
        save_series(self.folder, self.series)
        self.stored.save(self.folder)

    def latest(self) -> Latest | None:
        """Return how far a running script has come, or None if it has shown nothing yet."""
        figures = [(key, it) for key, it in last_figures(self.results)][:MAX_LATEST]
        values = {self._clean(key): it.value if is_finite(it.value) else None for key, it in figures}
        clock = self._clock()
        if not values and not clock.axis and clock.bar_left_s is None:
            return None
        steps = self._total("step") if clock.steps is None else None
        if clock.steps and (clock.per_epoch is False or (clock.epoch is None and not clock.per_epoch)):
            steps = clock.steps
        epochs = clock.epochs or (None if steps else self._total("epoch"))  # A limit of steps overrules one of epochs.
        left_s = clock.bar_left_s if clock.bar_left_s is not None else self._seconds_left(clock, steps, epochs)
        where = {"step": clock.step, "steps": steps, "epoch": clock.epoch, "epochs": epochs}
        return Latest.model_validate(where | {"seconds_left": left_s, "values": values})

    def _clock(self) -> Clock:
        """Event files have no clock of their own, and one source may be ahead of another."""
        clock, found = replace(self.results.clock or Clock()), self.results.series
        stepped = [series for series in found.values() if series and series.axis == "step"]
        if stepped and not clock.per_epoch:
            furthest = max(stepped, key=lambda series: series.steps[-1])
            clock.step = max(int(furthest.steps[-1]), clock.step or 0)
            clock.first_step = furthest.steps[0] if clock.first_step is None else clock.first_step
        if clock.epoch is None and (epochs := found.get("epoch")) and is_finite(epochs.values[-1]):
            clock.epoch, clock.first_epoch = epochs.figure().value, epochs.values[0]
        return clock

    def _total(self, axis: str) -> int | float | None:
        for name, value in self.results.settings.items():
            if re.fullmatch(_TOTALS[axis], name.rpartition(".")[2]) and isinstance(value, int | float) and value > 0:
                return value
        return None

    def _seconds_left(self, clock: Clock, steps: float | None, epochs: float | None) -> float | None:
        """Extend the pace so far, start-up included. With no total there is no estimate."""
        if steps and clock.step is not None:
            done, first, total = clock.step, clock.first_step or 0, steps
        elif epochs and clock.epoch is not None:
            within = 1 if clock.epoch_is_over else clock.own_step / clock.steps if clock.steps else 0
            base = 0 if clock.first_epoch == 0 else 1
            done = clock.epoch if clock.epoch % 1 else clock.epoch - base + (within if clock.epochs else 1)
            first, total = (clock.first_epoch or 0) - base, epochs
        else:
            return None
        first = first if self.run.resumed_from else 0
        if self.run.started_at is None or not first < done <= total:
            return None
        elapsed_s = max((datetime.now(UTC) - self.run.started_at).total_seconds(), 0)
        return round(elapsed_s * (total - done) / (done - first), 1)
