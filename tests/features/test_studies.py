"""The runner's rules, which batches and sweeps share."""

import pytest

from agent import LabError
from agent.workflows.studies import placement
from support import eventually

SCRIPT = """
    import json, os
    open({starts!r}, "a").write(os.environ["GPU_EXPERIMENT_RUN"] + "\\n")
    json.dump(dict(loss={loss}), open("r.json", "w"))
"""


def write_script(user, loss, name="a"):
    user.write(f"experiments/mine/{name}.py", SCRIPT.format(starts=str(user.shared / "gate.starts"), loss=loss))


@pytest.fixture(params=["batch", "sweep"])
def study(request, service):
    if request.param == "batch":
        return lambda **options: service.run_group("mine", **options)
    return lambda **options: service.sweep("a", parameters={"x": [1, 2]}, **options)


async def detach_until_ended(user, study):
    """The host has ended the runs, and this workspace does not know it."""
    runs = (await study(detach=True)).runs.values()
    eventually(lambda: len(list(user.home.glob(".gpu-experiment/runs/*/.run/exit.json"))) == len(runs))
    return {run.id for run in runs}


def losses(result):
    return {run.findings[0].value for run in result.runs.values()}


async def test_fresh_repeats_detached_runs_that_have_ended(user, study):
    write_script(user, 1)
    first = await detach_until_ended(user, study)

    again = await study(fresh=True)

    assert first.isdisjoint(run.id for run in again.runs.values())
    assert len(user.starts()) == 2 * len(first)


async def test_detached_runs_of_code_that_was_edited_since_run_again(user, study):
    write_script(user, 1)
    await detach_until_ended(user, study)
    write_script(user, 100)

    assert losses(await study()) == {100}


async def test_the_pass_after_an_edit_does_not_repeat_a_failure(user, service):
    write_script(user, 1)
    await detach_until_ended(user, lambda **options: service.run_group("mine", **options))
    write_script(user, 2)
    user.write("experiments/mine/b.py", "1 / 0")

    await service.run_group("mine")

    assert sorted(run.experiment for run in await service.runs()) == ["a", "a", "b"]


async def test_a_batch_reports_that_memory_could_not_be_written_and_writes_it_later(user, service):
    write_script(user, 1)
    (user.root / "MEMORY.md").mkdir()
    for _ in range(2):
        with pytest.raises(LabError) as error:
            await service.run_group("mine")
        assert error.value.kind == "storage"

    (user.root / "MEMORY.md").rmdir()
    await service.run_group("mine")

    assert "loss" in user.read("MEMORY.md")
    assert len(user.starts()) == 1


async def test_fresh_with_a_narrower_grid_keeps_track_of_the_other_running_points(user, service):
    user.write("slow.py", "import time; time.sleep(60)")
    for values, options in (([1, 2, 3], {}), ([1, 2], {"fresh": True}), ([1, 2, 3], {})):
        await service.sweep("slow.py", parameters={"x": values}, detach=True, **options)

    await service.sweep("slow.py", parameters={"x": [1, 2, 3]}, cancel=True)

    assert [run.state for run in await service.runs()] == ["cancelled"] * 3


async def test_a_detached_batch_queues_all_its_experiments(user, service, monkeypatch):
    monkeypatch.setattr(placement, "MAX_QUEUED", 1)
    for name in "ab":
        write_script(user, 1, name)

    assert len((await service.run_group("mine", detach=True)).runs) == 2


async def test_resuming_a_sweeps_last_point_updates_its_note(user, service):
    write_script(user, 1)
    found = await service.sweep("a", parameters={"x": [1, 2]}, detach=True)
    first, second = found.runs.values()
    await service.wait(first.id)
    eventually(lambda: (user.home / ".gpu-experiment/runs" / second.id / ".run/exit.json").exists())

    await service.run(resume=second.id)

    assert "running" not in user.read(found.note)
    assert "queued" not in user.read(found.note)


async def test_a_private_file_that_the_user_named_is_no_edit(user, service):
    write_script(user, 1)
    user.write("d/text", "1")
    user.write("d/.env", "A=1")
    for _ in range(2):
        found = await service.sweep("a", parameters={"x": [1, 2]}, data=["d"], arguments=["d/.env"])

    assert found.earlier == ["x=1", "x=2"]


@pytest.mark.slow
async def test_a_damaged_run_does_not_block_the_same_comparison(user, service):
    write_script(user, 1)
    first = await service.compare("a", "a", findings=["loss"])
    user.write(f"notebook/runs/{first.sides[0].runs[0]}/run.json", "{")

    assert (await service.compare("a", "a", findings=["loss"])).state == "succeeded"


async def test_a_model_may_not_use_exec(service):
    with pytest.raises(LabError) as error:
        await service.for_model().exec("true")

    assert error.value.kind == "not_allowed"
