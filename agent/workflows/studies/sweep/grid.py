"""From what was typed to the points of a sweep, and from a point to the options of its run."""

import math
import re
import shlex
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

from agent.core.catalog import Script
from agent.core.errors import UsageError, suggest
from agent.core.placeholders import without_secrets
from agent.core.run import Stored
from agent.core.settings import validate
from agent.core.spec import RunSpec
from agent.runs.prepare import check_spec
from agent.workflows.studies.sweep.ranges import Range, range_of
from gpuexp.kinds import split_outside_brackets
from gpuexp.signature import as_typed

MAX_POINTS = 1000
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w[\w.-]*)\}")  # ${NAME} is bash's.
_EXAMPLE = "For example: gpu-experiment sweep train.py --set lr=1e-4,3e-4 --set batch=16,32"


class Point(Stored):
    """Each field holds only what differs between the points."""

    settings: dict[str, Any] = {}
    gpus: int | None = None
    host: str | None = None

    @property
    def axes(self) -> dict[str, Any]:
        return self.settings | self.model_dump(include={"gpus", "host"}, exclude_none=True)

    @property
    def label(self) -> str:
        return " ".join(
            f"{name}={shlex.quote(v) if isinstance(v, str) else as_typed(v)}" for name, v in self.axes.items()
        )

    def key(self, seed: int | None) -> str:
        """The name of one of its runs."""
        return self.label if seed is None else f"{self.label} seed={seed}".strip()

    @property
    def series(self) -> str:
        """What it shares with the points that differ from it in their GPUs alone."""
        return self.model_copy(update={"gpus": None}).label


def values_of(name: str, given: object) -> list[Any]:
    """Text is parted at the commas outside brackets and quotes."""
    if isinstance(given, str):
        if len(given) > 100_000:
            raise UsageError("too_large", f"The values of {name} are over 100,000 characters.", "Sweep fewer.")
        parts = split_outside_brackets(given)
        values: list[Any] = [part[1:-1] if re.fullmatch(r"""(["']).*\1""", part, re.DOTALL) else part for part in parts]
        for part in set(parts) & set(values):
            if len(re.findall(r"[\[(]", part)) != len(re.findall(r"[\])]", part)):
                hint = f"Write tuples like --set '{name}=[1,10],[1,100]', and put other such values in double quotes."
                raise UsageError("parameter", f"The brackets of {name}={part[:60]} do not match.", hint)
    else:
        values = list(given[: MAX_POINTS + 1]) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise UsageError("parameter", f"{name} has no values.", _EXAMPLE)
    return values


