"""All that follows from one message to the model: its replies, their tool calls, and the retries."""

import json
from asyncio import sleep
from typing import Any

from agent.chat.api_errors import NEW_CHAT, Transient
from agent.chat.claude import Claude, Response
from agent.chat.conversation import Block, Conversation, text_block, tool_result
from agent.chat.shortcuts import Answer
from agent.chat.triggers import is_chinese
from agent.errors import LabError, UsageError
from agent.guard import Guard
from agent.masking import known_secrets, masked
from agent.progress import Progress
from agent.service import Service
from agent.tools import TOOLS, Caller

RETRY_WAITS_S = (1, 2, 4, 8)
LONGEST_WAIT_S = 60  # Rate limits are counted by the minute.
_RESUME = (
    "(The connection failed after that text, and no tool call that followed it was run. "
    "The user has read it, so continue from there without repeating it.)"
)
_GO_ON = "Run `gpu-experiment chat --continue 'go on'`"


class Unfinished(LabError):
    exit_status = 1


class Turn:
    def __init__(
        self, service: Service, guard: Guard, progress: Progress, conversation: Conversation, message: str
    ) -> None:
        self._service, self._guard, self._progress, self._conversation = service, guard, progress, conversation
        self._chinese = is_chinese(message)
        self._texts: list[str] = []
        self._run_ids: list[str] = []

    def mask(self, text: str) -> str:
        return str(masked(text, known_secrets(self._service.workspace)))

    async def answer(self) -> Answer:
        runs = [await self._service.status(run_id) for run_id in self._run_ids]
        return Answer(self.mask("\n\n".join(self._texts)), runs)

    async def converse(self, claude: Claude, max_turns: int) -> None:
        for _ in range(max_turns):
            response = await self._respond(claude)
            if response.stop_reason == "refusal":
                message = f"The model declined to answer. {response.explanation}".strip()
                raise Unfinished("refusal", message, "Rephrase it in a new chat, or use the commands.")
            self._keep(response.blocks)
            if response.stop_reason == "model_context_window_exceeded":
                raise Unfinished("too_long", "The conversation has filled the model's context window.", NEW_CHAT)
            calls = [block for block in response.blocks if block["type"] == "tool_use"]
            # In order, even when sent together: a note cannot be written before its run has ended.
            for call in calls:
                reply, failed = await self._call(call, response)
                self._conversation.add("user", [tool_result(call["id"], json.dumps(reply, ensure_ascii=False), failed)])
            if calls or response.stop_reason == "pause_turn":
                continue
            if response.stop_reason == "max_tokens":
                raise Unfinished("max_tokens", "The reply reached the model's length limit.", f"{_GO_ON}.")
            if not self._texts:
                raise Unfinished("no_reply", "The model ended its turn without any text.", f"{_GO_ON}.")
            return
        hint = f"{_GO_ON}, or raise max_turns in gpu-experiment.toml."
        raise Unfinished("max_turns", f"The model was stopped after {max_turns} turns.", hint)

    async def _respond(self, claude: Claude) -> Response:
        """Calls run only once their reply is whole, so a retry repeats none."""
        waits_s = list(RETRY_WAITS_S)
        while True:
            try:
                return await self._attempt(claude)
            except Transient as error:
                if not waits_s or error.wait_s > LONGEST_WAIT_S:
                    raise
                wait_s = max(waits_s.pop(0), error.wait_s)
                self._progress.notice(f"{error.message}\nTrying again in {wait_s:g} s.")
                await sleep(wait_s)

    async def _attempt(self, claude: Claude) -> Response:
        shown: list[str] = []

        def show(piece: str) -> None:
            shown.append(piece)
            self._progress.text(piece)

        try:
            return await claude.respond(self._conversation.system, self._conversation.messages, show)
        except Transient:
            # Printed text cannot be taken back, and the same request would bring it again in other words.
            if "".join(shown).strip():
                self._keep([text_block("".join(shown))])
                self._conversation.add("user", [text_block(_RESUME)])
            raise
        finally:
            if "".join(shown).strip():
                self._progress.text("\n")

    def _keep(self, blocks: list[Block]) -> None:
        if (text := "".join(block["text"] for block in blocks if block["type"] == "text")).strip():
            self._texts.append(text)
        self._conversation.add("assistant", blocks)

    async def _call(self, call: Block, response: Response) -> tuple[dict[str, Any], bool]:
        name, arguments = call["name"], call["input"]
        if name in ("run_experiment", "compare_runs") and self._chinese:
            arguments = {"lang": "zh", **arguments}
        self._progress.notice(f"→ {name} {self.mask(json.dumps(arguments, ensure_ascii=False))[:150]}")
        if response.stop_reason not in ("tool_use", "end_turn") or call["id"] in response.malformed:
            error = UsageError("cut_off", "The arguments were not a whole JSON object.", "Send it again.")
            reply, failed = error.as_json(), True
        else:
            reply, failed = await TOOLS.answer(Caller(self._service, self._guard, self._progress), name, arguments)
        if "run_id" in reply and reply["run_id"] not in self._run_ids:
            self._run_ids.append(reply["run_id"])
        if failed:
            self._progress.notice(f"  {reply['error']['message']}")
        return reply, failed
