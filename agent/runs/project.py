"""The project that a script belongs to: its top folder, and the folders that its own packages are imported from."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agent.core.catalog import Script
from agent.core.spec import RunSpec
from agent.runs.environment.manifest import pyproject_in, setting
from agent.runs.environment.requirements import Declared

_MARKERS = ("pyproject.toml", "requirements.txt", "uv.lock", "setup.py", ".project-root")


def is_shared(folder: Path) -> bool:
    """Whether a folder holds much that has nothing to do with a script in it."""
    return folder in (Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path(folder.anchor))


def place(script: Script, typed_in: Path, within: Path | None) -> Script:
    """Put a script in its project, to start where the command was typed. No more than `within` may be sent."""
    root = project_of(script.path.parent)
    if root is None:
        return replace(script, root=typed_in if script.kind == "command" else None)
    root = within if within and not root.is_relative_to(within) else root
    start = script.path.parent if script.kind == "notebook" else typed_in  # As Jupyter does.
    return starting_in(replace(script, root=root, in_project=True), start if start.is_relative_to(root) else root)


def starting_in(script: Script, folder: Path) -> Script:
    return replace(script, cwd="/".join(folder.relative_to(script.folder).parts))


def with_relative_paths(spec: RunSpec, script: Script) -> RunSpec:
    """Make arguments such as $PWD/config.yaml lead into the run's copy, since another machine has no such path."""
    if script.root is None:
        return spec
    inside = re.compile(rf"(?:^|(?<==)){re.escape(str(script.root))}(?:/[^,]*)?$")
    start = script.root / script.cwd
    arguments = [inside.sub(lambda path: os.path.relpath(path[0], start), word) for word in spec.arguments]
    return spec if arguments == spec.arguments else spec.model_copy(update={"arguments": arguments})


def project_of(folder: Path) -> Path | None:
    """Return the top of the git repository that holds `folder`, or else the nearest folder with a project's files."""
    above = []
    for parent in (folder, *folder.parents):
        if is_shared(parent):  # A home folder may be a repository of dotfiles.
            break
        if os.path.exists(parent / ".git"):
            return parent
        above.append(parent)
    return next((parent for parent in above if any(os.path.isfile(parent / name) for name in _MARKERS)), None)


@dataclass(frozen=True)
class ImportPath:
    """The folders, from the root, that a run imports the project's own packages from."""

    first: list[str]  # On PYTHONPATH. They beat any installed copy.
    last: list[str]  # After the libraries, which they might hide, but before any editable install.

    @property
    def folders(self) -> list[str]:
        return [*self.first, *self.last]


def import_path(script: Script, declared: Declared) -> ImportPath:
    if script.shipped or script.by_model or is_shared(root := script.folder):
        return ImportPath(["."] if script.root else [], [])
    first = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    first += [root] if script.root and not script.in_project else []
    last: list[Path] = []
    libraries = {*sys.stdlib_module_names, *(name.replace("-", "_") for name in declared.names)}
    for project in dict.fromkeys([*declared.projects, root]):
        can_be_installed = project in declared.projects and declared.projects[project].name
        for folder in filter(Path.is_dir, _package_folders(project)):
            is_safe = (folder != project or can_be_installed) and libraries.isdisjoint(_modules_in(folder))
            (first if is_safe else last).append(folder)

    def names(folders: list[Path]) -> list[str]:
        return [path.relative_to(root).as_posix() for path in dict.fromkeys(folders) if path.is_relative_to(root)]

    return ImportPath(names(first), names([folder for folder in last if folder not in first]))


def _modules_in(folder: Path) -> set[str]:
    return {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}


def _package_folders(project: Path) -> Iterator[Path]:
    """Yield the folders that the usual build backends take packages from."""
    tools = pyproject_in(project).get("tool")

    def listed(*keys: str) -> list[Any]:
        return value if isinstance(value := setting(tools, *keys), list) else [value]

    names = [
        *listed("setuptools", "package-dir", ""),
        *listed("setuptools", "packages", "find", "where"),
        *listed("uv", "build-backend", "module-root"),
        *listed("maturin", "python-source"),
        *(os.path.dirname(str(name or "")) for name in listed("hatch", "build", "targets", "wheel", "packages")),
        *(setting(package, "from") for package in listed("poetry", "packages")),
    ]
    yield from (Path(os.path.normpath(project / name)) for name in names if name and isinstance(name, str))
    if not (project / "src/__init__.py").exists():
        yield project / "src"
    yield project


def kit_files(declared: Declared, path: ImportPath) -> dict[str, bytes]:
    """Return the files that let a run's Python, and its `importlib.metadata`, find the project as if installed."""
    files = {"kit/import_last.txt": os.fsencode("\n".join(path.last))} if path.last else {}
    for about in declared.projects.values():
        if (name := about.name.replace("-", "_")).isidentifier():
            text = f"Metadata-Version: 2.1\nName: {about.name}\nVersion: {about.version}\n"
            files[f"kit/.metadata/{name}.dist-info/METADATA"] = text.encode()
    return files
