"""The versions of the packages that a run had, which are stored in its `packages.txt`."""

from collections.abc import Mapping
from pathlib import Path

from agent.core.files import write_atomically
from agent.worker.folder import PACKAGES


def save_packages(folder: Path, versions: Mapping[str, str]) -> None:
    if versions:
        write_atomically(folder / PACKAGES, "".join(f"{name}=={versions[name]}\n" for name in sorted(versions)))


def read_packages(folder: Path) -> dict[str, str]:
    """Return nothing for a run that started no Python, or that has no record."""
    lines = (folder / PACKAGES).read_text("utf-8", "replace").split() if (folder / PACKAGES).is_file() else []
    return {name: version for name, _, version in (line.partition("==") for line in lines)}


def changed_packages(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str | None, str | None]]:
    """Return both versions of each package that differs, those that both have first. It takes two records to tell."""
    names = sorted(then.keys() | now.keys(), key=lambda name: (name not in then or name not in now, name))
    return {name: (then.get(name), now.get(name)) for name in names if then and now and then.get(name) != now.get(name)}
