"""How often `compare` and `run --repeat` raise a false alarm, and how often they find a real slowdown.

A trial takes up to 18 fresh processes or pairs, so a thousand of them would take days. Instead this times a pool of
real runs once, and each trial draws 18 different members of it. Trials therefore share members: the rates describe
this pool's noise, and are no surer than its size allows. Given a file, it keeps the pools there and reuses them.
"""

import asyncio
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from agent import Service
from agent.results.records import read_records
from agent.workflows.studies.compare.record import DEFAULT_MARGIN_PCT, Change
from agent.workflows.studies.compare.statistics import FIRST_LOOK, LAST_LOOK, estimate

RACE_PROCESSES, SCRIPT_ROUNDS, TRIALS = 72, 108, 4000
# The slowdowns are extra work, so their true size is known.
RACE = """
import torch
from gpuexp import experiment

@experiment
def main(lab):
    torch.set_num_threads(1)
    def products(count):
        x, out = torch.randn(96, 96), torch.empty(96, 96)
        return lambda: [torch.mm(x, x, out=out) for _ in range(count)]
    lab.race(products(10), products(10), products(11))
"""
SCRIPT = "import sys\nfor _ in range(int(sys.argv[1])):\n    sum(n * n for n in range(50_000))\n"
SCRIPT_WORK = {"short scripts": 100, "longer scripts": 400}  # Start-up and a shared core blur a short one.
RIVALS = {"identical": 1, "25% more work": 1.25}
MARGIN = math.log1p(DEFAULT_MARGIN_PCT / 100)
WORDS = {"higher": "worse", "lower": "better", "same": "same", None: "unclear"}
Pools = dict[str, list[float]]


async def time_races(service: Service) -> Pools:
    pools: Pools = {"races, identical": [], "races, 10% more work": []}
    for seed in range(RACE_PROCESSES):
        run = await service.run("race", seed=seed)
        (race,) = read_records(service.workspace.root / run.dir).races
        for pool, d in zip(pools.values(), race.d, strict=True):
            assert d is not None
            pool.append(d)
    return pools


async def time_scripts(service: Service, title: str) -> Pools:
    async def log_wall_time(share: float) -> float:
        run = await service.run("script", arguments=[str(int(share * SCRIPT_WORK[title]))])
        return math.log(run.findings[0].value)

    pools: Pools = {name: [] for name in RIVALS}
    for _ in range(SCRIPT_ROUNDS):
        # The baseline runs between its two rivals, so each is next to it, and before or after it at random.
        first, last = random.sample(list(RIVALS), 2)
        before, baseline, after = [await log_wall_time(share) for share in (RIVALS[first], 1, RIVALS[last])]
        pools[first].append(before - baseline)
        pools[last].append(after - baseline)
    return {f"{title}, {name}": pool for name, pool in pools.items()}


async def time_pools() -> Pools:
    files = {"hosts/local.toml": 'device = "cpu"\nworkdir = "host"', "experiments/a/race.py": RACE}
    with tempfile.TemporaryDirectory() as name:
        for path, text in (files | {"experiments/b/script.py": SCRIPT}).items():
            Path(name, path).parent.mkdir(parents=True)
            Path(name, path).write_text(text)
        os.chdir(name)
        async with Service(name) as service:
            pools = await time_races(service)
            for title in SCRIPT_WORK:
                pools |= await time_scripts(service, title)
    print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    return pools


def decide(d: list[float], margin: float) -> tuple[Change | None, int]:
    """For one finding: the answer, and how many of the differences it needed."""
    first = estimate(d[:FIRST_LOOK], margin, 1).change
    return (first, FIRST_LOOK) if first else (estimate(d, margin, 1).change, LAST_LOOK)


def rates(pool: list[float], signs: tuple[int, ...] = (1,)) -> str:
    draw = random.Random(0)
    trials = [decide([d * draw.choice(signs) for d in draw.sample(pool, LAST_LOOK)], MARGIN) for _ in range(TRIALS)]
    counts = Counter(WORDS[change] for change, _ in trials)
    shares = ", ".join(f"{word} {counts[word] / TRIALS:.1%}" for word in WORDS.values())
    return f"{shares}; mean n {statistics.fmean(n for _, n in trials):.1f}"


def report(name: str, pool: list[float]) -> None:
    ratio, noise = math.exp(statistics.fmean(pool)), statistics.stdev(pool)
    print(f"{name}: {len(pool)} in the pool, ratio {ratio:.3f}, noise (sd of ln ratio) {noise:.1%}")
    print("  resampled:", rates(pool))
    if name.endswith("identical"):
        # Every trial above inherits the pool's own chance error as a real difference. Identical sides may swap names.
        print("  resampled, with A and B swapped at random:", rates(pool, (1, -1)))
    parts = [pool[at : at + LAST_LOOK] for at in range(0, len(pool), LAST_LOOK)]
    verdicts = (f"{WORDS[decide(part, MARGIN)[0]]} ({statistics.stdev(part):.0%})" for part in parts)
    print("  disjoint, in the order run, with their noise:", ", ".join(verdicts))


if __name__ == "__main__":
    kept = Path(sys.argv[1]).absolute() if len(sys.argv) > 1 else None
    found: Pools = json.loads(kept.read_text()) if kept and kept.exists() else asyncio.run(time_pools())
    if kept:
        kept.write_text(json.dumps(found))
    for title, timings in found.items():
        report(title, timings)
