"""The model's turn after one message: its replies, and their tool calls."""

import json
from asyncio import to_thread
from contextlib import chdir

from agent.core.errors import LabError, UsageError
from agent.core.events import Progress
from agent.core.secrets import known_secrets, masked
from agent.core.settings import load_settings
from agent.interfaces.chat.conversation import Conversation
from agent.interfaces.chat.triggers import EXAMPLES, Answer
from agent.interfaces.tools import TOOLS, Caller, Effect, briefing
from agent.service import Service
from agent.workflows.model.client import NEW_CHAT, ModelClient, Unfinished
from agent.workflows.model.dialogue import Block, tool_result

_CONTINUE = "Run `gpu-experiment chat --continue 'go on'`"
_TOKENS = (
    "Tokens: {0[input_tokens]:,} in, {0[cache_read_input_tokens]:,} read from cache, "
    "{0[cache_creation_input_tokens]:,} written to cache, {0[output_tokens]:,} out"
)


class Turn:
    def __init__(
        self, service: Service, progress: Progress, conversation: Conversation, lang: str, model: str | None
    ) -> None:
        """`service` is limited to what a model may do."""
        self._service, self._progress, self._conversation, self._lang = service, progress, conversation, lang
        self._settings = load_settings(service.workspace)
        self._model = model or self._settings.model
        tools = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in TOOLS.values()]
        self._client = ModelClient(conversation, self._model, tools, progress)
        self._run_ids: list[str] = []

    async def take(self) -> Answer:
        # Once for each message: a prompt that changed with every run could never be cached.
        self._conversation.brief([briefing.RULES, await to_thread(briefing.situation, self._service.policy)])
        try:
            await self._converse(self._settings.max_turns)
        except LabError as error:
            error.message, error.context = self._mask(error.message), (await self._answer()).as_json()
            error.advice += f" These need none: {EXAMPLES}." if error.kind == "api_key" else ""
            raise
        finally:
            if self._client.usage:
                self._progress.notice(_TOKENS.format(self._client.usage))
        return await self._answer()

    def _mask(self, text: str) -> str:
        return str(masked(text, known_secrets(self._service.workspace)))

    async def _answer(self) -> Answer:
        runs = [await self._service.status(run_id) for run_id in dict.fromkeys(self._run_ids)]
        return Answer(self._mask("\n\n".join(self._client.texts)), runs, dict(self._client.usage))

    async def _converse(self, max_turns: int) -> None:
        for _ in range(max_turns):
            calls, stop_reason = await self._client.reply()
            if stop_reason == "model_context_window_exceeded":
                raise Unfinished("too_long", "The conversation has filled the model's context window.", NEW_CHAT)
            for call in calls:  # In order: a note cannot be written before its run has ended.
                await self._call(call, stop_reason)
            if calls or stop_reason == "pause_turn":
                continue
            if stop_reason == "max_tokens":
                raise Unfinished("max_tokens", "The reply reached the model's length limit.", f"{_CONTINUE}.")
            if not self._client.texts:
                raise Unfinished("no_reply", "The model ended its turn without any text.", f"{_CONTINUE}.")
            return
        hint = f"{_CONTINUE}, or raise max_turns in gpu-experiment.toml."
        raise Unfinished("max_turns", f"The model was stopped after {max_turns} turns.", hint)

    async def _call(self, call: Block, stop_reason: str) -> None:
        name, arguments = call["name"], call["input"]
        if name in TOOLS and TOOLS[name].effect is Effect.RUNS and self._lang == "zh":
            arguments = {"lang": "zh", **arguments}
        self._progress.notice(f"→ {name} {self._mask(json.dumps(arguments, ensure_ascii=False))[:150]}")
        if stop_reason not in ("tool_use", "end_turn") or call["id"] in self._client.malformed:
            error = UsageError("cut_off", "The arguments were not a whole JSON object.", "Send it again.")
            reply, failed = error.as_json(), True
        else:
            with chdir(self._service.workspace.root):  # The user may have typed in a folder below it.
                caller = Caller(self._service, self._progress, model=self._model)
                reply, failed = await TOOLS.answer(caller, name, arguments)
        if "run_id" in reply:
            self._run_ids.append(reply["run_id"])
        if failed:
            self._progress.notice(f"  {reply['error']['message']}")
        await self._conversation.add("user", [tool_result(call["id"], json.dumps(reply, ensure_ascii=False), failed)])
