"""Reads what a project declares: a script's inline metadata, uv.lock, its manifest or requirements.txt."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.settings import read_text
from agent.runs.environment import manifest
from agent.runs.environment.manifest import Manifest, extras_of, manifest_in, name_of, with_sources

FOR_NOTEBOOKS = ("nbclient", "ipykernel")
_INLINE = re.compile(r"(?m)^# /// script\r?\n((?:#(?: .*)?\r?\n)+?)# ///\r?$")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[ =]*(.*)")
_PATH = re.compile(
    r"""(?:(?P<name>[\w.-]+)(?:\[.*?\])?\ *@\ *)?
    (?:file:(?://)? | (?=[./] | [^\s:]+\.whl$ | [\w-]+/))
    (?P<path>[^\[;\#]+)[^;]*(?:;(?P<marker>.*))?""",
    re.VERBOSE,
)
_MAIN_INDEX = ("-i", "--index-url")
_INDEX_OPTIONS = {*_MAIN_INDEX, "--extra-index-url", "--no-index", "--no-binary", "--only-binary"}
_ON_NO_INDEX = "pkg-resources"  # `pip freeze` lists it on Debian and Ubuntu.


@dataclass
class Declared:
    folder: Path  # Where uv finds the project's own settings.
    files: list[str] = field(default_factory=list)  # Where the lines come from.
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # Lines that choose an index.
    python: str | None = None
    projects: dict[Path, Manifest] = field(default_factory=dict)  # The user's own, which are sent and not installed.
    local_stamps: list[int] = field(default_factory=list)  # Of the packages that are elsewhere on this machine.
    problem: UsageError | None = None  # A run that needs no environment can start in spite of it.

    @property
    def names(self) -> set[str]:
        return set(map(name_of, self.lines)) - {""}

    @property
    def origin(self) -> str:
        return " and ".join(dict.fromkeys(self.files)) or "Jupyter"

    @property
    def key(self) -> str:
        parts = [sorted(set(self.lines)), sorted(self.constraints), self.options, self.local_stamps]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def read_declared(script: Script, added: Sequence[str]) -> Declared:
    """Read the declaration that is nearest to the script. `added` are further requirements."""
    places = [folder for folder in script.path.parents if folder.is_relative_to(script.folder)]
    places = [] if script.shipped or script.by_model else places
    reader = _Reader(script.folder)
    try:
        reader.read(script, places)
    except UsageError as error:
        reader.declared.problem = error
    except (OSError, TypeError, AttributeError, ValueError, NotImplementedError) as error:
        message = f"The project's requirements cannot be read: {error}."
        reader.declared.problem = UsageError("environment", message, "Correct that file.")
    if script.kind == "notebook":
        reader.declared.lines += FOR_NOTEBOOKS
    reader.declared.lines += added
    reader.declared.files += ["--with"] if added else []
    return reader.declared


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root, self._seen = root, set[object]()
        self.declared = Declared(root)

    def read(self, script: Script, places: list[Path]) -> None:
        declared = self.declared
        for folder in places:
            if any((folder / name).is_file() for name in (*manifest.FILES, "requirements.txt")):
                declared.projects[folder] = manifest_in(folder)
        if script.kind == "python" and (inline := _INLINE.search(script.source.decode("utf-8-sig", "replace"))):
            about = tomllib.loads(re.sub(r"(?m)^# ?", "", inline[1]))
            declared.files, declared.python = [script.entry], about.get("requires-python")
            for line in with_sources(about.get("dependencies", []), about, script.path.parent):
                self._line(line, script.path.parent, declared.lines)
            return
        for folder in list(declared.projects):
            declared.folder, declared.python = folder, declared.projects[folder].python
            lock = next((top for top in places if folder.is_relative_to(top) and (top / "uv.lock").is_file()), None)
            if lock and (folder / "pyproject.toml").is_file() and self._export(folder, lock):
                return
            self._project(folder, [])
            if (folder / "requirements.txt").is_file():
                self._file(folder / "requirements.txt", declared.lines)
            if declared.lines:
                return

    def _note(self, path: Path) -> None:
        self.declared.files.append(os.path.relpath(path, self._root))

    def _export(self, folder: Path, lock: Path) -> bool:
        """Return whether the lock covers this folder, which may lie in a workspace without being a member."""
        from uv import find_uv_bin

        options = ["--frozen", "--offline", "--no-hashes", "--no-python-downloads", "--emit-index-url", "--quiet"]
        done = subprocess.run([find_uv_bin(), "export", *options], cwd=folder, capture_output=True, text=True)
        if done.returncode and folder != lock:
            return False
        if done.returncode:
            message = f"uv.lock cannot be read: {' '.join(done.stderr.split())}"
            raise UsageError("environment", message, "Run `uv lock`.")
        self._note(lock / "uv.lock")
        for line in _lines(done.stdout):
            if line != "--index-url https://pypi.org/simple":  # The default, which a mirror of the user's replaces.
                self._line(line, lock, self.declared.lines, follow=False)
        # `uv run` would lock what has been added since.
        locked = {"", *self.declared.names, *(one.name for one in self.declared.projects.values())}
        for line in self.declared.projects[folder].groups.get("", []):
            if name_of(line) not in locked and not line.startswith("-"):
                self._line(line, folder, self.declared.lines)
        return True

    def _project(self, folder: Path, extras: list[str], follow: bool = True) -> None:
        """Take a folder as one of the user's own packages. With `follow`, add what it requires."""
        if folder not in self.declared.projects:
            self.declared.projects[folder] = manifest_in(folder)
        about = self.declared.projects[folder]
        for group in ("", *extras) if follow else ():
            if about.groups.get(group) and (folder, group) not in self._seen:
                self._seen.add((folder, group))
                self._note(folder / about.file)
                for line in about.groups[group]:
                    self._line(line, folder, self.declared.lines)

    def _file(self, path: Path, into: list[str]) -> None:
        if path.resolve() not in self._seen:
            self._seen.add(path.resolve())
            self._note(path)
            for line in _lines(read_text(path)):
                self._line(line, path.parent, into)

    def _line(self, line: str, folder: Path, into: list[str], follow: bool = True) -> None:
        flag, value = option.groups() if (option := _OPTION.fullmatch(line)) else ("", line)
        options = self.declared.options
        if flag in ("-r", "--requirement"):
            self._file(folder / value, into)
        elif flag in ("-c", "--constraint"):
            self._file(folder / value, self.declared.constraints)
        elif flag in ("-f", "--find-links"):
            options.append(f"--find-links {value if '://' in value else (folder / value).as_uri()}")
        elif flag in _INDEX_OPTIONS:
            options[:] = [*(it for it in options if not (flag in _MAIN_INDEX and it.startswith(_MAIN_INDEX))), line]
        elif flag in ("", "-e", "--editable"):
            value = re.sub(r"\s(--[a-z]|-[fi]\s).*", "", value)  # pip, too, takes no index from a package's line.
            if local := _PATH.fullmatch(value):
                self._local(local, folder, into, follow)
            elif own := self._own(value, is_editable=bool(flag)):
                self._project(own, extras_of(value), follow)
            elif name_of(value) != _ON_NO_INDEX:
                into.append(value)

    def _own(self, line: str, is_editable: bool) -> Path | None:
        """Return the project that a requirement names. A freeze lists it with its version, or its last commit."""
        if not (name := name_of(line)):
            return None
        if is_editable:
            folder = self._root.joinpath(*re.findall(r"[#&]subdirectory=(\w[\w/-]*)", line))
            module = name.replace("-", "_")
            if manifest_in(folder).name == name or any((folder / top / module).is_dir() for top in ("", "src")):
                return folder
        return next((folder for folder, about in self.declared.projects.items() if about.name == name), None)

    def _local(self, local: re.Match[str], folder: Path, into: list[str], follow: bool) -> None:
        path, extras = (folder / unquote(local["path"].strip())).resolve(), extras_of(local[0])
        if path.is_dir() and path.is_relative_to(self._root):
            self._project(path, extras, follow)
        elif path.exists():
            name = local["name"] or manifest_in(path).name or path.name.partition("-")[0]
            into.append(manifest.requirement(name, extras, f" @ {path.as_uri()}", local["marker"]))
            self.declared.local_stamps.append(max(file.stat().st_mtime_ns for file in (path, *path.rglob("*.py"))))
        elif local["name"] and ".." not in local["path"]:  # `pip freeze` in conda names the folder where it was built.
            into.append(local["name"])
        else:
            raise UsageError("environment", f"The requirement {shlex.quote(local[0])} does not exist.", "Correct it.")


def _lines(text: str) -> list[str]:
    """Return a requirements file's logical lines, less comments."""
    joined = re.sub(r"\\\r?\n", " ", text).splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined)))
