"""Takes each message to a trigger or to the model, and runs the model's tool calls."""

import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agent.core.errors import LabError, UsageError
from agent.core.events import Progress
from agent.core.secrets import known_secrets, masked
from agent.core.settings import load_settings
from agent.hosts.transports.base import Ask
from agent.interfaces.chat.conversation import Block, Conversation, tool_result
from agent.interfaces.chat.shortcuts import EXAMPLES, Answer, Shortcut
from agent.interfaces.chat.triggers import is_chinese
from agent.runs.policy import ModelPolicy
from agent.service import Service

if TYPE_CHECKING:
    from agent.interfaces.chat.claude import Claude, Response


class Unfinished(LabError):
    exit_status = 1


def _credentials() -> dict[str, Any]:
    names = {"api_key": "ANTHROPIC_API_KEY", "auth_token": "ANTHROPIC_AUTH_TOKEN"}
    return next(({key: os.environ[name]} for key, name in names.items() if os.environ.get(name)), {})


class Chat:
    def __init__(self, service: Service, progress: Progress, ask: Ask | None, resume: bool, model: str | None) -> None:
        self._service, self._progress, self._model = service, progress, model
        self._guard = ModelPolicy(service.workspace, ask)
        self._conversation = Conversation(service.workspace, resume)
        self._system: list[str] = []

    async def send(self, message: str) -> Answer:
        """An error carries the reply so far, and the runs, as its context."""
        if not message.strip():
            raise UsageError("usage", "The message is empty.", f"Try one of {EXAMPLES}.")
        self._conversation.say(message)
        shortcut = Shortcut(self._service, message, await self._service.hosts())
        answer = await shortcut.answer(self._progress, has_model=bool(_credentials()))
        if answer:
            record = "".join(f"\n(run_id {run.id})" for run in answer.runs)
            self._conversation.add("assistant", [{"type": "text", "text": answer.reply + record}])
            self._progress.text(answer.reply + "\n")
            return answer
        if not _credentials():
            hint = f"Set ANTHROPIC_API_KEY. These work without it: {EXAMPLES}."
            raise UsageError("api_key", "That message needs the model, and there is no API key.", hint)
        return await self._ask_model(message, may_run=not (shortcut.trigger and shortcut.trigger.forbids))

    async def _ask_model(self, message: str, may_run: bool) -> Answer:
        from agent.interfaces.chat.claude import Claude
        from agent.interfaces.tools import briefing

        settings = load_settings(self._service.workspace)
        # Read once: a prompt that changed with every run could never be cached.
        self._system = self._system or [briefing.RULES, briefing.situation(self._guard)]
        claude = Claude(_credentials(), self._model or settings.model)
        turn = _Turn(self._service, replace(self._guard, may_run=may_run), self._progress, self._conversation, message)
        try:
            await turn.converse(
                claude, masked(self._system, known_secrets(self._service.workspace)), settings.max_turns
            )
        except LabError as error:
            error.message = masked(error.message, known_secrets(self._service.workspace))
            error.context = (await turn.answer()).as_json()
            raise
        finally:
            await claude.close()
            if claude.usage:
                self._progress.notice(_tokens(claude.usage))
        answer = await turn.answer()
        answer.usage = dict(claude.usage)
        return answer


class _Turn:
    """All that follows from one message."""

    def __init__(
        self, service: Service, guard: ModelPolicy, progress: Progress, conversation: Conversation, message: str
    ) -> None:
        self._service, self._guard, self._progress, self._conversation = service, guard, progress, conversation
        self._chinese = is_chinese(message)
        self._texts: list[str] = []
        self._run_ids: list[str] = []

    async def answer(self) -> Answer:
        return Answer("\n\n".join(self._texts), [await self._service.status(run_id) for run_id in self._run_ids])

    async def converse(self, claude: "Claude", system: list[str], max_turns: int) -> None:
        for _ in range(max_turns):
            response = await claude.respond(system, self._conversation.messages, self._progress.text)
            if response.stop_reason == "refusal":
                raise Unfinished("refusal", "The model declined to answer.", "Rephrase it, or use the commands.")
            if text := "".join(block["text"] for block in response.blocks if block["type"] == "text"):
                self._texts.append(text)
                self._progress.text("\n")
            self._conversation.add("assistant", response.blocks)
            calls = [block for block in response.blocks if block["type"] == "tool_use"]
            # In order, even when sent together: a note cannot be written before its run has ended.
            for call in calls:
                reply, failed = await self._call(call, response)
                self._conversation.add("user", [tool_result(call["id"], json.dumps(reply, ensure_ascii=False), failed)])
            if not calls and response.stop_reason in ("max_tokens", "model_context_window_exceeded"):
                raise Unfinished(
                    "max_tokens", "The reply reached the model's length limit.", "Ask it to go on with --continue."
                )
            if not calls and response.stop_reason != "pause_turn":
                return
        hint = "Say `gpu-experiment chat --continue 'go on'`, or raise max_turns in gpu-experiment.toml."
        raise Unfinished("max_turns", f"The model was stopped after {max_turns} turns.", hint)

    async def _call(self, call: Block, response: "Response") -> tuple[dict[str, Any], bool]:
        from agent.interfaces.tools import TOOLS, Caller

        name, arguments = call["name"], call["input"]
        if name in ("run_experiment", "compare_runs") and self._chinese:
            arguments = {"lang": "zh", **arguments}
        self._progress.notice(f"→ {name} {json.dumps(arguments, ensure_ascii=False)[:150]}")
        if response.stop_reason not in ("tool_use", "end_turn") or call["id"] in response.malformed:
            reply, failed = _declined("cut_off", "The arguments were not a whole JSON object.", "Send it again."), True
        else:
            reply, failed = await TOOLS.answer(Caller(self._service, self._guard, self._progress), name, arguments)
        if "run_id" in reply and reply["run_id"] not in self._run_ids:
            self._run_ids.append(reply["run_id"])
        if failed:
            self._progress.notice(f"  {reply['error']['message']}")
        return reply, failed


def _declined(kind: str, message: str, hint: str) -> dict[str, Any]:
    return UsageError(kind, message, hint).as_json()


def _tokens(usage: dict[str, int]) -> str:
    names = {"input_tokens": "in", "cache_read_input_tokens": "read from cache"}
    names |= {"cache_creation_input_tokens": "written to cache", "output_tokens": "out"}
    return "Tokens: " + ", ".join(f"{usage.get(key, 0):,} {name}" for key, name in names.items())
