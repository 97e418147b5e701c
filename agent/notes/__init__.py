"""Writes and searches the notes and MEMORY.md, using only stored files."""
