"""Imports the worker from memory. The client fills in SOURCES, which makes this file the whole program."""

from __future__ import annotations

import importlib
import marshal
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

SOURCES: dict[str, str] = {}


class Importer:
    def __init__(self, compiled: dict[str, CodeType]) -> None:
        self._compiled = compiled

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in SOURCES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in SOURCES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return SOURCES[name]

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in self._compiled:
            self._compiled[name] = compile(SOURCES[name], f"<worker>/{name}", "exec", dont_inherit=True)
        exec(self._compiled[name], module.__dict__)

    def compiled(self) -> bytes:
        """Return the modules that have been compiled so far, which a supervisor then need not compile again."""
        return marshal.dumps(self._compiled.copy())


if __name__ == "__main__":
    sys.meta_path.insert(0, Importer(marshal.loads(sys.stdin.buffer.read()) if "--compiled" in sys.argv else {}))
    if len(sys.argv) > 1:
        importlib.import_module("agent.worker.run.supervisor").main(sys.argv[1])
    else:
        # The bootstrap leaves this program's text in PROGRAM, and each run gets a copy as its supervisor.
        importlib.import_module("agent.worker.serve").main(globals()["PROGRAM"])
