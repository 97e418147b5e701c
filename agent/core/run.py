"""A run as it is stored in `notebook/runs/ID/run.json`."""

import hashlib
import json
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agent.core.messages import Message
from agent.core.placeholders import names_in
from agent.core.replies import LeftFile
from agent.core.settings import Lang
from agent.worker.folder import NOT_A_FILE

FORMAT = 1
VERIFY_PREFIX = "verify:"  # In a rerun's `part_of`, before the id of the run that it repeats.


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
    kind: str
    name: str


class Finding(Stored):
    key: str
    value: int | float
    unit: str = ""
    basis: Literal["measured", "simulated", "modelled", "reported"]
    low: float | None = None
    high: float | None = None
    better: Literal["higher", "lower"] | None = None
    n: int | None = None
    title: str | None = None
    title_zh: str | None = None
    host_bound: bool = False  # It derives from a timing in which the GPU waited for the host to launch work.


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
    gain: str | None = None  # Of advice from a profile, in words.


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
    code: str | None = None  # Its entry in the message catalogue. Programs test this, never the text.

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(text=message.en, text_zh=message.zh, code=message.code)


class Source(Stored):
    script: str  # Its name under the run's source/ folder.
    origin: str  # What to pass to `run` to repeat it.
    sha256: str
    git_commit: str | None
    uses_kit: bool
    by_model: bool = False
    kind: str = "python"  # Or shell, cuda or command.
    command: str | None = None
    root: str | None = None


class Data(Stored):
    name: str
    origin: str  # What to pass to --data to have it again.
    at: list[str]  # Where it is linked, from the script's working folder.
    path: str  # On the host.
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
    outside: list[str] = []  # What it wrote as ../NAME.
    deleted: list[str] = []  # What it removed, of the files fetched in mid-run and those that it was resumed with.
    links: dict[str, str] = {}  # The links that it made, by their paths in its folder on the host.
    carried_links: dict[str, str] = {}  # Those of the resumed run, if its files were sent from here.
    overwritten: dict[str, str] = {}  # The pushed SHA-256 of each file of its data that it replaced.
    edited: list[str] = []  # The user's files that it took in place of the resumed run's.
    secret_files: list[str] | None = None  # The outputs in which the host found a secret; None until it has looked.
    interrupted: bool = False  # Ctrl-C came before the host was known to have it.


Agreed = Literal["reproduced", "differs", "unclear"]


class Agreement(Stored):
    """A stored finding beside what reruns gave."""

    key: str
    unit: str
    stored: int | float
    rerun: int | float | None  # None if a rerun did not report it.
    tolerance: float  # As a share of the stored value. 0 asks for the same value.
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
    differences: list[Remark]  # Between the run's circumstances and the reruns'.

    def keys_with(self, verdict: Agreed) -> list[str]:
        return [finding.key for finding in self.findings if finding.verdict == verdict]


class Run(Stored):
    id: str
    experiment: str
    host: str
    state: State
    reason: str | None = None
    exit_code: int | None = None
    device: Device
    findings: list[Finding] = []
    gates: list[Gate] = []
    skipped: list[Skip] = []
    advice: list[Advice] = []
    warnings: list[Remark] = []
    conclusions: list[Remark] = []
    verdict: CheckStatus | None = None
    checks: list[Check] = []
    usage: list[dict[str, Any]] = []
    disturbed: bool = False
    fetched: bool = False
    left_on_host: list[LeftFile] = []
    dir: str
    note: str | None = None
    remembered: bool = False
    retracted: bool = False
    stale: list[str] = []  # Its files that have changed since, as of the last audit.
    contradicts: str | None = None  # The run that MEMORY.md had until this one.
    verifications: list[Verification] = []  # The latest on each device.
    verifying: list[str] = []  # Reruns that have not been judged yet.
    seal: str | None = None  # The digest of its findings when its note was first written.
    commentary: str | None = None
    memory_commentary: str | None = None
    by_model: bool = False
    gpus: int = 1  # On each node.
    nodes: int = 1
    torchrun: bool = False
    slurm: dict[str, Any] | None = None
    directives: list[str] | None = None  # Those of the user's own job script.
    job_id: str | None = None
    attempt: int = 1
    question: str = ""
    question_zh: str | None = None
    lang: Lang
    size: Literal["quick", "full"] | None
    parameters: dict[str, Any]
    overrides: list[str]
    arguments: list[str]
    seed: int | None
    timeout_s: float | None
    allow_busy: bool
    allow_crashes: bool = False
    stall_minutes: float | None = None
    name: str | None = None
    why: str | None = None
    env: dict[str, str] = {}
    secret_env: list[str] = []  # The names alone.
    setup: str | None = None
    data: list[Data] = []
    resumed_from: str | None = None
    metrics: dict[str, str] = {}
    keep: list[str] = []
    profile: Literal["torch", "values", "nsys", "ncu"] | None = None
    part_of: str | None = None  # The id of its study. Such a run is left out of its experiment's note and MEMORY.md.
    point: dict[str, Any] = {}  # In a sweep, its values of --set.
    price_per_hour: float | None = None
    cost: float | None = None
    source: Source
    environment: dict[str, Any]
    constraints: list[str]
    placement: Placement
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    wall_s: float | None = None
    format: int = FORMAT
    # Why the host could not be asked, so that `state` is only the last one known. Never stored.
    unreachable: str | None = Field(default=None, exclude=True)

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
        return (
            self.part_of.removeprefix(VERIFY_PREFIX)
            if self.part_of and self.part_of.startswith(VERIFY_PREFIX)
            else None
        )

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

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | ({"unreachable": self.unreachable} if self.unreachable else {})
