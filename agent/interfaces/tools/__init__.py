"""The six steps and their helpers as tools: one registry for shell scripts and for models."""

from agent.interfaces.tools.registry import Caller, Effect, Tool
from agent.interfaces.tools.studies import TOOLS  # It adds its own to those of `definitions`.

__all__ = ["TOOLS", "Caller", "Effect", "Tool"]
