"""Everything in the released public surface still exists. After a release, run this file to rewrite surface.txt."""

import inspect
import re
import sys
import tempfile
from pathlib import Path

import click
import pytest

import agent
from agent.interfaces.cli.main import cli
from agent.interfaces.tools import TOOLS
from gpuexp import Lab, experiment
from support import CHECKOUT
from support.user import User

RELEASED = Path(__file__).with_name("surface.txt")
DOCUMENTED_METHODS = """run run_group sweep plan plan_group wait status cancel fetch write_note update_memory check push
    clean push_data fetch_files exec validate compare repeat report analyze search verify audit forget experiments hosts
    runs wait_all"""
PRIVATE_KEYWORDS = {"self", "guard", "progress", "console", "limited"}
SCRIPT = "import json; print('loss: 0.5'); json.dump({'score': 7, 'step_ms': 2.0}, open('result.json', 'w'))"
COMMANDS = """
    list
    host list
    check --script a.py
    push local data
    exec local -- true
    run a.py --dry-run
    run a.py --data data
    status last
    fetch last
    report last
    verify last
    run --group mine
    sweep a.py --set x=1,2 --best score:max
    compare a.py a.py --finding score
    runs
    search score
    audit
    watch --once
    clean local
    status no-such-run
"""


def commands(command=cli, name="gpu-experiment"):
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            takes = "flag" if parameter.is_flag else "repeated value" if parameter.multiple else "value"
            yield from (f"{name} {flag}: {takes}" for flag in parameter.opts)
    for word in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, word), f"{name} {word}")


def tools():
    for tool in TOOLS.values():
        schema = tool.arguments.model_json_schema()
        yield f"{tool.name} requires {sorted(schema.get('required', []))}"
        yield from (f"{tool.name}({name})" for name in schema["properties"])


def signature(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in PRIVATE_KEYWORDS and parameter.kind is not parameter.VAR_KEYWORD:
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            yield f"{name}({parameter.name}){place}"


def python():
    yield from (f"agent.{name}" for name in agent.__all__)
    yield from signature("experiment", experiment)
    for name in DOCUMENTED_METHODS.split():
        yield from signature(f"Service.{name}", getattr(agent.Service, name))
    reference = (CHECKOUT / "docs/reference/lab.md").read_text()
    for name in set(re.findall(r"`(?:lab\.)?(\w+)\(", reference)) & set(dir(Lab)):
        yield from signature(f"Lab.{name}", getattr(Lab, name))


def key_paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            # A nested run has the keys of `status`, and a host's versions depend on what it has installed.
            if key not in ("runs", "environment") and not path.endswith("parameters"):
                yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def json_keys(user):
    user.write("a.py", SCRIPT)
    user.write("experiments/mine/b.py", SCRIPT)
    user.write("data/text", "1")
    for line in COMMANDS.strip().splitlines():
        yield from (f"{line.strip()} -> {path}" for path in key_paths(user.json(*line.split(), status=None)))


def missing(kind, today):
    released = {line.removeprefix(f"{kind}: ") for line in RELEASED.read_text().splitlines() if line.startswith(kind)}
    assert released
    return sorted(released - set(today))


@pytest.mark.parametrize("part", [commands, tools, python])
def test_released_names_still_exist(part):
    assert missing(part.__name__, part()) == []


@pytest.mark.slow
def test_commands_still_print_their_released_keys(user):
    assert missing("json_keys", json_keys(user)) == []


def test_released_template_variables_still_exist(user):
    note = "run tables curves telemetry profiles explanations references clocks files log_tail command latest history"
    for template, names in {"note": note, "memory": "lines omitted complete"}.items():
        checks = "".join(f"{{% if {name} is undefined %}}lacks {name} {{% endif %}}" for name in names.split())
        user.write(f"notebook/templates/{template}.md.j2", f"custom {template}: {checks}end")
    user.write("a.py", SCRIPT)

    run = user.json("run", "a.py")

    assert "custom note: end" in user.read(run["note"])
    assert "custom memory: end" in user.read("MEMORY.md")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        parts = {part.__name__: part() for part in (commands, tools, python)}
        parts["json_keys"] = json_keys(User(Path(folder), Path(folder)))
        lines = sorted({f"{kind}: {name}\n" for kind, names in parts.items() for name in names})
    sys.exit(not RELEASED.write_text("".join(lines)))
