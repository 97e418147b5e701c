"""Fresh processes in pairs, from which `compare` and `optimize` take their evidence."""

import hashlib
import random
import re
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from agent.core.slurm import Slurm
from agent.core.store import new_id
from agent.runs import check
from agent.runs.context import Context
from agent.runs.prepare import Prepared

_PLACEHOLDER = r"(?<!\$)\{seed\}"  # ${seed} is bash's.


def order_of_sides(study: str, number: int, sides: int) -> list[int]:
    """The order in one round. It is seeded, so that a resumed study keeps it."""
    return random.Random(f"{study} {number}").sample(range(sides), sides)


async def another_run(context: Context, first: Prepared, seed: int) -> Prepared:
    """Copy a prepared run, with a new id and this seed."""
    request = Slurm.model_validate(first.run.slurm) if first.run.slurm else None
    survey = await context.on_host(first.profile, lambda client: client.survey(request))
    check.require_usable(survey, first.run.host, first.run.allow_busy, first.run.gpus)
    run, script = first.run.model_copy(deep=True), first.script
    run.seed = seed
    filled = partial(re.sub, _PLACEHOLDER, str(seed))  # Here, so that the stored run is just what ran.
    run.arguments = list(map(filled, run.arguments))
    run.env = {name: filled(value) for name, value in run.env.items()}
    if run.source.command is not None:
        script = replace(script, source=re.sub(_PLACEHOLDER.encode(), b"%d" % seed, script.source))
        run.source.command = filled(run.source.command)
        run.source.sha256 = hashlib.sha256(script.source).hexdigest()
    run.created_at = datetime.now(UTC)
    run.id = new_id(run.experiment, run.created_at)
    run.dir = context.workspace.relative(context.store.folder(run.id))
    return replace(first, run=run, script=script, survey=survey)
