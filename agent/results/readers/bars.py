"""Follows the progress bars of tqdm and Keras: how far the loop is, and the values that they show."""

import re
from typing import NamedTuple

from agent.results import keys
from agent.results.model import Clock, Series

_TQDM = re.compile(
    r"(?P<title>.{0,200}?) *(?:\d+%\|[^|]*\| *(?P<done>[\d.]{1,12})(?P<scaled>[kMG])?/(?P<total>[\d.]{1,12})[kMG]?|"
    r"(?<![\d.])(?P<count>\d{1,12})it) "
    r"\[[\d:]+(?:<(?P<left>[\d:]{1,12}|\?))?, *[\d.?]+ ?[^,\]]*(?:, (?P<postfix>.*?))?\](?![,\w]*\])(?P<rest>.*)"
)
_KERAS = re.compile(
    r" *(\d{1,12})/(\d{1,12}) (?:━+|\[[=>.]+\]|-) (?:- )?(?:ETA: )?[\d:]+s?\b(?:[^:]*?/step)?(?: - (.*))?"
)
_EPOCH = re.compile(r"(?i)epoch\W{0,3}(\d{1,9})(?: ?/ ?(\d{1,9}))?")
_NESTED = "\x1b[A"  # An inner bar moves the cursor back up.


class Bar(NamedTuple):
    postfix: str = ""
    phase: str = ""
    rest: str = ""


def is_whole(line: bytes) -> bool:
    """A bar has no line ending until it is drawn again, which a slow step delays."""
    return line.endswith(b"]") and b"%|" in line


class Bars:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.was_last = False  # Whether the last line was a bar.
        self.waiting: list[Series] = []  # Their last points are at the step that the bar shows next.
        self._outer: tuple[int, int] | None = None  # The position and total of the last bar with no title.
        self._began_again = False  # Whether that bar has gone back since a step was taken from it.
        self._counts_steps = False
        self._has_values = False
        self._keras_epoch: float | None = None

    def count_steps(self) -> bool:
        """Take steps from the bar from now on. The Trainer prints only the epoch, and then draws its bar again."""
        if self._outer:
            self._counts_steps = True
            if not self._began_again:  # A bar that was not drawn since the last epoch must not pass for a new one.
                self._clock.count_on()
            self._clock.move(self._outer[0], None, self._outer[1])
            self._clock.per_epoch = self._began_again = False
        return self._counts_steps

    def read(self, text: str, raw: str) -> Bar | None:
        bar = None
        if ("%|" in text or "it [" in text) and (match := _TQDM.match(text)):
            bar = self._tqdm(match, _NESTED in raw)
        elif ("/step" in text or "ETA: " in text or " - loss: " in text) and (match := _KERAS.fullmatch(text)):
            bar = self._keras(match, is_final="\b" not in raw and "ETA" not in text)
        elif "━━" in text and re.search(r" \d+:\d\d:\d\d", text):  # Rich draws only its last state into a log.
            bar = Bar()
        self.was_last = bar is not None
        return bar

    def _tqdm(self, match: re.Match[str], is_nested: bool) -> Bar:
        clock, title, done = self._clock, match["title"].strip(" :"), match["done"] or match["count"]
        if not done.isdigit() or match["scaled"]:  # It counts bytes.
            return Bar(rest=match["rest"])
        total = int(match["total"]) if (match["total"] or "").isdigit() else None
        phase = next((word for word in keys.words(title) if keys.is_held_out(word)), "")
        epoch = _EPOCH.search(title)
        # Scripts also show their values in the title.
        shown = match["postfix"] or (title[epoch.end() if epoch else 0 :] if re.search(r"\d\.\d|nan", title) else "")
        is_loop = not phase and bool(shown or epoch) and not self._counts_steps
        if is_loop:
            clock.move(int(done), int(epoch[1]) if epoch else None, total, again=True)
            clock.epochs = int(epoch[2]) if epoch and epoch[2] else clock.epochs
        self._has_values |= is_loop
        if not title and not is_nested and total and (not self._counts_steps or total == clock.steps):
            self._began_again |= self._outer is not None and int(done) < self._outer[0]
            self._outer = int(done), total
            if self._counts_steps and int(done) >= (clock.step or 0):
                clock.move(int(done), None, total)
                for series in self.waiting:
                    series.steps[-1] = max(series.steps[-1], int(done))
                self.waiting = []
            is_loop |= not self._has_values
        if is_loop or (keys.phase_of(title) == "train" and not is_nested):
            left = [int(part) for part in (match["left"] or "").split(":") if part.isdigit()]
            is_all = not epoch and not is_nested and (self._counts_steps or clock.epoch is None) and not clock.per_epoch
            clock.bar_left_s = sum(it * 60**at for at, it in enumerate(reversed(left))) if left and is_all else None
        return Bar(shown, phase, match["rest"])

    def _keras(self, match: re.Match[str], is_final: bool) -> Bar:
        """Only an epoch's last line counts. A further one in the same epoch is from `evaluate`."""
        if match[1] != match[2] or not is_final or not match[3]:
            return Bar()
        is_evaluation = self._keras_epoch == self._clock.epoch
        self._keras_epoch, self._clock.epoch_is_over = self._clock.epoch, True
        return Bar(match[3], "eval" if is_evaluation else "")
