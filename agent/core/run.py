"""A run as it is stored in `notebook/runs/ID/run.json`, and what runs cost."""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agent.core.messages import Message
from agent.core.placeholders import names_in
from agent.core.replies import LeftFile
from agent.core.settings import Lang
from agent.worker.folder import EXCLUDED, NOT_A_FILE

FORMAT = 1
VERIFY_PREFIX = "verify:"  # In a rerun's `part_of`, before the id of the run that it repeats.
PATCH_PREFIX = "patch:"  # In `part_of`, which keeps such a run out of the script's note and MEMORY.md.
ProfileMode = Literal["torch", "values", "nsys", "ncu", "stalls", "accesses"]


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INVALID = "invalid"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    LOST = "lost"


class Stored(BaseModel):
    # Fields that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True, allow_inf_nan=False)


class Device(Stored):
    kind: str = Field(description="`cuda`, `mps` or `cpu`.")
    name: str


class Finding(Stored):
    key: str
    value: int | float
    unit: str = ""
    basis: Literal["measured", "simulated", "modelled", "reported"]
    low: float | None = Field(default=None, description="The lower quartile.")
    high: float | None = Field(default=None, description="The upper quartile.")
    better: Literal["higher", "lower"] | None = None
    n: int | None = Field(default=None, description="The number of samples.")
    title: str | None = None
    title_zh: str | None = None
    host_bound: bool = Field(default=False, description="Whether it derives from a timing bound by the host.")
    source: str | None = Field(default=None, description="The file that a reported finding was read from.")
    line: int | None = Field(default=None, description="Its line there.")
    label: str | None = Field(default=None, description="The size of its row, or which of several passes it ends.")
    step: int | float | None = Field(default=None, description="For `KEY.best`, where the series reached it.")
    axis: str | None = Field(default=None, description="What `step` counts, such as `epoch`; empty for values.")

    @property
    def is_best(self) -> bool:
        return self.step is not None


class Latest(Stored):
    """How far a running script has come."""

    step: int | float | None = None
    steps: int | float | None = None
    epoch: int | float | None = None
    epochs: int | float | None = None
    seconds_left: float | None = None
    values: dict[str, int | float | None] = {}  # None stands for NaN.


class Gate(Stored):
    name: str
    passed: bool
    detail: str = ""


class Skip(Stored):
    name: str
    reason: str
    reason_zh: str | None = None
    code: str | None = None

    @model_validator(mode="after")
    def _add_code(self) -> Self:
        """Format 1 allows a record without a code. These are the words that such records have."""
        if self.code is None and "not a finite number" in self.reason:
            self.code = "not_finite"
        return self

    @property
    def not_finite(self) -> bool:
        """Whether it is a finding that came out as NaN or infinite."""
        return self.code == "not_finite"


class Advice(Stored):
    rule: str
    evidence: str
    action: str
    action_zh: str | None = None
    evidence_zh: str | None = None
    place: str | None = None
    gain: str | None = Field(default=None, description="For advice from a profile, its bound in words.")


CheckStatus = Literal["PASS", "WARN", "FAIL", "UNKNOWN", "SKIP"]


class Check(Stored):
    name: str
    status: CheckStatus
    evidence: str
    evidence_zh: str | None = None
    action: str | None = None  # What to look at, for a WARN or a FAIL.
    action_zh: str | None = None


class Remark(Stored):
    text: str
    text_zh: str | None = None
    code: str | None = Field(default=None, description="A stable name. Programs test this, never the text.")

    @model_validator(mode="after")
    def _add_code(self) -> Self:
        """Format 1 allows a remark without a code. These are the words of those that `fetch` later removes."""
        if self.code is None and " stayed on the host" in self.text:
            self.code = "outcome.log_left" if self.text.startswith("The rest of") else "outcome.files_left"
        return self

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(text=message.en, text_zh=message.zh, code=message.code)


class Source(Stored):
    script: str = Field(description="Its name under `source/`.")
    origin: str = Field(description="What to pass to `run` to repeat it.")
    sha256: str
    git_commit: str | None
    uses_kit: bool
    by_model: bool = Field(default=False, description="Whether it holds a model's code.")
    kind: str = Field(default="python", description="`python`, `shell`, `cuda`, `notebook` or `command`.")
    command: str | None = None
    root: str | None = Field(default=None, description="The folder that was sent, unless it was the script's.")
    in_project: bool = Field(default=False, description="Whether `root` was found as its project, and not given.")
    cwd: str = Field(default="", description="Where it started, from the root.")
    import_path: list[str] | None = Field(default=None, description="The folders that were on `PYTHONPATH`.")
    uncommitted: list[str] = Field(default=[], description="Up to 100 files that differed from `git_commit`.")
    patched: list[str] = Field(default=[], description="The files that a patch changed, for this run only.")


