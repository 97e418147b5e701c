"""A table's rows, as one series for each column."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from agent.results.readers.documents import Row, axis_of
from agent.results.series import Series

MAX_COLUMNS = 64


def columns_of(rows: Iterator[Row]) -> tuple[str | None, dict[str, Series]]:
    """The axis and the series. One that was filled in every row, and then stays empty, ends as NaN.

    pandas writes NaN as an empty cell, but so does a logger that fills other columns in other rows.
    """
    head = list(islice(rows, 50))
    axis, found, x = axis_of(head), dict[str, Series](), None
    sparse, ended = set[str](), set[str]()  # Those known to have gaps, and the others that are empty by now.
    for number, cells in enumerate(chain(head, rows)):
        row = {key: value for key, value in cells.items() if value is not None}
        # A further step of the same kind, as opposed to an evaluation's row.
        is_next = row.keys() <= found.keys() - sparse and (row.get(axis, x) != x if axis else bool(row))
        empty = (cells.keys() - row.keys()) & found.keys()
        sparse |= ended & row.keys()
        if not is_next:
            sparse |= empty - ended
        ended = (ended | empty) - sparse
        x = row.get(axis, x) if axis else None
        for key, value in row.items():
            if key not in found and len(found) < MAX_COLUMNS:
                found[key] = Series(axis or "")
                if number:
                    sparse.add(key)
            if key in found:
                found[key].add(x, value)
    # One value shows no habit, as of an evaluation every fifth epoch; but the first column is most often the loss.
    first = next((key for key in found if key != axis), None)
    for key in ended:
        if found[key].count > 1 or key == first:
            found[key].last = math.nan
    return axis, found
