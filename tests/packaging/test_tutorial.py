"""The manual's examples run as they are printed, in an empty workspace.

An `sh` block is typed into bash. A block whose paragraph ends with a file's name, as in "Save this as `train.py`:", is
saved under that name. A guide's example is all that comes before its first subheading.
"""

import json
import os
import re
import shlex
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

from support import CHECKOUT, eventually, need

DOCS = CHECKOUT / "docs"
GUIDES = sorted(path.stem for path in DOCS.glob("guides/*.md"))
# The guides that need a server: its fixture, and the guide's name for that host.
SERVERS = {"ssh": ("box", "a16"), "docker": ("container", "docker"), "slurm": ("cluster", "cluster")}
BLOCK = re.compile(r"(?:`(?P<file>[\w/.]+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.S)

pytestmark = pytest.mark.slow


def sections(page):
    return (DOCS / page).read_text().split("\n## ")


def follow(user, text, server=None, name=None):
    """Save a text's files and type its commands. The host `name` is pointed at the test's `server`."""
    output = ""
    profile = tomllib.loads(user.read(f"hosts/{server}.toml")) if server else None
    for block in BLOCK.finditer(text):
        if block["file"]:
            user.write(block["file"], block["text"])
        elif block["language"] == "sh":
            output += type_in_bash(user, redirect(user, block["text"], name, profile) if server else block["text"])
    return output


def redirect(user, commands, name, profile):
    user.profile(name, **profile)
    line = f"'ssh -p {profile.get('port')} {profile.get('user')}@{profile.get('address')}'"
    return re.sub(r"'ssh -p .*?'", line, commands)


def type_in_bash(user, commands):
    profiles = "".join(path.read_text() for path in user.root.glob("hosts/*.toml"))
    assert ".example." not in commands + profiles, "Only the test's own servers may be contacted."
    program = user.program
    user.program = ["bash", "-ec", f'gpu-experiment() {{ {shlex.join(program)} "$@"; }}\n{commands}']
    try:
        return user.type().stdout
    finally:
        user.program = program


def stored(user, pattern):
    return [json.loads(path.read_text()) for path in sorted(user.root.glob(f"notebook/{pattern}"))]


@pytest.mark.parametrize("guide", [guide for guide in GUIDES if guide not in SERVERS])
def test_a_guides_example_works_locally(user, guide):
    assert follow(user, sections(f"guides/{guide}.md")[0])
    assert {run["state"] for run in stored(user, "runs/*/run.json")} <= {"succeeded"}


@pytest.mark.parametrize(("guide", "host"), [(guide, SERVERS[guide][0]) for guide in SERVERS], indirect=["host"])
def test_a_guides_example_works_on_its_kind_of_host(user, guide, host):
    assert follow(user, sections(f"guides/{guide}.md")[0], *SERVERS[guide])


def test_the_first_tutorial_ends_with_a_line_in_memory(user):
    follow(user, (DOCS / "tutorials/first-run.md").read_text())

    assert "trace_speedup" in user.read("MEMORY.md")


def test_the_project_tutorial_works_on_a_bare_host_with_no_network(user, box):
    _, repository, run_it, edit = sections("tutorials/project.md")
    box.restart(offline=True)
    user.write(user.home / ".config/gpu-experiment/hosts/a16.toml", 'device = "cpu"\npassword_env = "BOX_PASSWORD"')
    # The tests' own torch, since the newest may be a download of gigabytes.
    user.env["UV_CONSTRAINT"] = str(user.write(user.home / "torch.txt", f"torch=={version('torch').partition('+')[0]}"))

    follow(user, repository + re.sub(r"'ssh -p .*?'", f"'{box.line}'", run_it) + edit)

    second, first = user.json("runs")
    assert first["findings"][0]["key"] in ("loss", "train_loss")
    assert "![loss" in user.read(second["note"])
    assert "a model of width 32" in user.read(f"{first['dir']}/log.txt")
    assert "a model of width 64" in user.read(f"{second['dir']}/log.txt")
    assert second["placement"]["environment"] == first["placement"]["environment"]
    assert [Path(left["path"]).name for left in second["left_on_host"]] == ["optimizer.pt"]


def test_the_overnight_tutorial_gives_one_curve_through_both_runs(user, box):
    script, add_host, start, stop_and_resume, collect = sections("tutorials/overnight.md")
    (hook,) = [block["text"] for block in BLOCK.finditer(add_host) if block["language"] == "toml"]

    follow(user, script + add_host, "box", "a16")
    user.profile("a16", **tomllib.loads(hook))
    follow(user, start)
    eventually(
        lambda: any(b"step 40 " in log.read_bytes() for log in box.home.glob(".gpu-experiment/runs/*/.run/log.txt"))
    )
    follow(user, stop_and_resume)
    assert "gpu-small-net.md" in follow(user, collect)
    eventually(lambda: (box.home / "finished.txt").read_text().count("\n") == 2)

    second, first = user.json("runs")
    finished = user.type("exec", "a16", "--", "cat", "finished.txt").stdout
    assert finished == f"{first['id']} cancelled fetched=1\n{second['id']} succeeded fetched=1\n"
    saved = int(re.match(r"resumed at (\d+)\n", user.read(f"{second['dir']}/log.txt"))[1])
    assert saved >= 40
    (curve,) = json.loads(user.read(f"{second['dir']}/curves.json"))["curves"]
    (first_step, first_loss), (last_step, last_loss) = curve["points"][0], curve["points"][-1]
    assert (first_step, last_step) == (20, (saved + 2000) // 20 * 20)
    assert last_loss < first_loss
    assert (second["findings"][0]["key"], second["findings"][0]["value"]) == ("loss", last_loss)
    note, memory = user.read(second["note"]), user.read("MEMORY.md")
    assert (user.root / "notebook/experiments" / re.search(r"!\[loss\]\((.*)\)", note)[1]).read_bytes()[1:4] == b"PNG"
    assert "one hidden layer" in note
    assert "one hidden layer" in memory
    assert "wall_time" not in memory
    assert not (user.root / second["dir"] / "source/data").exists()


def test_the_experiment_tutorial_ends_with_a_verdict(user):
    write, repeat = sections("tutorials/experiment.md")

    follow(user, write)
    assert "](plots/" in user.read("notebook/experiments/gpu-softmax-fusion.md")
    follow(user, repeat)

    (comparison,) = stored(user, "comparisons/*/comparison.json")
    assert comparison["state"] == "succeeded"
    assert "softmax_speedup" in [finding["key"] for finding in comparison["findings"]]


def test_the_python_example_runs(user):
    example = BLOCK.search((DOCS / "api.md").read_text())["text"]
    user.program = [sys.executable, user.write("example.py", example)]

    assert user.type().stdout.startswith("succeeded notebook/experiments/gpu-cuda-graph-deep.md\ntrace_speedup ")


def test_a_host_with_python_39_and_torch_20_can_do_it_all(user, box):
    python = Path(os.environ.get("GPU_EXPERIMENT_TEST_CONDA", "/nonexistent"), "envs/myconda/bin/python")
    need(python.exists(), "GPU_EXPERIMENT_TEST_CONDA, as .ci/run sets it")
    hooks = {"on_finish": "true", "on_idle": "touch ~/idle", "idle_minutes": 0.01}
    user.profile("box", python=str(python), secret_env=["HF_TOKEN"], **hooks)
    user.env["HF_TOKEN"] = "planted-token"
    user.write("gpu-experiment.toml", 'host = "box"')
    user.write("set/a", "x")

    user.type("run", "--command", "cat set/a >> out; python -V; echo $HF_TOKEN", "--data", "set", "--stall", "9")
    run = user.json("run", "--resume", "last")
    user.type("new", "idea")

    assert re.fullmatch(r"Python 3\.9\.\d+\n\*\*\*\n", user.read(f"{run['dir']}/log.txt"))
    assert user.read(f"{run['dir']}/files/out") == "xx"
    assert user.json("run", "idea")["environment"]["torch"].startswith("2.0.")
    assert user.json("exec", "box", "--", "cat $GPU_EXPERIMENT_DATA/set/a")["stdout"] == "x"
    eventually((box.home / "idle").exists)
