"""`new NAME`: a first experiment of the user's own, from a template."""

import keyword
import os
import re
import sys
from pathlib import Path

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.settings import read_text
from agent.core.workspace import Workspace, asset

TEMPLATE = "notebook/templates/experiment.py"
# A script's folder leads its sys.path, so a file with such a name would hide the module from its neighbours too.
_IMPORTED = {"torch", "gpuexp", "numpy", "triton", "sympy", "sitecustomize", *sys.stdlib_module_names}


def new_experiment(workspace: Workspace, wanted: str) -> Path:
    name = wanted.removesuffix(".py")
    if not (name.isidentifier() and name[0] != "_" and len(name) <= 60):
        near = "_".join(re.findall(r"[^\W_]+", name))[:60]
        hint = f"Try: gpu-experiment new {near if near.isidentifier() else 'my_experiment'}"
        message = f"{wanted[:80]!r} is not a valid name: start with a letter, and use up to 60 letters, digits or _."
        raise UsageError("name", message, hint)
    if name in _IMPORTED or keyword.iskeyword(name):
        message = f"{name} is the name of a Python module or keyword, so an experiment cannot have it."
        raise UsageError("name", message, f"Try: gpu-experiment new {name}_speed")
    path = workspace.experiments / f"{name}.py"
    taken = [paths[0] for other, paths in catalog.by_name(workspace).items() if other.casefold() == name.casefold()]
    if os.path.lexists(path):
        taken.append(path)
    if taken:
        hint = f"Choose another name, or run that one: gpu-experiment run {taken[0].stem}"
        raise UsageError("exists", f"There is already an experiment {workspace.relative(taken[0])}.", hint)
    own = workspace.root / TEMPLATE
    source = read_text(own if own.is_file() else asset(TEMPLATE))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(source)
    return path
