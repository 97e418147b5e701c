"""What a tool is: validated arguments, and a reply of bounded size."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from inspect import getdoc
from typing import Any, Literal, get_type_hints

from pydantic_core import to_jsonable_python

from agent.core.errors import HostError, LabError, UsageError, storage_errors, suggest
from agent.core.events import Progress
from agent.core.placeholders import names_in
from agent.core.secrets import known_secrets, masked
from agent.core.settings import Strict, validate
from agent.core.spec import RunSpec
from agent.interfaces.tools.replies import ToolReply, of_run
from agent.service import Json, Service

_TRANSLATIONS = {"question_zh", "title_zh", "text_zh", "reason_zh", "action_zh"}
_FOR_ONE_RUN = {"command", "resume", "profile", "name", "why", "keep", "stall_minutes"}
# A call that passes one of these limits is told so.
_LIMITS = {"maxLength", "maxItems", "maxProperties", "exclusiveMaximum", "patternProperties"}
_PLAIN = [("pattern", r"^[^\x00]*$"), ("default", {}), ("default", ""), ("default", False)]


@dataclass(frozen=True)
class Caller:
    """Who makes one call. A model, which is not trusted, has the service from `Service.for_model`."""

    service: Service
    progress: Progress = field(default_factory=Progress)
    deadline_s: float | None = None
    max_chars: int = 7000
    model: str | None = None  # That of a chat, which its optimisations then use too.


class Effect(Enum):
    """The most that a call can change. MCP clients decide by it whether to ask the user."""

    READS = auto()  # Nothing, and it connects to no host.
    SYNCS = auto()  # It updates our copies of runs, and their notes, from a host. Nothing is lost.
    REPLACES = auto()  # It may replace or end something for good. A second call changes nothing more.
    RUNS = auto()  # It starts a script, which can do whatever its account can.


# How much a schema says of the options of a run. Only run_experiment describes them.
RunOptions = Literal["described", "names", "none"]
Handler = Callable[[Caller, Any], Awaitable[ToolReply]]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Strict]
    handler: Handler
    effect: Effect
    run_options: RunOptions = "described"

    @property
    def schema(self) -> Json:
        schema = dict(_lean(self.arguments.model_json_schema()))
        own = self.arguments.__annotations__
        for name in (name for name in RunSpec.model_fields if name not in own and self.run_options != "described"):
            option = schema["properties"].pop(name)
            if self.run_options == "names" and name not in _FOR_ONE_RUN:
                schema["properties"][name] = {key: option[key] for key in ("type", "items") if key in option}
        return schema | {"additionalProperties": self.run_options == "none"}

    async def call(self, caller: Caller, arguments: object) -> Json:
        if not isinstance(arguments, dict):
            raise UsageError("arguments", f"{self.name} takes a JSON object.", 'Write it like {"key": "value"}.')
        if caller.service.policy.is_model and names_in(arguments):  # It would be filled from the user's shell.
            raise UsageError("secret", "A call cannot hold a secret's placeholder.", "Resume the run, or ask the user.")
        with storage_errors():
            reply = await self._within_deadline(caller, validate(self.arguments, arguments, "arguments", self.name))
        return _fitted(caller, _english(to_jsonable_python(reply.fields, inf_nan_mode="null")), reply.rest)

    async def _within_deadline(self, caller: Caller, arguments: Strict) -> ToolReply:
        try:
            async with asyncio.timeout(caller.deadline_s):
                return await self.handler(caller, arguments)
        except TimeoutError as error:
            if caller.progress.run is None:
                message = f"{self.name} had no answer from the host in {caller.deadline_s:g} s. No run was started."
                raise HostError("slow", message, "Try again, or ask the user to check the host.") from error
        reply = of_run(await caller.service.stored(caller.progress.run.id))
        if self.name not in ("run_experiment", "run_status"):
            reply.fields["next"] = f"{self.name} did not finish in {caller.deadline_s:g} s. Call it again."
        return reply


class Registry(dict[str, Tool]):
    def add(self, effect: Effect, run_options: RunOptions = "described") -> Callable[[Handler], Handler]:
        """Register a function: its docstring describes the tool, and its `args` annotation is the schema."""

        def register(handler: Handler) -> Handler:
            name, description = handler.__name__, " ".join((getdoc(handler) or "").split())
            self[name] = Tool(name, description, get_type_hints(handler)["args"], handler, effect, run_options)
            return handler

        return register

    def __missing__(self, name: str) -> Tool:
        hint = f"{suggest(name, self)}Tools: {', '.join(self)}."
        raise UsageError("unknown_tool", f"There is no tool {name!r}.", hint)

    async def answer(self, caller: Caller, name: str, arguments: object) -> tuple[Json, bool]:
        """Return the reply, and whether it is an error. A model should read an error, not be stopped by it."""
        try:
            return await self[name].call(caller, arguments), False
        except LabError as error:
            is_of_run = {"id", "state"} <= error.context.keys()  # A sweep has an id too.
            run = {"run_id": error.context["id"], "state": error.context["state"]} if is_of_run else {}
            problem = {"kind": error.kind, "message": error.message, "hint": error.hint}
            if error.kind == "parameter":  # The hint is worded for a command line.
                problem["hint"] += " In a tool call, use `parameters` for --set, and `arguments` for words after --."
            return _fitted(caller, {**run, "error": problem}), True


def _fitted(caller: Caller, reply: Json, rest: Callable[[Json], str] = lambda _: "") -> Json:
    """Mask a reply for a model, and shorten it to fit. `truncated` names the cut fields, and `next` says what to do."""
    if caller.service.policy.is_model:
        reply = masked(reply, known_secrets(caller.service.workspace))
    while True:
        whole = reply | {"next": f"{reply['next']} {more}"} if (more := rest(reply)) else reply
        if _size(whole) <= caller.max_chars:
            return whole
        key = max(reply, key=lambda key: _size(reply[key]))
        reply[key] = _shorter(reply[key])
        reply["truncated"] = sorted({*reply.get("truncated", []), key})


def _shorter(value: Any) -> Any:
    if isinstance(value, dict):
        key = max(value, key=lambda key: _size(value[key]))
        long_enough = _size(value[key]) > 100 and isinstance(value[key], str | list | dict)
        return {**value, key: _shorter(value[key])} if long_enough else dict(list(value.items())[:-1])
    if isinstance(value, list) and len(value) == 1 and _size(value) > 100:  # An empty page would never move on.
        return [_shorter(value[0])]
    return value[: len(value) * 3 // 4]


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _english(value: Any) -> Any:
    """Drop the translations, which would double a reply."""
    if isinstance(value, dict):
        return {key: _english(item) for key, item in value.items() if key not in _TRANSLATIONS}
    return [_english(item) for item in value] if isinstance(value, list) else value


def _lean(schema: Any) -> Any:
    """Return a JSON schema without the parts that cost tokens and tell a model nothing."""
    if not isinstance(schema, dict):
        return schema
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(options) == 1:
        schema = {key: value for key, value in schema.items() if key != "anyOf"} | options[0]
    useful = {key: value for key, value in schema.items() if key not in _LIMITS and (key, value) not in _PLAIN}
    return {key: _lean(value) for key, value in useful.items() if key != "title" and value not in (None, [])}
