"""Turns input from a terminal or a model into a `Service` call, and shows the answer."""
