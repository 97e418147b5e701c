"""A loopback server that speaks the Messages API from a script, and checks requests as the real one does.

The rules for thinking blocks are those of platform.claude.com/docs/en/build-with-claude/preserved-thinking.
"""

import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-planted-api-key"
THINKING = ("thinking", "redacted_thinking")
_FIELDS = {
    "text": {"text", "cache_control"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller", "cache_control"},
    "tool_result": {"tool_use_id", "content", "is_error", "cache_control"},
}
_ERROR_TYPES = {400: "invalid_request", 401: "authentication", 402: "billing", 403: "permission", 404: "not_found"}
_ERROR_TYPES |= {429: "rate_limit", 504: "timeout", 529: "overloaded"}


@dataclass
class Thought:
    """By default the API leaves the text out, and only the signature holds it."""

    text: str = ""
    redacted: bool = False


@dataclass
class Failure:
    status: int
    message: str
    code: str | None = None
    headers: dict = field(default_factory=dict)

    def body(self):
        error = {"type": f"{_ERROR_TYPES.get(self.status, 'api')}_error", "message": self.message}
        return {"type": "error", "error": error | ({"details": {"error_code": self.code}} if self.code else {})}


@dataclass
class Page:
    """What a proxy or a web site sends in the API's place."""

    status: int
    html: str


def reply(*blocks, stop=None, cut=False):
    """A text is a text block; a pair is a tool's name and its arguments, as a dict or as raw JSON text.

    It starts with a `Thought`, unless it has one. `cut` ends the stream early: in silence if it is True, with a lost
    connection if it is "drop", or with a `Failure` as an event.
    """
    blocks = blocks if any(isinstance(block, Thought) for block in blocks) else (Thought(), *blocks)
    return {"blocks": blocks, "stop": stop or ("tool_use" if isinstance(blocks[-1], tuple) else "end_turn"), "cut": cut}


def _digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class _Prefix:
    """All that comes before a block. Signatures are digests of it, so that they outlive the server."""

    def __init__(self, request):
        self.content = _digest(*([self._plain(block) for block in request.get(key, [])] for key in ("system", "tools")))
        self.last_thought = ""

    @staticmethod
    def _plain(block):
        return {key: value for key, value in block.items() if key != "cache_control"}

    def add(self, role, block):
        if block["type"] in THINKING:
            self.last_thought = _digest(block)
        else:
            self.content = _digest(self.content, role, self._plain(block))

    def sign(self, text, siblings):
        return f"{self.content}.{self.last_thought}.{_digest(text)}.{siblings}"

    def problem(self, block, siblings):
        """Thinking may be removed from the start or the end of a conversation, but not from its middle."""
        parts = block.get("signature", block.get("data", "")).split(".")
        if len(parts) != 4 or parts[2] != _digest(block.get("thinking", "")):
            return "Invalid `signature` in `thinking` block"
        if parts[0] != self.content or self.last_thought not in ("", parts[1]):
            return "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
        return "a reply's `thinking` blocks go back together or not at all" if siblings < int(parts[3]) else None


def _problems(request, paused):
    """Why the API would refuse a request. Roles must also alternate, as some compatible servers require."""
    prefix, role, open_calls, ids = _Prefix(request), "assistant", [], set()
    if json.dumps(request).count('"cache_control":') > 4:
        yield "more than 4 blocks have cache_control"
    if not all(re.fullmatch(r"[\w-]{1,64}", tool["name"]) for tool in request.get("tools", [])):
        yield "tools: invalid name"
    for number, message in enumerate(request["messages"]):
        where, blocks = f"messages.{number}", message["content"]
        if message["role"] == role or not blocks:
            yield f"{where}: roles must alternate, and content must not be empty"
        answers = [block.get("tool_use_id") for block in blocks]
        if answers[: len(open_calls)] != open_calls or any(answers[len(open_calls) :]):
            yield f"{where}: must start with one `tool_result` for each `tool_use` just before it, and have no other"
        if blocks[-1]["type"] in THINKING:
            yield f"{where}: a message cannot end in `thinking`"
        role, open_calls = message["role"], [block["id"] for block in blocks if block["type"] == "tool_use"]
        for index, block in enumerate(blocks):
            kind, at = block["type"], f"{where}.content.{index}"
            if block.keys() - {"type"} - _FIELDS[kind]:
                yield f"{at}: extra fields are not permitted"
            if kind != "text" and (kind == "tool_result") != (role == "user"):
                yield f"{at}: `{kind}` cannot be in a message of the {role}"
            if (kind == "text" and not block["text"].strip()) or (block.get("is_error") and not block["content"]):
                yield f"{at}: text must not be blank"
            if kind == "tool_use" and (block["id"] in ids or not isinstance(block["input"], dict)):
                yield f"{at}: `tool_use` needs a unique id, and an object as its input"
            if kind in THINKING and (problem := prefix.problem(block, sum(b["type"] in THINKING for b in blocks))):
                yield f"{at}: {problem}"
            ids.add(block.get("id"))
            prefix.add(role, block)
    if role != "user" and (open_calls or not paused):
        yield "the conversation must end with a user message"


def _block(scripted, prefix, thoughts):
    """How a block starts, the deltas that follow, and what they add up to."""

    def deltas(kind, key, text):
        return [{"type": kind, key: text[at : at + 9]} for at in range(0, len(text), 9)]

    if isinstance(scripted, str):
        start = {"type": "text", "text": ""}
        return start, deltas("text_delta", "text", scripted), start | {"text": scripted}
    if isinstance(scripted, Thought):
        signature = prefix.sign(scripted.text, thoughts)
        if scripted.redacted:
            start = {"type": "redacted_thinking", "data": signature}
            return start, [], start
        start, signed = {"type": "thinking", "thinking": "", "signature": ""}, {"signature": signature}
        pieces = [*deltas("thinking_delta", "thinking", scripted.text), {"type": "signature_delta", **signed}]
        return start, pieces, start | {"thinking": scripted.text, **signed}
    name, arguments = scripted
    start = {"type": "tool_use", "id": f"toolu_{os.urandom(6).hex()}", "name": name, "input": {}}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return start, deltas("input_json_delta", "partial_json", text), start | {"input": arguments}


def _events(scripted, request):
    prefix, thoughts = _Prefix(request), sum(isinstance(block, Thought) for block in scripted["blocks"])
    for message in request["messages"]:
        for block in message["content"]:
            prefix.add(message["role"], block)
    usage = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 100}
    message = {"id": "m", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage, "stop_reason": None}}
    yield {"type": "ping"}
    for index, block in enumerate(scripted["blocks"]):
        start, deltas, whole = _block(block, prefix, thoughts)
        prefix.add("assistant", whole)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if isinstance(scripted["cut"], Failure):
        yield scripted["cut"].body()
    elif not scripted["cut"]:
        delta = {"stop_reason": scripted["stop"]}
        if scripted["stop"] == "refusal":
            delta["stop_details"] = {"type": "refusal", "explanation": "It is against the policy."}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 5}}
        yield {"type": "message_stop"}


