"""Reads JSON, JSON Lines and YAML: configurations as settings, histories as series, and the rest by dotted paths."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from agent.core.messages import message
from agent.core.text import decode
from agent.results import keys
from agent.results.keys import joined
from agent.results.model import MAX_KEYS, MAX_SERIES, Cell, Figure, Results, Series, Setting, figure_of
from agent.results.readers import libraries
from agent.results.readers.base import LineReader, Reader, Source
from agent.results.readers.libraries import TRAINER_STATE
from agent.results.readers.rows import Row, Rows
from agent.results.settings import MAX_DEPTH, MAX_SETTINGS, leaves, load, settings_in
from agent.worker.files.stream import RESULT_WORDS

MAX_LIST_ITEMS = 100  # A longer list is raw data, and only its last item is a result.
_SETTINGS = r"configs?|configuration|cfg|args|arguments|h?params|hyperparameters|opts?|options|settings?|overrides|配置"
_SETTINGS_FILE = re.compile(rf"(?i)(.*[-_. ])?({_SETTINGS})[-_\d]*")
SETTINGS_PART = re.compile(rf"(?i)(.*_)?({_SETTINGS}|env|environment|meta|metadata)")
_CONTAINER = re.compile(r"(?i)(log_)?history|logs?|metrics|records|rows|results|benchmarks|runs|data|epochs|steps")
_NOT_OVER_TIME = re.compile(r"(?i)class|fold|seed|layer|task|sample|trial|run|per_|by_")
_OFTEN_BY_CLASS = re.compile(r"(?i)precision|recall|f1|iou|dice|(?<![a-z])ap(?![a-z])")
_NAME_AS_TEXT = re.compile(r"(?i)(^|[._])(id|version|date|name|label|hash|sha\d*|md5|crc\d*|checksum|digest|commit)$")


def cell_of(key: str, value: Any) -> Cell:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        from agent.results.cells import parse_cell  # Its patterns take a while to compile.

        is_version = key in ("torch", "cuda", "python", "driver") and re.fullmatch(r"[\d.]+", value)
        is_name = is_version or _NAME_AS_TEXT.search(key) or re.fullmatch(r"0\d+", value)
        return value[: keys.MAX_KEY_CHARS] if is_name else parse_cell(value)
    return value if isinstance(value, int | float) else None


def row_of(record: dict[str, Any]) -> Row:
    row: Row = {}
    for key, value in islice(leaves(record), MAX_SERIES + 1):
        if not isinstance(value, list):
            row[key] = cell_of(key, value)
        elif len(value) <= MAX_LIST_ITEMS and len(row) < MAX_SERIES:
            row |= {joined(key, str(at)): item for at, item in enumerate(value) if type(item) in (int, float)}
    return row


def read_document(document: Any, results: Results, path: str = "", depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if len(results.figures) >= MAX_KEYS:
        return
    if isinstance(document, dict):
        axis = _listed_axis(document)
        for name, item in document.items() if "_type" not in document else ():
            key = joined(path, str(name)[: keys.MAX_KEY_CHARS])
            if isinstance(item, dict) and SETTINGS_PART.fullmatch(str(name)):
                results.settings |= settings_in(item) if len(results.settings) < MAX_SETTINGS else {}
            elif _is_numbers(item) and (steps := _steps_of(key, item, document, axis)):
                _add_series(results, joined(_short(path), str(name)), steps, item, keys.axis_of(axis or "") or "")
            else:
                read_document(item, results, key, depth + 1)
    elif isinstance(document, list):
        _read_list(document, results, path, depth)
    elif (cell := cell_of(path, document)) is not None and not isinstance(cell, str):
        is_word = isinstance(cell, Figure) and cell.value != cell.value
        if not is_word or keys.is_measure(path):
            results.figures[path] = replace(figure_of(cell), source=results.source)
    elif document is None and keys.meaning(path)[1] and "best" not in keys.words(path):
        results.figures[path] = Figure(float("nan"), text="null", source=results.source)


def _short(path: str) -> str:
    """Leave out of a key what only holds the rows, such as `log_history`."""
    return ".".join(part for part in path.split(".") if not _CONTAINER.fullmatch(part))


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) in (int, float) for item in value)


def _listed_axis(document: dict[str, Any]) -> str | None:
    names = [name for name, item in document.items() if isinstance(item, list) and keys.axis_of(str(name))]
    names = [name for name in names if _is_numbers(document[name]) and all(abs(x) < 1e18 for x in document[name])]
    return keys.axis_among(names, "step") or keys.axis_among(names, "epoch")


def _steps_of(key: str, values: list[Any], document: dict[str, Any], axis: str | None) -> list[Any] | None:
    """Return the steps of a list that is a history, as Keras saves it. An accuracy for each class is none."""
    if axis and len(document[axis]) == len(values):
        return list(document[axis])
    if not keys.is_quality(key) or _NOT_OVER_TIME.search(key):
        return None
    lists = {str(name): item for name, item in document.items() if _is_numbers(item)}
    has_sizes = any(keys.is_size(name.removesuffix("s")) for name in lists)
    has_loss = any(keys.meaning(name)[0] is keys.Kind.LOSS and len(it) == len(values) for name, it in lists.items())
    is_by_class = _OFTEN_BY_CLASS.search(key) and not has_loss and "history" not in key
    return None if has_sizes or is_by_class else [None] * len(values)


def _add_series(results: Results, key: str, steps: list[Any], values: list[Any], axis: str) -> None:
    if not keys.is_counter(key) and len(results.series) < MAX_SERIES:
        series = results.series[key] = Series(axis if steps[0] is not None else "", results.source)
        for step, value in zip(steps, values, strict=True):
            series.add(step, value)


def _read_list(items: list[Any], results: Results, path: str, depth: int) -> None:
    is_records = all(isinstance(item, dict) for item in items) and not any(map(_has_records, items[:MAX_LIST_ITEMS]))
    if is_records and items and (items[1:] or any(_names_a_row(str(key), it) for key, it in items[0].items())):
        found, rows = Results(results.source), Rows(results.source, path, by_index=True)
        for item in items:
            rows.add(row_of(item))
        table = rows.fill(found)
        prefix = path if table and not table.labels else _short(path)
        results.series |= {joined(prefix, key): series for key, series in found.series.items()}
        results.figures |= {joined(prefix, key): figure for key, figure in found.figures.items()}
        results.tables += [table] if table else []
        results.skipped, results.clock = results.skipped + found.skipped, found.clock or results.clock
        return
    for index in range(0 if len(items) <= MAX_LIST_ITEMS else len(items) - 1, len(items)):
        read_document(items[index], results, joined(path, str(index)), depth + 1)
    if len(items) > MAX_LIST_ITEMS and (last := joined(path, str(len(items) - 1))) in results.figures:
        results.figures[last] = replace(results.figures[last], label=f"{len(items):,}/{len(items):,}")


def _names_a_row(key: str, value: Any) -> bool:
    return (key == "name" and isinstance(value, str)) or (bool(keys.axis_of(key)) and not keys.is_total(key))


def _has_records(record: dict[str, Any]) -> bool:
    return any(isinstance(item, list) and item and isinstance(item[0], dict) for item in record.values())


def _starts_with(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*" + pattern, file.read(2**16)))


class DocumentReader(Reader):
    max_files, appends = 1000, False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._results = Results(source.name)

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        file = PurePosixPath(name.lower())
        is_named = _SETTINGS_FILE.fullmatch(file.stem) or re.search(RESULT_WORDS, file.stem)
        return file.suffix in (".json", ".jsonl", ".ndjson") or (file.suffix in (".yaml", ".yml") and bool(is_named))

    def advance(self, final: bool) -> None:
        file, results = PurePosixPath(self.source.name), Results(self.source.name)
        document = load(self.source.path, self.source.max_bytes * (8 if file.name == TRAINER_STATE else 1))
        if _SETTINGS_FILE.fullmatch(file.stem) and not re.search(RESULT_WORDS, file.stem):
            results.settings = settings_in(libraries.configuration(document, file))
            results.settings.pop("", None)
        else:
            if count := self._earlier_records(document):
                document = document[count:]
                results.skipped.append((self.source.name, message("readers.earlier_rows")))
            document, settings, unread = libraries.results_of(document)
            results.settings = settings_in(settings)
            results.skipped += [(name, message("readers.raw_data", source=file.name)) for name in unread]
            read_document(document, results)
            if "" in results.figures:
                results.figures[file.stem] = results.figures.pop("")
        self._results = results

    def _earlier_records(self, document: Any) -> int:
        """Count the records of a list that the script loaded, added to, and saved again."""
        if self.source.before and isinstance(document, list) and document and isinstance(document[0], dict):
            with suppress(ValueError, RecursionError):
                old = load(self.source.before, self.source.max_bytes)
                if isinstance(old, list) and len(old) < len(document) and old == document[: len(old)]:
                    return len(old)
        return 0

    def results(self) -> Results:
        return self._results


class JsonLinesReader(LineReader):
    has_rows = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._rows, self._settings = Rows(source.name), dict[str, Setting]()
        self._damaged: list[int] = []
        self.skip_to(source.earlier)

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        name = name.lower()
        if name.endswith((".jsonl", ".ndjson")):  # Unless it is one list of objects.
            return not _starts_with(path, rb"\[\s*\{(?!.*\][ \t\r]*\n\s*\[)")
        return name.endswith((".json", ".log", ".txt")) and _starts_with(path, rb"\{.*\}[ \t\r]*\n\s*\{")

    def advance(self, final: bool) -> None:
        for line, _ in self.lines(final):
            if not line.strip() or line.startswith((b"```", b"#", b"//")):
                continue
            try:
                record = json.loads(decode(line).rstrip(", "), strict=False)
                record = record if isinstance(record, dict) else {PurePosixPath(self.source.name).stem: record}
                for name in [name for name, item in record.items() if isinstance(item, dict)]:
                    if SETTINGS_PART.fullmatch(name) and not self._rows and len(record) == 1:
                        self._settings |= settings_in(record.pop(name))
                if record:
                    self._rows.add(row_of(record), self.line)
            except (ValueError, RecursionError):  # A run that was killed leaves half a line.
                self._damaged[1:] = [self.line]

    def results(self) -> Results:
        results = Results(self.source.name, dict(self._settings))
        if self._rows and (table := self._rows.fill(results)):
            results.tables.append(table)
        if self._damaged:
            lines = " … ".join(map(str, self._damaged))
            results.skipped.append((self.source.name, message("readers.no_row", line=lines)))
        if self.too_long:
            results.skipped.append((self.source.name, message("readers.long_lines", count=self.too_long)))
        return results
