"""Run a GPU experiment on any host, and get a lab note whose figures can be trusted."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from agent.assets import asset

if TYPE_CHECKING:
    from agent.errors import LabError
    from agent.service import Service

__all__ = ["LabError", "Service"]

# A checkout keeps the kit under experiments/, and works without being installed.
if asset("experiments/gpuexp").is_dir() and str(asset("experiments")) not in sys.path:
    sys.path.append(str(asset("experiments")))


def require_unix() -> None:
    from agent.errors import UsageError

    if sys.platform == "win32":
        hint = "Run `wsl --install`, then install and use gpu-experiment inside WSL."
        raise UsageError("platform", "gpu-experiment needs Linux or macOS.", hint)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and `list` start quickly.
    if name == "Service":
        require_unix()
    if name in __all__:
        return getattr(import_module("agent.service" if name == "Service" else "agent.errors"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
