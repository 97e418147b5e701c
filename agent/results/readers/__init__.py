"""Readers of the files and the log that a plain script writes. To add a format, write a `Reader` and list it here."""

from collections.abc import Callable

from agent.results.readers.base import Reader, ReadOptions
from agent.results.readers.documents import JsonReader, TableReader
from agent.results.readers.log import MetricReader

# Each is made anew for every run, so it may keep state between that run's files.
READERS: list[Callable[[ReadOptions], Reader]] = [MetricReader, JsonReader, TableReader]
