"""What a script needs: the files of its folder that go to the host, and the packages that the host must have."""

import ast
import os
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

import gpuexp
from agent.core.catalog import MAX_SOURCE_BYTES, Script
from agent.core.errors import UsageError
from agent.core.files import ignore_in_git
from agent.core.profile import credential_files
from agent.core.replies import EMPTY_FOLDER
from agent.core.settings import Settings
from agent.core.workspace import SETTINGS_FILE, Workspace, asset, is_workspace
from agent.hosts.program import INJECTED_FILES
from agent.runs.upload.credentials import is_credential
from agent.runs.upload.withheld import (
    WORKSPACE_OWN,
    Excludes,
    Reason,
    Withheld,
    git,
    is_hidden,
    paths_in,
    repository,
    top_of,
)

# Files by their path in the run's folder.
Bundle = dict[str, Path]

_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore")
NOTHING = Path(os.devnull)

_FORGIVING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def gather(
    script: Script,
    workspace: Workspace,
    settings: Settings,
    apart: Collection[Path] = (),
    named: Iterable[str] = (),
    by_user: bool = False,
    withheld: Withheld | None = None,
) -> Bundle:
    """Return the files to send with a script, and add to `withheld` those that the user should know are not sent.

    `apart` are folders of data, which are pushed separately.
    `named` are the words of a command or its arguments. If they are the user's, a file that one names is always sent.
    """
    bundle, root = {} if script.kind == "command" else {f"source/{script.entry}": script.path}, script.folder
    total_bytes, folders = 0, []
    logins = credential_files(workspace)
    withheld = {} if withheld is None else withheld
    beside = chain(_beside(script, workspace, apart, withheld), _named(root, list(named), by_user, workspace, apart))
    for path in () if script.shipped or script.by_model else beside:
        name = f"source/{path.relative_to(root).as_posix()}"
        if path.is_dir():
            folders.append(name)
            continue
        if name in bundle or path.resolve() in logins:
            continue
        bundle[name] = path
        total_bytes += path.stat().st_size
        if len(bundle) > settings.max_push_files:
            raise _too_much(script, f"more than {settings.max_push_files} files", "max_push_files")
        if total_bytes > settings.max_push_mib * 2**20:
            largest = max(bundle.values(), key=lambda path: path.stat().st_size).relative_to(root)
            raise _too_much(script, f"more than {settings.max_push_mib} MiB, much of it {largest}", "max_push_mib")
    for name in bundle:
        withheld.pop(name.removeprefix("source/"), None)
    # A script may save into a folder that it expects to be there.
    parents = set(map(os.path.dirname, [*bundle, *folders]))
    empty = [name for name in folders if name not in parents][: max(settings.max_push_files - len(bundle), 0)]
    bundle |= {f"{name}/{EMPTY_FOLDER}": NOTHING for name in empty}
    if script.shipped and script.path.parent.name == "validation":  # One of them runs the others.
        bundle |= {f"source/{path.name}": path for path in script.path.parent.glob("*.py")}
    if any(path.suffix == ".py" and _mentions_kit(path) for path in bundle.values()) or script.signature:
        bundle |= kit()
    return bundle | {f"kit/{name}": path for name, path in INJECTED_FILES.items()}


def kit() -> Bundle:
    return {f"kit/gpuexp/{path.name}": path for path in Path(gpuexp.__file__).parent.glob("*.py")}


def _mentions_kit(path: Path) -> bool:
    with path.open("rb") as file:
        return b"gpuexp" in file.read(2**20)


def _too_much(script: Script, what: str, setting: str) -> UsageError:
    hint = f"Give data with --data DIR, list the rest in a .gitignore there, or raise {setting} in {SETTINGS_FILE}."
    return UsageError("too_large", f"The folder {script.folder}, which goes with {script.name}, holds {what}.", hint)


def _named(
    root: Path, words: list[str], by_user: bool, workspace: Workspace, apart: Collection[Path]
) -> Iterator[Path]:
    """Yield the files that the words name. A model may name only a program, as ./NAME, which git may well ignore."""
    barred = [*apart, workspace.drafts, *(workspace.root / name for name in WORKSPACE_OWN)]
    for name in paths_in(words):
        path = root / name
        if os.path.isabs(name) or name.startswith("../") or not os.path.isfile(path) or not os.access(path, os.R_OK):
            continue
        if any(place.is_relative_to(folder) for place in (path, path.resolve()) for folder in barred):
            continue
        if any(_is_environment(root / parent) for parent in Path(name).parents[:-1]):
            continue
        is_program = f"./{name}" in words and os.access(path, os.X_OK) and _may_follow(path)
        if by_user or (is_program and not is_hidden(Path(name)) and not is_credential(path)):
            yield path


