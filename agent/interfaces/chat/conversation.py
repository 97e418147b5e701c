"""A conversation, saved after every step in `notebook/chats/`, and always in a shape that the API accepts."""

import json
import os
from datetime import UTC, datetime
from typing import Any

from agent.core.files import write_atomically
from agent.core.run import FORMAT, Stored
from agent.core.secrets import known_secrets, masked
from agent.core.store import read_stored
from agent.core.workspace import Workspace

Block = dict[str, Any]
_CUT_SHORT = "This call was interrupted. A run that it started goes on: see list_runs before starting another."
_UNANSWERED = "(This request was cut short. I take it up again only if asked; list_runs shows what had started.)"


class Transcript(Stored):
    format: int = FORMAT
    messages: list[dict[str, Any]] = []


class Conversation:
    def __init__(self, workspace: Workspace, resume: bool) -> None:
        self._workspace, folder = workspace, workspace.notebook / "chats"
        self._path = folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(4).hex()}.json"
        self._transcript = Transcript()
        if resume and (earlier := list(folder.glob("*.json"))):
            self._path = max(earlier, key=lambda path: path.stat().st_mtime_ns)
            self._transcript = read_stored(self._path, Transcript)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._transcript.messages

    def add(self, role: str, blocks: list[Block]) -> None:
        secrets = known_secrets(self._workspace)
        blocks = [
            {k: masked(v, secrets) if k in ("text", "content", "input") else v for k, v in b.items()} for b in blocks
        ]
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})
        write_atomically(self._path, json.dumps(self._transcript.model_dump(), ensure_ascii=False))

    def say(self, text: str) -> None:
        """Add the person's words, after answering any tool call that an interruption left open."""
        blocks = [block for message in self.messages for block in message["content"]]
        answered = {block.get("tool_use_id") for block in blocks}
        calls = [block["id"] for block in blocks if block["type"] == "tool_use" and block["id"] not in answered]
        self.add("user", [tool_result(call, _CUT_SHORT, True) for call in calls])
        if self.messages and self.messages[-1]["role"] == "user":  # Or the old request would count as part of the new.
            self.add("assistant", [{"type": "text", "text": _UNANSWERED}])
        self.add("user", [{"type": "text", "text": text}])


def tool_result(call_id: str, content: str, is_error: bool) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
