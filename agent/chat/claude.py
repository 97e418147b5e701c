"""One streamed request to the Messages API. The anthropic SDK is slow to import, so a trigger never loads this."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic

from agent.chat.api_errors import CHECK_URL, Mask, broken_reply, explain
from agent.chat.conversation import Block, Message, without_thinking
from agent.errors import UsageError
from agent.tools import TOOLS

MAX_TOKENS = 16_000
_CACHED = {"cache_control": {"type": "ephemeral"}}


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

    async def respond(self, system: list[str], messages: list[Message], on_text: Callable[[str], None]) -> Response:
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
        # The SDK completes half a JSON text without a word.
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
