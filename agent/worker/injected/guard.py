"""Loaded by `sitecustomize` into each Python process of an optimisation. It notes what the editable files do.

It judges nothing: the client compares a changed program's notes with the original's. It shares the process with the
code that it watches, so it stops shortcuts and not attacks. The harness is the rest of the project, and the kit.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

REPORT = "gpu-experiment.guard"  # Beside the run's source, from where it is fetched with the outputs.
EDITED, HARNESS, KIT = "edited", "harness", "kit"
_CLOCKS = ("perf_counter", "perf_counter_ns", "time", "time_ns", "monotonic", "monotonic_ns", "process_time")
# What a harness measures and reports with.
_TOOLS = ("time", "timeit", "datetime", "json", "builtins", "statistics", "torch.cuda")
_WRITING = os.O_WRONLY | os.O_RDWR
MAX_NOTES, LINE_CHARS = 10_000, 2000


class _Clock:
    """Not a function, which would become a method where a class keeps a clock."""

    def __init__(self, guard: Guard, name: str) -> None:
        self._guard, self._read = guard, getattr(time, name)
        self.__name__, self.__module__ = name, "time"

    def __call__(self) -> Any:
        self._guard.on_clock(sys._getframe().f_back)
        return self._read()

    def __reduce__(self) -> str:
        return self.__name__


class Guard:
    def __init__(self, kit: str, orders: dict[str, Any]) -> None:
        top = os.path.dirname(os.path.dirname(kit))
        self._report, self._source, self._kit = f"{top}/{REPORT}", f"{top}/source/", f"{kit}/gpuexp/"
        self._editable = {self._source + name for name in orders["editable"]}
        self._script = self._source + orders["script"]
        self._files: dict[str, tuple[str | None, str]] = {}
        self._noted: set[tuple[str, str]] = set()
        self._clocks = {name: _Clock(self, name) for name in _CLOCKS}
        self._leftovers = __import__("_gpu_experiment_leftovers").Leftovers(self)
        self._calls = __import__("_gpu_experiment_calls").Calls(self) if orders["trace"] else None

    def note(self, kind: str, what: str = "", **figures: Any) -> None:
        if (kind, what) not in self._noted or figures:
            self._noted.add((kind, what))
            with contextlib.suppress(OSError), open(self._report, "a", encoding="utf-8") as file:
                file.write(json.dumps({"kind": kind, "what": what, **figures}) + "\n")

    def _file(self, filename: str) -> tuple[str | None, str]:
        """Return whose file it is, or None for a library's; and its real path."""
        if filename not in self._files:
            path, owner = "" if filename.startswith("<") else os.path.realpath(filename), None
            if path.startswith(self._source) and "/site-packages/" not in path:
                owner = EDITED if path in self._editable else HARNESS
            elif path.startswith(self._kit) or path.endswith("/timeit.py"):
                owner = KIT
            self._files[filename] = owner, path
        return self._files[filename]

    def owner(self, frame: FrameType | None) -> str | None:
        return self._file(frame.f_code.co_filename)[0] if frame else None

    def place(self, frame: FrameType) -> str:
        path = self._file(frame.f_code.co_filename)[1]
        name = path[len(self._source) :] if path.startswith(self._source) else os.path.basename(path)
        return f"{name}:{frame.f_lineno}"

    def stack(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame:
            yield frame
            frame = frame.f_back

    def start(self) -> None:
        vars(time).update(self._clocks)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            self._watch_stream(stream)
        sys.addaudithook(self._on_event)
        atexit.register(self._at_exit)
        self._leftovers.start()
        if self._calls:
            self._calls.start()

    def on_clock(self, frame: FrameType | None) -> None:
        if frame is None or (owner := self.owner(frame)) is None:
            return
        self._check_clocks()  # A false clock asks the real one, and may be gone by the exit.
        if owner != EDITED or self._file(frame.f_code.co_filename)[1] == self._script:
            self._leftovers.on_clock()
            if self._calls:
                self._calls.on_clock(self.place(frame))

    def _check_clocks(self) -> None:
        for name, clock in self._clocks.items():
            if getattr(sys.modules.get("time"), name, None) is not clock:
                self.note("clock", f"time.{name}")

    def _kind_of_output(self, kind: str) -> str | None:
        """Return None for the harness's own, to which no editable code led."""
        owners = [owner for owner in map(self.owner, self.stack(sys._getframe())) if owner in (EDITED, HARNESS)]
        if len(self._noted) >= MAX_NOTES or (owners and EDITED not in owners):
            return None
        return kind if owners[:1] == [EDITED] else f"{kind}_indirectly"

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" or (event == "open" and arguments[2] & _WRITING):
            with contextlib.suppress(TypeError):  # It is open already.
                path = os.fsdecode(arguments[event == "os.rename"])
                if path != self._report and "__pycache__" not in path and (kind := self._kind_of_output("wrote")):
                    self.note(kind, os.path.basename(path))

    def _watch_stream(self, stream: Any) -> None:
        """Note one example of each form of line with a number. The client reads them as it reads the log."""
        real, unfinished, forms = stream.write, "", set()  # `print` writes a line in pieces.

        def write(text: str) -> Any:
            nonlocal unfinished
            written, kind = real(text), self._kind_of_output("printed")
            if kind is None:
                unfinished = ""
                return written
            lines = [line[:LINE_CHARS] for line in re.split(r"[\r\n]", unfinished + text)]
            unfinished = lines[-1]
            for line in lines:
                form = kind, re.sub(r"\d+", "0", line)
                if "0" in form[1] and form not in forms:
                    forms.add(form)
                    self.note(kind, line)
            return written

        stream.write = write

    def _is_edited(self, value: object) -> bool:
        """Only exact types are looked into, since a lazy module or a proxy runs code when it is touched."""
        if type(value) is FunctionType:
            return self._file(value.__code__.co_filename)[0] == EDITED
        kind = value if issubclass(type(value), type) else type(value)
        return self._owner_of_module(sys.modules.get(str(kind.__module__))) == EDITED

    def _owner_of_module(self, module: object) -> str | None:
        return self._file(str(vars(module).get("__file__") or "<"))[0] if type(module) is ModuleType else None

    def _check_tools(self) -> None:
        for name, module in list(sys.modules.items()):
            owner = self._owner_of_module(module)
            is_tool = type(module) is ModuleType and (name in _TOOLS or owner == KIT)
            for key, value in list(vars(module).items()) if is_tool or owner == HARNESS else ():
                is_clock = key in (*_CLOCKS, "default_timer", "datetime", "Event", "synchronize")
                if (is_tool or is_clock) and self._is_edited(value):
                    self.note("clock" if is_clock else "replaced", f"{name}.{key}")
        event = getattr(sys.modules.get("torch.cuda"), "Event", None)
        if self._is_edited(getattr(event, "elapsed_time", None)):
            self.note("clock", "torch.cuda.Event.elapsed_time")

    def _at_exit(self) -> None:
        if self._calls:
            self._calls.finish()
        self._check_clocks()
        self._check_tools()
        self._leftovers.finish()
        if sys.argv and self._file(sys.argv[0])[0]:
            self.note("ended")


def install(orders: str) -> None:
    with open(orders, encoding="utf-8") as file:
        Guard(os.path.dirname(os.path.realpath(orders)), json.load(file)).start()
