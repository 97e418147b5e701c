"""Run a GPU experiment on any host, and get a lab note whose figures can be trusted."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from agent.core.workspace import asset

if TYPE_CHECKING:
    from agent.core.errors import LabError
    from agent.service import Service

__all__ = ["LabError", "Service"]

# A checkout keeps the kit under experiments/, and works without being installed.
if asset("experiments/gpuexp").is_dir() and str(asset("experiments")) not in sys.path:
    sys.path.append(str(asset("experiments")))


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and `list` start quickly.
    if name in __all__:
        return getattr(import_module("agent.service" if name == "Service" else "agent.core.errors"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
