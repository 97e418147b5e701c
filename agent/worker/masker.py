"""How a run's secrets reach its supervisor without a file, and are kept out of what the run prints."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterable

from agent.worker import secrets

_CARRIER = "GPU_EXPERIMENT_SECRETS"
# Among the forwarded variables: the JSON of the real `argv` and `env`, and of the `values` that were withheld there.
WITHHELD = "GPU_EXPERIMENT_WITHHELD"
_HELD_BYTES = 2**14  # More than any secret with its name.


def packed(variables: dict[str, str]) -> dict[str, str]:
    """Pack the variables into one, so that a job's set-up, whose output is not masked, sees none by name."""
    return {_CARRIER: base64.b64encode(json.dumps(variables).encode()).decode()} if variables else {}


def unpack() -> dict[str, str]:
    """Take the packed variables out of this process's environment."""
    text = os.environ.pop(_CARRIER, None)
    return json.loads(base64.b64decode(text)) if text else {}


class Masker:
    """Hides secrets in a stream that is cut anywhere, by holding back its unfinished line."""

    def __init__(self, values: Iterable[str]) -> None:
        self.known = secrets.as_printed(values)
        self._of_several_lines = [value for value in self.known if b"\n" in value or b"\r" in value]
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        return secrets.hide(data, secrets.find(data, self.known))

    def feed(self, chunk: bytes) -> bytes:
        """Return what can be shown now. An empty chunk ends the stream."""
        data = self.held + chunk
        line = data.rfind(b"\n") + 1
        cut = max(line, data.rfind(b"\r", line) + 1, len(data) - _HELD_BYTES)
        return self._release(data, min(cut, _unfinished(data, self._of_several_lines)) if chunk else len(data), chunk)

    def pause(self) -> bytes:
        """Release the unfinished line of a stream that has gone quiet, so that a progress bar or a prompt shows."""
        return self._release(self.held, _unfinished(self.held, self.known), b"")

    def _release(self, data: bytes, cut: int, more: bytes) -> bytes:
        spans = secrets.find(data, self.known)
        for start, end, _ in reversed(spans):
            # A secret is kept with its name, and one that reaches the end, as a private key can, may continue.
            if start - 200 < cut < end or (more and start < cut and end == len(data)):
                earlier = max(data.rfind(b"\n", 0, start) + 1, start - 200)
                cut = min(cut, earlier) if len(data) - start < 4 * _HELD_BYTES else max(cut, end)
        self.held = data[cut:]
        return secrets.hide(data[:cut], [span for span in spans if span.end <= cut])


def _unfinished(data: bytes, values: list[bytes]) -> int:
    """Return where the data ends in the first part of one of the values, or its length if it does not."""
    starts = (
        at
        for value in values
        for at in range(max(len(data) - len(value) + 1, 0), len(data))
        if value.startswith(data[at:])
    )
    return min(starts, default=len(data))
