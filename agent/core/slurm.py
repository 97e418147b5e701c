"""A profile's [slurm] table: what a run asks the scheduler for."""

import re
import unicodedata
from datetime import time
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from agent.core.settings import Strict

# These go into #SBATCH lines, which have almost no quoting.
Word = Annotated[str, Field(pattern=r"^[\w][\w.,:+/@-]*$", max_length=200)]


def _as_text(value: Any) -> Any:
    """Without quotes, TOML reads 4096 as a number and 01:00:00 as a time of day."""
    if type(value) not in (int, str, time):
        return value
    return re.sub(r" (?=[A-Za-z])", "", unicodedata.normalize("NFKC", str(value)).strip())


_AS_TEXT = BeforeValidator(_as_text)
Memory = Annotated[str, Field(pattern=r"^[0-9]{1,12}([KMGTkmgt][Bb]?)?$"), _AS_TEXT]
Duration = Annotated[str, Field(pattern=r"^([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}$"), _AS_TEXT]


class Slurm(Strict):
    cluster: Word | None = Field(default=None, description="As `sbatch --clusters`. Default: `SLURM_CLUSTERS`.")
    partition: Word | None = Field(default=None, description="Default: the site's.")
    gpu_type: str | None = Field(default=None, description="Matched by words: `H200` finds `nvidia_h200`.")
    gpus: int = Field(default=1, ge=0, le=1024, description="GPUs on each node; 0 for a CPU job.")
    gres: bool | None = Field(default=None, description="Whether to use `--gres`. Default: if the site has GRES.")
    nodes: int = Field(default=1, ge=1, le=1024, description="More than 1 needs `--torchrun`.")
    cpus: int | None = Field(default=None, ge=1, description="CPUs on each node. Default: 8 for each GPU.")
    memory: Memory | None = Field(default=None, examples=["32G"], description="Memory on each node.")
    time: Duration | None = Field(default=None, examples=["01:00:00"], description="The job's time limit.")
    account: Word | None = Field(default=None, description="Default: the site's.")
    qos: Word | None = Field(default=None, description="Default: the site's.")
    modules: list[Word] = Field(default=[], examples=["cuda/12.0"], description="Loaded before `setup`.")
    image: str | None = Field(
        default=None, pattern=r"^[^\n-][^\n]*$", description="An Apptainer image or a `docker://` address."
    )
    extra: list[Annotated[str, Field(pattern=r"^-[^\n]+$")]] = Field(
        default=[], examples=["--exclusive"], description="More sbatch flags."
    )

    @field_validator("modules", "extra", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("extra")
    @classmethod
    def _not_ours(cls, flags: list[str]) -> list[str]:
        for flag in flags:
            if match := re.match(r"--clusters?(?![\w-])|-M", flag):
                raise ValueError(f'write {match[0]} as cluster = "NAME" in [slurm]')
            if match := re.match(r"--(output|error|job-name|chdir|array|wait|wrap)(?![\w-])|-[oeJDaW]", flag):
                raise ValueError(f"{match[0]} would keep the job from being followed")
        return flags
