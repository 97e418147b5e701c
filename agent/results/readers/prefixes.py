"""Takes off what loggers and launchers put before a printed line, and keeps one rank's copy of each line."""

import re
from contextlib import suppress
from datetime import datetime

from agent.results.cells import TOKEN
from agent.results.readers.lines import MAX_KINDS

_RANK = r"\[(?:[Rr]ank|RANK|default)[ =:]{0,2}(\d{1,6})(?:/\d+)?\]:? *"
_MOMENT = (
    r"(?:\[\w+\] )?\[?(?:(?P<moment>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?)|(?:[\d/-]{5,10} )?\d\d:\d\d:\d\d)"
    r"[\d.,:+Z]*\]?:?[ |-]*"
)
_LEVEL = r"(?:[\w.\[\] -]{0,40}?[ \[])??(?P<level>INFO|DEBUG|WARNING|ERROR|HYDRA)\b"
_ORIGINS = (
    r"\|[\w.:]+\] [\d :,-]+>>",  # Transformers
    r":[\w.]+:",  # logging's default
    r" +\| \S+ -",  # loguru
    r" - [\w.]+ -",
    r" [\d-]{5} [\d:]{8} \[?[\w.:]+\]",  # vLLM
    r"\] \[[\w.]+:\d+[\w:]*\]",  # DeepSpeed
    r"\]?",
)
_GLOG = r"I\d{4} [\d:. ]+\S+\] "
_PREFIX = re.compile(rf"(?: (?=\[))?(?:{_RANK})?(?:{_MOMENT})?(?:{_LEVEL}(?:{'|'.join(_ORIGINS)})[\s:|-]*|{_GLOG})?")
_STARTS = frozenset(" [0123456789IDWE")
_LATER_RANK = re.compile(_RANK)
_HYDRA_JOB = re.compile(r"#\d+ : (.*)")


class Prefixes:
    def __init__(self) -> None:
        self.job = ""  # The overrides of the Hydra job that is running.
        self.seconds: float | None = None  # Since the first line that had a time.
        self.has_other_ranks = False
        self._began: datetime | None = None
        self._lowest: dict[tuple[str, ...], int] = {}  # The lowest rank that has printed each kind of line.

    def message_of(self, text: str) -> str:
        """Return the rest of a line, or nothing if it is a warning or a higher rank's."""
        if text[0] not in _STARTS or not (prefix := _PREFIX.match(text)) or not prefix[0].strip():
            return text
        text, rank = text[prefix.end() :], prefix[1]
        if later := _LATER_RANK.match(text):
            text, rank = text[later.end() :], later[1]
        if prefix["moment"]:
            with suppress(ValueError):
                now = datetime.fromisoformat(prefix["moment"])
                self._began = self._began or now
                self.seconds = (now - self._began).total_seconds()
        if prefix["level"] == "HYDRA" and (job := _HYDRA_JOB.match(text)):
            self.job = ",".join(job[1].split())
        if prefix["level"] in ("WARNING", "ERROR", "HYDRA") or (rank and self._is_higher(int(rank), text)):
            return ""
        return text

    def _is_higher(self, rank: int, text: str) -> bool:
        kind = tuple(part.strip() for part in TOKEN.split(text)[::2])
        lowest = min(self._lowest.get(kind, rank), rank)
        if kind in self._lowest or len(self._lowest) < MAX_KINDS:
            self._lowest[kind] = lowest
        self.has_other_ranks |= rank > lowest and len(kind) > 1
        return rank > lowest
