"""What an analysis gives back, whichever tool wrote the file."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.core.errors import ErrorKind
from agent.core.messages import Message, message
from agent.core.workspace import SETTINGS_FILE, Workspace
from gpuexp.units import quantity

if TYPE_CHECKING:
    from agent.core.run import Advice
    from agent.results.analysis.source import SourceFile
    from agent.results.analysis.trace.context import Frame

MAX_TIPS, MAX_ROWS = 8, 10


class Unreadable(Exception):
    """A file cannot be analysed. `cause` is worded to follow the file's name, and `hint` is the next step."""

    def __init__(self, kind: ErrorKind, cause: str, hint: str) -> None:
        self.kind, self.cause, self.hint = kind, cause, hint


def cut_off(what: str) -> Unreadable:
    hint = "Copy or export it again, once the program that writes it has ended."
    return Unreadable("cut_off", f"is cut off or damaged: {what}", hint)


def too_large(what: str, setting: str | None = None) -> Unreadable:
    hint = "Record a shorter window; a few steps are enough."
    return Unreadable(
        "too_large", f"is too large: {what}", f"{hint} Or raise {setting} in {SETTINGS_FILE}." if setting else hint
    )


class Limits(NamedTuple):
    """The settings `max_trace_mib` and `max_trace_events`."""

    mib: int = 2048
    events: int = 4_000_000

    @classmethod
    def of(cls, workspace: Workspace) -> "Limits":
        if not workspace.settings_file.exists():
            return cls()
        from agent.core.settings import load_settings  # pydantic takes longer to load than most files do to read.

        settings = load_settings(workspace)
        return cls(settings.max_trace_mib, settings.max_trace_events)

    def check(self, size: int = 0, events: int = 0) -> None:
        if size > self.mib * 2**20:
            raise too_large(f"it is over {self.mib:,} MiB unpacked", "max_trace_mib")
        if events > self.events:
            raise too_large(f"it has over {self.events:,} events", "max_trace_events")


def labels(*names: str) -> list[Message]:
    """Return the headings of a table's columns."""
    return [message(f"columns.{name}") for name in names]


@dataclass
class Tip:
    """One piece of advice. Tips may overlap, so their gains are never added."""

    rule: str
    why: Message
    place: str | None = None
    saving_us: float | None = None  # The most time that it can remove from what was recorded.
    max_speedup: float | None = None
    estimated: bool = False  # The speed-up is a model's, not a bound.
    bytes_at_stake: int | None = None

    @property
    def evidence(self) -> str:
        return self.why.en

    @property
    def evidence_zh(self) -> str:
        return self.why.zh

    @property
    def action(self) -> Message:
        return message(f"advice.{self.rule}")

    @property
    def gain(self) -> Message | None:
        if self.max_speedup is not None:
            times = f"{self.max_speedup:,.{2 if self.max_speedup < 10 else 0}f}"
            return message("analysis.estimated_gain" if self.estimated else "analysis.most_gain", times=times)
        if self.bytes_at_stake is not None:
            return message("analysis.bytes_affected", size=size(self.bytes_at_stake))
        return None

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "evidence": self.evidence,
            "evidence_zh": self.evidence_zh,
            "place": self.place,
            "saving_us": self.saving_us,
            "max_speedup": self.max_speedup,
            "estimated": self.estimated,
            "bytes_at_stake": self.bytes_at_stake,
            "action": self.action.en,
            "action_zh": self.action.zh,
            "gain": self.gain and self.gain.en,
        }

    def as_advice(self) -> "Advice":
        """Return the form that a run stores."""
        from agent.core.run import Advice

        return Advice(**self.as_json())


@dataclass
class AnalysisTable:
    title: Message
    columns: list[Message]
    rows: Sequence[Sequence[str | Message]]

    def cells(self, lang: str) -> list[list[str]]:
        return [[cell.in_lang(lang) if isinstance(cell, Message) else cell for cell in row] for row in self.rows]


@dataclass
class Analysis:
    kind: str
    headline: Message
    facts: dict[str, Any]
    advice: list[Tip] = field(default_factory=list)
    tables: list[AnalysisTable] = field(default_factory=list)
    remarks: list[Message] = field(default_factory=list)  # What the file cannot tell.
    tree: "Frame | None" = None
    sources: "list[SourceFile]" = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        advice, remarks = [tip.as_json() for tip in self.advice], [remark.en for remark in self.remarks]
        sources = [asdict(file) for file in self.sources]
        return {"kind": self.kind, "facts": self.facts, "advice": advice, "remarks": remarks, "sources": sources}


def speedup(total: float, saving: float) -> float | None:
    """Apply Amdahl's law. Return None if no time would be left, since there is then no bound."""
    return round(total / (total - saving), 3) if total - saving > total * 1e-4 else None


def duration(us: float) -> str:
    return quantity(us / 1e6, "s") if us else "0"


def size(count: float) -> str:
    return quantity(count, "bytes")


def percent(part: float, whole: float = 1) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "–"


def short(name: str, width: int = 70) -> str:
    """Return a kernel's name without the C++ prefixes that all of them share."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::|<unnamed>::", "", name[:1000])
    return name if len(name) <= width else name[: width - 1] + "…"