class Grid:
    """Making one checks every point. `base` has the options that they share, but for their parameters.

    In a search, `points` are only samples of its `space`.
    """

    def __init__(
        self,
        script: Script,
        base: RunSpec,
        parameters: Mapping[str, Any],
        gpus: object,
        hosts: list[str],
        searching: bool = False,
        seeds: int | None = None,
    ) -> None:
        self.script, self.base = script, base
        ranges = {name: found for name, given in parameters.items() if (found := range_of(name, given, searching))}
        typed = {
            name: ranges[name].samples if name in ranges else values_of(name, it) for name, it in parameters.items()
        }
        self.seeds = [(base.seed + number) % 2**32 for number in range(seeds or 0)]
        counts = [] if gpus is None else _counts(gpus)
        size = math.prod(len(values) or 1 for values in (*typed.values(), counts, hosts))
        if (max(map(len, typed.values()), default=0) if searching else size * (seeds or 1)) > MAX_POINTS:
            message = f"The grid has more than {MAX_POINTS:,} points."
            raise UsageError("too_large", message, "Sweep coarsely first, or search it with --trials.")
        if seeds and "seed" in typed:
            raise UsageError("usage", "Both --set seed and --seeds are given.", "Leave one of them out.")
        if not (typed or counts or hosts):
            raise UsageError("usage", "There is nothing to sweep: give --set, --gpus or --each-host.", _EXAMPLE)
        for name, axis in {"gpus": counts, "host": hosts}.items():
            if axis and name in typed:
                raise UsageError("usage", f"Both --set {name} and --{name} are swept.", "Leave one of them out.")
        self.values = {name: self._checked(name, typed) for name in typed}
        self.gpus = counts
        self.fixed = {name: values[0] for name, values in self.values.items() if len(values) == 1}
        swept = {name: values for name, values in self.values.items() if name not in self.fixed}
        self.space: dict[str, Range | list[Any]] = {name: ranges.get(name, values) for name, values in swept.items()}
        if searching and (hosts or counts[1:] or not swept):
            hint = "Give --set a range or several values, and leave out --each-host and any list of --gpus."
            raise UsageError("usage", "A search chooses among the values of --set alone.", hint)
        choices = [values[:1] if searching else values for values in swept.values()]
        axes: list[list[Any]] = [[*hosts] or [None], *choices, counts if counts[1:] else [None]]
        self.points = [
            Point(settings=dict(zip(swept, values, strict=True)), gpus=count, host=host)
            for host, *values, count in product(*axes)
        ]
        if not script.signature:
            self._check_placeholders()
        for point in self.points:
            check_spec(self.spec(point), script)

    def point(self, settings: Mapping[str, Any]) -> Point:
        """The point with these values of the `space`."""
        typed = {name: [value] for name, value in (self.fixed | dict(settings)).items()}
        return Point(settings={name: self._checked(name, typed)[0] for name in settings})

    def _checked(self, name: str, typed: dict[str, list[Any]]) -> list[Any]:
        """As the program gets them, so that 1 and 1.0 are one point where they are one value."""
        values = typed[name]
        if any(without_secrets([f"--{name}", text])[1] != text for text in map(as_typed, values)):
            hint = "Give it after two dashes, with --env, or in the profile's `secret_env`."
            raise UsageError("secret", f"A sweep's note would show the values of {name}.", hint)
        if not self.script.signature:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise UsageError(
                    "parameter", f"{name[:60]!r} cannot name an option.", f"Leave out any dashes before it. {_EXAMPLE}"
                )
            return list(dict.fromkeys(map(as_typed, values)))
        if self._is_the_seed(name):
            return list(dict.fromkeys(validate(RunSpec, {"seed": seed}, "usage", "sweep").seed for seed in values))
        others = {key: each[0] for key, each in typed.items() if not self._is_the_seed(key)}
        coerced = dict.fromkeys(self.script.resolve(others | {name: value}, "full")[name] for value in values)
        return [list(value) if isinstance(value, tuple) else value for value in coerced]

    def _is_the_seed(self, name: str) -> bool:
        return name == "seed" and self.script.signature is not None and name not in self.script.signature.parameters

    @property
    def _placeholders(self) -> set[str]:
        texts = (self.base.command or "", *self.base.arguments, *self.base.env.values())
        return {name for text in texts for name in _PLACEHOLDER.findall(text)}

    def _check_placeholders(self) -> None:
        stray = self._placeholders - self.values.keys() - {"gpus", *(["seed"] if self.seeds else [])}
        for name in (name for name in self.values if name not in self._placeholders):
            if self.base.command or suggest(name, stray):
                hint = f"{suggest(name, stray)}Write {{{name}}} where its value goes."
                raise UsageError("parameter", f"The command line has no {{{name}}}.", hint)

    def spec(self, point: Point, seed: int | None = None) -> RunSpec:
        values, gpus = self.fixed | point.settings, point.gpus or next(iter(self.gpus), None)
        seeded = {} if seed is None else {"seed": seed}
        texts = {name: as_typed(value) for name, value in ({"gpus": gpus or 1} | seeded | values).items()}

        def filled(text: str, quote: Callable[[str], str] = str) -> str:
            return _PLACEHOLDER.sub(lambda found: quote(texts[found[1]]) if found[1] in texts else found[0], text)

        own: dict[str, Any] = {"gpus": gpus, "env": {name: filled(text) for name, text in self.base.env.items()}}
        if self.script.signature:
            own |= {name: value for name, value in values.items() if self._is_the_seed(name)}
            own["parameters"] = {name: value for name, value in values.items() if not self._is_the_seed(name)}
        else:
            placed = self._placeholders
            flags = [word for name in self.values if name not in placed for word in _as_option(name, texts[name])]
            own["arguments"] = [*map(filled, self.base.arguments), *flags]
            own["command"] = self.base.command and filled(self.base.command, shlex.quote)
        return validate(RunSpec, self.base.model_dump(exclude_unset=True) | own | seeded, "usage", "sweep")


def _as_option(name: str, value: str) -> list[str]:
    """argparse would take -1e-3 on its own for another option."""
    return [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]


def _counts(gpus: object) -> list[int]:
    typed = list(map(str, values_of("--gpus", gpus)))
    counts = sorted({int(text) if text.isdecimal() and len(text) < 6 else -1 for text in typed})
    if counts[0] < (1 if counts[1:] else 0):
        raise UsageError("usage", "--gpus takes whole numbers, from 1 up.", "Write it like: --gpus 1,2,4")
    return counts
