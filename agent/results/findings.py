"""What a script says of itself, in its JSON, CSV and JSON Lines files and its log, as `reported` findings."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from agent.core.run import Finding, Skip
from agent.core.settings import MAX_RESULT_MIB
from agent.core.text import END_BYTES, with_the_end
from agent.results.curves import Curve
from agent.results.readers import log as metrics
from agent.results.readers.columns import columns_of
from agent.results.readers.documents import MAX_KEY_CHARS, csv_rows, json_rows, load_json, numbers_in
from agent.results.series import Series, axis_among, is_finite
from agent.worker.folder import UNSURE
from agent.worker.outputs import walk
from agent.worker.secrets import is_password
from agent.worker.stream import RESULT_SUFFIXES, RESULT_WORDS

MAX_FINDINGS = 500
MAX_TABLES = 20
# In multiples of the limit for one JSON file: what all tables share, and what all JSON files do.
TABLES_SHARE, DOCUMENTS_SHARE = 4, 16
LEAST_TABLE_BYTES = 2**18
_RESULTS = re.compile(RESULT_WORDS)
_SETTINGS = re.compile("config|args|param|vocab|token|checkpoint|predict|submission|配置", re.IGNORECASE)
_CSV = (".csv", ".tsv")


def matches_any(key: str, keep: list[str]) -> bool:
    return any(key == wanted or fnmatchcase(key, wanted) for wanted in keep)


class Reported:
    """`taken` are the keys that the run has already. Past the limit, only those in `keep` are still added."""

    def __init__(self, taken: set[str], keep: list[str], max_mib: int = MAX_RESULT_MIB) -> None:
        self._max_mib = max_mib
        self.findings: list[Finding] = []
        self.skipped: list[Skip] = []
        self.curves: list[Curve] = []
        self._taken, self._keep, self._full = set(taken), keep, False

    def _skip(self, name: str, reason: str, reason_zh: str) -> None:
        self.skipped.append(Skip(name=name, reason=reason, reason_zh=reason_zh))

    def _add(self, key: str, value: int | float, source: str, series: Series | None = None) -> None:
        if is_password(key):  # A saved configuration can have one of digits.
            return
        stem = Path(source).stem
        key = (key or stem).encode(errors="replace").decode()[:MAX_KEY_CHARS]
        count = len(self.findings) + len(self.skipped)
        if count >= MAX_FINDINGS and not (count < 2 * MAX_FINDINGS and self._is_kept(key, stem)):
            if not self._full:
                reason = f"only the first {MAX_FINDINGS} numbers become findings"
                self._skip(source, reason, f"只有前 {MAX_FINDINGS} 个数值记为结果")
            self._full = True
            return
        while key in self._taken:
            key = f"{stem}.{key}"
        self._taken.add(key)  # By a NaN too, or another file's number would pass for it.
        if is_finite(value):
            self.findings.append(Finding(key=key, value=value, basis="reported"))
        else:
            self._skip(key, f"empty or not a finite number in {source}", f"{source} 中为空或不是有限数")
        if series and series.points:
            self.curves.append(Curve(key=key, source=source, x=series.x, points=series.points))

    def _is_kept(self, key: str, stem: str) -> bool:
        return matches_any(f"{stem}.{key}" if key in self._taken else key, self._keep)

    def _add_all(self, found: dict[str, Series], source: str, axis: str | None) -> None:
        """The step that was reached is a finding too, but not the first, and no curve."""
        for key in sorted(found, key=lambda key: key == axis):
            self._add(key, found[key].last, source, None if key == axis else found[key])

    def _say_if_cut(self, name: str, path: Path, max_bytes: int, setting: str = "") -> None:
        if path.stat().st_size > max_bytes:
            mib = f"{max_bytes / 2**20:.3g} MiB"
            self._skip(name, f"only its last {mib} were read{setting}", f"只读取了末尾的 {mib}{setting}")

    def read_log(self, log: Path, patterns: dict[str, str]) -> None:
        try:
            found = metrics.scan(with_the_end(log), patterns)
        except ValueError as error:
            return self._skip("--metric", f"the log was not read: {error}", f"未能读取日志：{error}")
        self._add_all(found, log.name, axis_among(list(patterns)))
        self._say_if_cut(log.name, log, metrics.MAX_LOG_BYTES if with_the_end(log) == log else END_BYTES)
        for name in (name for name in patterns if name not in found):
            self._skip(
                name, "its --metric pattern matched no number in the log", "其 --metric 模式未在日志中匹配到数值"
            )

    def read_files(self, files: Path, skip: Collection[str] = ()) -> None:
        """`skip` are files, and folders at the top."""
        every = walk(files, {*skip, UNSURE})
        found = [(name, p) for name, p in every if p.suffix.lower() in RESULT_SUFFIXES and name not in skip]
        # The first findings lead the note and MEMORY.md, so results go before a saved configuration or vocabulary.
        found.sort(key=lambda f: (not _RESULTS.search(f[0]), bool(_SETTINGS.search(f[0])), f[1].suffix != ".json"))
        max_bytes = self._max_mib * 2**20
        tables, bytes_left, json_left = 0, TABLES_SHARE * max_bytes, DOCUMENTS_SHARE * max_bytes
        for name, path in found:
            if self._full and not self._keep:
                return
            form = "JSON" if path.suffix.lower() == ".json" else "a table"
            try:
                if form == "JSON":
                    if json_left <= 0:
                        raise ValueError(f"{DOCUMENTS_SHARE * self._max_mib} MiB came before it (max_result_mib)")
                    json_left -= min(path.stat().st_size, max_bytes)
                    for key, value in numbers_in(load_json(path, self._max_mib), ()):
                        self._add(key, value, name)
                elif (tables := tables + 1) <= MAX_TABLES:
                    self._read_table(name, path, max(bytes_left, LEAST_TABLE_BYTES))
                    bytes_left -= path.stat().st_size
                elif tables == MAX_TABLES + 1:
                    self._skip(name, f"only the first {MAX_TABLES} tables are read", f"只读取前 {MAX_TABLES} 个表格")
            except (ValueError, RecursionError) as error:
                self._skip(name, f"not read as {form}: {error}", f"无法读取：{error}")

    def _read_table(self, name: str, path: Path, max_bytes: int) -> None:
        with path.open("rb") as file:
            if b"\0" in file.read(256):
                raise ValueError("it is UTF-16 or binary; write it as UTF-8")
        rows = csv_rows(path, max_bytes) if path.suffix.lower() in _CSV else json_rows(path, max_bytes)
        axis, found = columns_of(rows)
        self._add_all(found, name, axis)
        self._say_if_cut(name, path, max_bytes, " (max_result_mib)")
