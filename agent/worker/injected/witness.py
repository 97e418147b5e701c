"""Loaded by `sitecustomize` into each Python process of a run. It records how the process ends, and what it writes.

A shell or a parent can hide an exit status, so the supervisor reads these records instead. The file travels alone,
and so imports nothing from the worker.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
import time
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
_OUTERMOST = ("<module>", "_run_module_as_main")  # pytest also sets `sys.last_traceback`, for errors that it caught.


def _program() -> str:
    """A file's path, a module's name, or the code of `python -c`."""
    process: Any = sys.modules.get("multiprocessing.process")
    if process and process.parent_process():  # A library's workers hand their errors to the parent.
        target = getattr(process.current_process(), "_target", None) or process.current_process()
        return str(getattr(sys.modules.get(getattr(target, "func", target).__module__), "__file__", ""))
    if sys.argv[0] in ("-c", "-m"):
        words = getattr(sys, "orig_argv", [])  # Python 3.10 and later.
        return f"{sys.argv[0]} {words[words.index(sys.argv[0]) + 1]}" if sys.argv[0] in words else sys.argv[0]
    return os.path.abspath(sys.argv[0])


class _Witness:
    def __init__(self, folder: str) -> None:
        self.path, self.program = f"{folder}/{os.getpid()}-{time.time_ns()}", _program()
        self.note("began", self.program)

    def note(self, event: str, *texts: object) -> None:
        line = "\t".join(" ".join(str(text).splitlines()).replace("\t", " ") for text in (event, os.getpid(), *texts))
        with contextlib.suppress(OSError), open(self.path, "ab") as file:
            file.write(line.encode(errors="replace") + b"\n")

    def note_end(self, status: object = 0) -> None:
        with contextlib.suppress(Exception):
            trace = getattr(sys, "last_traceback", None)
            if not status and trace and trace.tb_frame.f_back is None and trace.tb_frame.f_code.co_name in _OUTERMOST:
                status = f"{type(sys.last_value).__name__}: {sys.last_value}"
            process: Any = sys.modules.get("multiprocessing.process")
            self.note("ended", _program() if process and process.parent_process() else self.program, status)

    def record_exit_status(self) -> None:
        """Python's exit handlers are not told the status, but glibc's are. This one appends it to a file, as a byte."""
        import ctypes

        libc = ctypes.CDLL(None)
        libc.fopen.restype, on_exit = ctypes.c_void_p, libc.on_exit
        if file := libc.fopen(os.fsencode(f"{self.path}.status"), b"ae"):
            on_exit(libc.fputc, ctypes.c_void_p(file))

    def record_immediate_exits(self) -> None:
        """A worker that multiprocessing forks leaves by `os._exit`, which runs no handler."""
        leave = os._exit

        def _exit(status: int) -> Any:
            self.note_end(status)
            leave(status)

        _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
        os._exit = _exit


class _Writes:
    """An audit hook. It unshares files of the data `views`, and notes writes outside the run's `own` folder."""

    def __init__(self, witness: _Witness, views: tuple[str, ...], own: str) -> None:
        self._witness, self._views, self._own, self._sees_torch = witness, views, own, False

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            self._before(arguments[1], None)
        elif event == "open" and arguments[2] & _WRITING:
            self._before(arguments[0], arguments[2])
        elif event == "import" and not self._sees_torch and "save" in getattr(sys.modules.get("torch"), "__dict__", ()):
            self._sees_torch = True
            self._wrap_save(sys.modules["torch"])

    def _wrap_save(self, torch: Any) -> None:
        """It opens its file in C++, which no audit event shows."""
        import functools

        real = torch.save

        @functools.wraps(real)
        def save(obj: object, f: Any, *arguments: Any, **options: Any) -> Any:
            self._before(f, os.O_TRUNC)
            return real(obj, f, *arguments, **options)

        save.__module__ = "torch"
        torch.save = save

    def _before(self, file: Any, flags: int | None) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):  # TypeError: it is open already.
            folder, name = os.path.split(os.fsdecode(file))
            path = os.path.join(os.path.realpath(folder), name)
            if flags is not None and path.startswith(self._views) and not path.endswith(".unshared"):
                _unshare(path, keep=not flags & os.O_TRUNC)
            elif not path.startswith((self._own, "/dev/", "/proc/")) and "__pycache__" not in path:
                self._witness.note("wrote", path, time.time_ns())


def _unshare(path: str, keep: bool) -> None:
    """A linked file of a data set becomes the run's own before it is written."""
    if os.path.islink(path) or os.stat(path).st_nlink > 1:
        import shutil

        own = f"{path}.{os.getpid()}.unshared"
        shutil.copyfile(path if keep else os.devnull, own)
        shutil.copymode(path, own)
        os.replace(own, path)


def install(folder: str) -> None:
    witness = _Witness(folder)
    if not faulthandler.is_enabled():
        with contextlib.suppress(OSError):
            faulthandler.enable(os.open(witness.path, os.O_WRONLY | os.O_APPEND), all_threads=False)
    with contextlib.suppress(Exception):  # Without glibc, only exceptions and signals are seen.
        witness.record_exit_status()
    witness.record_immediate_exits()
    atexit.register(witness.note_end)
    if (views := os.environ.get("GPU_EXPERIMENT_VIEWS")) is not None:
        own = os.path.realpath(folder.rpartition("/.run/")[0]) + "/"
        sys.addaudithook(_Writes(witness, tuple(filter(None, views.split("\n"))), own))
