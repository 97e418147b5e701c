"""Receives a run's source and data, and finds and sends the files that it wrote."""
