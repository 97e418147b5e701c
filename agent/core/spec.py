"""`RunSpec`: how to run a script. The options of the CLI, the tools and `Service.run` all come from it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from agent.core import placeholders, sbatch
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.profile import Install, Variable
from agent.core.run import ProfileMode, Run
from agent.core.settings import Lang, Strict
from gpuexp.signature import as_typed

Text = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=20_000)]
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000)]
Requirement = Annotated[str, Field(pattern=r"^\w[\w.-]*(\[[\w,. -]+\])? *([<>=!~][\w.*+!<>=~, ]+)?$", max_length=200)]
MAX_KEPT = 8  # As many as a line of MEMORY.md shows.
SLURM_FIELDS = ("gpus", "nodes", "gpu_type", "cpus", "memory", "time", "modules")
# A run that chose its own GPUs would bypass the queue.
_RESERVED_VARIABLE = re.compile("GPU_EXPERIMENT_|(CUDA|HIP|ROCR)_VISIBLE_DEVICES$")


@dataclass(frozen=True)
class Option:
    """How a field is typed on the command line, and whether it can change a run's findings."""

    flag: str
    metavar: str | None
    affects_result: bool


def _option(usage: str, description: str, default: Any = None, *, result: bool = False, **limits: Any) -> Any:
    flag, _, metavar = usage.partition(" ")
    field = Field(default=default, description=description, **limits)
    field.metadata.append(Option(flag, metavar or None, result))
    return field


