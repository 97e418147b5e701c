"""Passes each message to a trigger or to the model."""

import os
import unicodedata

from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.hosts.transports.base import Ask
from agent.interfaces.chat import triggers
from agent.interfaces.chat.conversation import Conversation, text_block
from agent.interfaces.chat.triggers import EXAMPLES, Answer
from agent.service import Service


def _credentials() -> dict[str, str]:
    for key, name in {"api_key": "ANTHROPIC_API_KEY", "auth_token": "ANTHROPIC_AUTH_TOKEN"}.items():
        if value := os.environ.get(name):
            return {key: value}
    return {}


class Chat:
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
