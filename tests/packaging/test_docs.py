"""The manual's examples run, and its generated parts are current. Run this file to rewrite those."""

import re
import sys
import tomllib

import click
import pytest

from agent.core.profile import Profile, parse_profile
from agent.core.settings import Settings
from agent.interfaces.cli.main import TOPICS, cli
from agent.interfaces.tools import TOOLS
from support import CHECKOUT

DOCS = CHECKOUT / "docs"


def command_reference(command=cli, name="gpu-experiment", parent=None):
    context = click.Context(command, info_name=name, parent=parent, terminal_width=100, max_content_width=100)
    title = f"## {context.command_path.partition(' ')[2]}" if parent else "# Commands\n\nGenerated from `--help`."
    below = [command_reference(child, word, context) for word, child in getattr(command, "commands", {}).items()]
    return "\n".join([f"{title}\n\n```text\n{command.get_help(context)}\n```\n", *below])


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)[1]


def test_the_command_reference_is_current():
    assert (DOCS / "commands.md").read_text() == command_reference()
    assert sorted(" ".join(TOPICS.values()).split()) == sorted(cli.commands)


def test_every_key_and_tool_is_documented():
    tools = [name for tool in TOOLS.values() for name in (tool.name, *tool.arguments.model_fields)]
    pages = {"hosts.md": set(Profile.model_fields) - {"name"}, "first-steps.md": Settings.model_fields, "api.md": tools}

    for page, names in pages.items():
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []
    for page, name in {"hosts.md": "a16", "docker.md": "docker", "slurm.md": "cluster"}.items():
        assert example(page, "toml") == (CHECKOUT / f"hosts/examples/{name}.toml").read_text()
        parse_profile(name, tomllib.loads(example(page, "toml")))


def test_the_readme_quotes_the_sample_note():
    quoted = re.findall(r"^> (.+)", (CHECKOUT / "README.md").read_text().replace("docs/sample/", ""), re.M)
    sample = (DOCS / "sample/gpu-cuda-graph-deep.md").read_text()

    assert quoted and [line for line in quoted if line.strip("*") not in sample] == []


def test_no_link_is_dead():
    for page in (CHECKOUT / "README.md", *DOCS.rglob("*.md")):
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_example_experiment_runs(user):
    user.write("experiments/softmax_fusion.py", example("experiments.md"))

    run = user.json("run", "softmax_fusion")

    assert run["findings"][0]["key"] == "softmax_speedup" and "](plots/" in user.read(run["note"])


@pytest.mark.slow
def test_the_python_example_runs(user):
    user.program = [sys.executable, user.write("example.py", example("api.md"))]

    assert user.type().stdout.startswith("succeeded notebook/experiments/gpu-cuda-graph-deep.md\ntrace_speedup ")


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(command_reference())
