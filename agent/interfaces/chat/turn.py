"""The model's turn after one message: its streamed replies, their tool calls, the API's failures, and the retries."""

import json
import re
from asyncio import sleep, to_thread
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic

from agent.core.errors import ErrorKind, HostError, LabError, UsageError
from agent.core.events import Progress
from agent.core.secrets import known_secrets, masked
from agent.core.settings import load_settings
from agent.interfaces.chat.conversation import Block, Conversation, Message, text_block, tool_result, without_thinking
from agent.interfaces.chat.triggers import EXAMPLES, Answer
from agent.interfaces.tools import TOOLS, Caller, briefing
from agent.service import Service

TRY_AGAIN = "run `gpu-experiment chat --continue 'try again'`"
NEW_CHAT = "Start a new chat, which still has MEMORY.md and the runs, or choose a --model with a larger context."
CHECK_URL = "Set ANTHROPIC_BASE_URL to a server that speaks the Anthropic Messages API, or unset it."
# An error inside a stream comes after the status 200, and has only its type.
_STATUSES = {"invalid_request_error": 400, "authentication_error": 401, "billing_error": 402, "permission_error": 403}
_STATUSES |= {"not_found_error": 404, "request_too_large": 413, "rate_limit_error": 429}
# These two have no status of their own, and mostly no code.
_UNPAID = re.compile(r"credit balance|API usage limits|spend_limit", re.IGNORECASE)
_TOO_LONG = re.compile(r"prompt is too long|context (window|size|length|limit)", re.IGNORECASE)

Mask = Callable[[str], str]

MAX_TOKENS = 16_000
_CACHED = {"cache_control": {"type": "ephemeral"}}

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


class Transient(HostError):
    """A failure that may pass. `wait_s` is how long the server asked to be left alone."""

    def __init__(self, kind: ErrorKind, message: str, hint: str, wait_s: float = 0) -> None:
        super().__init__(kind, message, hint)
        self.wait_s = wait_s


def broken_reply(reason: str) -> Transient:
    return Transient("model", f"The model's reply was cut off: {reason}", f"Nothing is lost: {TRY_AGAIN}.")


def explain(error: Exception, model: str, has_begun: bool, mask: Mask) -> LabError:
    if isinstance(error, anthropic.APIStatusError):
        return _from_status(error, model, _shown(str(error.api_message or error.body or "(nothing)"), mask))
    cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) else None
    said = _shown(str(cause or "") or str(error) or type(error).__name__, mask)
    if has_begun:
        return broken_reply(said)
    if isinstance(error, anthropic.APIConnectionError):
        hint = f"Check the network, ANTHROPIC_BASE_URL and HTTPS_PROXY, then {TRY_AGAIN}."
        return Transient("model", f"The API at {error.request.url.host} cannot be reached: {said}", hint)
    hint = "Check the values of ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL and the proxy variables."
    return UsageError("model", f"No request could be made to the API: {said}", hint)


def _shown(text: str, mask: Mask) -> str:
    """Masked before it is cut, since half a secret is not recognised. A proxy's answer is often a web page."""
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(script|style)\b.*?</\1>|<[^<>]*>", " ", text[:100_000])
    return " ".join(mask(text).split())[:400]


