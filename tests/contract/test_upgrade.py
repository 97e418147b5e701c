"""What the released version stored, finished or not, opens and resumes in this one."""

import json

import pytest

from support import eventually

pytestmark = pytest.mark.slow
# The gate is closed only for the start whose number is in the file `hold`, so a test chooses where work is cut off.
SCRIPT = """
    import json, os, time
    def path(name): return os.path.join({shared!r}, name)
    with open(path("gate.starts"), "a") as starts:
        starts.write(os.environ["GPU_EXPERIMENT_RUN"] + "\\n")
    number = str(len(open(path("gate.starts")).readlines()))
    while number == open(path("hold")).read() and not os.path.exists(path("gate")):
        time.sleep(0.02)
    json.dump(dict(score=7), open("result.json", "w"))
"""


@pytest.fixture
def interrupt(user, released):
    """Types a command into the released version, and kills it while its `hold`th run is running."""
    for name in ("a.py", "b.py", "experiments/mine/c.py", "experiments/mine/d.py", "experiments/mine/e.py"):
        user.write(name, SCRIPT.format(shared=str(user.shared)))
    (user.shared / "hold").write_text("")

    def interrupt(*words, hold):
        (user.shared / "hold").write_text(str(hold))
        client = user.start(*words, **released)
        eventually(lambda: len(user.starts()) == hold)
        client.kill()
        client.wait()
        user.open_gate()
        return user.starts()

    yield interrupt
    assert user.json("audit", "--check", status=None)["problems"] == []


def test_a_batch_resumes(user, interrupt):
    started = interrupt("run", "--group", "mine", hold=2)

    batch = user.json("run", "--group", "mine")

    assert [run["id"] for run in batch["runs"]] == user.starts() == [*started, batch["runs"][2]["id"]]
    assert batch["earlier"] == ["c"]


def test_a_sweep_resumes(user, interrupt):
    command = "sweep", "a.py", "--set", "x=1,2,3", "--best", "score:max"
    started = interrupt(*command, hold=2)

    sweep = user.json(*command)

    assert [point["run"] for point in sweep["points"]] == user.starts()
    assert user.starts()[:2] == started


def test_a_comparison_resumes(user, interrupt):
    command = "compare", "a.py", "b.py", "--finding", "score"
    started = interrupt(*command, hold=3)

    comparison = user.json(*command)

    assert comparison["state"] == "succeeded"
    assert {run for side in comparison["sides"] for run in side["runs"]} == set(user.starts()) > set(started)


def test_a_verification_resumes(user, interrupt, released):
    run = user.json("run", "a.py", **released)
    started = interrupt("verify", run["id"], hold=2)

    verification = user.json("verify", run["id"])

    assert verification["verdict"] == "reproduced"
    assert verification["reruns"] == user.starts()[1:] == started[1:]


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_finished_work_opens_whole(user, interrupt, released, lang):
    user.write("gpu-experiment.toml", f'lang = "{lang}"')
    user.write("bad.py", "open('r.json', 'w').write('{\"loss\": NaN, \"score\": 1}')")
    for command in (
        "run bad.py",
        "sweep a.py --set x=1,2",
        "compare a.py b.py --finding score",
        "run a.py",
        "verify last",
    ):
        user.json(*command.split(), **released)
    user.write("MEMORY.md", "My own words.\n" + user.read("MEMORY.md"))
    stored = {run["id"]: run for run in user.json("runs", "--limit", 99, **released)}

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new

    today = {run["id"]: run for run in user.json("runs", "--limit", 99)}
    assert within(stored, today), json.dumps(today)[:2000]
    assert user.json("audit", "--check", status=None)["problems"] == []
    user.json("run", "a.py")
    assert "My own words.\n" in user.read("MEMORY.md")


def test_findings_that_are_read_otherwise_now_stay_as_they_were_until_reread(user, released):
    user.write("a.py", "open('m.csv', 'w').write('step,lr,loss,f1\\n1,0.1,3,0.5\\n2,0.1,1,0.7\\n3,0.1,2,0.6\\n')")
    old = user.json("run", "a.py", **released)

    assert user.json("audit", "--check")["problems"] == []
    assert [f["key"] for f in user.json("status", "last")["findings"]] == [f["key"] for f in old["findings"]]
    assert user.json("verify", old["id"])["verdict"] == "reproduced"
    assert [f["key"] for f in user.json("reread", old["id"])["findings"]][:3] == ["f1", "loss", "f1.best"]
    assert user.json("audit", "--check")["problems"] == []
