"""What an analysis gives back, whichever tool wrote the file."""

import functools
import re
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.core.workspace import SETTINGS_FILE, Workspace
from gpuexp.units import quantity

if TYPE_CHECKING:
    from agent.core.run import Advice
    from agent.results.analysis.trace.context import Frame

MAX_TIPS, MAX_ROWS = 8, 10


class Unreadable(Exception):
    """The cause, worded to follow the file's name, and the next step."""

    def __init__(self, kind: str, cause: str, hint: str) -> None:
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


class Words(NamedTuple):
    en: str
    zh: str

    def said(self, lang: str) -> str:
        return self.zh if lang == "zh" else self.en


@functools.cache
def _actions() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("actions.toml").read_text("utf-8"))


@dataclass
class Tip:
    """One piece of advice. Tips may overlap, so their gains are never added."""

    rule: str
    evidence: str
    evidence_zh: str
    place: str | None = None
    saving_us: float | None = None  # The most time that it can remove from what was recorded.
    max_speedup: float | None = None
    estimated: bool = False  # The speed-up is a model's, not a bound.
    bytes_at_stake: int | None = None

    @property
    def action(self) -> Words:
        return Words(**_actions()[self.rule])

    @property
    def gain(self) -> Words | None:
        if self.max_speedup is not None:
            times = f"{self.max_speedup:,.{2 if self.max_speedup < 10 else 0}f}x"
            en, zh = ("an estimated", "估计加速") if self.estimated else ("at most", "最多加速")
            return Words(f"{en} {times} faster", f"{zh} {times}")
        if self.bytes_at_stake is not None:
            return Words(f"{size(self.bytes_at_stake)} at stake", f"涉及 {size(self.bytes_at_stake)}")
        return None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "action": self.action.en,
            "action_zh": self.action.zh,
            "gain": self.gain and self.gain.en,
        }

    def as_advice(self) -> "Advice":
        """The form that a run stores."""
        from agent.core.run import Advice

        return Advice(**self.as_json())


@dataclass
class Table:
    title: Words
    columns: list[Words]
    rows: list[list[str | Words]]

    def cells(self, lang: str) -> list[list[str]]:
        return [[cell.said(lang) if isinstance(cell, Words) else cell for cell in row] for row in self.rows]


@dataclass
class Analysis:
    kind: str
    headline: Words
    facts: dict[str, Any]
    advice: list[Tip] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    remarks: list[Words] = field(default_factory=list)  # What the file cannot tell.
    tree: "Frame | None" = None

    def as_json(self) -> dict[str, Any]:
        advice, remarks = [tip.as_json() for tip in self.advice], [remark.en for remark in self.remarks]
        return {"kind": self.kind, "facts": self.facts, "advice": advice, "remarks": remarks}


TIME, SHARE, KERNEL = Words("time", "时间"), Words("share", "占比"), Words("kernel", "内核")


def speedup(total: float, saving: float) -> float | None:
    """Amdahl's law. None where nothing would be left, so that it sets no bound."""
    return round(total / (total - saving), 3) if total - saving > total * 1e-4 else None


def duration(us: float) -> str:
    return quantity(us / 1e6, "s") if us else "0"


def size(count: float) -> str:
    return quantity(count, "bytes")


def percent(part: float, whole: float = 1) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "–"


def short(name: str, width: int = 70) -> str:
    """A kernel's name without the C++ that all of them share."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::|<unnamed>::", "", name[:1000])
    return name if len(name) <= width else name[: width - 1] + "…"


def number(text: str | None) -> float | None:
    """A table's cell, which may have digit separators or be n/a."""
    plain = (text or "").strip().replace(",", "")
    return float(plain) if re.fullmatch(r"-?\d{1,20}(\.\d{0,20})?([eE][-+]?\d)?", plain) else None
