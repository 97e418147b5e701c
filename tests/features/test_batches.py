"""`run --all` and `--group` go on past failures and from where they stopped; `new` and `list`."""

import signal

import pytest

from agent import LabError
from agent.core import catalog
from agent.core.catalog import new_experiment
from agent.core.workspace import Workspace
from support import eventually
from support.user import GATED

KIT = "from gpuexp import experiment\n@experiment\ndef main(lab, {0}: int = 1): lab.finding('value', {0})"


def states(batch):
    return {run["experiment"]: run["state"] for run in batch["runs"]}


def ids(batch):
    return [run["id"] for run in batch["runs"]]


def test_a_batch_goes_past_failures_then_retries_only_those_then_starts_over(user):
    user.write("experiments/Mine/a.py", "open('r.json', 'w').write('{\"score\": 7}')")
    user.write("experiments/Mine/b.py", "1 / 0")
    user.write("experiments/Mine/c.py", "print(")

    first = user.json("run", "--group", "mine", status=1)
    assert states(first) == {"a": "succeeded", "b": "failed"} and first["errors"][0]["kind"] == "syntax"

    for name in "bc":
        user.write(f"experiments/Mine/{name}.py", "")
    shown = user.type("run", "--group", "MINE").stdout
    assert "score 7 (reported)" in shown and "notebook/experiments/gpu-c.md" in shown
    assert "3 of 3 succeeded" in shown and "1 of them earlier" in shown and len(user.json("runs")) == 4

    again = user.json("run", "--group", "mine")
    assert again["earlier"] == [] and again["runs"][::-1] == user.json("runs")[:3]


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_same_command_picks_up_the_run_in_flight(user, how):
    for name, source in {"a": "", "b": GATED.replace("sys.argv[1]", repr(str(user.shared / "gate"))), "c": ""}.items():
        user.write(f"experiments/mine/{name}.py", source)
    client = user.start("run", "--group", "mine")
    user.await_start()
    assert user.error("run", "--group", "mine")["kind"] == "batch_running"
    client.send_signal(how)
    assert ("same command" in user.finish(client, None).stderr) == (how == signal.SIGINT)

    user.open_gate()
    batch = user.json("run", "--group", "mine")

    assert batch["earlier"] == ["a"] and user.starts() == ids(batch)[1:2] and len(user.json("runs")) == 3


@pytest.mark.parametrize(
    ("edited", "options", "still_standing"),
    [
        ("notes.md", {}, ["a", "b"]),
        ("experiments/mine/a.py", {}, ["b"]),
        ("experiments/mine/settings.yaml", {}, []),
        ("corpus/text", {}, []),
        ("notes.md", {"data": ["other:corpus"]}, []),
        ("notes.md", {"metrics": {"loss": r"loss (\S+)"}}, []),
    ],
)
async def test_what_succeeded_runs_again_once_its_inputs_have_changed(user, service, edited, options, still_standing):
    for name in ("a.py", "b.py", "settings.yaml"):
        user.write(f"experiments/mine/{name}", "1")
    user.write("experiments/mine/c.py", "1 / 0")
    user.write("corpus/text", "1")
    user.write("other/text", "1")
    await service.run_group("mine", data=["corpus"])

    user.write(edited, "2")

    assert (await service.run_group("mine", **{"data": ["corpus"]} | options)).earlier == still_standing


async def test_a_data_set_that_was_pushed_again_makes_a_batch_run_again(user, service):
    user.write("experiments/mine/a.py", "")
    user.write("experiments/mine/b.py", "1 / 0")
    earlier = []
    for text in "112":
        user.write("elsewhere/text", text)
        await service.push_data("elsewhere", name="corpus")
        earlier.append((await service.run_group("mine", data=["corpus"])).earlier)

    assert earlier == [[], ["a"], []]


async def test_a_model_cannot_start_a_batch_that_it_was_not_asked_for(user, service):
    user.write("experiments/mine/a.py", "")

    with pytest.raises(LabError) as error:
        await service.for_model(may_run=False).run_group("mine")

    assert error.value.kind == "not_asked"


