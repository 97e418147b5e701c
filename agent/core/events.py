"""What a caller can be told while the six steps happen."""

from typing import Literal

from agent.core.run import Run

Step = Literal["check", "push", "run", "fetch", "note", "memory"]


class Progress:
    """Hears nothing. A face overrides what it shows."""

    run: Run | None = None
    _said: frozenset[str] = frozenset()

    def step(self, step: Step, detail: str) -> None:
        pass

    def heading(self, text: str) -> None:
        """The next experiment of a batch."""

    def following(self, run: Run) -> None:
        """The run, when it has been stored and whenever its host reports on it."""
        self.run = run

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        """How far a data set has been sent."""

    def log(self, data: bytes) -> None:
        pass

    def text(self, piece: str) -> None:
        """A piece of a chat's reply."""

    def notice(self, text: str) -> None:
        pass

    def notice_once(self, text: str) -> None:
        """For what each point of a sweep would say again."""
        if text not in self._said:
            self._said |= {text}
            self.notice(text)
