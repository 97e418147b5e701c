"""Turns a point's runs, one for each seed, into one run that stands for the point."""

import re
from statistics import mean

from agent.core.run import Finding, Run, total_cost
from agent.results.model import converted


def values_of(runs: list[Run], like: Finding) -> list[float]:
    return [converted(one.value, one.unit, like.unit) for run in runs for one in run.findings if one.key == like.key]


def averaged(runs: list[Run | None]) -> Run | None:
    """A finding is the mean over all seeds, between the lowest and the highest. One bad seed leaves the point none."""
    present = [run for run in runs if run]
    if unranked := [run for run in present if not run.has_results]:
        return min(unranked, key=lambda run: not run.ended)
    if len(present) < len(runs):
        return None
    first, findings = present[0], []
    for one in first.findings:
        if len(values := values_of(present, one)) == len(present):
            spread = {"value": mean(values), "low": min(values), "high": max(values), "n": len(values)}
            findings.append(one.model_copy(update=spread))
    # For the `compare` that confirms a winner: the seed goes back to its placeholder, and starts at an unused one.
    arguments = [
        word if word == other else re.sub(rf"(?<!\d){first.seed}(?!\d)", "{seed}", word)
        for word, other in zip(first.arguments, present[-1].arguments, strict=True)
    ]
    together = {
        "findings": findings,
        "skipped": [skip for run in present for skip in run.skipped],
        "cost": total_cost(present),
        "disturbed": any(run.disturbed for run in present),
        "arguments": arguments,
        "seed": ((present[-1].seed or 0) + 1) % 2**32,
    }
    return first.model_copy(update=together)
