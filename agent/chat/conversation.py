"""A conversation, saved after every step in `notebook/chats/`, and always in a shape that the API accepts.

The API signs each thinking block together with the system prompt, the tools and all that came before it, and refuses
the block once any of those has changed. Nor can a secret be masked in one. So thinking is held only in memory, and
dropped when something before it changes.
"""

import json
import os
from datetime import UTC, datetime
from typing import Any

from agent.files import write_atomically
from agent.masking import known_secrets, masked
from agent.runs import FORMAT, Stored
from agent.store import read_stored
from agent.workspace import Workspace

Block = dict[str, Any]
Message = dict[str, Any]
_THINKING = ("thinking", "redacted_thinking")
_MASKED = ("text", "thinking", "content", "input")
_CUT_SHORT = "This call was interrupted. A run that it started goes on: see list_runs before starting another."
_UNANSWERED = "(This request was cut short. I take it up again only if asked; list_runs shows what had started.)"


class Transcript(Stored):
    format: int = FORMAT
    messages: list[Message] = []


class Conversation:
    def __init__(self, workspace: Workspace, resume: bool) -> None:
        self._workspace, folder = workspace, workspace.notebook / "chats"
        self._path = folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(4).hex()}.json"
        self._transcript = Transcript()
        if resume and (earlier := list(folder.glob("*.json"))):
            self._path = max(earlier, key=lambda path: path.stat().st_mtime_ns)
            self._transcript = read_stored(self._path, Transcript)
        self.system: list[str] = []
        self.messages = _thoughtless(self._transcript.messages)  # Earlier releases stored thinking.
        self._masked_with: list[str] | None = None

    def brief(self, system: list[str]) -> None:
        """Set the system prompt."""
        self._revise(masked(system, self._secrets()), self.messages)

    def add(self, role: str, blocks: list[Block]) -> None:
        blocks = _sendable(blocks, self._secrets())
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})
        self._transcript.messages = _thoughtless(self.messages)
        write_atomically(self._path, json.dumps(self._transcript.model_dump(), ensure_ascii=False))

    def say(self, text: str) -> None:
        """Add the person's words, after answering any tool call that an interruption left open."""
        blocks = [block for message in self.messages for block in message["content"]]
        answered = {block.get("tool_use_id") for block in blocks}
        calls = [block["id"] for block in blocks if block["type"] == "tool_use" and block["id"] not in answered]
        self.add("user", [tool_result(call, _CUT_SHORT, True) for call in calls])
        if self.messages and self.messages[-1]["role"] == "user":  # Or the old request would count as part of the new.
            self.add("assistant", [text_block(_UNANSWERED)])
        self.add("user", [text_block(text.encode(errors="replace").decode())])  # An argument may not be UTF-8.

    def _secrets(self) -> list[str]:
        """Those known now. A new one, such as a password after a login, is masked in the earlier messages too."""
        secrets = known_secrets(self._workspace)
        if secrets != self._masked_with:
            self._masked_with = secrets
            messages = [message | {"content": _hidden(message["content"], secrets)} for message in self.messages]
            self._revise(masked(self.system, secrets), messages)
        return secrets

    def _revise(self, system: list[str], messages: list[Message]) -> None:
        if (system, messages) != (self.system, self.messages):
            self.system, self.messages = system, _thoughtless(messages)


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def tool_result(call_id: str, content: str, is_error: bool) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}


def without_thinking(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] not in _THINKING]


def _thoughtless(messages: list[Message]) -> list[Message]:
    return [m | {"content": without_thinking(m["content"]) or [text_block(_UNANSWERED)]} for m in messages]


def _hidden(blocks: list[Block], secrets: list[str]) -> list[Block]:
    return [{key: masked(value, secrets) if key in _MASKED else value for key, value in b.items()} for b in blocks]


def _sendable(blocks: list[Block], secrets: list[str]) -> list[Block]:
    """Masked, and without blank text. Thinking stays if no secret was near, all before it stays, and more follows."""
    hidden = _hidden(blocks, secrets)
    kept = [block for block in hidden if block["type"] != "text" or block["text"].strip()]
    signed = max((index + 1 for index, block in enumerate(blocks) if block["type"] in _THINKING), default=0)
    is_intact = hidden == blocks and kept[:signed] == blocks[:signed] and len(kept) > signed
    return kept if is_intact else without_thinking(kept)
