"""A conversation, saved after every step in `notebook/chats/`."""

import json
import os
import unicodedata
from datetime import UTC, datetime

from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.files import uninterrupted, write_atomically
from agent.core.run import FORMAT, Stored
from agent.core.store import read_stored
from agent.core.workspace import Workspace
from agent.hosts.transports.base import Ask
from agent.interfaces.chat import triggers
from agent.interfaces.chat.triggers import EXAMPLES, Answer
from agent.service import Service
from agent.workflows.model import dialogue
from agent.workflows.model.dialogue import (
    UNANSWERED,
    Block,
    Dialogue,
    Message,
    text_block,
    tool_result,
    without_any_thinking,
)

_CUT_SHORT = "This call was interrupted. A run that it started continues: see list_runs before starting another."


class Transcript(Stored):
    format: int = FORMAT
    messages: list[Message] = []


class Conversation(Dialogue):
    def __init__(self, workspace: Workspace, resume: bool) -> None:
        super().__init__(workspace)
        folder = workspace.notebook / "chats"
        self._path = folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(4).hex()}.json"
        self._transcript = Transcript()
        if resume and (earlier := list(folder.glob("*.json"))):
            self._path = max(earlier, key=lambda path: path.stat().st_mtime_ns)
            self._transcript = read_stored(self._path, Transcript)
        self.messages = without_any_thinking(self._transcript.messages)  # Earlier releases stored thinking.

    async def add(self, role: str, blocks: list[Block]) -> None:
        await super().add(role, blocks)
        self._transcript.messages = without_any_thinking(self.messages)
        await uninterrupted(write_atomically, self._path, json.dumps(self._transcript.model_dump(), ensure_ascii=False))

    async def say(self, text: str) -> None:
        """Add the person's words, after answering any tool call that an interruption left open."""
        blocks = [block for message in self.messages for block in message["content"]]
        answered = {block.get("tool_use_id") for block in blocks}
        calls = [block["id"] for block in blocks if block["type"] == "tool_use" and block["id"] not in answered]
        await self.add("user", [tool_result(call, _CUT_SHORT, True) for call in calls])
        if self.messages and self.messages[-1]["role"] == "user":  # Keep the old request apart from the new one.
            await self.add("assistant", [text_block(UNANSWERED)])
        await self.add("user", [text_block(text.encode(errors="replace").decode())])  # It may not be UTF-8.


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
        service, credentials = self._service, dialogue.credentials()
        names_a_benchmark = "benchmark" in unicodedata.normalize("NFKC", message).lower()
        cards = await triggers.hosts_by_card(service) if names_a_benchmark else {}
        trigger = triggers.parse(message, [host["name"] for host in await service.hosts()], cards)
        answer = await triggers.answer(service, trigger, cards, self._progress, bool(credentials)) if trigger else None
        if answer := answer or (None if credentials else triggers.how_to_optimize(message)):
            run_ids = "".join(f"\n(run_id {run.id})" for run in answer.runs)
            await self._conversation.add("assistant", [text_block(answer.reply + run_ids)])
            self._progress.text(answer.reply + "\n")
            return answer
        if not credentials:
            hint = f"Set ANTHROPIC_API_KEY, or use a phrase that needs no model: {EXAMPLES}."
            raise UsageError("api_key", "Only the model can answer that message, and there is no API key.", hint)
        from agent.interfaces.chat.turn import Turn  # The anthropic library is slow to load.

        limited = service.for_model(self._ask, may_run=not (trigger and trigger.forbids_runs))
        turn = Turn(limited, self._progress, self._conversation, triggers.language_of(message), self._model)
        return await turn.take()
