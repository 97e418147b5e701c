"""What a worker says, checked on arrival: a host is not trusted."""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
)

from agent.core.errors import ErrorKind, HostError
from agent.worker.folder import EMPTY_FOLDER as EMPTY_FOLDER
from agent.worker.folder import ENDED as ENDED
from agent.worker.folder import EXCLUDED as EXCLUDED
from agent.worker.folder import MAX_LISTED as MAX_LISTED
from agent.worker.folder import NOT_A_FILE as NOT_A_FILE
from agent.worker.folder import OWN as OWN
from agent.worker.folder import STARTING as STARTING
from agent.worker.folder import STREAMS as STREAMS
from agent.worker.folder import UNSURE as UNSURE
from agent.worker.folder import streams as streams

DeviceKind = Literal["cuda", "mps", "cpu"]
T = TypeVar("T")
Many = Annotated[list[T], FailFast()]  # An error for each bad item would take far more memory than the items.
ClusterName = Annotated[str, Field(pattern=r"^\w[\w.,-]*$", max_length=200)]  # Or several, with commas.
MAX_CHARS, MAX_ITEMS, MAX_DEPTH = 4096, 2000, 16
OVER_LOG_LIMIT = "over max_log_mib"  # Why the rest of a log, or of the records, stays on the host.
LARGEST = 1e100  # Sums, products and plots of such numbers are still finite.


def well_formed(value: Any, most_items: int | None = MAX_ITEMS, depth: int = MAX_DEPTH) -> Any:
    """Return a JSON value that can be stored, printed and computed with.

    Long texts and lists are cut short, lone surrogates replaced, and NaN, huge numbers and deep nests made None.
    """
    if isinstance(value, str):
        return value[:MAX_CHARS].encode(errors="replace").decode()
    if isinstance(value, int | float):
        return value if abs(value) < 2**63 else float(value) if abs(value) < LARGEST else None
    if isinstance(value, list) and depth:
        return [well_formed(item, most_items, depth - 1) for item in value[:most_items]]
    if isinstance(value, dict) and depth:
        items = islice(value.items(), most_items)
        return {well_formed(key): well_formed(item, most_items, depth - 1) for key, item in items}
    return None


class Reply(BaseModel):
    model_config = ConfigDict(defer_build=True)
    most_items: ClassVar[int | None] = MAX_ITEMS

    @classmethod
    def parse(cls, value: Any, host: str) -> Self:
        try:
            return cls.model_validate(well_formed(value, cls.most_items), strict=True)
        except ValidationError as error:
            raise ProtocolError(host, f"a malformed {cls.__name__}") from error


class ProtocolError(HostError):
    def __init__(self, host: str, what: str) -> None:
        super().__init__("protocol", f"Host {host} sent {what}.", "Check that the profile points at your own machine.")


class HostProblem(Reply):
    kind: ErrorKind
    message: str
    hint: str


class GpuProcess(Reply):
    pid: int | None
    name: str | None
    memory_used_mib: int | float | None


class Gpu(Reply):
    index: int
    uuid: str | None
    vendor: str
    name: str | None
    state: Literal["free", "held", "busy"] = "free"
    reason: str | None = None
    driver: str | None
    memory_total_mib: int | float | None
    memory_used_mib: int | float | None
    utilization_pct: int | float | None
    temperature_c: int | float | None
    power_w: int | float | None
    mig: bool | None
    processes: Many[GpuProcess]


class GpuType(Reply):
    type: str
    total: int
    free: int
    per_node: int


class Job(Reply):
    id: str
    name: str
    state: str
    reason: str
    start: str
    nodes: str


class Cluster(Reply):
    name: ClusterName | None = None  # None for the login node's own.
    gres: bool = True  # Whether any of its nodes has GPUs that Slurm knows of.
    gpu_types: Many[GpuType]
    partitions: Many[str]
    jobs: Many[Job] = []


