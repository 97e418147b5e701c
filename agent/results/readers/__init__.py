"""Readers of the files and the log that a plain script writes."""
