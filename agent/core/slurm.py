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
    cluster: Word | None = None
    partition: Word | None = None
    gpu_type: str | None = None
    gpus: int = Field(default=1, ge=0, le=1024)
    gres: bool | None = None  # Whether GPUs are asked for with --gres. By default, if the cluster has any as GRES.
    nodes: int = Field(default=1, ge=1, le=1024)
    cpus: int | None = Field(default=None, ge=1)
    memory: Memory | None = Field(default=None, examples=["32G"])
    time: Duration | None = Field(default=None, examples=["01:00:00"])
    account: Word | None = None
    qos: Word | None = None
    modules: list[Word] = Field(default=[], examples=["cuda/12.0"])
    image: str | None = Field(default=None, pattern=r"^[^\n-][^\n]*$")
    extra: list[Annotated[str, Field(pattern=r"^-[^\n]+$")]] = Field(default=[], examples=["--exclusive"])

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
