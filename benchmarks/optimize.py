"""What `optimize` keeps and how many runs that takes, and how soon a sweep's search finds a grid's best value.

    python benchmarks/optimize.py [rates] [scripts] [search]

`scripts` drives the product's search with real timings of real processes. They are forked from one that has imported
torch, which would otherwise be nine tenths of the time, so the runner and the guards take no part.
"""

import asyncio
import json
import math
import os
import random
import runpy
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

from agent import Service
from agent.workflows.studies.compare.statistics import LOOKS, estimate
from agent.workflows.studies.optimize.record import Same
from agent.workflows.studies.sweep.ranges import Range
from agent.workflows.studies.sweep.sampler import Sampler, Tried, next_point

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "data/slow_scripts")]
from support.searching import hiccups, normal, search, simulate, two_speeds  # noqa: E402

PROPOSALS = ("wrong", "useless", "good")  # The wrong one leaves out the backward pass.
TRAINING = """
import sys
import numpy as np

def train(lr, width):
    draw = np.random.default_rng(0)
    label, radius = np.arange(600) % 3, draw.random(600)
    angle = 4 * radius + 2.1 * label + draw.normal(0, 0.3, 600)
    x, y = np.c_[radius * np.sin(angle), radius * np.cos(angle), np.ones(600)], np.eye(3)[label]
    inner, outer = draw.normal(0, 1, (3, width)), draw.normal(0, width**-0.5, (width, 3))
    for step in range(1, 201):
        hidden = np.tanh(x @ inner)
        scores = np.exp((out := hidden @ outer) - out.max(1, keepdims=True))
        chances = scores / scores.sum(1, keepdims=True)
        error = (chances - y)[:400] / 400
        inner -= lr * x[:400].T @ (error @ outer.T * (1 - hidden[:400] ** 2))
        outer -= lr * hidden[:400].T @ error
        if step % 20 == 0:
            yield step, float(-np.log((chances * y).sum(1)[400:] + 1e-12).mean())

if __name__ == "__main__":
    for step, loss in train(float(sys.argv[2]), int(sys.argv[4])):
        print(f"step {step} val_loss {loss:.6f}")
"""
RATES, WIDTHS = [float(f"{10 ** (n / 3 - 1.5):.3g}") for n in range(10)], [2, 3, 4, 6, 9, 13, 20, 29, 43, 64]


def rates() -> None:
    for key, sd, noise in (("step_ms", 0.03, normal), ("step_ms", 0.1, normal), ("step_ms", 0.1, two_speeds)):
        studies = list(simulate(400, [1] * 30, sd, key, noise))
        runs = fmean(counts[str(number)] for _, counts in studies for number in range(1, 31))
        kept = fmean(bool(record.kept) for record, _ in studies)
        print(f"30 useless changes, {noise.__name__} noise of {sd:.0%}: any kept {kept:.1%}, {runs:.1f} runs each")
    cases = [("step_ms", 0.9, 0.03, normal, 0), ("step_ms", 0.9, 0.03, normal, 29), ("step_ms", 0.9, 0.03, hiccups, 0)]
    for key, ratio, sd, noise, before in (*cases, ("val_loss", 0.99, 0.01, normal, 0)):
        studies = list(simulate(300, [1] * before + [ratio], sd, key, noise))
        kept, runs = fmean(one.trials[-1].kept for one, _ in studies), fmean(n[str(before + 1)] for _, n in studies)
        gains = [record.gain for record, _ in studies if record.gain]
        case = f"{key} x{ratio} after {before} useless, {noise.__name__} noise of {sd:.0%}"
        print(f"{case}: kept {kept:.1%}, {runs:.1f} runs")
        print(f"  confirmed {len(gains) / len(studies):.1%}, as {fmean(gain.ratio for gain in gains):.4f}", flush=True)


