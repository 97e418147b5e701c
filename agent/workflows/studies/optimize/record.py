"""An optimisation as it is stored in `notebook/optimizations/ID/optimization.json`."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.messages import Message, message
from agent.core.run import FORMAT, Advice, Device, Remark, State, Stored
from agent.core.settings import Lang
from agent.core.store import read_stored
from agent.core.workspace import Workspace
from agent.notes.memory import OPTIMIZATION
from agent.results.findings import Direction
from agent.workflows.studies.compare.record import Judged

ORIGINAL = 0  # The version that no trial made. Every other has its trial's number.
Verdict = Literal["open", "kept", "dropped", "rejected", "failed"]
Limit = Literal["trials", "hours", "cost", "proposer", "finish"]
# A trial that ended for these reasons says nothing of its change.
_UNTRIED = ("optimize.out_of_budget", "optimize.best_failed")
_VERDICTS: dict[Verdict, tuple[str, ...]] = {
    "kept": ("kept",),
    "dropped": ("no_gain", "worse", "unclear", "repeated", "out_of_budget"),
    "failed": ("run_failed", "hung", "best_failed", "proposer_failed", "no_change", "no_goal"),
}


class Goal(Stored):
    key: str
    better: Direction | None = None  # These four are settled by the first run.
    unit: str = ""
    basis: str = "reported"
    is_speed: bool = False


class Same(Stored):
    """A result that must not change."""

    key: str
    tolerance: float | None = None
    relative: bool = False  # Whether the tolerance is a share of the value, and not in its unit.


class Budget(Stored):
    trials: int | None = None
    hours: float | None = None
    cost: float | None = None


class Baseline(Stored):
    value: float
    noise_pct: float  # The standard deviation between runs.
    wall_s: float  # Of its slowest run.
    ignores_seed: bool = False


class Idea(Stored):
    """One trial: a proposed change, and what became of it."""

    number: int
    idea: str = ""
    parent: int  # The version that it changed.
    files: list[str] = []
    diff: str = ""  # Masked, and cut if it is long.
    digest: str | None = None
    submitted: str | None = None  # A digest of the patch, if a caller gave one.
    verdict: Verdict = "open"
    kept: bool = False
    reason: str = ""
    reason_zh: str = ""
    code: str | None = None
    measured: Judged | None = None  # Against its parent. It chose the change, so it overstates a gain.
    pairs: int = 0
    runs: list[str] = []
    cost: float | None = None

    @property
    def was_tried(self) -> bool:
        return self.code not in _UNTRIED

    def close(self, why: Message) -> None:
        name = why.code.removeprefix("optimize.")
        self.verdict = next((verdict for verdict, names in _VERDICTS.items() if name in names), "rejected")
        self.kept, self.code, self.reason, self.reason_zh = self.verdict == "kept", why.code, why.en, why.zh


class Optimization(Stored):
    id: str
    experiment: str
    script: str
    state: State = State.RUNNING
    host: str
    device: Device
    goal: Goal
    edit: list[str]  # Paths and globs, from the folder that is sent.
    protected: list[str] = []  # The script and the check's files, where only a glob matches them.
    same: list[Same] = []
    check: str | None = None
    margin_pct: float | None = None
    proposer: str = ""
    budget: Budget = Budget()
    stopped_by: Limit | None = None
    baseline: Baseline | None = None
    advice: list[Advice] = []
    trials: list[Idea] = []
    best: int = ORIGINAL
    last: Judged | None = None  # The last comparison, of the best with the original, whatever its verdict.
    gain: Judged | None = None  # The same, if it confirmed a gain.
    patch: str | None = None
    apply_in: str = "."  # Where `git apply` takes the patch, from the workspace.
    warnings: list[Remark] = []
    runs: dict[str, str] = {}  # Ids, by their part in the study.
    cost: float | None = None
    elapsed_s: float = 0
    tokens: dict[str, int] = {}
    command: str = ""
    by_model: bool = False
    lang: Lang
    dir: str
    note: str | None = None
    created_at: datetime
    format: int = FORMAT
    # What a resumed search needs.
    approved: bool = False  # Whether the person has let a model's code run.
    profiled: int | None = None  # The version that `advice` is about.
    reference: str = ""  # The key of the best version's latest run.
    recent: list[float] = []  # That version's latest values.
    overhead_s: float = 0  # What a run takes beyond its wall time.

    @property
    def open_trial(self) -> Idea | None:
        return self.trials[-1] if self.trials and self.trials[-1].verdict == "open" else None

    @property
    def kept(self) -> list[Idea]:
        return [trial for trial in self.trials if trial.kept]

    def warn(self, code: str, /, **values: object) -> None:
        self.withdraw(code)
        self.warnings.append(Remark.of(message(code, **values)))

    def withdraw(self, prefix: str) -> None:
        self.warnings = [warning for warning in self.warnings if not (warning.code or "").startswith(prefix)]

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"approved", "profiled", "reference", "recent", "overhead_s"})

    def folder(self, workspace: Workspace) -> Path:
        return workspace.optimizations / self.id

    def save(self, workspace: Workspace) -> None:
        write_atomically(self.folder(workspace) / OPTIMIZATION, self.model_dump_json(indent=1) + "\n")


def find(workspace: Workspace, wanted: str) -> Optimization:
    known = {path.parent.name: path for path in workspace.optimizations.glob(f"*/{OPTIMIZATION}")}
    if wanted not in known:
        hint = f"The latest: {', '.join(sorted(known)[-5:]) or 'none'}."
        raise UsageError("unknown_optimization", f"There is no optimisation {wanted[:80]!r}.", hint)
    return read_stored(known[wanted], Optimization)
