"""Installs the SKILL.md that teaches a coding agent the triggers and commands."""

from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.workspace import asset

_FILE = "gpu-experiment/SKILL.md"


def install_skill(skills: Path, force: bool) -> Path:
    path, text = skills / _FILE, asset(f"skills/{_FILE}").read_bytes()
    if path.exists() and path.read_bytes() != text and not force:
        raise UsageError("exists", f"{path} exists and differs, so it was left as it is.", "Add --force to replace it.")
    write_atomically(path, text)
    return path