def _in_a_fork(script: Path, changes: set[str], seed: int) -> dict[str, float]:
    import torch

    reader, writer = os.pipe()
    if not (child := os.fork()):
        training: Any = sys.modules["training"]
        losses: list[Any] = []
        torch.manual_seed(seed)
        training.batch.normal_()
        training.train, training.MENDED = losses.append, "good" in changes
        model = runpy.run_path(str(script)).get("layers", training.model)
        optimizer, seconds = torch.optim.SGD(training.model.parameters(), lr=0.01), []
        for _ in range(3):
            started = time.process_time()
            optimizer.zero_grad()
            loss = losses[0]()
            if "wrong" not in changes:
                loss.backward()
                optimizer.step()
            seconds.append(time.process_time() - started)
        gradient = sum(one.grad.norm().item() for one in model.parameters() if one.grad is not None)
        results = {"step_ms": 1e3 * fmean(seconds[1:]), "loss": loss.item(), "gradient": gradient}
        os.write(writer, json.dumps(results).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as file:
        return dict(json.load(file))


def _runs_of_compare(script: Path, change: str) -> int:
    """`compare` goes on to 18 pairs only if 6 cannot tell."""
    pairs = [[_in_a_fork(script, side, seed)["step_ms"] for side in (set(), {change})] for seed in range(LOOKS[0])]
    return 2 * LOOKS[estimate([math.log(b / a) for a, b in pairs], math.log(1.02), 1).change is None]


def scripts() -> None:
    import torch

    torch.set_num_threads(1)
    torch.optim.SGD(__import__("training").model.parameters(), lr=0.01).step()  # It imports much at its first use.
    ours, theirs = 0, 0
    for script in sorted(set((TESTS / "data/slow_scripts").glob("*.py")) - {TESTS / "data/slow_scripts/training.py"}):

        def measure(changes: tuple[int, ...], seed: int, script: Path = script) -> dict[str, float]:
            return _in_a_fork(script, {PROPOSALS[number - 1] for number in changes}, seed)

        same = [Same(key=key, tolerance=1e-3, relative=True) for key in ("loss", "gradient")]
        record, counts = search(script.stem, "step_ms", len(PROPOSALS), measure, random.Random(0), same)
        compared = [_runs_of_compare(script, change) for change in PROPOSALS]
        verdicts = [f"{trial.verdict} in {counts[str(trial.number)]}" for trial in record.trials]
        gain = record.gain.cells[2:] if record.gain else None
        print(script.stem, f"noise {record.baseline.noise_pct:.1f}%", *verdicts, f"compare {compared}", gain, sep=", ")
        print(f"  baseline {counts['baseline']}, last {counts['last']}", flush=True)
        ours, theirs = ours + sum(counts[str(trial.number)] for trial in record.trials), theirs + sum(compared)
    print(f"runs for the proposals: {ours}, against {theirs} for compare: {ours / theirs:.2f}")


async def _sweeps() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "hosts").mkdir()
        Path(name, "hosts/local.toml").write_text('device = "cpu"\nworkdir = "host"\nenv = {OMP_NUM_THREADS = "1"}')
        Path(name, "code").mkdir()
        Path(name, "code/train.py").write_text(TRAINING)
        os.chdir(name)
        async with Service(name) as service:
            grid = await service.sweep("code/train.py", parameters={"lr": RATES, "width": WIDTHS})
            ranges = {"lr": f"log({RATES[0]},{RATES[-1]})", "width": "logint(2,64)"}
            found = await service.sweep("code/train.py", parameters=ranges, trials=40)
    assert grid.best and found.best
    print(f"grid: {grid.best.point.label}; search: {found.best.point.label}")
    return grid.best.finding.value, found.best.finding.value


def searches() -> None:
    goal, found = asyncio.run(_sweeps())
    print(f"best val_loss of the 100-point grid {goal:.4f}, and of 40 trials {found:.4f}")
    names: dict[str, Any] = {"__name__": "training"}
    exec(TRAINING, names)
    space = {"lr": Range("log", RATES[0], RATES[-1]), "width": Range("logint", 2, 64)}
    samplers: tuple[Sampler, ...] = ("tpe", "random")
    for sampler in samplers:
        needed = []
        for seed in range(1, 21):
            tried: list[Tried] = []
            while len(tried) < 40 and not any(one.value and one.value <= goal for one in tried):
                point = next_point(space, tried, "lower", sampler, seed) or {}
                tried.append(Tried(point, True, list(names["train"](**point))[-1][1]))
            needed += [len(tried)] if (tried[-1].value or math.inf) <= goal else []
        print(f"{sampler}: reached it for {len(needed)} of 20 seeds, after a median of {median(needed or [0])} trials")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("rates", "scripts", "search"):
        {"rates": rates, "scripts": scripts, "search": searches}[part]()