def _beside(script: Script, workspace: Workspace, apart: Collection[Path], withheld: Withheld) -> Iterator[Path]:
    """Yield the files in the script's folder that may be sent, and the folders that must exist even if empty."""
    root = script.folder
    if root == workspace.hosts:
        return
    # These folders hold much that has nothing to do with the script.
    shared = root in (Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path(root.anchor))
    # What a run has stored was chosen then, however git treats the copy.
    top = root if root.is_relative_to(workspace.runs) else top_of(root, workspace)
    excludes = Excludes(top)
    # A script in an ignored folder, such as scratch/, still needs its modules.
    if excludes.rule(script.path):
        places = [folder for folder in reversed(script.path.parents) if folder.is_relative_to(root)]
        excludes = Excludes(top, next(filter(excludes.covers, places), None))
    pending = [root]
    while pending:
        folder = pending.pop()
        own = WORKSPACE_OWN if folder == workspace.root or is_workspace(folder) else ()
        for path in sorted(folder.iterdir()):
            if path.name in own or path in apart or not os.access(path, os.R_OK):
                continue
            name = path.relative_to(root).as_posix()
            if path.is_dir():
                # A model's source runs only under its own name.
                if path == workspace.drafts or is_hidden(Path(path.name)) or not _is_wanted(path, shared):
                    continue
                if excludes.rule(path, True) and not _is_empty_folder(path):
                    withheld[f"{name}/"] = Reason.EXCLUDED
                    continue
                pending.append(path)
                # Not if its files are only withheld: a script may take the folder as a sign that they are there.
                if _is_empty_folder(path) or any(os.path.exists(path / mark) for mark in _PLACEHOLDERS):
                    yield path
            elif path.is_file() and (path.suffix == ".py" or not shared):
                if is_credential(path):
                    withheld[name] = Reason.CREDENTIAL
                elif is_hidden(Path(path.name)) or not _may_follow(path):
                    continue
                elif excludes.rule(path) or (path.is_symlink() and excludes.rule(path.resolve())):
                    withheld[name] = Reason.EXCLUDED
                else:
                    yield path


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def _is_wanted(folder: Path, shared: bool) -> bool:
    if _is_environment(folder):
        return False
    if folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents):
        return False
    return (folder / "__init__.py").exists() or not (shared or folder.is_symlink())


def _is_empty_folder(path: Path) -> bool:
    """Whether a folder holds only more folders, and hidden files such as .gitkeep."""
    return path.is_dir() and all(name.startswith(".") for _, _, names in os.walk(path) for name in names)


def _may_follow(path: Path) -> bool:
    """Whether a file is no link, or a link to a module or to a file beside it. Any other target may be private."""
    if not path.is_symlink():
        return True
    target = path.resolve()
    return not is_hidden(Path(target.name)) and (target.suffix == ".py" or target.parent == path.parent)


def keep_from_git(folder: Path, script: Script, bundle: Bundle, workspace: Workspace) -> None:
    """In a run's `folder`, have git ignore the copies of credentials, and of files that it ignores where they are."""
    names, excludes = [], dict[Path, Excludes]()
    for name, path in () if script.shipped else bundle.items():
        if name.startswith("source/") and name != f"source/{script.entry}" and path != NOTHING:
            root = path.parents[name.count("/") - 1]
            if root not in excludes:
                excludes[root] = Excludes(top_of(root, workspace))
            if is_credential(path) or is_hidden(path.relative_to(root)) or excludes[root].rule(path):
                names.append(name)
    ignore_in_git(folder, names)


def git_commit(script: Script) -> str | None:
    top = repository(script.path.parent)
    # A shipped experiment may lie in a virtual environment inside an unrelated repository.
    if top is None or (script.shipped and top != asset("")):
        return None
    return git(top, "rev-parse", "HEAD") or None


def needed_packages(script: Script, workspace: Workspace) -> dict[str, str]:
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
