"""Runs a script as Python would, and profiles a window of it.

python capture.py --mode torch|values|accesses --out DIR -- script.py ARGS
"""

from __future__ import annotations

import os
import sys

# Python put this folder first on the path, where the kit's modules would hide others of the same name.
_HERE = os.path.dirname(os.path.realpath(__file__))
_ADDED = __name__ == "__main__" and os.path.realpath(sys.path[0]) == _HERE
if _ADDED:
    del sys.path[0]


def run_as_main(script: str, arguments: list[str]) -> None:
    """runpy would put its own frames in tracebacks, and take `__main__` away before threads and exit handlers end."""
    import builtins
    from importlib.machinery import SourceFileLoader
    from types import ModuleType

    path = os.path.join(os.getcwd(), script)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        sys.exit(2)
    sys.argv = [script, *arguments]
    if _ADDED:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(
        __file__=path, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        # Python itself reports it and chooses the exit status; only this file's frames are left out.
        report, frames = sys.excepthook, error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(frames), frames)
        raise


def main() -> None:
    import argparse

    parser = argparse.ArgumentParser(description="Run a script, and profile a window of it.")
    parser.add_argument("--mode", choices=("torch", "values", "accesses"), default="torch")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--root", default=".", metavar="DIR", help="for accesses, where the names of files start")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps to record (default 5)")
    about = "a window's length without steps (default 1); for accesses, the time for unsampled programs (default 60)"
    parser.add_argument("--seconds", type=float, help=about)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- script.py ARGS")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    seconds = (60 if options.mode == "accesses" else 1) if options.seconds is None else options.seconds
    if not command or options.steps < 1 or not 0 < seconds <= 600:
        parser.error("give a script after --, at least 1 step, and between 0 and 600 seconds")
    try:
        os.makedirs(options.out, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.out}: {error.strerror}")

    sys.path.append(os.path.dirname(_HERE))
    from gpuexp.capture_interpreted import Interpreted
    from gpuexp.capture_window import Window

    sys.path.pop()
    out = os.path.abspath(options.out)
    capture: Interpreted | Window
    if options.mode == "accesses":
        capture = Interpreted(out, seconds, options.root)
    else:
        capture = Window(options.mode, out, options.steps, seconds)
    capture.arm()
    try:
        run_as_main(command[0], command[1:])
    finally:
        capture.finish()


if __name__ == "__main__":
    main()
