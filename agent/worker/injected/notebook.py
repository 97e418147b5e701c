"""Executes a Jupyter notebook: python notebook.py FILE [--NAME VALUE]... The client uses it to check parameters.

Each cell's text output goes to the log as it comes. The executed copy is saved after each cell, and after a failure.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_MAGIC = re.compile(r"(?m)^([ \t]*)((\w+ *= *)?[%!?].*|[\w.]+\?+$)")
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time|capture|prun|writefile)")
_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


def python_of(cell: dict[str, Any]) -> str:
    """Return a cell's Python, with each line of IPython's own syntax made a `pass`. Nothing if it does not parse."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "code" and not _OTHER_LANGUAGE.match(source):
        for code in (source, _MAGIC.sub(r"\1pass", source)):
            with contextlib.suppress(SyntaxError, ValueError):
                ast.parse(code)
                return code
    return ""


def parameters(notebook: dict[str, Any]) -> dict[str, tuple[dict[str, Any], ast.expr]]:
    """Return the cell and the value of each name's first assignment. A cell tagged `parameters` comes first."""
    found: dict[str, tuple[dict[str, Any], ast.expr]] = {}
    for cell in sorted(
        notebook["cells"], key=lambda cell: "parameters" not in cell.get("metadata", {}).get("tags", ())
    ):
        for node in ast.parse(python_of(cell)).body:
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        found.setdefault(target.id, (cell, node.value))
    return found


def pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the names and values of `--NAME VALUE`, `--NAME=VALUE` and `NAME=VALUE`."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.lstrip("-").partition("=")
        yield name.replace("-", "_"), value if equals else next(rest, "True")


def _literal(text: str, default: ast.expr) -> str:
    if isinstance(default, ast.Constant) and isinstance(default.value, str):
        return repr(text)
    try:
        return repr(ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text)))
    except (ValueError, SyntaxError):
        return repr(text)


def assign(notebook: dict[str, Any], name: str, text: str) -> None:
    """Replace the value in the assignment itself, so that what the same cell derives from it changes too."""
    cell, old = parameters(notebook)[name]
    lines = "".join(cell["source"]).encode().splitlines(keepends=True)
    before = b"".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
    last = (old.end_lineno or old.lineno) - 1
    after = lines[last][old.end_col_offset :] + b"".join(lines[last + 1 :])
    cell["source"] = before.decode() + _literal(text, old) + after.decode()


def _show(message: dict[str, Any]) -> None:
    content, kind = message["content"], message["msg_type"]
    if kind == "stream":
        print(content["text"], end="", flush=True)
    elif kind in ("execute_result", "display_data"):
        print(content["data"].get("text/plain", ""), flush=True)
    elif kind == "error":
        print(_ESCAPE.sub("", "\n".join(content["traceback"])), flush=True)


def main(path: str, *words: str) -> None:
    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    class Client(NotebookClient):
        def process_message(self, msg: Any, cell: Any, cell_index: int) -> Any:
            _show(msg)
            return super().process_message(msg, cell, cell_index)

    notebook = nbformat.read(path, as_version=4)
    for name, text in pairs(list(words)):
        assign(notebook, name, text)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    executed = f"{os.path.splitext(path)[0]}.out.ipynb"

    def save(**_: Any) -> None:
        nbformat.write(notebook, f"{executed}.part")
        os.replace(f"{executed}.part", executed)

    def stop(number: int, _: object) -> None:
        save()
        os._exit(128 + number)

    # With no folders of kernels, this Python is the kernel, whatever the notebook or the host's Jupyter would choose.
    # Its sockets are files in a private folder, which other users of the host cannot listen to.
    with tempfile.TemporaryDirectory() as sockets:
        kernels = KernelSpecManager(kernel_dirs=[])
        manager = AsyncKernelManager(kernel_spec_manager=kernels, transport="ipc", ip=f"{sockets}/k")
        os.environ["IPYTHONDIR"] = sockets
        client = Client(notebook, km=manager, on_cell_executed=save)
        client.on_notebook_start = lambda **_: signal.signal(signal.SIGTERM, stop)  # In place of nbclient's own.
        try:
            client.execute(cleanup_kc=True)
        except CellExecutionError as error:
            sys.exit(f"{error.ename}: {error.evalue}")
        finally:
            save()


if __name__ == "__main__":
    main(*sys.argv[1:])
