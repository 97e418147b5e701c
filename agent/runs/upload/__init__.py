"""Chooses the source files and data that go to a host, and sends the data."""