async def test_another_seed_or_fresh_is_another_batch(user, service):
    user.write("experiments/mine/a.py", "")
    user.write("experiments/mine/b.py", "1 / 0")
    calls = [{}, {"timeout_s": 99}, {"seed": 1}, {"fresh": True}]

    assert [(await service.run_group("mine", **options)).earlier for options in calls] == [[], ["a"], [], []]


@pytest.mark.slow
def test_a_batch_uses_one_login_and_stops_when_its_host_does(user, box):
    user.write("gpu-experiment.toml", 'host = "box"\nreconnect_s = 1')
    for name, source in {"a": "", "b": GATED.replace("sys.argv[1]", repr(str(user.shared / "gate"))), "c": ""}.items():
        user.write(f"experiments/mine/{name}.py", source)
    client = user.start("run", "--group", "mine")
    eventually(user.starts)
    assert box.log.count("Accepted") == 1
    box.stop()

    stopped = user.finish(client, 3)
    assert "not run" in stopped.stdout
    assert "The batch is not finished. Type the same command" in stopped.stderr

    box.start()
    user.open_gate()
    assert states(user.json("run", "--group", "mine")) == dict.fromkeys("abc", "succeeded")
    assert [run["state"] for run in user.json("runs") if run["experiment"] == "b"] == ["succeeded", "lost"]


@pytest.mark.slow
def test_set_reaches_those_that_have_the_parameter_and_detach_queues_them_all(user):
    user.write("experiments/mine/a.py", KIT.format("rows"))
    user.write("experiments/mine/b.py", KIT.format("width"))

    queued = user.json("run", "--group", "mine", "--set", "rows=5", "--detach")
    batch = user.json("run", "--group", "mine", "--set", "rows=5")

    assert ids(batch) == ids(queued) and [run["findings"][0]["value"] for run in batch["runs"]] == [5, 1]


@pytest.mark.parametrize(
    ("group", "parameters", "said"),
    [("cor", {}, "Did you mean 'core'"), ("mine", {"row": 1}, "Did you mean 'rows'"), ("mine", {"rows": "x"}, "rows")],
)
async def test_a_wrong_batch_is_refused_before_anything_runs(user, service, group, parameters, said):
    user.write("experiments/mine/a.py", "")
    user.write("experiments/mine/b.py", KIT.format("rows"))

    with pytest.raises(LabError, match=said):
        await service.run_group(group, parameters=parameters)

    assert not (user.root / "notebook").exists()


def test_all_is_the_shipped_course_whatever_the_workspace_adds(user):
    workspace = Workspace(user.root)
    shipped = [entry["name"] for entry in catalog.describe(workspace) if entry["group"] in catalog.COURSE]
    for name in ("loose", "core/extra", "validation/burn", "gpu_benchmark"):
        user.write(f"experiments/{name}.py", "")

    assert catalog.group(workspace, None) == shipped
    assert {"extra", "gpu_benchmark"} <= set(catalog.group(workspace, "Core"))


@pytest.mark.slow
def test_a_new_experiment_is_listed_and_runs_at_once(user):
    assert user.json("new", "my_idea")["path"] == "experiments/my_idea.py"
    listed = user.type("list", "my_idea").stdout
    assert listed.count("How much faster") == 1 and "--set width=32" in listed

    run = user.json("run", "my_idea", "--set", "batches=[2,4]")

    assert run["gates"] and run["findings"][0]["key"] == "batched_speedup" and "](plots/" in user.read(run["note"])


@pytest.mark.parametrize(
    "name", ["mine", "MINE.py", "gpu_benchmark", "../up", "a b", "2x", "_x", "", "torch", "random"]
)
def test_new_overwrites_and_hides_nothing(user, name):
    user.write("experiments/deep/mine.py", "mine")

    with pytest.raises(LabError) as refusal:
        new_experiment(Workspace(user.root), name)

    assert "gpu-experiment" in refusal.value.hint and [path.name for path in user.root.rglob("*.py")] == ["mine.py"]


async def test_a_fault_of_the_command_is_named_once(user, service):
    for options in ({"data": ["absent"]}, {"memory": "1G"}, {"metrics": {"loss": "(.*)"}}):
        with pytest.raises(LabError):
            await service.run_group("core", **options)
    user.profile("local", secret_env=["UNSET_SECRET"])
    with pytest.raises(LabError, match="is not set"):
        await service.run_group("core")
