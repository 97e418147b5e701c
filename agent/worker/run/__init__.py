"""Starts a run, supervises it, and records how it ended."""
