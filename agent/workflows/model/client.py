"""A model's streamed replies, the API's failures, and the retries. The anthropic library is slow to load."""

import json
import re
from asyncio import sleep
from collections import Counter, defaultdict
from typing import Any

import anthropic

from agent.core.errors import HostError, LabError, UsageError
from agent.core.events import Progress
from agent.core.secrets import known_secrets, masked
from agent.workflows.model.dialogue import Block, Dialogue, credentials, text_block, without_thinking

TRY_AGAIN = "run `gpu-experiment chat --continue 'try again'`"
NEW_CHAT = "Start a new chat, which still has MEMORY.md and the runs, or choose a --model with a larger context."
CHECK_URL = "Set ANTHROPIC_BASE_URL to a server that speaks the Anthropic Messages API, or unset it."
# An error inside a stream comes after the status 200, and has only its type.
_STATUSES = {"invalid_request_error": 400, "authentication_error": 401, "billing_error": 402, "permission_error": 403}
_STATUSES |= {"not_found_error": 404, "request_too_large": 413, "rate_limit_error": 429}
# These two have no status of their own, and mostly no code.
_UNPAID = re.compile(r"credit balance|API usage limits|spend_limit", re.IGNORECASE)
_TOO_LONG = re.compile(r"prompt is too long|context (window|size|length|limit)", re.IGNORECASE)

MAX_TOKENS = 16_000
_CACHED = {"cache_control": {"type": "ephemeral"}}

RETRY_WAITS_S = (1, 2, 4, 8)
LONGEST_WAIT_S = 60  # Rate limits are counted by the minute.
_RESUME = (
    "(The connection failed after that text, and no tool call that followed it was run. "
    "The user has read it, so continue from there without repeating it.)"
)


class Unfinished(LabError):
    exit_status = 1


def _broken_reply(reason: str) -> HostError:
    return HostError("model", f"The model's reply was cut off: {reason}", f"Nothing is lost: {TRY_AGAIN}.")


def _explain(error: Exception, model: str, has_begun: bool, secrets: list[str]) -> LabError:
    """Name the cause of a failed request. A `HostError` may pass, and is retried."""
    if isinstance(error, anthropic.APIStatusError):
        return _from_status(error, model, _shown(str(error.api_message or error.body or "(nothing)"), secrets))
    cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) else None
    said = _shown(str(cause or "") or str(error) or type(error).__name__, secrets)
    if has_begun:
        return _broken_reply(said)
    if isinstance(error, anthropic.APIConnectionError):
        hint = f"Check the network, ANTHROPIC_BASE_URL and HTTPS_PROXY, then {TRY_AGAIN}."
        return HostError("model", f"The API at {error.request.url.host} cannot be reached: {said}", hint)
    hint = "Check the values of ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL and the proxy variables."
    return UsageError("model", f"No request could be made to the API: {said}", hint)


def _shown(text: str, secrets: list[str]) -> str:
    """Masked before it is cut, since half a secret is not recognised. A proxy's answer is often a web page."""
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(script|style)\b.*?</\1>|<[^<>]*>", " ", text[:100_000])
    return " ".join(masked(text, secrets).split())[:400]


def _retry_after_s(error: BaseException | None) -> float:
    asked = error.response.headers.get("retry-after", "") if isinstance(error, anthropic.APIStatusError) else ""
    return float(asked) if re.fullmatch(r"\d{1,9}(\.\d+)?", asked) else 0


def _from_status(error: anthropic.APIStatusError, model: str, said: str) -> LabError:
    status = _STATUSES.get(str(error.type), 500) if error.response.is_success else error.status_code
    url, words = error.request.url, f"{error.error_code} {said}"

    def message(cause: str) -> str:
        return f"{cause}. {url.host} said ({error.type if error.response.is_success else f'HTTP {status}'}): {said}"

    if status == 401:
        hint = "Set ANTHROPIC_API_KEY, or else ANTHROPIC_AUTH_TOKEN, to a valid key."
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
    if status == 429:
        wait = f"{wait_s:.0f} s" if (wait_s := _retry_after_s(error)) >= 1 else "a minute"
        hint = f"Wait {wait}, then {TRY_AGAIN}."
        return HostError("rate_limit", message("The account's rate limit was reached"), hint)
    if status in (408, 409) or status >= 500:
        return HostError("model", message("The API is not available"), f"Wait a little, then {TRY_AGAIN}.")
    hint = "Correct what the server names. If that is one of the messages, start a new chat, without --continue."
    return UsageError("model", message("The API refused the request"), hint)


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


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


