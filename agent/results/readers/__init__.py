"""Readers of what a plain script writes and prints. `READERS` in agent/results/reading.py lists them."""
