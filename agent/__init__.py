"""Run a GPU experiment on any host, and get a lab note whose figures can be trusted."""

import sys
from typing import TYPE_CHECKING, Any

from agent.core.errors import LabError, UsageError
from agent.core.workspace import asset

if TYPE_CHECKING:
    from agent.service import Service

__all__ = ["LabError", "Service"]

# A checkout keeps the kit under experiments/, and works without being installed.
if asset("experiments/gpuexp").is_dir() and str(asset("experiments")) not in sys.path:
    sys.path.append(str(asset("experiments")))


def require_unix() -> None:
    if sys.platform == "win32":
        hint = "Run `wsl --install`, then install and use gpu-experiment inside WSL."
        raise UsageError("platform", "gpu-experiment needs Linux or macOS.", hint)


def __getattr__(name: str) -> Any:
    """Import `Service` on first use, so that `--help` and `list` start quickly."""
    if name != "Service":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_unix()
    from agent.service import Service

    return Service
