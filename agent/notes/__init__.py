"""Writes and searches the notes and MEMORY.md, using only stored files."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent.notes.notebook import Notebook

__all__ = ["Notebook"]


def __getattr__(name: str) -> object:
    """Import `Notebook` on use: it loads pydantic, which takes longer than a search."""
    if name != "Notebook":
        raise AttributeError(name)
    from agent.notes.notebook import Notebook

    return Notebook