def _from_status(error: anthropic.APIStatusError, model: str, said: str) -> LabError:
    status = _STATUSES.get(str(error.type), 500) if error.response.is_success else error.status_code
    url, words = error.request.url, f"{error.error_code} {said}"

    def message(cause: str) -> str:
        return f"{cause}. {url.host} said ({error.type if error.response.is_success else f'HTTP {status}'}): {said}"

    if status == 401:
        hint = f"Set ANTHROPIC_API_KEY, or else ANTHROPIC_AUTH_TOKEN, to a valid key. These need none: {EXAMPLES}."
        return UsageError("api_key", message("The API refused the key"), hint)
    if status == 402 or (status in (400, 403, 429) and _UNPAID.search(words)):
        hint = f"Add credit or raise the limit on the account's billing page, then {TRY_AGAIN}."
        return UsageError("billing", message("The account is out of credit, or at its spending limit"), hint)
    if status == 403:
        hint = f"Check that the key may use {model}, and that your region and any proxy allow this server."
        return UsageError("forbidden", message("Access to the API was denied"), hint)
    if status == 404 and "model" in said.lower() and not url.path.endswith("/v1/v1/messages"):
        hint = "Choose another with --model, or with `model` in gpu-experiment.toml."
        return UsageError("model", message(f"The API has no model {model!r} for this key"), hint)
    if status in (404, 405):
        doubled = re.search(r"(/v1(/messages)?)/v1/messages$", url.path)
        hint = f"Remove {doubled[1]} from the end of ANTHROPIC_BASE_URL." if doubled else CHECK_URL
        return UsageError("base_url", message(f"The server has no Messages API at {url.path}"), hint)
    if status == 413 or (status == 400 and _TOO_LONG.search(words)):
        return UsageError("too_long", message("The conversation is too long for the model"), NEW_CHAT)
    asked = error.response.headers.get("retry-after", "")
    wait_s = float(asked) if re.fullmatch(r"\d{1,9}(\.\d+)?", asked) else 0
    if status == 429:
        hint = f"Wait {f'{wait_s:.0f} s' if wait_s >= 1 else 'a minute'}, then {TRY_AGAIN}."
        return Transient("rate_limit", message("The account's rate limit was reached"), hint, wait_s)
    if status in (408, 409) or status >= 500:
        return Transient("model", message("The API is not available"), f"Wait a little, then {TRY_AGAIN}.", wait_s)
    hint = "Correct what the server names. If that is one of the messages, start a new chat, without --continue."
    return UsageError("model", message("The API refused the request"), hint)


@dataclass(frozen=True)
class Response:
    blocks: list[Block]
    stop_reason: str
    explanation: str  # Of a refusal.
    malformed: set[str]  # Tool calls whose arguments were not whole JSON.


class Claude:
    def __init__(self, credentials: dict[str, Any], model: str, mask: Mask) -> None:
        self._model, self._mask = model, mask
        self.usage: Counter[str] = Counter()
        try:
            # The caller retries: the SDK would wait in silence, and does not retry once a stream has begun.
            self._client = anthropic.AsyncAnthropic(**credentials, max_retries=0)
        except Exception as error:  # The HTTP library's, for a base URL or a proxy that it cannot use.
            raise explain(error, model, False, mask) from error

    async def close(self) -> None:
        await self._client.close()

    async def respond(
        self, system: list[str], messages: list[Message], on_text: Callable[[str], None], on_end: Callable[[], None]
    ) -> Response:
        """Get one reply. `on_text` gets each piece of text, and `on_end` is called after each block of text."""
        # One cache point after the tools and system prompt, and one that moves with the conversation.
        *earlier, last = messages
        request: dict[str, Any] = {
            "system": [{"type": "text", "text": text, **_CACHED} for text in system],
            "tools": [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in TOOLS.values()],
            "messages": [*earlier, {**last, "content": [*last["content"][:-1], last["content"][-1] | _CACHED]}],
        }
        arguments: defaultdict[int, str] = defaultdict(str)
        message = None
        try:
            async with self._client.messages.stream(model=self._model, max_tokens=MAX_TOKENS, **request) as stream:
                async for event in stream:
                    message = stream.current_message_snapshot
                    if event.type == "text":
                        on_text(event.text)
                    elif event.type == "content_block_stop" and event.content_block.type == "text":
                        on_end()
                    elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                        arguments[event.index] += event.delta.partial_json
        except BrokenPipeError:
            raise
        except Exception as error:  # A stream that breaks raises whatever the HTTP or JSON library does.
            raise explain(error, self._model, message is not None, self._mask) from error
        finally:  # Half a reply is charged too.
            usage = message.usage.to_dict() if message and message.usage else {}
            self.usage.update({key: count for key, count in usage.items() if isinstance(count, int)})
        if message is None and "event-stream" not in (sent := stream.response.headers.get("content-type", "data")):
            raise UsageError("base_url", f"{stream.response.url.host} sent {sent}, not a model's reply.", CHECK_URL)
        if message is None or message.stop_reason is None:
            raise broken_reply("the server ended the stream early.")
        blocks = [block.to_dict(exclude_none=True, warnings=False) for block in message.content]
        # The SDK silently completes half a JSON text.
        malformed = {str(blocks[index].get("id")) for index, text in arguments.items() if not _is_json(text or "{}")}
        for block in blocks:
            if not isinstance(block.get("input", {}), dict):  # The API would refuse to take it back.
                block["input"] = {}
                malformed.add(str(block["id"]))
        explanation = getattr(message.stop_details, "explanation", None) or ""
        # A call that was repaired is no longer what the thinking after it was signed with.
        return Response(without_thinking(blocks) if malformed else blocks, message.stop_reason, explanation, malformed)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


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
