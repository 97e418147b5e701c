"""Reads what a project declares: a script's inline metadata, uv.lock, pyproject.toml or requirements.txt."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.settings import read_text, read_toml

FILES = ("uv.lock", "pyproject.toml", "requirements.txt")
FOR_NOTEBOOKS = ("nbclient", "ipykernel")
_INLINE = re.compile(r"(?m)^# /// script\r?\n((?:#(?: .*)?\r?\n)+?)# ///\r?$")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[ =]*(.*)")
_PATH = re.compile(
    r"(?:(?P<name>[\w.-]+) *@ *)?(?:file:(?://)?|(?=[./]|\S+\.whl$|[\w-]+/))(?P<path>[^\[;#]+)(?P<rest>.*)"
)
_INDEX_OPTIONS = {"-i", "--index-url", "--extra-index-url", "--no-index", "--no-binary", "--only-binary"}


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(line: str) -> str:
    """Return the package that a requirement names, or nothing for a bare URL."""
    named = re.match(r"([\w.-]+)(?:$|[ \[<>=!~;@(])", line) or re.search(r"#egg=([\w.-]+)", line)
    return canonical(named[1]) if named else ""


@dataclass
class Declared:
    folder: Path  # Where uv finds the project's own settings.
    files: list[str] = field(default_factory=list)  # Where the lines come from.
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # Lines that choose an index.
    python: str | None = None
    projects: list[Path] = field(default_factory=list)  # The user's own packages, which are sent and not installed.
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


def pyproject_in(folder: Path) -> dict[str, Any]:
    with suppress(UsageError, OSError):
        return read_toml(folder / "pyproject.toml")
    return {}


def read_declared(script: Script, added: Sequence[str]) -> Declared:
    """Read the declaration that is nearest to the script. `added` are further requirements."""
    places = [folder for folder in script.path.parents if folder.is_relative_to(script.folder)]
    places = [] if script.shipped or script.by_model else places
    reader = _Reader(script.folder)
    try:
        reader.read(script, places)
    except UsageError as error:
        reader.declared.problem = error
    except (OSError, TypeError, AttributeError, tomllib.TOMLDecodeError) as error:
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
        declared.projects += [folder for folder in places if (folder / "pyproject.toml").is_file()]
        if script.kind == "python" and (inline := _INLINE.search(script.source.decode("utf-8-sig", "replace"))):
            about = tomllib.loads(re.sub(r"(?m)^# ?", "", inline[1]))
            declared.files, declared.python = [script.entry], about.get("requires-python")
            declared.lines += map(str.strip, about.get("dependencies", []))
            return
        lock = next((folder for folder in places if (folder / "uv.lock").is_file()), None)
        for folder in places:
            declared.folder = folder
            if (folder / "pyproject.toml").is_file():
                declared.python = read_toml(folder / "pyproject.toml").get("project", {}).get("requires-python")
                if lock and folder.is_relative_to(lock):
                    return self._export(folder, lock)
                self._project(folder, [])
            if (folder / "requirements.txt").is_file():
                self._file(folder / "requirements.txt", declared.lines)
            if declared.lines:
                return

    def _note(self, path: Path) -> None:
        self.declared.files.append(os.path.relpath(path, self._root))

    def _export(self, folder: Path, lock: Path) -> None:
        from uv import find_uv_bin

        self._note(lock / "uv.lock")
        options = ["--frozen", "--offline", "--no-hashes", "--no-python-downloads", "--emit-index-url", "--quiet"]
        done = subprocess.run([find_uv_bin(), "export", *options], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise UsageError(
                "environment", f"uv.lock cannot be read: {' '.join(done.stderr.split())}", "Run `uv lock`."
            )
        for line in _lines(done.stdout):
            if line != "--index-url https://pypi.org/simple":  # The default, which a mirror of the user's replaces.
                self._line(line, lock, self.declared.lines, follow=False)

    def _project(self, folder: Path, extras: list[str]) -> None:
        about = pyproject_in(folder).get("project", {})
        groups = {"": about.get("dependencies", [])} | about.get("optional-dependencies", {})
        for group in (group for group in ("", *extras) if groups.get(group) and (folder, group) not in self._seen):
            self._seen.add((folder, group))
            self._note(folder / "pyproject.toml")
            for line in map(str.strip, groups[group]):
                if name_of(line) == canonical(about.get("name", "")):
                    self._project(folder, _extras(line))
                else:
                    self._line(line, folder, self.declared.lines)

    def _file(self, path: Path, into: list[str]) -> None:
        if path.resolve() not in self._seen:
            self._seen.add(path.resolve())
            self._note(path)
            for line in _lines(read_text(path)):
                self._line(line, path.parent, into)

    def _line(self, line: str, folder: Path, into: list[str], follow: bool = True) -> None:
        flag, value = option.groups() if (option := _OPTION.fullmatch(line)) else ("", line)
        if flag in ("-r", "--requirement"):
            self._file(folder / value, into)
        elif flag in ("-c", "--constraint"):
            self._file(folder / value, self.declared.constraints)
        elif flag in ("-f", "--find-links"):
            self.declared.options.append(f"--find-links {value if '://' in value else (folder / value).as_uri()}")
        elif flag in _INDEX_OPTIONS:
            self.declared.options.append(line)
        elif flag in ("", "-e", "--editable"):
            if local := _PATH.fullmatch(value):
                self._local(local, folder, into, follow)
            else:
                into.append(value)

    def _local(self, local: re.Match[str], folder: Path, into: list[str], follow: bool) -> None:
        path = (folder / unquote(local["path"].strip())).resolve()
        if path.is_dir() and path.is_relative_to(self._root):
            self.declared.projects += [] if path in self.declared.projects else [path]
            if follow:
                self._project(path, _extras(local["rest"]))
        elif path.exists():
            name = local["name"] or pyproject_in(path).get("project", {}).get("name") or path.name.partition("-")[0]
            into.append(f"{name} @ {path.as_uri()}")
            self.declared.local_stamps.append(max(file.stat().st_mtime_ns for file in (path, *path.rglob("*.py"))))
        elif local["name"]:  # `pip freeze` in conda names the folder in which the package was built.
            into.append(local["name"])
        else:
            raise UsageError("environment", f"The requirement {shlex.quote(local[0])} does not exist.", "Correct it.")


def _extras(text: str) -> list[str]:
    named = re.search(r"\[(.*?)\]", text)
    return re.findall(r"[\w.-]+", named[1]) if named else []


def _lines(text: str) -> list[str]:
    """Return a requirements file's logical lines, less comments and the options of single packages."""
    joined = re.sub(r"\\\r?\n", " ", text).splitlines()
    lines = (re.sub(r"(^|\s)#.*|\s--(hash|config-settings|global-option)[= ].*", "", line).strip() for line in joined)
    return list(filter(None, lines))