class RunIds(Reply):
    most_items = None
    ids: Many[Annotated[str, Field(pattern=r"^[^/\x00.][^/\x00]*$")]]


class Removal(Reply):
    removed: bool
    bytes: int
    problem: str | None = None
    links: dict[str, str] = {}
    rescued: Many[str] = []


class DataSet(Reply):
    name: str
    path: str
    files: int
    bytes: int
    digest: str
    fingerprint: str
    intact: bool = True
    rescued: Many[str] = []  # Folders with what was written into the versions that this one replaced.


class Holdings(Reply):
    files: dict[str, tuple[list[int], str]]  # Each with the client's stamp and its digest.
    staged: dict[str, NonNegativeInt]


class FailedHook(Reply):
    hook: str
    run: str
    exit_code: int
    said: str


class Inventory(Reply):
    disk_free_bytes: int
    nvcc: str | None
    modules: Many[str]
    loaded_modules: Many[str]
    data: Many[DataSet]
    failed_hooks: Many[FailedHook]


class Names(Reply):
    names: Many[str]


class Survey(Reply):
    state: Literal["free", "held", "busy", "absent", "broken"]
    problem: HostProblem | None
    device: DeviceKind
    gpus: Many[Gpu]
    cluster: Cluster | None
    workdir: str
    python: str
    os: str
    cpu: str


class HostPython(Reply):
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]  # Of the Python, its packages and the requirements.
    markers: dict[str, Annotated[str, Field(pattern=r"^[ -~]*$")]]  # As PEP 508 names them.
    glibc_minor: int | None
    modules: Many[str]
    packages: dict[str, str]
    built: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], dict[str, str]]  # Each environment's packages.


class Distribution(Reply):
    requires: Many[str]
    modules: Many[str]


class Distributions(Reply):
    packages: dict[str, Distribution]


class Freed(Reply):
    count: int
    bytes: int


class Torch(Reply):
    torch: str | None = None
    cuda: str | None = None
    hip: str | None = None
    problem: str | None = None


class LeftFile(Reply):
    path: str
    bytes: int | None
    reason: Annotated[str, BeforeValidator(lambda reason: reason or "unknown")]


class Fetched(Reply):
    absent: bool
    examples: Many[str]
    changing: Many[str]
    left: Many[LeftFile]
    remaining: Many[LeftFile]
    remaining_count: int


class Crash(Reply):
    program: str
    what: str
    caught: bool


class Status(Reply):
    state: Literal["absent", "unstarted", "queued", "running", "succeeded", "failed", "cancelled", "timed_out", "lost"]
    reason: str | None = None
    gpus: Many[Gpu] = []
    machine: dict[str, str] = {}
    job_id: str | None = None
    cluster: ClusterName | None = None
    attempt: int = 1
    failed_rank: int | None = None
    started_at: float | None = Field(default=None, ge=0, le=1e11)
    ended_at: float | None = Field(default=None, ge=0, le=1e11)
    wall_s: float | None = Field(default=None, ge=0, le=1e11)
    exit_code: int | None = None
    signal: int | None = None
    oom_killed: bool = False
    disk_full: bool = False
    disturbed: str | None = None
    used_gpu: bool | None = None
    versions: dict[str, str | None] = {}
    packages: dict[str, str] = {}
    left_on_host: Many[LeftFile] = []
    left_count: int = 0
    outside: Many[str] = []
    deleted: Many[str] = []
    appended: dict[str, NonNegativeInt] = {}
    stalled: bool = False
    links: dict[str, str] = {}
    overwritten: dict[str, str] = {}
    crashes: Many[Crash] = []
    stopped_jobs: Many[str] = []  # What the script left running, and was ended with it.
    secret_files: list[str] | None = None

    @field_validator("machine")
    @classmethod
    def _known_facts(cls, facts: dict[str, str]) -> dict[str, str]:
        """They are added to the run at every change of state, so ever new keys would grow it without end."""
        return {key: facts[key] for key in ("node", "cpu", "python") if key in facts}