class MessagesApi(ThreadingHTTPServer):
    """`script` holds what is sent in turn: each a `reply`, a `Failure` or a `Page`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self._paused = [], [], False
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": self.url}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def blocks(self, *kinds):
        """The blocks of these types in the last request."""
        return [b for message in self.requests[-1]["messages"] for b in message["content"] if b["type"] in kinds]

    def results(self):
        """The tool results in the last request."""
        contents = [block["content"] for block in self.blocks("tool_result")]
        return [json.loads(content) if content[0] == "{" else content for content in contents]

    def answer(self, path, headers, request):
        self.requests.append(request)
        if path != "/v1/messages":
            return Failure(404, "Not found")
        if KEY not in str(headers):
            return Failure(401, "invalid x-api-key")
        if not request["model"].startswith("claude-"):
            return Failure(404, f"model: {request['model']}")
        if problem := next(_problems(request, self._paused), None):
            return Failure(400, problem)
        step = self.script.pop(0) if self.script else Failure(400, "the script has no more replies")
        self._paused = isinstance(step, dict) and step["stop"] == "pause_turn"
        return step


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        step = self.server.answer(self.path, self.headers, request)
        if isinstance(step, Failure):
            self._send(step.status, json.dumps(step.body()), {"content-type": "application/json", **step.headers})
        elif isinstance(step, Page):
            self._send(step.status, step.html, {"content-type": "text/html"})
        else:
            body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(step, request))
            length = len(body) + (step["cut"] == "drop")
            self._send(200, body, {"content-type": "text/event-stream", "content-length": str(length)})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