class Data(Stored):
    name: str
    origin: str = Field(description="What to pass to `--data` to use it again.")
    at: list[str] = Field(description="Its links, from the script's working folder.")
    path: str = Field(description="Its path on the host.")
    # Unknown for a folder that the host had of its own.
    files: int | None = None
    bytes: int | None = None
    digest: str | None = None


class Placement(Stored):
    endpoint: str
    workdir: str
    # Once the host has had the run, a host without it is no reason to start it again.
    accepted: bool = False
    has_hooks: bool = False
    environment: str | None = Field(default=None, description="The environment that was built for it, on the host.")
    outside: list[str] = Field(default=[], description="The names that it wrote as `../NAME`.")
    deleted: list[str] = Field(default=[], description="The fetched or inherited files that it removed.")
    links: dict[str, str] = Field(default={}, description="The links that it made, by path.")
    carried_links: dict[str, str] = Field(default={}, description="The links that it was resumed with.")
    overwritten: dict[str, str] = Field(default={}, description="The pushed SHA-256 of data that it replaced.")
    appended: dict[str, int] = Field(default={}, description="The earlier size of collected files that it added to.")
    edited: list[str] = Field(default=[], description="Your files that replaced the resumed run's.")
    secret_files: list[str] | None = Field(default=None, description="Outputs that hold a secret, once searched.")
    interrupted: bool = Field(default=False, description="Whether Ctrl-C interrupted its start.")


Agreed = Literal["reproduced", "differs", "unclear"]


class Agreement(Stored):
    """A stored finding beside what reruns gave."""

    key: str
    unit: str
    stored: int | float
    rerun: int | float | None = Field(description="Null if a rerun did not report it.")
    tolerance: float = Field(description="A share of the stored value; 0 requires equality.")
    verdict: Agreed
    reason: str
    reason_zh: str
    stored_host_bound: bool = False
    rerun_host_bound: bool = False


class Verification(Stored):
    at: datetime
    host: str
    device: Device
    reruns: list[str]
    verdict: Agreed
    findings: list[Agreement]
    differences: list[Remark] = Field(description="What changed between the run and its reruns.")

    def keys_with(self, verdict: Agreed) -> list[str]:
        return [finding.key for finding in self.findings if finding.verdict == verdict]


