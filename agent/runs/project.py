"""The project that a script belongs to: its top folder, and the folders that its own packages are imported from."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent.core.catalog import Script
from agent.core.spec import RunSpec
from agent.runs.environment.requirements import Declared, pyproject_in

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


def import_path(script: Script, declared: Declared) -> list[str]:
    """Return the folders, from the root, that go first on the run's PYTHONPATH. They beat any installed copy."""
    if script.shipped or script.by_model or is_shared(root := script.folder):
        return ["."] if script.root else []
    typed = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    chosen = [*typed, *([root] if script.root and not script.in_project else [])]
    others = {*sys.stdlib_module_names, *(name.replace("-", "_") for name in declared.names)}
    for project in (*declared.projects, root):
        for folder in _package_folders(project):
            # Python by hand would not have looked here first, so a datasets/ must not hide the library.
            if folder.is_dir() and others.isdisjoint(_modules_in(folder)):
                chosen.append(folder)
    return list(dict.fromkeys(folder.relative_to(root).as_posix() for folder in chosen if folder.is_relative_to(root)))


def _modules_in(folder: Path) -> set[str]:
    return {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}


def _package_folders(project: Path) -> Iterator[Path]:
    """Yield the folders that the usual build backends take packages from."""

    def setting(*keys: str) -> Any:
        value: Any = pyproject_in(project)
        for key in ("tool", *keys):
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, list) else [value]

    names = [
        *setting("setuptools", "package-dir", ""),
        *setting("setuptools", "packages", "find", "where"),
        *setting("uv", "build-backend", "module-root"),
        *setting("maturin", "python-source"),
        *(os.path.dirname(str(name or "")) for name in setting("hatch", "build", "targets", "wheel", "packages")),
        *(package.get("from") for package in setting("poetry", "packages") if isinstance(package, dict)),
    ]
    yield from (Path(os.path.normpath(project / name)) for name in names if name and isinstance(name, str))
    if not (project / "src/__init__.py").exists():
        yield project / "src"
    yield project


def own_metadata(declared: Declared) -> dict[str, bytes]:
    """Return files for the kit that let `importlib.metadata.version` find the project, as if it were installed."""
    files = {}
    for project in declared.projects:
        about = pyproject_in(project).get("project")
        if isinstance(about, dict) and (name := str(about.get("name", "")).replace("-", "_")).isidentifier():
            text = f"Metadata-Version: 2.1\nName: {about['name']}\nVersion: {about.get('version', '0')}\n"
            files[f"kit/{name}.dist-info/METADATA"] = text.encode()
    return files