class RunSpec(Strict):
    """How to run a script."""

    command: Text | None = _option("--command CMD", "A bash command to run instead of a script.", result=True)
    resume: Text | None = _option("--resume ID", "Start with an earlier run's files and options.", result=True)
    root: Text | None = _option("--root DIR", "The folder to upload and run in. Default: the project.")
    cwd: Text | None = _option("--cwd DIR", "The folder to start in, from the root.", result=True)
    no_send: list[Text] = _option("--no-send GLOB", "Files not to upload.", [], result=True, max_length=100)
    exclude: list[Text] = _option("--exclude GLOB", "Outputs to leave on the host.", [], max_length=100)
    install: Install | None = _option("--install", "When to build an environment. Default: auto.", result=True)
    packages: list[Requirement] = _option(
        "--with PACKAGE", "Add a package to the requirements.", [], result=True, max_length=100, examples=["numpy<2"]
    )
    name: str | None = _option(
        "--name NAME", "Name this variant, to give it a note of its own.",
        pattern=r"^\w[\w .=+-]*$", max_length=60, examples=["lr-3e-4"],
    )  # fmt: skip
    why: Text | None = _option("--why TEXT", "Record what the run is for.", max_length=500)
    setup: Text | None = _option("--setup BASH", "Bash to run first, after the host's own setup.", result=True)
    env: dict[Variable, Text] = _option(
        "--env K=V", "Set environment variables.", {}, result=True, max_length=100, examples=["NAME=VALUE"]
    )
    data: list[Text] = _option(
        "--data DIR[:PATH]",
        "Keep a folder on the host, and link it into the run: DIR or DIR:PATH.",
        [],
        result=True,
        max_length=20,
    )
    metrics: dict[str, Text] = _option(
        "--metric NAME=REGEX", "Read a number that is not recognised, with a regex.", {}, result=True, max_length=20
    )
    keep: list[Text] = _option("--keep KEY", "Which findings go in MEMORY.md; globs work.", [], max_length=MAX_KEPT)
    profile: ProfileMode | None = _option(
        "--profile", "Find out why it is slow. Its timings stay out of MEMORY.md.", result=True
    )
    stall_minutes: float | None = _option("--stall MINUTES", "Stop it after this long with no output or GPU use.", gt=0)
    size: Literal["quick", "full"] | None = _option(
        "--size", "Workload size. Default: full on a GPU, else quick.", result=True
    )
    parameters: dict[str, Any] = _option("--set K=V", "Set an experiment's parameters.", {}, result=True)
    gpus: int | None = _option("--gpus N", "GPUs on each node, all for one process. Default: 1.", result=True, ge=0)
    torchrun: bool = _option("--torchrun", "Start one process for each GPU, as torchrun does.", False, result=True)
    allow_busy: bool = _option("--allow-busy", "Start even on a busy GPU; timings will be unreliable.", False)
    allow_crashes: bool = _option("--allow-crashes", "Succeed even if a subprocess crashes or loss is NaN.", False)
    nodes: int | None = _option("--nodes N", "Slurm: how many nodes; needs torchrun.", result=True, ge=1)
    gpu_type: str | None = _option("--gpu-type TYPE", "Slurm: the GPU type, such as h100.", result=True)
    cpus: int | None = _option("--cpus N", "Slurm: CPUs on each node. Default: 8 per GPU.")
    memory: str | None = _option("--memory SIZE", "Slurm: memory on each node, such as 32G.")
    time: str | None = _option("--time H:MM:SS", "Slurm: the job's time limit.")
    modules: list[str] | None = _option("--modules NAME", "Slurm: load these, not the profile's.", result=True)
    seed: int = _option("--seed N", "Random seed, set as GPU_EXPERIMENT_SEED.", 0, result=True, ge=0, lt=2**32)
    timeout_s: float | None = _option("--timeout SECONDS", "Time limit, not counting time in a queue.", gt=0)
    lang: Lang | None = _option("--lang", "The note's language.")
    arguments: list[Argument] = _option("--", "A plain script's command line.", [], result=True)

    @field_validator("command")
    @classmethod
    def _not_blank(cls, command: str | None) -> str | None:
        if command is not None and not command.strip():
            raise ValueError("it is empty")
        return command

    @field_validator("env")
    @classmethod
    def _not_reserved(cls, env: dict[str, str]) -> dict[str, str]:
        if name := next(filter(_RESERVED_VARIABLE.match, env), None):
            raise ValueError(f"{name} is set by gpu-experiment; --gpus says how many GPUs the run gets")
        return env

    @field_validator("metrics")
    @classmethod
    def _compile(cls, metrics: dict[str, str]) -> dict[str, str]:
        for name, pattern in metrics.items():
            if not re.fullmatch(r"[\w./@-]{1,60}", name) or name == "wall_time" or not pattern:
                raise ValueError(r"write each like --metric 'loss=loss: (\S+)', with a plain name other than wall_time")
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"the pattern of {name} is not a regular expression ({error})") from error
        return metrics

    @model_validator(mode="after")
    def _withhold_secrets(self) -> Self:
        """Replace secrets on entry, so that no code which stores or shows a spec can have seen one."""
        vars(self).update(placeholders.withhold(vars(self)))
        return self

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Each field's command-line option."""
        return {name: it for name, field in cls.model_fields.items() for it in field.metadata if isinstance(it, Option)}

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """The spec that repeats a stored run. Paths start in the workspace, and nothing is validated again."""
        source = run.source
        values = {name: getattr(run, name) for name in cls.model_fields if name in Run.model_fields}
        values |= {
            "command": source.command,
            "root": source.root,
            "cwd": source.cwd or None,
            "resume": run.resumed_from,
            "data": [data.origin for data in run.data],
            "parameters": {name: run.parameters[name] for name in run.overrides},
            "gpus": None if run.gpus == 1 else run.gpus,
            "nodes": None,
        }
        if run.slurm:
            in_job_script = sbatch.covered(run.directives or [])
            values |= {name: None if name in in_job_script else run.slurm[name] for name in SLURM_FIELDS}
        return cls.model_construct(**{name: value for name, value in values.items() if value is not None})

    def fingerprint(self) -> dict[str, Any]:
        """The fields that can change a run's findings. A time limit, for one, cannot."""
        return {name: getattr(self, name) for name, option in self.options().items() if option.affects_result}

    def diff(self, other: Self) -> list[str]:
        """The fields in which the two fingerprints differ. Further metrics, which `reread` may add, lose nothing."""
        differing = [name for name, value in self.fingerprint().items() if value != getattr(other, name)]
        return [name for name in differing if name != "metrics" or not other.metrics.items() <= self.metrics.items()]

    def command_line(self) -> list[str]:
        """The options as they would be typed, without secrets. They end with the script's arguments."""
        words = []
        for name, option in self.options().items():
            value = getattr(self, name)
            is_default = value == type(self).model_fields[name].default
            if is_default and not (name == "seed" and name in self.model_fields_set):
                continue
            if name == "arguments":
                words += ["--", *without_secrets(value)]
            elif value is True:
                words.append(option.flag)
            else:
                words += [word for text in _typed(value) for word in (option.flag, text)]
        return words


def _typed(value: object) -> list[str]:
    if isinstance(value, dict):
        return without_secrets([f"{name}={as_typed(item)}" for name, item in value.items()])
    items = value if isinstance(value, list) else [value]
    return [
        repr(item).removesuffix(".0") if isinstance(item, float) else line_without_secrets(str(item)) for item in items
    ]


def same_work(a: Run, b: Run) -> bool:
    """Whether two runs had the same settings. A parameter counts by its value, whether it was set or a default."""
    return a.parameters == b.parameters and set(RunSpec.from_run(a).diff(RunSpec.from_run(b))) <= {"parameters"}
