"""A pair shares its seed and the next has another, so no verdict rests on one initialisation or race order."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from agent.core.run import Run
from agent.runs.prepare import Prepared

_PLACEHOLDER = r"(?<!\$)\{seed\}"  # ${seed} is bash's.


def with_seed(side: Prepared, seed: int) -> Prepared:
    """A copy whose run has `seed`, also in place of each {seed}, so that the stored run is just what ran."""
    run, script = side.run.model_copy(deep=True), side.script
    filled = partial(re.sub, _PLACEHOLDER, str(seed))
    run.seed, run.arguments = seed, list(map(filled, run.arguments))
    run.env = {name: filled(value) for name, value in run.env.items()}
    if run.source.command is not None:
        script = replace(script, source=re.sub(_PLACEHOLDER.encode(), b"%d" % seed, script.source))
        run.source.command, run.source.sha256 = filled(run.source.command), hashlib.sha256(script.source).hexdigest()
    return replace(side, run=run, script=script)


def are_seeded(pairs: Sequence[tuple[Run, Run]]) -> bool:
    """Whether both sides surely took their seeds. Nothing shows whether a script reads the variable."""
    return all(
        side[0].source.uses_kit or len({repr((run.arguments, run.env, run.source.command)) for run in side}) > 1
        for side in zip(*pairs, strict=True)
    )
