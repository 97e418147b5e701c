"""Drives `optimize`'s own search with runs that are made up, or made by any function."""

import math
import random
from collections import Counter
from datetime import UTC, datetime

from agent.core.run import Device, Finding
from agent.workflows.studies.optimize.evidence import Measured
from agent.workflows.studies.optimize.record import Goal, Idea, Optimization
from agent.workflows.studies.optimize.search import Search


def search(name, key, count, measure, draw, same=()):
    """Try `count` changes. `measure(changes, seed)` gives the results of the code with those changes, by their numbers.

    Returns the record, and how many runs each trial took.
    """
    place = {"experiment": name, "script": name, "host": "local", "device": Device(kind="cpu", name="CPU"), "dir": ""}
    terms = {"goal": Goal(key=key, better="lower"), "edit": [], "same": list(same)}
    record = Optimization(id=name, **place, **terms, lang="en", created_at=datetime.now(UTC))
    steps, runs, changes, answer = Search(record).steps(), {}, {0: ()}, None
    while True:
        try:
            want = steps.send(answer)
        except StopIteration:
            return record, Counter(key.partition("/")[0] for key in runs)
        if want is None and len(record.trials) < count:
            number = len(record.trials) + 1
            record.trials.append(Idea(number=number, parent=record.best))
            changes[number] = (*changes[record.best], number)
        elif want and want.key not in runs:
            seed = draw.randrange(2**30) if want.seed is None else want.seed
            results = measure(changes[want.version], seed)
            runs[want.key] = Measured(seed, {key: Finding(key=key, value=results[key], basis="reported")}, results)
        answer = want and runs[want.key]


def normal(draw, sd):
    return math.exp(draw.gauss(0, sd))


def two_speeds(draw, sd):
    return math.exp(draw.choice([-sd, sd]) + draw.gauss(0, sd / 20))


def hiccups(draw, sd):
    return normal(draw, sd) * (1.5 if draw.random() < 0.05 else 1)


def simulate(studies, ratios, sd, key="step_ms", noise=normal):
    """Yield studies whose nth change multiplies the goal by the nth ratio. `sd` is the noise of a single run."""
    draw = random.Random(1)

    def measure(changes, seed):
        return {key: math.prod(ratios[number - 1] for number in changes) * noise(draw, sd)}

    return (search(str(number), key, len(ratios), measure, draw) for number in range(studies))
