"""Reads JSON, JSON Lines and YAML: configurations as settings, histories as series, and the rest by dotted paths."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from agent.core.messages import message
from agent.core.text import decode
from agent.results import keys
from agent.results.cells import parse_cell
from agent.results.model import MAX_KEYS, MAX_SERIES, Cell, Figure, Results, Series, Setting, figure_of
from agent.results.readers import libraries
from agent.results.readers.base import LineReader, Reader, Source
from agent.results.readers.rows import Row, Rows, joined
from agent.worker.files.stream import RESULT_WORDS

MAX_DEPTH = 32
MAX_LIST_ITEMS = 100  # A longer list is raw data, and only its last item is a result.
MAX_SETTINGS, MAX_SETTING_CHARS = 1000, 200
MAX_YAML_BYTES = 2**18
TRAINER_STATE = "trainer_state.json"
_SETTINGS = r"configs?|configuration|cfg|args|arguments|h?params|hyperparameters|opts?|options|settings?|overrides|配置"
_SETTINGS_FILE = re.compile(rf"(?i)(.*[-_. ])?({_SETTINGS})[-_\d]*")
SETTINGS_PART = re.compile(rf"(?i)(.*_)?({_SETTINGS}|env|environment|meta|metadata)")
_CONTAINER = re.compile(r"(?i)(log_)?history|logs?|metrics|records|rows|results|benchmarks|runs|data|epochs|steps")
_NOT_OVER_TIME = re.compile(r"(?i)class|fold|seed|layer|task|sample|trial|run|per_|by_")
_NAME_AS_TEXT = re.compile(r"(?i)(^|[._])(id|version|date|name|label|hash|sha\d*|md5|crc\d*|checksum|digest|commit)$")


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield all that is not a mapping, by its dotted path."""
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if not isinstance(value, dict):
        yield path, value
    elif "_type" not in value:  # W&B's images and histograms.
        for key, item in value.items():
            yield from leaves(item, joined(path, str(key)[: keys.MAX_KEY_CHARS]), depth + 1)


def cell_of(key: str, value: Any) -> Cell:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        is_name = _NAME_AS_TEXT.search(key) or re.fullmatch(r"0\d+", value)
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


def settings_in(value: Any, path: str = "") -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for key, item in islice(leaves(value, path), MAX_SETTINGS):
        if isinstance(item, list):
            item = f"[{', '.join('…' if isinstance(one, list | dict) else str(one) for one in item[:50])}]"
        is_plain = item is None or (isinstance(item, int | float) and abs(item) < 1e100)
        found[key] = item if is_plain else str(item)[:MAX_SETTING_CHARS]
    return found


def typed(text: str) -> Setting:
    """Convert a setting that was written as text, unless that loses something, as with 007."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?(\d{1,17}\.\d{0,20}|\.\d{1,20}|\d(\.\d{0,20})?[eE][-+]?\d\d?)", text):
        return float(text)
    return {"true": True, "false": False, "null": None, "none": None}.get(text.lower(), text)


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
    is_history = keys.meaning(key)[0] in (keys.Kind.LOSS, keys.Kind.QUALITY) and not _NOT_OVER_TIME.search(key)
    has_sizes = any(keys.is_size(str(name).removesuffix("s")) for name, it in document.items() if _is_numbers(it))
    return [None] * len(values) if is_history and not has_sizes else None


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


def load(path: Path, max_bytes: int) -> Any:
    """Parse a JSON, YAML or TOML file."""
    suffix = path.suffix.lower()
    if path.stat().st_size > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB; raise max_result_mib")
    data = path.read_bytes()
    if suffix == ".toml":
        return tomllib.loads(decode(data))
    if suffix in (".yaml", ".yml"):
        return _load_yaml(data)
    try:
        return json.loads(data, strict=False)  # This also detects UTF-16 with no byte-order mark.
    except ValueError:
        return json.loads(re.sub(r"\A\s*```\w*|```\s*\Z", "", decode(data)), strict=False)


def _load_yaml(data: bytes) -> Any:
    import yaml

    if len(data) > MAX_YAML_BYTES:
        raise ValueError(f"it is larger than {MAX_YAML_BYTES >> 10} KiB")
    left = 10 * MAX_KEYS  # Aliases can repeat a part without end.

    def converted(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise ValueError("its aliases repeat too much")
        if isinstance(value, dict):
            return {key: converted(item) for key, item in value.items()}
        return list(map(converted, value)) if isinstance(value, list) else typed(value or "null")

    try:  # This loader builds no objects, so Python's tags in Lightning's hparams.yaml do no harm.
        return converted(yaml.load(decode(data), yaml.BaseLoader))
    except yaml.YAMLError as error:
        place = getattr(error, "problem_mark", None)
        raise ValueError(f"line {place.line + 1} is not YAML" if place else "it is not YAML") from error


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
