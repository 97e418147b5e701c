"""The six steps and their helpers as tools: one registry for shell scripts and for models."""

from agent.interfaces.tools import studies, views  # noqa: F401  Importing them registers their tools.
from agent.interfaces.tools.definitions import TOOLS
from agent.interfaces.tools.registry import Caller, Effect, Tool

__all__ = ["TOOLS", "Caller", "Effect", "Tool"]
