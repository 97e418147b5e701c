"""The progress events of a call."""

from typing import Literal

from agent.core.run import Run

Step = Literal["check", "push", "run", "fetch", "note", "memory"]


class Progress:
    """Receives progress events. Every method does nothing unless a subclass overrides it."""

    run: Run | None = None
    _said: frozenset[str] = frozenset()

    def step(self, step: Step, detail: str) -> None:
        """One of a run's six steps is done."""

    def heading(self, text: str) -> None:
        """A study moves on to its next run."""

    def following(self, run: Run) -> None:
        """The run has been stored, or its host has reported on it."""
        self.run = run

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        """More of a data set has been sent."""

    def log(self, data: bytes) -> None:
        """More of the run's log has arrived."""

    def text(self, piece: str) -> None:
        """More of a chat's reply has arrived."""

    def notice(self, text: str) -> None:
        """Something happened that the user should know."""

    def notice_once(self, text: str) -> None:
        """Give a notice that every run of a study would otherwise repeat."""
        if text not in self._said:
            self._said |= {text}
            self.notice(text)