class ModelClient:
    def __init__(self, dialogue: Dialogue, model: str, tools: list[dict[str, Any]], progress: Progress) -> None:
        self._dialogue, self._model, self._tools, self._progress = dialogue, model, tools, progress
        self.texts: list[str] = []
        self.usage = Counter[str]()
        self.malformed: set[str] = set()  # Tool calls whose arguments were not a whole JSON object.

    async def reply(self) -> tuple[list[Block], str]:
        """Add the model's next reply to the dialogue. Return its tool calls, and why it stopped."""
        blocks, stop_reason = await self._respond()
        await self._keep(blocks)
        return [block for block in blocks if block["type"] == "tool_use"], stop_reason

    async def _respond(self) -> tuple[list[Block], str]:
        """Get one reply, with retries. Tool calls run only once their reply is whole, so a retry repeats none."""
        waits_s = list(RETRY_WAITS_S)
        while True:
            printer = _Printer(self._progress, known_secrets(self._dialogue.workspace))
            try:
                return await self._stream(printer)
            except HostError as error:
                if printer.printed:  # It cannot be taken back, and the same request would bring it again.
                    await self._keep([text_block(printer.printed.rstrip())])
                    await self._dialogue.add("user", [text_block(_RESUME)])
                asked_s = _retry_after_s(error.__cause__)
                if not waits_s or asked_s > LONGEST_WAIT_S:
                    raise
                wait_s = max(waits_s.pop(0), asked_s)
                self._progress.notice(f"{error.message}\nTrying again in {wait_s:g} s.")
                await sleep(wait_s)

    async def _stream(self, printer: _Printer) -> tuple[list[Block], str]:
        """Send the conversation. Return the reply's blocks, and why it stopped."""
        # One cache point after the tools and system prompt, and one that moves with the conversation.
        *earlier, last = self._dialogue.messages
        request: dict[str, Any] = {
            "system": [text_block(text) | _CACHED for text in self._dialogue.system],
            "tools": self._tools,
            "messages": [*earlier, {**last, "content": [*last["content"][:-1], last["content"][-1] | _CACHED]}],
        }
        arguments: defaultdict[int, str] = defaultdict(str)
        message = None
        try:
            # The SDK's own retries would wait in silence, and end once a stream has begun.
            client = anthropic.AsyncAnthropic(**credentials(), max_retries=0)
            async with client, client.messages.stream(model=self._model, max_tokens=MAX_TOKENS, **request) as stream:
                async for event in stream:
                    message = stream.current_message_snapshot
                    if event.type == "text":
                        printer.add(event.text)
                    elif event.type == "content_block_stop" and event.content_block.type == "text":
                        printer.end_block()
                    elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                        arguments[event.index] += event.delta.partial_json
        except BrokenPipeError:
            raise
        except Exception as error:  # A bad URL or proxy, or a broken stream, raises whatever the HTTP library does.
            raise _explain(error, self._model, message is not None, known_secrets(self._dialogue.workspace)) from error
        finally:  # Half a reply is charged too.
            usage = message.usage.to_dict() if message and message.usage else {}
            self.usage.update({key: count for key, count in usage.items() if isinstance(count, int)})
        if message is None and "event-stream" not in (sent := stream.response.headers.get("content-type", "data")):
            raise UsageError("base_url", f"{stream.response.url.host} sent {sent}, not a model's reply.", CHECK_URL)
        if message is None or message.stop_reason is None:
            raise _broken_reply("the server ended the stream early.")
        if message.stop_reason == "refusal":
            said = f"The model declined to answer. {getattr(message.stop_details, 'explanation', None) or ''}"
            raise Unfinished("refusal", said.strip(), "Rephrase it in a new chat, or use the commands.")
        blocks = [block.to_dict(exclude_none=True, warnings=False) for block in message.content]
        # The SDK silently completes half a JSON text, and the API would not take back anything but an object.
        calls = {index: block for index, block in enumerate(blocks) if "input" in block}
        malformed = [call for at, call in calls.items() if not _is_object(arguments[at] or json.dumps(call["input"]))]
        for call in malformed:
            call["input"] = {}
            self.malformed.add(str(call["id"]))
        # A call that was repaired is no longer what the thinking after it was signed with.
        return without_thinking(blocks) if malformed else blocks, message.stop_reason

    async def _keep(self, blocks: list[Block]) -> None:
        if (text := "".join(block["text"] for block in blocks if block["type"] == "text")).strip():
            self.texts.append(text)
        await self._dialogue.add("assistant", blocks)
