"""Finds the summaries in what `nsys stats` prints, in its formats column, table, csv, tsv and json."""

import csv
import re
from collections.abc import Iterator

import msgspec

from agent.results.analysis.report import cut_off

_HEADER = r"^(?=.*Time ?\(%\)).*?\bTotal Time"
_OBJECTS = r'^ *\[\s*\{(?=[^{}]{0,999}"Time ?\(%\)" ?:)[^{}]{0,999}"Total Time'
MARK = f"{_HEADER}|{_OBJECTS}"
Cells = list[list[str]]


def tables(text: str) -> Iterator[tuple[str, Cells]]:
    """Each summary's title, and its rows with the header first."""
    for report in re.split(r"^(?= *(?:\*\*|Processing|Running) )", text, flags=re.MULTILINE):
        title, lines = report.partition("\n")[0], report.split("\n")
        if starts := [found.start() for found in re.finditer(_OBJECTS, report, re.MULTILINE)]:
            for start, end in zip(starts, [*starts[1:], None], strict=True):
                yield title, _objects(report[start:end])
            continue
        for at in (at for at, line in enumerate(lines) if re.match(_HEADER, line)):
            after = (n for n in range(at + 1, len(lines)) if not lines[n].strip() or "Total Time" in lines[n])
            yield title, _cells(lines[at : next(after, len(lines))])


def _objects(text: str) -> Cells:
    end = re.search(r"\}\s*\] *$", text, re.MULTILINE)
    try:
        rows = msgspec.json.decode(text[: end and end.end()], type=list[dict[str, str | int | float | None]])
    except msgspec.DecodeError as error:
        raise cut_off(f"its JSON is not valid ({error})") from error
    return [list(rows[0]), *([str(row.get(column, "")) for column in rows[0]] for row in rows)]


def _cells(lines: list[str]) -> Cells:
    if "," in lines[0]:
        return list(csv.reader(lines, strict=True))
    if "\t" in lines[0]:
        return [line.split("\t") for line in lines]
    # The dashes under the header show where each column is. A name may hold a `|` of its own.
    starts = [dashes.start() for dashes in re.finditer("-+", "".join(lines[1:2]))] or [0]
    cuts = list(zip(starts, [*starts[1:], None], strict=True))
    return [[line[start:end].strip().rstrip(" |") for start, end in cuts] for line in (lines[0], *lines[2:])]
