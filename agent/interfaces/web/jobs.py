"""What a button starts. It goes on in the server, so that no request waits for a host and a reload loses nothing."""

import asyncio
import logging
import os
import shlex
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from agent.core import catalog
from agent.core.errors import LabError, UsageError
from agent.core.events import Progress, Step
from agent.core.run import Run
from agent.core.settings import Strict
from agent.service import Json, Service

MAX_KEPT, MAX_AT_ONCE = 50, 20


class Order(Strict):
    """A form's fields. One that is left out keeps its default, or the earlier run's value."""

    action: Literal["start", "rerun", "resume", "cancel", "verify", "forget", "restore", "fetch", "confirm"]
    run: str = ""
    other: str = ""
    experiment: str = ""
    host: str | None = None
    arguments: str | None = Field(default=None, max_length=100_000)
    parameters: dict[str, str] = {}
    command: str | None = None
    name: str | None = None
    why: str | None = None
    size: str | None = None

    @property
    def options(self) -> Json:
        options = self.model_dump(include={"host", "parameters", "command", "name", "why", "size"}, exclude_none=True)
        try:
            return options | ({} if self.arguments is None else {"arguments": shlex.split(self.arguments)})
        except ValueError as error:
            raise UsageError("arguments", "The arguments have an open quote.", "Close it, as in a shell.") from error


@dataclass
class Job(Progress):
    id: int
    action: str
    about: str  # The run that it acts on.
    state: Literal["running", "done", "failed"] = "running"
    detail: str = ""
    started: str | None = None  # The run or the study that it has started.
    is_study: bool = False
    error: dict[str, str] | None = None

    def step(self, step: Step, detail: str) -> None:
        if not self.is_study:
            self.detail = f"{step}: {detail}"

    def heading(self, text: str) -> None:
        self.detail = text

    def following(self, run: Run) -> None:
        if run.id != self.about:
            self.started, self.is_study = run.part_of or run.id, run.part_of is not None

    def as_json(self) -> Json:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _work(service: Service, order: Order, job: Job) -> Awaitable[Any]:
    run = order.run
    starting: Json = order.options | {"detach": True, "progress": job}
    actions: dict[str, Callable[[], Awaitable[Any]]] = {
        "start": lambda: service.run(_program(service, order.experiment.strip()), **starting),
        "rerun": lambda: service.rerun(run, **starting),
        "resume": lambda: service.run(resume=run, **starting),
        "cancel": lambda: service.cancel(run, progress=job),
        "verify": lambda: service.verify(run, progress=job),
        "forget": lambda: service.forget(run, progress=job),
        "restore": lambda: service.forget(run, undo=True, progress=job),
        "fetch": lambda: service.fetch_files(run),
        "confirm": lambda: service.confirm(run, order.other, progress=job),
    }
    return actions[order.action]()


def _program(service: Service, typed: str) -> str:
    if not catalog.is_path(typed):
        return typed
    root = service.workspace.root.resolve()
    if not (path := Path(os.path.realpath(root / typed.replace("\0", "?")))).is_relative_to(root):
        raise UsageError("not_allowed", f"{typed} is outside the workspace.", "Start it with `gpu-experiment run`.")
    return str(path)


class Jobs:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._count = int(1000 * time.time())  # A tab that outlives the server must not take a new job for an old one.
        self._jobs: list[tuple[Job, asyncio.Task[None]]] = []

    def start(self, order: Order) -> Job:
        if sum(not task.done() for _, task in self._jobs) >= MAX_AT_ONCE:
            raise UsageError("too_large", f"{MAX_AT_ONCE} actions are under way.", "Wait for one of them to end.")
        self._count += 1
        job = Job(self._count, order.action, order.run)
        self._jobs = [(old, task) for old, task in self._jobs if not task.done() or old.id > self._count - MAX_KEPT]
        self._jobs.append((job, asyncio.create_task(self._do(order, job))))
        return job

    async def _do(self, order: Order, job: Job) -> None:
        try:
            await _work(self._service, order, job)
            job.state = "done"
        except LabError as error:
            job.state, job.error = "failed", error.as_json()["error"]
        except Exception as error:  # Otherwise the page would wait for ever.
            logging.getLogger("gpu-experiment").exception("%s failed", order.action)
            job.state, job.error = "failed", {"message": repr(error), "hint": "The terminal has the traceback."}

    def as_json(self) -> list[Json]:
        return [job.as_json() for job, _ in self._jobs]

    async def close(self) -> None:
        """The runs themselves go on."""
        for _, task in self._jobs:
            task.cancel()
        await asyncio.gather(*(task for _, task in self._jobs), return_exceptions=True)
