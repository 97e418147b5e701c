"""The options that several commands share. Most are made from `RunSpec`."""

from collections.abc import Callable
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from agent.core.spec import RunSpec

F = TypeVar("F", bound=Callable[..., Any])
run_id_argument = click.argument("run_id", metavar="ID")
host_option = click.option("--host", metavar="NAME", help="Where to run. Default: see `host list`.")
detach_option = click.option("--detach", is_flag=True, help="Return once it has started. Follow it with `wait`.")


def pairs(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> dict[str, str]:
    """Parse the values of an option that takes NAME=VALUE, any number of times."""
    split = [(pair if "=" in pair else pair.replace("＝", "=", 1)).partition("=") for pair in typed]
    if not all(name.strip() and equals for name, equals, _ in split):
        examples = {"env": "SEED=1", "metrics": r"'loss=loss: (\S+)'", "better": "score=higher"}
        example = examples.get(str(option.name).partition("_")[0], "ops=[1,10]")
        raise click.BadParameter(f"write it as NAME=VALUE, such as {option.opts[0]} {example}.")
    return {name.strip(): value for name, _, value in split}


def _split_at_commas(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> list[str]:
    return [name for word in typed for name in word.split(",")]


def _how_to_parse(name: str) -> dict[str, Any]:
    """Return click's keywords for the type of a field of `RunSpec`."""
    kind = RunSpec.model_fields[name].annotation
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
    if name == "profile":  # Its value is optional, so `run` checks what it was given.
        return {"is_flag": False, "flag_value": "torch", "metavar": f"[{'|'.join(get_args(kind))}]"}
    if get_origin(kind) is Literal:
        return {"type": click.Choice(get_args(kind))}
    if get_origin(kind) is dict:
        return {"multiple": True, "callback": pairs}
    if get_origin(kind) is list:
        return {"multiple": True, "callback": _split_at_commas if name == "modules" else None}
    if kind is bool:
        return {"is_flag": True}
    return {"type": kind if kind in (int, float) else str}


def spec_options(*, only: str = "", without: str = "", **own_help: str) -> Callable[[F], F]:
    """Add the options of `RunSpec`. `only` and `without` are field names, and `own_help` replaces descriptions."""

    def decorate(function: F) -> F:
        options = RunSpec.options()
        for name in reversed(only.split() or options):
            if name != "arguments" and name not in without.split():
                flags = ["--module", "--modules"] if name == "modules" else [options[name].flag]
                text = own_help.get(name, RunSpec.model_fields[name].description)
                keywords: dict[str, Any] = {"metavar": options[name].metavar, "help": text, **_how_to_parse(name)}
                function = click.option(*flags, name, **keywords)(function)
        return function

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return only the options that were typed."""
    return {key: value for key, value in options.items() if value is not False and value not in (None, (), [], {})}
