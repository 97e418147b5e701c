"""Talks to a model through the Messages API, for `chat` and for `optimize`."""
