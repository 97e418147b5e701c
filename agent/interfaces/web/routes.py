"""The page's calls: `POST /api/NAME` with a JSON object. Each calls `Service`, and its reply is masked."""

import asyncio
import hashlib
import json
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from pydantic import ValidationError, validate_call
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from agent.core.errors import LabError, UsageError, storage_errors
from agent.core.secrets import known_secrets, masked
from agent.core.settings import Lang, validate
from agent.interfaces.web.jobs import Jobs, Order
from agent.interfaces.web.markdown import as_html
from agent.service import Json, Service

MAX_REQUEST_BYTES = 2**20
_ENCODER = msgspec.json.Encoder(enc_hook=lambda numbers: numbers.tolist())  # NaN becomes null.
Handler = Callable[..., Awaitable[Any]]


class Routes:
    def __init__(self, service: Service) -> None:
        self._service, self.jobs = service, Jobs(service)
        handlers: list[Handler] = [self.overview, self.table, self.columns, self.table_csv, self.curves]
        handlers += [self.curves_csv, self.run, self.log, self.file, self.diff, self.studies, self.study, self.hosts]
        handlers += [
            self.news,
            self.retry,
            self.choices,
            self.notes,
            self.note,
            self.add_to_note,
            self.search,
            self.act,
        ]
        self.all = [Route(f"/api/{one.__name__}", self._endpoint(one), methods=["POST"]) for one in handlers]

    def _endpoint(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        checked = validate_call(handler)

        async def endpoint(request: Request) -> Response:
            try:
                with storage_errors():
                    reply, status = await checked(**await _arguments(request)), 200
            except ValidationError:
                error = UsageError("arguments", f"{handler.__name__} was given wrong arguments.", "Reload the page.")
                reply, status = error.as_json(), 400
            except LabError as error:
                reply, status = {"error": error.as_json()["error"]}, 400
            if isinstance(reply, Response):
                return reply
            body = await asyncio.to_thread(self._encoded, reply)
            version = hashlib.sha1(body, usedforsecurity=False).hexdigest()
            if request.headers.get("x-have") == version and status == 200:
                return Response(status_code=204)  # The page has it already.
            return Response(body, status, {"X-Version": version}, "application/json")

        return endpoint

    def _encoded(self, reply: Any) -> bytes:
        reply = masked(reply, known_secrets(self._service.workspace))
        try:
            return _ENCODER.encode(reply)
        except UnicodeEncodeError:  # A file's name that is not UTF-8.
            return json.dumps(reply).encode()

    async def overview(self) -> Json:
        workspace, unreachable = self._service.workspace, self._service.follower.unreachable()
        return {"workspace": str(workspace.root), "jobs": self.jobs.as_json(), "unreachable": unreachable}

    async def table(self, query: Json, have: list[int]) -> Json:
        """A row that the page has comes as its `version` alone."""
        found = (await self._service.table(**query)).as_json()
        rows = [{"version": zlib.crc32(ascii(row).encode())} | row for row in found["rows"]]
        return found | {"rows": [{"version": row["version"]} if row["version"] in have else row for row in rows]}

    async def columns(self) -> list[Json]:
        return [column._asdict() for column in (await self._service.table(limit=1)).known.values()]

    async def table_csv(self, query: Json) -> Response:
        found = await self._service.table(**query)
        return Response(await asyncio.to_thread(found.as_csv, self._service.workspace), media_type="text/csv")

    async def curves(self, request: Json) -> Json:
        self._service.follower.latest()  # Someone is looking, so result files are worth copying.
        return await self._service.curves(**request)

    async def curves_csv(self, request: Json) -> Response:
        return StreamingResponse(self._service.curves_csv(**request), media_type="text/csv")

    async def run(self, id: str, lang: Lang) -> Json:
        return await self._service.details(id, lang)

    async def news(self, id: str) -> Json:
        """Apart from `run`, since it changes with every step."""
        return self._service.follower.news_of(id)

    async def log(self, id: str, after: int | None = None, before: int | None = None) -> Json:
        return await self._service.read_log(id, after=after, before=before)

    async def file(self, path: str) -> Json:
        return await self._service.read_file(path)

    async def diff(self, a: str, b: str) -> Json:
        return await self._service.diff(a, b)

    async def studies(self) -> list[Json]:
        return await self._service.studies()

    async def study(self, id: str, lang: Lang) -> Json:
        return await self._service.study(id, lang)

    async def hosts(self) -> list[Json]:
        return await self._service.follower.hosts()

    async def retry(self, host: str) -> Json:
        self._service.follower.retry(host)
        return {}

    async def choices(self) -> Json:
        """What the form for a new run offers."""
        hosts = [{"name": host["name"], "default": host["default"]} for host in await self._service.hosts()]
        return {"hosts": hosts, "experiments": await self._service.experiments()}

    async def notes(self) -> list[Json]:
        return await self._service.notes()

    async def note(self, wanted: str) -> Json:
        return await asyncio.to_thread(_rendered, await self._service.note(wanted))

    async def add_to_note(self, wanted: str, words: str) -> Json:
        return await asyncio.to_thread(_rendered, await self._service.add_to_note(wanted, words))

    async def search(self, text: str) -> Json:
        return await self._service.for_model().search(text, 50)  # Then no secret is matched, or cut in two.

    async def act(self, order: Json) -> Json:
        return self.jobs.start(validate(Order, order, "usage", "the form")).as_json()


async def _arguments(request: Request) -> Json:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise UsageError("too_large", "The request is over 1 MiB.", "Send less.")
    try:
        return msgspec.json.decode(body or b"{}", type=Json)
    except (ValueError, RecursionError) as error:
        raise UsageError("arguments", "The request is not a JSON object.", "Reload the page.") from error


def _rendered(note: Json) -> Json:
    """The text was masked as Markdown. As `Raw` it is not masked again, which could cut through a tag."""
    parts = {"html": (note["text"], note["path"]), "own_html": (note["own_words"], note["shared_path"] or "")}
    html = {key: msgspec.Raw(json.dumps(as_html(*part))) for key, part in parts.items()}
    return {"path": note["path"], "shared_path": note["shared_path"], **html}
