"""The options of a run, as the CLI, the tools and `Service.run` all take them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from agent.core import placeholders, sbatch
from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.profile import Profile, Variable
from agent.core.settings import Lang, Strict, validate
from agent.hosts.slurm import Slurm

Text = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=20_000)]
MAX_KEPT = 8  # As many as a line of MEMORY.md shows.
# A run that chose its own GPUs would be outside the queue.
_NOT_YOURS = re.compile("GPU_EXPERIMENT_|(CUDA|HIP|ROCR)_VISIBLE_DEVICES$")


class RunSpec(Strict):
    """How to run a script."""

    parameters: dict[str, Any] = Field(default={}, description="Values for an experiment's parameters.")
    arguments: list[Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000)]] = Field(
        default=[], description="A plain script's command line."
    )
    size: Literal["quick", "full"] | None = Field(default=None, description="Default: full on a GPU, else quick.")
    timeout_s: float | None = Field(default=None, gt=0, description="Time limit, not counting the queue.")
    lang: Lang | None = Field(default=None, description="The note's language.")
    seed: int = Field(default=0, ge=0, lt=2**32)
    allow_busy: bool = Field(default=False, description="Start at once on a GPU in use; timings are disturbed.")
    allow_crashes: bool = Field(default=False, description="Succeed even if a child process crashes or a loss is NaN.")
    stall_minutes: float | None = Field(default=None, gt=0, description="End it after this long silent and idle.")
    command: Text | None = Field(default=None, description="A bash command to run instead of an experiment.")
    setup: Text | None = Field(default=None, description="bash that runs first, after the profile's.")
    env: dict[Variable, Text] = Field(default={}, max_length=100, examples=["NAME=VALUE"])
    root: Text | None = Field(default=None, description="The folder to send and start in. Default: the script's.")
    data: list[Text] = Field(default=[], max_length=20, description='Data folders to link, each "DIR" or "DIR:PATH".')
    resume: Text | None = Field(default=None, description="An ended run, whose files and options this one takes.")
    metrics: dict[str, Text] = Field(default={}, max_length=20, description="By name, a regex for a number in the log.")
    keep: list[Text] = Field(default=[], max_length=MAX_KEPT, description="The findings for MEMORY.md, by key or glob.")
    name: str | None = Field(
        default=None, pattern=r"^\w[\w .=+-]*$", max_length=60, examples=["lr-3e-4"], description="A variant's name."
    )
    why: Text | None = Field(default=None, max_length=500, description="What the run is for.")
    profile: Literal["torch", "values", "nsys", "ncu"] | None = Field(
        default=None, description="Why is it slow? Gives ranked advice, and no findings for MEMORY.md."
    )
    gpus: int | None = Field(default=None, ge=0, description="GPUs on each node, all for one process. Default: 1.")
    torchrun: bool = Field(default=False, description="Start one process for each GPU instead.")
    nodes: int | None = Field(default=None, ge=1, description="Slurm only, like the rest below; needs torchrun.")
    gpu_type: str | None = None
    cpus: int | None = None
    memory: str | None = Field(default=None, description='Such as "32G".')
    time: str | None = Field(default=None, description='Such as "01:00:00".')
    modules: list[str] | None = None

    @field_validator("command")
    @classmethod
    def _says_something(cls, command: str | None) -> str | None:
        if command is not None and not command.strip():
            raise ValueError("it is empty")
        return command

    @field_validator("env")
    @classmethod
    def _leaves_ours(cls, env: dict[str, str]) -> dict[str, str]:
        for name in filter(_NOT_YOURS.match, env):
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
        """Here, so that nothing which stores or shows options can ever have seen one."""
        vars(self).update(placeholders.withhold(vars(self)))
        return self

    def slurm_request(self, profile: Profile, script: Script) -> tuple[Slurm | None, list[str] | None]:
        """The profile's [slurm] with these options over it, and a job script's directives that they leave standing."""
        given = self.model_dump(include=set(Slurm.model_fields), exclude_none=True)
        if profile.slurm is None:
            for name in given.keys() - {"gpus"} - ({"nodes"} if self.nodes == 1 else set()):
                message = f"--{name.replace('_', '-')} is for Slurm, and host {profile.name} has no [slurm]."
                raise UsageError("usage", message, "Leave it out, or choose a cluster with --host.")
            if self.gpus == 0:
                raise UsageError("usage", "--gpus 0 is for Slurm.", 'Use a profile with device = "cpu".')
            return None, None
        if script.is_job_script:
            if self.torchrun:
                raise UsageError("usage", "A job script starts its own processes.", "Leave out --torchrun.")
            own = sbatch.read_directives(script.source, script.path.name)
            # The script enters a container itself, if it wants one.
            values = profile.slurm.model_dump() | sbatch.as_request(own) | {"image": None} | given
            return validate(Slurm, values, "script", script.path.name), sbatch.without(own, given)
        request = validate(Slurm, profile.slurm.model_dump() | given, "usage", "run")
        if request.nodes > 1 and not self.torchrun:
            raise UsageError("usage", "One process cannot use several nodes.", "Add --torchrun, or use --nodes 1.")
        return request, None

    def check_against(self, script: Script) -> None:
        script.resolve(self.parameters, self.size or "full")
        if self.profile in ("torch", "values") and script.kind != "python":
            message = f"--profile {self.profile} is for a Python file, and {script.name} is none."
            raise UsageError("usage", message, "Run the .py file itself, or use --profile nsys.")
        if script.kind == "command" and self.arguments:
            raise UsageError("usage", "A command takes no arguments after it.", "Write them inside --command.")
        if script.signature and self.arguments:
            message = f"{script.name} takes parameters, not command-line arguments."
            raise UsageError("parameter", message, "Write them as --set NAME=VALUE.")
