"""One streamed request to the Messages API. This is the only module that imports the anthropic SDK."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic

from agent.core.errors import HostError, LabError, UsageError
from agent.interfaces.chat.conversation import Block
from agent.interfaces.chat.shortcuts import EXAMPLES
from agent.interfaces.tools import TOOLS

MAX_TOKENS = 16_000
MAX_RETRIES = 4
_CACHED = {"cache_control": {"type": "ephemeral"}}
_GO_ON = "Nothing is lost: say `gpu-experiment chat --continue 'try again'`."


@dataclass(frozen=True)
class Response:
    blocks: list[Block]
    stop_reason: str
    malformed: set[str]  # Tool calls whose arguments were not whole JSON.


class Claude:
    def __init__(self, credentials: dict[str, Any], model: str) -> None:
        self._client = anthropic.AsyncAnthropic(**credentials, max_retries=MAX_RETRIES)
        self._model = model
        self.usage: Counter[str] = Counter()

    async def close(self) -> None:
        await self._client.close()

    async def respond(
        self, system: list[str], messages: list[dict[str, Any]], on_text: Callable[[str], None]
    ) -> Response:
        # One cache point after the tools and system prompt, and one that moves with the conversation.
        *earlier, last = messages
        request: dict[str, Any] = {
            "system": [{"type": "text", "text": text, **_CACHED} for text in system],
            "tools": [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in TOOLS.values()],
            "messages": [*earlier, {**last, "content": [*last["content"][:-1], last["content"][-1] | _CACHED]}],
        }
        arguments: defaultdict[int, str] = defaultdict(str)
        try:
            async with self._client.messages.stream(model=self._model, max_tokens=MAX_TOKENS, **request) as stream:
                async for event in stream:
                    if event.type == "text":
                        on_text(event.text)
                    elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                        arguments[event.index] += event.delta.partial_json
                message = await stream.get_final_message()
        except BrokenPipeError:
            raise
        except Exception as error:  # A stream that breaks raises whatever the HTTP or JSON library does.
            raise self._explain(error) from error
        self.usage.update({key: count for key, count in message.usage.to_dict().items() if isinstance(count, int)})
        if message.stop_reason is None:
            raise HostError("model", "The model's reply was cut off, so none of it was acted on.", _GO_ON)
        blocks = [block.to_dict(exclude_none=True, warnings=False) for block in message.content]
        # The SDK completes half a JSON text without a word.
        malformed = {str(blocks[index].get("id")) for index, text in arguments.items() if not _is_json(text or "{}")}
        for block in blocks:
            if not isinstance(block.get("input", {}), dict):  # The API would refuse to take it back.
                block["input"] = {}
                malformed.add(str(block["id"]))
        return Response(
            [b for b in blocks if b["type"] != "text" or str(b["text"]).strip()], message.stop_reason, malformed
        )

    def _explain(self, error: Exception) -> LabError:
        if isinstance(error, anthropic.AuthenticationError | anthropic.PermissionDeniedError):
            hint = f"Set ANTHROPIC_API_KEY to a valid key. These need none: {EXAMPLES}."
            return UsageError("api_key", "The API refused the key.", hint)
        if isinstance(error, anthropic.NotFoundError):
            return UsageError("model", f"The API has no model {self._model!r}.", "Choose another with --model.")
        said = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, anthropic.BadRequestError):
            return UsageError("model", f"The API refused the request: {said}", "If it is too long, start a new chat.")
        if isinstance(error, anthropic.APIError):
            return HostError("model", f"The model's API is not available: {said}", _GO_ON)
        return HostError("model", f"The model's reply broke off, so none of it was acted on: {said}", _GO_ON)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
