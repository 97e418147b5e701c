"""What `validate` asks of `run`: all of the host's GPUs, and on Slurm enough time."""

import math
from typing import Any

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.runs.context import Context
from gpuexp.signature import ParameterError

EXPERIMENT = "gpu_validate"
SPARE_MINUTES = 20


async def options_for(
    context: Context, host: str | None, minutes: float | None, given: dict[str, Any]
) -> dict[str, Any]:
    if minutes is not None:
        _require_in_range(context.workspace, minutes)
    profile = context.profile(host)
    options: dict[str, Any] = {} if minutes is None else {"parameters": {"minutes": minutes}}
    if profile.slurm and minutes is not None:
        options["time"] = str(math.ceil(minutes) + SPARE_MINUTES)
    if not profile.slurm and "gpus" not in given:
        found = await context.on_host(profile, lambda client: client.survey())
        options["gpus"] = max(len(found.gpus), 1)
    return options | given


def _require_in_range(workspace: Workspace, minutes: float) -> None:
    """The experiment's own bounds, but `run` would speak of --set."""
    signature = catalog.find(workspace, EXPERIMENT).signature
    if signature and (declared := signature.parameters.get("minutes")):
        try:
            declared.coerce(minutes)
        except ParameterError as error:
            message = f"--minutes must be from {declared.minimum} to {declared.maximum}."
            raise UsageError("usage", message, "Try: --minutes 5") from error