class Run(Stored):
    id: str = Field(description="An opaque id.")
    experiment: str = Field(description="The experiment, the script or `--name`.")
    host: str
    state: State
    reason: str | None = Field(default=None, description="Why it is in that state.")
    exit_code: int | None = Field(default=None, description="Signal N gives 128 + N.")
    device: Device
    findings: list[Finding] = []
    gates: list[Gate] = []
    skipped: list[Skip] = []
    advice: list[Advice] = []
    warnings: list[Remark] = []
    conclusions: list[Remark] = []
    verdict: CheckStatus | None = Field(default=None, description="A validation's worst check.")
    checks: list[Check] = []
    usage: list[dict[str, Any]] = Field(default=[], description="What each node and GPU used.")
    disturbed: bool = Field(default=False, description="Whether its device was shared, throttled or suspended.")
    fetched: bool = Field(default=False, description="Whether its results have been downloaded.")
    left_on_host: list[LeftFile] = Field(default=[], description="Up to 100 files that were not downloaded.")
    dir: str = Field(description="Its folder, from the workspace.")
    note: str | None = Field(default=None, description="Its note, from the workspace.")
    remembered: bool = Field(default=False, description="Whether `MEMORY.md` has been updated.")
    retracted: bool = Field(default=False, description="Whether `forget` retracted it.")
    stale: list[str] = Field(default=[], description="Its files that had changed at the last audit.")
    contradicts: str | None = Field(default=None, description="The earlier run that it disagreed with.")
    verifications: list[Verification] = Field(default=[], description="The latest on each device.")
    verifying: list[str] = Field(default=[], description="Reruns that have not been judged yet.")
    seal: str | None = Field(default=None, description="A digest of `findings`, to detect edits.")
    commentary: str | None = Field(default=None, description="A model's text for the note.")
    memory_commentary: str | None = Field(default=None, description="A model's text for `MEMORY.md`.")
    by_model: bool = Field(default=False, description="Whether a model started it.")
    gpus: int = Field(default=1, description="On each node.")
    nodes: int = 1
    torchrun: bool = False
    slurm: dict[str, Any] | None = Field(default=None, description="The resolved request, with its `cluster`.")
    directives: list[str] | None = Field(default=None, description="Those of your own job script.")
    job_id: str | None = None
    attempt: int = Field(default=1, description="How often the job has started.")
    question: str = ""
    question_zh: str | None = None
    lang: Lang
    size: Literal["quick", "full"] | None
    parameters: dict[str, Any] = Field(description="All values that were used.")
    overrides: list[str] = Field(description="The parameters that were set.")
    arguments: list[str]
    seed: int | None
    timeout_s: float | None
    allow_busy: bool
    allow_crashes: bool = False
    stall_minutes: float | None = None
    name: str | None = None
    why: str | None = None
    env: dict[str, str] = {}
    secret_env: list[str] = Field(default=[], description="The names of the forwarded secrets.")
    setup: str | None = None
    data: list[Data] = []
    no_send: list[str] = []
    exclude: list[str] = []
    install: Literal["auto", "always", "never"] | None = None
    packages: list[str] = Field(default=[], description="The requirements of `--with`.")
    resumed_from: str | None = None
    metrics: dict[str, str] = {}
    keep: list[str] = []
    profile: ProfileMode | None = None
    part_of: str | None = Field(default=None, description="Its study, `verify:ID` or `patch:DIGEST`.")
    point: dict[str, Any] = Field(default={}, description="In a sweep, its values of `--set`.")
    price_per_hour: float | None = None
    cost: float | None = Field(default=None, description="`price_per_hour` times its wall time.")
    source: Source
    environment: dict[str, Any] = Field(description="Versions and hardware.")
    constraints: list[str]
    placement: Placement
    created_at: datetime = Field(description="Like all times, UTC on the client's clock.")
    started_at: datetime | None = None
    ended_at: datetime | None = None
    wall_s: float | None = Field(default=None, description="Excludes time suspended by Slurm.")
    format: int = FORMAT
    # Why the host could not be asked, so that `state` is only the last one known. Never stored.
    unreachable: str | None = Field(default=None, exclude=True)
    latest: Latest | None = Field(default=None, exclude=True)  # From `status`, while it runs.

    @property
    def ended(self) -> bool:
        return self.state not in (State.QUEUED, State.RUNNING)

    @property
    def withheld(self) -> list[str]:
        """The names of the secrets that were taken out of its options."""
        return names_in([self.arguments, self.env, self.parameters, self.setup, self.source.command])

    @property
    def total_gpus(self) -> int:
        """What counts against a model's caps, where a CPU run counts as one."""
        return max(self.gpus, 1) * self.nodes

    @property
    def has_results(self) -> bool:
        """Whether its figures may be quoted as findings."""
        return self.state is State.SUCCEEDED and self.profile is None and not self.retracted

    @property
    def belongs_in_memory(self) -> bool:
        return self.has_results and self.part_of is None

    @property
    def verifies(self) -> str | None:
        """The id of the run that this one repeats for `verify`."""
        part_of = self.part_of or ""
        return part_of.removeprefix(VERIFY_PREFIX) if part_of.startswith(VERIFY_PREFIX) else None

    @property
    def verification(self) -> Verification | None:
        """The one on its own device. Another device can neither confirm nor refute what this one did."""
        return next((one for one in self.verifications if one.device.name == self.device.name), None)

    @property
    def findings_digest(self) -> str:
        # The mark counts only where it is set, so that the seals of runs that were stored without the field hold.
        figures = sorted(
            [f.key, f.basis, f.unit, repr((f.value, f.low, f.high, f.n)), *(["host_bound"] if f.host_bound else [])]
            for f in self.findings
        )
        return hashlib.sha256(json.dumps(figures).encode()).hexdigest()[:16]

    @property
    def is_published(self) -> bool:
        """Whether it has ended, and its note and its line in MEMORY.md are written."""
        written = self.note is not None and (self.remembered or not self.belongs_in_memory)
        return self.ended and (written or self.started_at is None)

    @property
    def unfetched(self) -> list[LeftFile]:
        """What would be lost with the host."""
        return [left for left in self.left_on_host if left.reason != NOT_A_FILE]

    @property
    def awaited(self) -> list[LeftFile]:
        """What is still on the host, though the user wants it here."""
        return [left for left in self.unfetched if left.reason != EXCLUDED]

    def as_json(self) -> dict[str, Any]:
        passing = {"unreachable": self.unreachable, "latest": self.latest and self.latest.model_dump(mode="json")}
        return self.model_dump(mode="json") | {key: value for key, value in passing.items() if value}


def total_cost(runs: Iterable[Run]) -> float | None:
    """Add up the runs' costs. Time that runs share on one host counts once, except on Slurm, which charges each job."""
    costs, paid_until = [], dict[str, float]()
    for run in sorted(runs, key=lambda run: run.started_at or run.created_at):
        if run.cost is None:
            continue
        share = 1.0
        if run.started_at and run.wall_s and not run.job_id:
            start = run.started_at.timestamp()
            paid_s = max(paid_until.get(run.host, start) - start, 0)
            share = max(1 - paid_s / run.wall_s, 0)
            paid_until[run.host] = start + max(paid_s, run.wall_s)
        costs.append(share * run.cost)
    return sum(costs) if costs else None


def money(amount: float) -> str:
    """Format a cost to the cent, or more finely for a short run, which would otherwise look free."""
    if 0 < amount < 0.0001:
        return "<0.0001"
    return f"{amount:.4f}" if 0 < amount < 0.1 else f"{amount:,.2f}"
