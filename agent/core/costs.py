"""Costs: a profile's `price_per_hour` times wall time, in whatever currency the price is in."""

from collections.abc import Iterable

from agent.core.run import Run


def total_cost(runs: Iterable[Run]) -> float | None:
    """Add up the runs' costs. Time that runs share on one host counts once, except on Slurm, which charges each job."""
    costs, paid_until = [], dict[str, float]()
    for run in sorted(runs, key=lambda run: run.started_at or run.created_at):
        if run.cost is None:
            continue
        share = 1.0
        if run.started_at and run.wall_s and not run.job_id:
            start = run.started_at.timestamp()
            paid_s = max(paid_until.get(run.host, start) - start, 0)
            share = max(1 - paid_s / run.wall_s, 0)
            paid_until[run.host] = start + max(paid_s, run.wall_s)
        costs.append(share * run.cost)
    return sum(costs) if costs else None


def money(amount: float) -> str:
    """Format a cost to the cent, or more finely for a short run, which would otherwise look free."""
    if 0 < amount < 0.0001:
        return "<0.0001"
    return f"{amount:.4f}" if 0 < amount < 0.1 else f"{amount:,.2f}"
