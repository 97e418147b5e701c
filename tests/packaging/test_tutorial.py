"""The manual's guide to running your own code, as it is printed, against real SSH; and the oldest box."""

import json
import math
import os
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from support import CHECKOUT, eventually, need


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs/own-code.md").read_text(), re.S)


@pytest.mark.slow
def test_a_training_run_is_cancelled_resumed_and_reported(user, box):
    def follow(block):
        return [user.type(*shlex.split(line)[1:]).stdout for line in block.splitlines()]

    user.write("train.py", blocks("python")[0])
    user.write("data/points.csv", "x,y\n" + "".join(f"{n / 20},{math.sin(n / 20)}\n" for n in range(-60, 60)))
    user.profile("a16", **box.profile, **tomllib.loads(blocks("toml")[0]))
    user.env["HF_TOKEN"] = "planted-token"
    start, stop_and_resume, morning = blocks("sh")

    assert "it has them all" in follow(start)[0]
    eventually(
        lambda: any(b"step 40 " in log.read_bytes() for log in box.home.glob(".gpu-experiment/runs/*/.run/log.txt"))
    )
    follow(stop_and_resume)
    assert "gpu-small-net.md" in follow(morning.splitlines()[0])[0]
    eventually(lambda: (box.home / "finished.txt").read_text().count("\n") == 2)
    finished = follow(morning.splitlines()[1])[0]

    second, first = user.json("runs")
    assert finished == f"{first['id']} cancelled fetched=1\n{second['id']} succeeded fetched=1\n"
    saved = int(re.match(r"resumed at (\d+)\n", user.read(f"{second['dir']}/log.txt"))[1])
    (curve,) = json.loads(user.read(f"{second['dir']}/curves.json"))["curves"]
    (first_step, first_loss), (last_step, last_loss) = curve["points"][0], curve["points"][-1]
    assert saved >= 40 and first_step == 20 and last_step == (saved + 2000) // 20 * 20 and last_loss < first_loss
    assert (second["findings"][0]["key"], second["findings"][0]["value"]) == ("loss", last_loss)
    note, memory = user.read(second["note"]), user.read("MEMORY.md")
    assert (user.root / "notebook/experiments" / re.search(r"!\[loss\]\((.*)\)", note)[1]).read_bytes()[1:4] == b"PNG"
    assert "one hidden layer" in note and "one hidden layer" in memory and "wall_time" not in memory
    assert not (user.root / second["dir"] / "source/data").exists()


@pytest.mark.slow
def test_a_box_with_python_39_and_torch_20_can_do_it_all(user, box):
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
