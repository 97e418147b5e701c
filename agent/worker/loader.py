"""Imports the worker from memory. The client fills in SOURCES, which makes this file the whole program."""

from __future__ import annotations

import importlib
import marshal
import os
import sys
import zlib
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

SOURCES: dict[str, str] = {}
LEAST_FREE_BYTES = 64 * 2**20  # The cache must not take the room in which a run records its start and end.


class Importer:
    def __init__(self, compiled: dict[str, CodeType]) -> None:
        self._compiled = compiled
        self._cache, self._cached_modules = "", 0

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

    def use_cache(self, path: str) -> None:
        """Take the modules that an earlier connection compiled. The checksum reveals what a power cut leaves."""
        self._cache = path
        if os.access(path, os.R_OK):
            with open(path, "rb") as file:
                checksum, code = file.read(4), file.read()
            if code and checksum == zlib.crc32(code).to_bytes(4, "big"):
                self._compiled.update(marshal.loads(code))
                self._cached_modules = len(self._compiled)

    def update_cache(self) -> None:
        if self._cache and len(self._compiled) > self._cached_modules:
            disk = os.statvfs(os.path.dirname(self._cache))
            if disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES:
                return
            self._cached_modules, code = len(self._compiled), self.compiled()
            with open(f"{self._cache}.{os.urandom(4).hex()}.part", "wb") as file:
                file.write(zlib.crc32(code).to_bytes(4, "big") + code)
            os.replace(file.name, self._cache)


if __name__ == "__main__":
    sys.meta_path.insert(0, Importer(marshal.loads(sys.stdin.buffer.read()) if "--compiled" in sys.argv else {}))
    if len(sys.argv) > 1:
        importlib.import_module("agent.worker.run.supervisor").main(sys.argv[1])
    else:
        # The bootstrap leaves this program's text in PROGRAM, and each run gets a copy as its supervisor.
        importlib.import_module("agent.worker.serve").main(globals()["PROGRAM"])
