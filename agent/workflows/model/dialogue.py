"""The messages that a model is sent: masked, and always in a shape that the API accepts.

The API signs each thinking block together with the system prompt, the tools and all that came before it, and refuses
the block once any of those has changed. Nor can a secret be masked in one. So thinking is held only in memory, and
dropped when something before it changes.
"""

import os
from typing import Any

from agent.core.secrets import known_secrets, masked
from agent.core.workspace import Workspace

Block = dict[str, Any]
Message = dict[str, Any]
_THINKING = ("thinking", "redacted_thinking")
_MASKED = ("text", "thinking", "content", "input")
UNANSWERED = "(This request was cut short. I take it up again only if asked; list_runs shows what had started.)"


class Dialogue:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.system: list[str] = []
        self.messages: list[Message] = []
        self._masked_with: list[str] | None = None

    def brief(self, system: list[str]) -> None:
        """Set the system prompt."""
        self._revise(masked(system, self._secrets()), self.messages)

    async def add(self, role: str, blocks: list[Block]) -> None:
        blocks = _sendable(blocks, self._secrets())
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})

    def _secrets(self) -> list[str]:
        """Return the known secrets. A new one, such as a password after a login, is masked in earlier messages too."""
        secrets = known_secrets(self.workspace)
        if secrets != self._masked_with:
            self._masked_with = secrets
            messages = [message | {"content": _hidden(message["content"], secrets)} for message in self.messages]
            self._revise(masked(self.system, secrets), messages)
        return secrets

    def _revise(self, system: list[str], messages: list[Message]) -> None:
        if (system, messages) != (self.system, self.messages):
            self.system, self.messages = system, without_any_thinking(messages)


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def tool_result(call_id: str, content: str, is_error: bool) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}


def without_thinking(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] not in _THINKING]


def without_any_thinking(messages: list[Message]) -> list[Message]:
    return [m | {"content": without_thinking(m["content"]) or [text_block(UNANSWERED)]} for m in messages]


def _hidden(blocks: list[Block], secrets: list[str]) -> list[Block]:
    return [{key: masked(value, secrets) if key in _MASKED else value for key, value in b.items()} for b in blocks]


def _sendable(blocks: list[Block], secrets: list[str]) -> list[Block]:
    """Mask blocks and drop blank text. Thinking is kept only if that changes nothing before it, and it is not last."""
    hidden = _hidden(blocks, secrets)
    kept = [block for block in hidden if block["type"] != "text" or block["text"].strip()]
    signed = max((index + 1 for index, block in enumerate(blocks) if block["type"] in _THINKING), default=0)
    is_intact = hidden == blocks and kept[:signed] == blocks[:signed] and len(kept) > signed
    return kept if is_intact else without_thinking(kept)


def credentials() -> dict[str, Any]:
    for key, name in {"api_key": "ANTHROPIC_API_KEY", "auth_token": "ANTHROPIC_AUTH_TOKEN"}.items():
        if value := os.environ.get(name):
            return {key: value}
    return {}
