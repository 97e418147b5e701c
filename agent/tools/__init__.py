"""The six steps and their helpers as tools: one registry for shell scripts and for models."""

from agent.tools.definitions import TOOLS
from agent.tools.registry import Caller, Effect, Tool

__all__ = ["TOOLS", "Caller", "Effect", "Tool"]
