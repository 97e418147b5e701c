"""Finds the version of a data set that a name means to a project."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from agent.worker.folder import data_root, read_json

OF_A_PROJECT = re.compile(r"(?P<name>.+)@(?P<project>[0-9a-f]{8})")
# Under such a name, another project's data set is not the one that is meant.
_GENERIC = re.compile(r"(?i)_?(data|data_?sets?|inputs?|raw|files|assets|cache|models?|weights|checkpoints?|数据集?)")


def link_for(workdir: str, name: str, project: str) -> Path:
    """Return `data/NAME@PROJECT` if the project has pushed it. Else `data/NAME`, unless that could be the wrong one."""
    root = data_root(workdir)
    own = root / (name if OF_A_PROJECT.fullmatch(name) else f"{name}@{project}")
    versions = {os.readlink(link) for link in links_of(workdir, name)[1:]}
    is_unclear = len(versions) > 1 or (versions and _GENERIC.fullmatch(name))
    return own if own.is_symlink() or is_unclear or own.name == name else root / name


def links_of(workdir: str, name: str) -> list[Path]:
    """Return `data/NAME`, which leads to the latest push from any project, and then each project's link."""
    named = (link for link in data_root(workdir).glob("*@*") if link.name.rpartition("@")[0] == name)
    return [data_root(workdir) / name, *(link for link in named if OF_A_PROJECT.fullmatch(link.name))]


def visible(workdir: str, project: str) -> dict[str, Path]:
    """Return the data sets that the project reaches by a plain name."""
    names = [link.name for link in data_root(workdir).glob("[!.]*")]
    names = [match["name"] if (match := OF_A_PROJECT.fullmatch(name)) else name for name in names]
    return {name: link for name in sorted(set(names)) if (link := link_for(workdir, name, project)).exists()}


def manifest_of(tree: str) -> dict[str, list[Any]] | None:
    """Return a pushed data set's manifest. None for a folder of the host's own, which is linked as it is."""
    return read_json(Path(tree).with_name("manifest.json")) if Path(tree).match(".store/*/*/tree") else None
