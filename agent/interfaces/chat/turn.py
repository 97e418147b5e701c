"""The model's turn after one message: its replies, their tool calls, and the retries."""

import json
from asyncio import sleep, to_thread
from typing import Any

from agent.core.errors import LabError, UsageError
from agent.core.events import Progress
from agent.core.secrets import known_secrets, masked
from agent.core.settings import load_settings
from agent.interfaces.chat.claude import NEW_CHAT, Claude, Response, Transient
from agent.interfaces.chat.conversation import Block, Conversation, text_block, tool_result
from agent.interfaces.chat.triggers import Answer
from agent.interfaces.tools import TOOLS, Caller, briefing
from agent.service import Service

RETRY_WAITS_S = (1, 2, 4, 8)
LONGEST_WAIT_S = 60  # Rate limits are counted by the minute.
_RESUME = (
    "(The connection failed after that text, and no tool call that followed it was run. "
    "The user has read it, so continue from there without repeating it.)"
)
_CONTINUE = "Run `gpu-experiment chat --continue 'go on'`"
_TOKENS = (
    "Tokens: {0[input_tokens]:,} in, {0[cache_read_input_tokens]:,} read from cache, "
    "{0[cache_creation_input_tokens]:,} written to cache, {0[output_tokens]:,} out"
)


class Unfinished(LabError):
    exit_status = 1


class _Printer:
    """Prints a reply as it arrives, masked. It waits for whole lines, since half a secret is not recognised."""

    def __init__(self, progress: Progress, secrets: list[str]) -> None:
        self._progress, self._secrets = progress, secrets
        self._first_lines = [secret.partition("\n")[0] for secret in secrets if "\n" in secret]
        self._received = self.printed = ""

    def add(self, piece: str) -> None:
        self._received += piece
        if "\n" in piece and not any(line in self._received for line in self._first_lines):
            self._print(self._received[: self._received.rindex("\n") + 1])

    def end_block(self) -> None:
        self._received = self._received.removesuffix("\n") + "\n"
        self._print(self._received)

    def _print(self, text: str) -> None:
        if text.strip():
            text = masked(text, self._secrets)
            self._progress.text(text[len(self.printed) :])
            self.printed = text


class Turn:
    def __init__(self, service: Service, progress: Progress, conversation: Conversation, lang: str) -> None:
        """`service` is limited to what a model may do."""
        self._service, self._progress, self._conversation, self._lang = service, progress, conversation, lang
        self._texts: list[str] = []
        self._run_ids: list[str] = []

    async def take(self, credentials: dict[str, str], model: str | None) -> Answer:
        settings = load_settings(self._service.workspace)
        # Once for each message: a prompt that changed with every run could never be cached.
        self._conversation.brief([briefing.RULES, await to_thread(briefing.situation, self._service.policy)])
        claude = Claude(credentials, model or settings.model, self._mask)
        try:
            await self._converse(claude, settings.max_turns)
        except LabError as error:
            error.message, error.context = self._mask(error.message), (await self._answer(claude)).as_json()
            raise
        finally:
            await claude.close()
            if claude.usage:
                self._progress.notice(_TOKENS.format(claude.usage))
        return await self._answer(claude)

    def _mask(self, text: str) -> str:
        return str(masked(text, known_secrets(self._service.workspace)))

    async def _answer(self, claude: Claude) -> Answer:
        runs = [await self._service.status(run_id) for run_id in self._run_ids]
        return Answer(self._mask("\n\n".join(self._texts)), runs, dict(claude.usage))

    async def _converse(self, claude: Claude, max_turns: int) -> None:
        for _ in range(max_turns):
            response = await self._respond(claude)
            if response.stop_reason == "refusal":
                message = f"The model declined to answer. {response.explanation}".strip()
                raise Unfinished("refusal", message, "Rephrase it in a new chat, or use the commands.")
            await self._keep(response.blocks)
            if response.stop_reason == "model_context_window_exceeded":
                raise Unfinished("too_long", "The conversation has filled the model's context window.", NEW_CHAT)
            calls = [block for block in response.blocks if block["type"] == "tool_use"]
            for call in calls:  # In order: a note cannot be written before its run has ended.
                reply, failed = await self._call(call, response)
                result = tool_result(call["id"], json.dumps(reply, ensure_ascii=False), failed)
                await self._conversation.add("user", [result])
            if calls or response.stop_reason == "pause_turn":
                continue
            if response.stop_reason == "max_tokens":
                raise Unfinished("max_tokens", "The reply reached the model's length limit.", f"{_CONTINUE}.")
            if not self._texts:
                raise Unfinished("no_reply", "The model ended its turn without any text.", f"{_CONTINUE}.")
            return
        hint = f"{_CONTINUE}, or raise max_turns in gpu-experiment.toml."
        raise Unfinished("max_turns", f"The model was stopped after {max_turns} turns.", hint)

    async def _respond(self, claude: Claude) -> Response:
        """Get one reply, with retries. Tool calls run only once their reply is whole, so a retry repeats none."""
        waits_s, conversation = list(RETRY_WAITS_S), self._conversation
        while True:
            printer = _Printer(self._progress, known_secrets(self._service.workspace))
            try:
                return await claude.respond(conversation.system, conversation.messages, printer.add, printer.end_block)
            except Transient as error:
                if printer.printed:  # It cannot be taken back, and the same request would bring it again.
                    await self._keep([text_block(printer.printed.rstrip())])
                    await conversation.add("user", [text_block(_RESUME)])
                if not waits_s or error.wait_s > LONGEST_WAIT_S:
                    raise
                wait_s = max(waits_s.pop(0), error.wait_s)
                self._progress.notice(f"{error.message}\nTrying again in {wait_s:g} s.")
                await sleep(wait_s)

    async def _keep(self, blocks: list[Block]) -> None:
        if (text := "".join(block["text"] for block in blocks if block["type"] == "text")).strip():
            self._texts.append(text)
        await self._conversation.add("assistant", blocks)

    async def _call(self, call: Block, response: Response) -> tuple[dict[str, Any], bool]:
        name, arguments = call["name"], call["input"]
        if name in ("run_experiment", "compare_runs") and self._lang == "zh":
            arguments = {"lang": "zh", **arguments}
        self._progress.notice(f"→ {name} {self._mask(json.dumps(arguments, ensure_ascii=False))[:150]}")
        if response.stop_reason not in ("tool_use", "end_turn") or call["id"] in response.malformed:
            error = UsageError("cut_off", "The arguments were not a whole JSON object.", "Send it again.")
            reply, failed = error.as_json(), True
        else:
            reply, failed = await TOOLS.answer(Caller(self._service, self._progress), name, arguments)
        if "run_id" in reply and reply["run_id"] not in self._run_ids:
            self._run_ids.append(reply["run_id"])
        if failed:
            self._progress.notice(f"  {reply['error']['message']}")
        return reply, failed
