"""Measures a run's time, less the time for which Slurm had suspended its job."""

from __future__ import annotations

import math
import signal
import threading
import time

TICK_S = 0.05
LEAST_PAUSE_S = 0.5


class Clock:
    """A suspension stops the supervisor too, so it shows only afterwards: as a gap in the ticks, ended by SIGCONT.

    Only the main thread may read it.
    """

    def __init__(self, in_job: bool) -> None:
        self._lock = threading.Lock()
        self._gaps: list[tuple[float, float]] = []  # Not judged yet. A busy node makes gaps too.
        self._pauses: list[tuple[float, float]] = []
        self._continued_at = -math.inf
        self.started = self._ticked_at = time.monotonic()
        self._least_gap_s = LEAST_PAUSE_S if in_job else math.inf
        if in_job:
            # SIGTSTP comes some seconds before the stop. The script runs on until then, and so must this clock.
            signal.signal(signal.SIGTSTP, lambda *_: None)
            signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_continued_at", time.monotonic()))
            threading.Thread(target=self._keep_ticking, daemon=True).start()

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(TICK_S)
            self._tick()

    def _tick(self) -> float:
        with self._lock:
            before, self._ticked_at = self._ticked_at, time.monotonic()
            if self._ticked_at - before >= self._least_gap_s:
                self._gaps.append((before, self._ticked_at))
            return self._ticked_at

    def since(self, moment: float) -> float:
        """The running time since a reading of `time.monotonic`."""
        now = self._tick()
        while self._gaps:
            time.sleep(TICK_S)  # For the signal's handler.
            if self._continued_at >= (gap := self._gaps.pop(0))[0]:
                self._pauses.append(gap)
        return now - moment - sum(max(min(end, now) - max(start, moment), 0) for start, end in self._pauses)

    @property
    def elapsed_s(self) -> float:
        return self.since(self.started)

    @property
    def suspended_s(self) -> float:
        """As of the last reading."""
        return sum(end - start for start, end in self._pauses)
