"""`check --script`: the packages that a script needs from the host, read without running it."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from agent.core.catalog import MAX_SOURCE_BYTES, Script
from agent.core.errors import UsageError
from agent.core.settings import Settings
from agent.core.workspace import Workspace
from agent.runs.upload.bundle import gather

_FORGIVING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def needed(script: Script, workspace: Workspace) -> dict[str, str]:
    """Return each top-level package, with the first file that imports it. The script's own modules are followed."""
    if script.kind != "python":
        raise UsageError("script", f"{script.path} is not Python, so it has no imports.", "Name the .py file it runs.")
    if script.syntax_error:
        raise script.refuse_syntax(script.syntax_error)
    # Nothing is sent, so data beside the script is no reason to refuse.
    bundle = gather(script, workspace, Settings(max_push_mib=2**40, max_push_files=Settings().max_data_files))
    sources = {name.removeprefix("source/"): path for name, path in bundle.items() if name.endswith(".py")}
    sources[script.entry] = script.path
    folders = {str(parent) for name in sources for parent in PurePosixPath(name).parents}
    roots = [PurePosixPath(script.entry).parent, PurePosixPath(), PurePosixPath("kit")]
    packages: dict[str, str] = {}
    pending = [script.entry]
    for file in pending:
        for level, parts in _imports(sources[file].read_bytes()[:MAX_SOURCE_BYTES]):
            bases = PurePosixPath(file).parents[level - 1 : level] if level else roots
            stems = [str(base.joinpath(*parts[:end])) for base in bases for end in range(1, len(parts) + 1)]
            own = [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py") if name in sources]
            pending += [name for name in dict.fromkeys(own) if name not in pending]
            if not (level or own or folders.intersection(stems)):
                packages.setdefault(parts[0], file.removeprefix("kit/"))
    return packages


def _imports(source: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield each import's level and name, unless it is optional or for type checkers only."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from ((0, name.name.split(".")) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, [*filter(None, (node.module or "").split(".")), n.name]) for n in node.names)
        elif isinstance(node, ast.Try) and any(_forgives(handler) for handler in node.handlers):
            pending += node.finalbody
        elif isinstance(node, ast.If) and "TYPE_CHECKING" in _names(node.test):
            pending += node.orelse
        elif not (isinstance(node, ast.With) and any(_FORGIVING & _names(item) for item in node.items)):
            pending += ast.iter_child_nodes(node)


def _forgives(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _FORGIVING & _names(handler.type)
    return bool(catches) and not isinstance(handler.body[-1], ast.Raise)


def _names(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}
