"""A conversation, saved after every step in `notebook/chats/`, and always in a shape that the API accepts.

The API signs each thinking block together with the system prompt, the tools and all that came before it, and refuses
the block once any of those has changed. Nor can a secret be masked in one. So thinking is held only in memory, and
dropped when something before it changes.
"""

import json
import os
import unicodedata
from datetime import UTC, datetime
from typing import Any

from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.files import uninterrupted, write_atomically
from agent.core.run import FORMAT, Stored
from agent.core.secrets import known_secrets, masked
from agent.core.store import read_stored
from agent.core.workspace import Workspace
from agent.hosts.transports.base import Ask
from agent.interfaces.chat import triggers
from agent.interfaces.chat.triggers import EXAMPLES, Answer
from agent.service import Service

Block = dict[str, Any]
Message = dict[str, Any]
_THINKING = ("thinking", "redacted_thinking")
_MASKED = ("text", "thinking", "content", "input")
_CUT_SHORT = "This call was interrupted. A run that it started continues: see list_runs before starting another."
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
        self.messages = _without_any_thinking(self._transcript.messages)  # Earlier releases stored thinking.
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
        self._transcript.messages = _without_any_thinking(self.messages)
        await uninterrupted(write_atomically, self._path, json.dumps(self._transcript.model_dump(), ensure_ascii=False))

    async def say(self, text: str) -> None:
        """Add the person's words, after answering any tool call that an interruption left open."""
        blocks = [block for message in self.messages for block in message["content"]]
        answered = {block.get("tool_use_id") for block in blocks}
        calls = [block["id"] for block in blocks if block["type"] == "tool_use" and block["id"] not in answered]
        await self.add("user", [tool_result(call, _CUT_SHORT, True) for call in calls])
        if self.messages and self.messages[-1]["role"] == "user":  # Keep the old request apart from the new one.
            await self.add("assistant", [text_block(_UNANSWERED)])
        await self.add("user", [text_block(text.encode(errors="replace").decode())])  # It may not be UTF-8.

    def _secrets(self) -> list[str]:
        """Return the known secrets. A new one, such as a password after a login, is masked in earlier messages too."""
        secrets = known_secrets(self._workspace)
        if secrets != self._masked_with:
            self._masked_with = secrets
            messages = [message | {"content": _hidden(message["content"], secrets)} for message in self.messages]
            self._revise(masked(self.system, secrets), messages)
        return secrets

    def _revise(self, system: list[str], messages: list[Message]) -> None:
        if (system, messages) != (self.system, self.messages):
            self.system, self.messages = system, _without_any_thinking(messages)


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def tool_result(call_id: str, content: str, is_error: bool) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}


def without_thinking(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] not in _THINKING]


def _without_any_thinking(messages: list[Message]) -> list[Message]:
    return [m | {"content": without_thinking(m["content"]) or [text_block(_UNANSWERED)]} for m in messages]


def _hidden(blocks: list[Block], secrets: list[str]) -> list[Block]:
    return [{key: masked(value, secrets) if key in _MASKED else value for key, value in b.items()} for b in blocks]


def _sendable(blocks: list[Block], secrets: list[str]) -> list[Block]:
    """Mask blocks and drop blank text. Thinking is kept only if that changes nothing before it, and it is not last."""
    hidden = _hidden(blocks, secrets)
    kept = [block for block in hidden if block["type"] != "text" or block["text"].strip()]
    signed = max((index + 1 for index, block in enumerate(blocks) if block["type"] in _THINKING), default=0)
    is_intact = hidden == blocks and kept[:signed] == blocks[:signed] and len(kept) > signed
    return kept if is_intact else without_thinking(kept)


def _credentials() -> dict[str, str]:
    for key, name in {"api_key": "ANTHROPIC_API_KEY", "auth_token": "ANTHROPIC_AUTH_TOKEN"}.items():
        if value := os.environ.get(name):
            return {key: value}
    return {}


class Chat:
    """Passes each message to a trigger or to the model."""

    def __init__(self, service: Service, progress: Progress, ask: Ask | None, resume: bool, model: str | None) -> None:
        self._service, self._progress, self._ask, self._model = service, progress, ask, model
        self._conversation = Conversation(service.workspace, resume)

    async def send(self, message: str) -> Answer:
        """Answer one message. An error has the reply so far, and the runs, as its context."""
        if not message.strip():
            raise UsageError("usage", "The message is empty.", f"Try one of {EXAMPLES}.")
        await self._conversation.say(message)
        service, credentials = self._service, _credentials()
        names_a_benchmark = "benchmark" in unicodedata.normalize("NFKC", message).lower()
        cards = await triggers.hosts_by_card(service) if names_a_benchmark else {}
        trigger = triggers.parse(message, [host["name"] for host in await service.hosts()], cards)
        if trigger and (answer := await triggers.answer(service, trigger, cards, self._progress, bool(credentials))):
            run_ids = "".join(f"\n(run_id {run.id})" for run in answer.runs)
            await self._conversation.add("assistant", [text_block(answer.reply + run_ids)])
            self._progress.text(answer.reply + "\n")
            return answer
        if not credentials:
            hint = f"Set ANTHROPIC_API_KEY, or use a phrase that needs no model: {EXAMPLES}."
            raise UsageError("api_key", "Only the model can answer that message, and there is no API key.", hint)
        from agent.interfaces.chat.turn import Turn  # The anthropic library is slow to load.

        limited = service.for_model(self._ask, may_run=not (trigger and trigger.forbids_runs))
        turn = Turn(limited, self._progress, self._conversation, triggers.language_of(message))
        return await turn.take(credentials, self._model)
