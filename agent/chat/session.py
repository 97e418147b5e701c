"""Takes each message to a trigger or to the model."""

import os
from dataclasses import replace
from typing import Any

from agent.chat.conversation import Conversation, text_block
from agent.chat.shortcuts import EXAMPLES, Answer, Shortcut
from agent.config import load_settings
from agent.errors import LabError, UsageError
from agent.guard import Guard
from agent.hosts.transport import Ask
from agent.progress import Progress
from agent.service import Service


def _credentials() -> dict[str, Any]:
    names = {"api_key": "ANTHROPIC_API_KEY", "auth_token": "ANTHROPIC_AUTH_TOKEN"}
    return next(({key: os.environ[name]} for key, name in names.items() if os.environ.get(name)), {})


class Chat:
    def __init__(self, service: Service, progress: Progress, ask: Ask | None, resume: bool, model: str | None) -> None:
        self._service, self._progress, self._model = service, progress, model
        self._guard = Guard(service.workspace, ask)
        self._conversation = Conversation(service.workspace, resume)

    async def send(self, message: str) -> Answer:
        """An error carries the reply so far, and the runs, as its context."""
        if not message.strip():
            raise UsageError("usage", "The message is empty.", f"Try one of {EXAMPLES}.")
        self._conversation.say(message)
        shortcut = Shortcut(self._service, message, await self._service.hosts())
        answer = await shortcut.answer(self._progress, has_model=bool(_credentials()))
        if answer:
            record = "".join(f"\n(run_id {run.id})" for run in answer.runs)
            self._conversation.add("assistant", [text_block(answer.reply + record)])
            self._progress.text(answer.reply + "\n")
            return answer
        if not _credentials():
            hint = f"Set ANTHROPIC_API_KEY. These work without it: {EXAMPLES}."
            raise UsageError("api_key", "That message needs the model, and there is no API key.", hint)
        return await self._ask_model(message, may_run=not (shortcut.trigger and shortcut.trigger.forbids))

    async def _ask_model(self, message: str, may_run: bool) -> Answer:
        from agent.chat.claude import Claude
        from agent.chat.turn import Turn
        from agent.tools import briefing

        settings = load_settings(self._service.workspace)
        # Once for each message: a prompt that changed with every run could never be cached.
        self._conversation.brief([briefing.RULES, briefing.situation(self._guard)])
        turn = Turn(self._service, replace(self._guard, may_run=may_run), self._progress, self._conversation, message)
        claude = Claude(_credentials(), self._model or settings.model, turn.mask)
        try:
            await turn.converse(claude, settings.max_turns)
        except LabError as error:
            error.message = turn.mask(error.message)
            error.context = (await turn.answer()).as_json()
            raise
        finally:
            await claude.close()
            if claude.usage:
                self._progress.notice(_tokens(claude.usage))
        answer = await turn.answer()
        answer.usage = dict(claude.usage)
        return answer


def _tokens(usage: dict[str, int]) -> str:
    names = {"input_tokens": "in", "cache_read_input_tokens": "read from cache"}
    names |= {"cache_creation_input_tokens": "written to cache", "output_tokens": "out"}
    return "Tokens: " + ", ".join(f"{usage.get(key, 0):,} {name}" for key, name in names.items())
