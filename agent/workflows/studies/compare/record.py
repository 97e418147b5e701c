"""A comparison as it is stored in `notebook/comparisons/ID/`: its record and its note."""

import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from agent.core.files import write_atomically
from agent.core.messages import marked, message
from agent.core.run import FORMAT, Device, Remark, State, Stored, money
from agent.core.settings import Lang, Strict
from agent.core.workspace import Workspace
from agent.notes.blocks import Block
from agent.notes.notebook import Notebook
from agent.results.findings import Direction
from gpuexp.units import digits, quantity

RECORD = "comparison.json"
DEFAULT_MARGIN_PCT = 2.0
Change = Literal["higher", "lower", "same"]
Verdict = Literal["better", "worse", "same", "unclear", "changed"]
CHECKSUM = r"checksum|digest|hash|fingerprint|md5|sha\d+|crc\d*|校验和|校验值|哈希值?"
# Format 1 allows a warning without a code. These are the words of those that `audit` adds and removes.
_UNCODED = {
    "It rests on a run that has been retracted.": "compare.retracted",
    "It is stale: what it ran has changed since.": "compare.stale",
    "A run that it rests on has been deleted, so its figures can no longer be checked.": "compare.deleted",
}


def is_checksum(key: str) -> bool:
    """Whether its name says that it must match exactly. A hash of the code or its settings is no result."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return bool(re.search(f"(?<![a-z])({CHECKSUM})$", words)) and not re.search("commit|git[_.]|config", words)


class Terms(Strict):
    """How findings are judged. They are fixed before the first process starts."""

    margin_pct: float = Field(default=DEFAULT_MARGIN_PCT, gt=0, le=1000)
    margins: dict[str, Annotated[float, Field(gt=0)]] = {}  # In a finding's own unit, by key or glob.
    better: dict[str, Direction] = {}
    findings: list[str] = []  # The keys or globs to judge. Default: all.


class Judged(Stored):
    """B against A for one finding. `low` and `high` bound the ratio."""

    key: str
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "unclear"
    change: Change | None = None
    reason: str | None = None
    reason_zh: str | None = None
    reason_codes: list[str] = []  # The parts of `reason`, as entries of the message catalogue.
    a: float | None = None
    b: float | None = None
    # B - A, for a finding that is judged by that.
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    unit: str = ""
    basis: str = "measured"
    better: Direction | None = None
    n: int = 0
    not_finite: list[Literal["A", "B"]] = []  # The sides on which it was NaN or infinite at least once.
    host_bound: bool = False  # Whether any figure that it rests on was.
    host_bound_sides: list[Literal["A", "B"]] = []

    @property
    def is_other_checksum(self) -> bool:
        return self.verdict == "changed" and is_checksum(self.key)

    @property
    def regressed(self) -> bool:
        return self.verdict == "worse" or self.not_finite == ["B"] or self.is_other_checksum

    def explain(self, code: str, **values: object) -> None:
        said = message(code, **values)
        self.reason_codes.append(code)
        self.reason = "; ".join(filter(None, [self.reason, said.en]))
        self.reason_zh = "；".join(filter(None, [self.reason_zh, said.zh]))

    def cells_in(self, lang: str) -> list[str]:
        """A, B, B against A, and the interval, as people read them."""
        values = [
            "–" if value is None else marked(quantity(value, self.unit), side in self.host_bound_sides, lang)
            for side, value in (("A", self.a), ("B", self.b))
        ]
        if self.difference is not None:
            size, *ends = (
                None if value is None else ("+" if value > 0 else "") + quantity(value, self.unit)
                for value in (self.difference, self.difference_low, self.difference_high)
            )
        else:
            size = None if self.ratio is None else quantity(self.ratio, "x")
            ends = [None if value is None else digits(value) for value in (self.low, self.high)]
        return [*values, marked(size, self.host_bound, lang) if size else "–", " … ".join(filter(None, ends)) or "–"]

    @property
    def cells(self) -> list[str]:
        """For a workspace's own template that names no language."""
        return self.cells_in("en")


class Difference(Stored):
    what: str
    a: Any
    b: Any


class Side(Stored):
    label: str
    host: str
    device: Device
    runs: list[str] = []


class Comparison(Stored):
    id: str
    kind: Literal["stored", "fresh", "repeat"]
    state: State = State.RUNNING
    n: int = 0  # Whole pairs; with one side, processes.
    findings: list[Judged] = []
    joint: bool = False  # Whether the verdicts hold together. If not, each finding was judged on its own.
    differences: list[Difference] = []
    warnings: list[Remark] = []
    sides: list[Side]
    terms: dict[str, Any]
    cost: float | None = None
    by_model: bool = False
    lang: Lang
    dir: str
    note: str | None = None
    created_at: datetime
    format: int = FORMAT

    @field_validator("warnings")
    @classmethod
    def _add_codes(cls, warnings: list[Remark]) -> list[Remark]:
        return [Remark.of(message(code)) if (code := _UNCODED.get(one.text)) else one for one in warnings]

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def agrees_with(self, other: Self) -> bool:
        """To nine digits, since the last ones of a sum or a logarithm differ between Pythons and machines."""
        mine, theirs = (
            json.loads(one.model_dump_json(), parse_float=lambda text: float(f"{float(text):.9g}"))
            for one in (self, other)
        )
        return bool(mine == theirs)

    def warn(self, code: str, **values: object) -> None:
        self.warnings.append(Remark.of(message(code, **values)))

    def block(self, workspace: Workspace) -> Block:
        note = workspace.comparisons / self.id / "note.md"
        return Block(note, lambda render: render("comparison.md.j2", note, self.lang, comparison=self, money=money))

    def save(self, workspace: Workspace) -> None:
        write_atomically(workspace.comparisons / self.id / RECORD, self.model_dump_json(indent=1) + "\n")

    def conclude(self, workspace: Workspace, state: State) -> None:
        """The note first: if it cannot be written, the same command comes back here without running anything."""
        block = self.block(workspace)
        self.state, self.note = state, workspace.relative(block.path)
        Notebook(workspace).write([block])
        self.save(workspace)
