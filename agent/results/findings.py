"""Turns the numbers in a script's files and log into `reported` findings, and guesses from a key what it means."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from agent.core.files import list_files
from agent.core.messages import Message, message
from agent.core.run import Finding, Skip
from agent.core.settings import MAX_RESULT_MIB
from agent.results.curves import Curve, Series
from agent.results.numbers import is_finite
from agent.results.readers import READERS
from agent.results.readers.base import MAX_KEY_CHARS, Reader, ReadOptions
from agent.worker.files.stream import RESULT_WORDS
from agent.worker.folder import UNSURE
from agent.worker.secrets import is_password
from gpuexp.units import meaning_of, mentions_timing

Direction = Literal["higher", "lower"]

MAX_FINDINGS = 500
_SETTINGS = re.compile("config|args|param|vocab|token|checkpoint|predict|submission|配置", re.IGNORECASE)


def direction(finding: Finding) -> Direction | None:
    if finding.better or finding.basis != "reported":
        return finding.better
    return implied_by(finding.key)


def implied_by(key: str) -> Direction | None:
    meaning = meaning_of(key)
    return meaning.better if meaning else None


def sounds_timed(finding: Finding) -> bool:
    return mentions_timing(f"{finding.key}_{finding.unit}")


def is_speed(finding: Finding) -> bool:
    """Return whether the finding can be a time or a rate. A loss, an accuracy or a speed-up cannot."""
    meaning = meaning_of(finding.key)
    if meaning and meaning.better and (not meaning.is_timing or meaning.unit == "x"):
        return False
    return re.fullmatch(r"|[mu]?s(/.+)?|.+/s|TFLOPS", finding.unit) is not None


def matches_any(key: str, patterns: list[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def _reading_order(name: str) -> tuple[bool, bool, bool]:
    """Put results before a saved configuration or vocabulary, since the first findings lead the note and MEMORY.md."""
    return not re.search(RESULT_WORDS, name), bool(_SETTINGS.search(name)), not name.endswith(".json")


class Reported:
    """Collects a run's findings. `taken` are the keys in use. Past the limit, only keys that match `keep` are added."""

    def __init__(self, taken: set[str], keep: list[str], max_mib: int = MAX_RESULT_MIB) -> None:
        self.findings: list[Finding] = []
        self.skipped: list[Skip] = []
        self.curves: list[Curve] = []
        self._taken, self._keep, self._max_bytes = set(taken), keep, max_mib * 2**20
        self._is_full = False

    def read_log(self, log: Path, patterns: dict[str, str]) -> None:
        self._read_all([(log.name, log)], patterns)

    def read_files(self, folder: Path, skip: Collection[str] = ()) -> None:
        """Read the files in `folder`, except the files and the top-level folders named in `skip`."""
        files = [(name, path) for name, path in list_files(folder, {*skip, UNSURE}) if name not in skip]
        self._read_all(sorted(files, key=lambda file: _reading_order(file[0])), {})

    def _read_all(self, files: Iterable[tuple[str, Path]], patterns: dict[str, str]) -> None:
        readers = [make_reader(ReadOptions(self._max_bytes, patterns)) for make_reader in READERS]
        counts = Counter[type]()
        for name, path in files:
            if self._is_full and not self._keep:
                return
            for reader in (reader for reader in readers if reader.accepts(path)):
                counts[type(reader)] += 1
                if counts[type(reader)] <= reader.max_files:
                    self._read(reader, name, path)
                elif counts[type(reader)] == reader.max_files + 1:
                    self._skip(name, message("readers.too_many_files", count=reader.max_files))

    def _read(self, reader: Reader, name: str, path: Path) -> None:
        try:
            results = reader.read(path)
            for key, value in results.values:
                self._add(key, value, name, results.curves.get(key))
        except (ValueError, RecursionError) as error:
            return self._skip(name, message("readers.unreadable", error=error))
        for skipped, reason in results.skipped:
            self._skip(skipped or name, reason)

    def _skip(self, name: str, reason: Message) -> None:
        code = reason.code.removeprefix("readers.")
        self.skipped.append(Skip(name=name, reason=reason.en, reason_zh=reason.zh, code=code))

    def _add(self, key: str, value: int | float, source: str, series: Series | None) -> None:
        if is_password(key):  # A saved configuration can have a password of digits.
            return
        stem = Path(source).stem
        key = (key or stem).encode(errors="replace").decode()[:MAX_KEY_CHARS]
        while key in self._taken:
            key = f"{stem}.{key}"
        count = len(self.findings) + len(self.skipped)
        if count >= MAX_FINDINGS and not (count < 2 * MAX_FINDINGS and matches_any(key, self._keep)):
            if not self._is_full:
                self._skip(source, message("readers.too_many_findings", count=MAX_FINDINGS))
            self._is_full = True
            return
        self._taken.add(key)  # A NaN takes its key too, or another file's number would be mistaken for it.
        if is_finite(value):
            self.findings.append(Finding(key=key, value=value, basis="reported"))
        else:
            self._skip(key, message("readers.not_finite", source=source))
        if series and series.points:
            self.curves.append(Curve(key=key, source=source, x=series.x, points=series.points))
