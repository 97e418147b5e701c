"""Lists a Python's packages from the names of their metadata folders, which is far quicker than importlib.metadata."""

from __future__ import annotations

import os


def installed(paths: list[str]) -> dict[str, tuple[str, str]]:
    """Return the version and the metadata folder of each package, by its canonical name. The first on the path wins."""
    found: dict[str, tuple[str, str]] = {}
    for path in filter(os.path.isdir, paths):
        for entry in sorted(os.listdir(path)) if os.access(path, os.R_OK) else ():
            stem, suffix = os.path.splitext(entry)
            if suffix in (".dist-info", ".egg-info") and stem[0].isalnum():
                name, _, rest = stem.partition("-")
                folder = os.path.join(path, entry)
                version = rest.partition("-")[0] or _version_in(folder)
                found.setdefault(name.lower().replace("_", "-").replace(".", "-"), (version, folder))
    return found


def _version_in(folder: str) -> str:
    for path in filter(os.path.isfile, (f"{folder}/PKG-INFO", f"{folder}/METADATA")):
        with open(path, encoding="utf-8", errors="replace") as file:
            return next((line[8:].strip() for line in file if line.startswith("Version:")), "0")
    return "0"
