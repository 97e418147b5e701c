"""What a package says of itself in pyproject.toml, setup.cfg or setup.py, as pip's requirements. Nothing is run."""

import ast
import configparser
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.settings import read_text, read_toml

FILES = ("pyproject.toml", "setup.cfg", "setup.py")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(line: str) -> str:
    """Return the package that a requirement names, or nothing for a bare URL."""
    named = re.match(r"([\w.-]+)(?:$|[\s\[<>=!~;@(])", line) or re.search(r"#egg=([\w.-]+)", line)
    return canonical(named[1]) if named else ""


def extras_of(line: str) -> list[str]:
    named = re.search(r"\[(.*?)\]", line)
    return re.findall(r"[\w.-]+", named[1]) if named else []


def setting(table: Any, *keys: str) -> Any:
    """Return a value in nested tables, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def pyproject_in(folder: Path) -> dict[str, Any]:
    with suppress(UsageError, OSError):
        return read_toml(folder / "pyproject.toml")
    return {}


@dataclass
class Manifest:
    name: str = ""
    version: str = "0"
    python: str | None = None
    file: str = ""  # That lists the requirements.
    groups: dict[str, list[str]] = field(default_factory=dict)  # By extra. Those of "" always apply.


def manifest_in(folder: Path) -> Manifest:
    manifest = Manifest()
    for file, read in zip(FILES, (_pyproject, _setup_cfg, _setup_py), strict=True):
        if (folder / file).is_file():
            found = read(folder / file)
            manifest.name, manifest.python = manifest.name or canonical(found.name), manifest.python or found.python
            manifest.version = found.version if manifest.version == "0" else manifest.version
            if not manifest.groups and any(found.groups.values()):
                manifest.file, manifest.groups = file, found.groups
    return manifest


def _pyproject(path: Path) -> Manifest:
    table = read_toml(path)
    poetry = setting(table, "tool", "poetry") or {}
    about = poetry | table.get("project", {})
    lines, python = setting(table, "project", "dependencies") or [], about.get("requires-python")
    if not lines and (wanted := poetry.get("dependencies")):
        python = python or _specifier(wanted.pop("python", "")) or None
        lines = [line for name, written in wanted.items() for line in _from_poetry(name, written, path.parent)]
        lines += [f"--extra-index-url {source['url']}" for source in poetry.get("source", []) if "url" in source]
    files = _listed(setting(table, "tool", "setuptools", "dynamic", "dependencies", "file") or [])
    groups = {"": [*_listed(lines), *(f"-r {file}" for file in files)], **about.get("optional-dependencies", {})}
    groups = {extra: with_sources(group, table, path.parent) for extra, group in groups.items()}
    return Manifest(about.get("name", ""), str(about.get("version", "0")), python, groups=groups)


def with_sources(lines: list[str], table: dict[str, Any], folder: Path) -> list[str]:
    """Apply `[tool.uv.sources]`. An index may have a stranger's package of the same name."""
    sources, members = setting(table, "tool", "uv", "sources") or {}, {}
    for top in (folder, *folder.parents):
        uv = setting(pyproject_in(top), "tool", "uv")
        if patterns := setting(uv, "workspace", "members"):
            sources = uv.get("sources", {}) | sources
            for member in (top, *(path for pattern in patterns if pattern != "." for path in top.glob(pattern))):
                members[canonical(setting(pyproject_in(member), "project", "name") or "")] = {"path": member}
            break
    sources = {canonical(name): source for name, source in sources.items()}
    indexes = {index.get("name"): index.get("url") for index in setting(table, "tool", "uv", "index") or []}
    changed = []
    for line in map(str.strip, lines):
        source = sources.get(name_of(line))
        source = members.get(name_of(line)) if setting(source, "workspace") else source
        if index := indexes.get(setting(source, "index") or ""):
            changed.append(f"--extra-index-url {index}")
        if isinstance(source, dict) and (place := _place(source, folder)):
            line = requirement(name_of(line), extras_of(line), place, line.partition(";")[2].strip())
        changed.append(line)
    return changed


def requirement(name: str, extras: list[str], version: str, marker: str) -> str:
    return name + (f"[{','.join(extras)}]" if extras else "") + version + (f" ; {marker}" if marker else "")


def _place(source: dict[str, Any], folder: Path) -> str:
    """Return ` @ URL` for a package that is not on an index. uv and Poetry use the same keys."""
    if "path" in source:
        return f" @ {(folder / source['path']).as_uri()}"
    if "git" in source:
        url = re.sub(r"^(git@[^:/]+):", r"ssh://\1/", source["git"].removeprefix("git+"))
        revision = "".join(f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source)
        return f" @ git+{url}{revision}" + (f"#subdirectory={inner}" if (inner := source.get("subdirectory")) else "")
    return f" @ {source['url']}" if "url" in source else ""


def _from_poetry(name: str, written: Any, folder: Path) -> Iterator[str]:
    for one in written if isinstance(written, list) else [written]:
        one = {"version": one} if isinstance(one, str) else one
        markers = [f"python_version {sign} '{version}'" for sign, version in _bounds(one.get("python", ""))]
        markers += [f"sys_platform == '{one['platform']}'"] if "platform" in one else []
        markers += [one["markers"]] if "markers" in one else []
        if not one.get("optional"):
            version = _place(one, folder) or _specifier(one.get("version", ""))
            yield requirement(name, one.get("extras", []), version, " and ".join(f"({it})" for it in markers))


def _specifier(constraint: str) -> str:
    return ",".join(sign + version for sign, version in _bounds(constraint))


def _bounds(constraint: str) -> Iterator[tuple[str, str]]:
    """Translate a constraint of Poetry's. pip has no `||`, so one with that allows any version."""
    for sign, version in () if "|" in constraint else re.findall(r"([~^<>!=]*)\s*(\d[\w.*+!-]*)", constraint):
        if sign not in ("^", "~"):
            yield "==" if sign in ("", "=") else sign, version
            continue
        numbers = [int(number) for number in re.findall(r"\d+", version)[:3]]
        first_not_zero = next((at for at, number in enumerate(numbers) if number), 2)
        at = min(first_not_zero if sign == "^" else 1, len(numbers) - 1)
        yield ">=", version
        yield "<", ".".join(map(str, [*numbers[:at], numbers[at] + 1]))


def _setup_cfg(path: Path) -> Manifest:
    config = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=["#"])
    with suppress(configparser.Error):  # Other tools keep their settings here too.
        config.read_string(read_text(path))
    needs = re.sub(r"^file: *", "-r ", config.get("options", "install_requires", fallback=""))
    return Manifest(config.get("metadata", "name", fallback=""), groups={"": _listed(needs)})


def _setup_py(path: Path) -> Manifest:
    """Read the arguments of `setup` that are literals, or the names of literals."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return Manifest()
    assigned = {ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)}
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    given = {}
    for keyword in (one for call in calls if ast.unparse(call.func).endswith("setup") for one in call.keywords):
        with suppress(ValueError, TypeError):
            given[keyword.arg] = ast.literal_eval(assigned.get(ast.unparse(keyword.value), keyword.value))
    groups = {**(given.get("extras_require") or {}), "": given.get("install_requires") or []}
    groups = {extra: _listed(lines) for extra, lines in groups.items()}
    return Manifest(given.get("name", ""), str(given.get("version", "0")), groups=groups)


def _listed(lines: str | list[str]) -> list[str]:
    return list(filter(None, map(str.strip, lines.splitlines() if isinstance(lines, str) else lines)))
