"""Reads a Jupyter notebook's code and parameters, without running it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError, suggest
from agent.worker.injected.notebook import pairs as pairs
from agent.worker.injected.notebook import parameters, python_of


def code_of(source: bytes) -> str:
    """Return the Python of all cells of a notebook that has passed `require_parameters`."""
    return "\n".join(map(python_of, json.loads(source)["cells"]))


def require_parameters(path: Path, source: bytes, names: Iterable[str]) -> None:
    """Raise an error unless it is a Python notebook that assigns each of these names."""
    try:
        notebook: dict[str, Any] = json.loads(source.decode())
        known = list(parameters(notebook))
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        hint = "Open it in Jupyter and save it again. Check it for the markers of a merge conflict."
        raise UsageError("script", f"{path} is not a valid Jupyter notebook.", hint) from error
    if str(language).lower() != "python":
        hint = f"Run it with --command 'jupyter execute {path.name}'."
        raise UsageError("script", f"{path.name} is a notebook in {language}, and not in Python.", hint)
    for name in names:
        if name not in known:
            hint = f"{suggest(name, known)}It assigns: {', '.join(known[:20]) or 'nothing'}."
            raise UsageError("parameter", f"No cell of {path.name} has a line `{name} = ...`.", hint)
