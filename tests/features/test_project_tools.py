"""An agent lists a project, tries a patch on it, compares, sweeps and retracts."""

import json

import pytest

from agent.interfaces.tools import TOOLS, Caller

PATCH = "--- a/net/size.py\n+++ b/net/size.py\n@@\n-MS = 8\n+from net.new import MS\n"
PATCH += "--- /dev/null\n+++ b/net/new.py\n@@\n+MS = 2\n"


@pytest.fixture
def model(user, service):
    user.write("train.py", "import os, net.size; print('took', net.size.MS, 'ticks', os.getenv('WEBHOOK'))")
    user.write("net/size.py", "MS = 8\n")
    user.write("notebook/templates/note.md.j2", "{{ run.id }}")

    async def call(name, ask=None, **arguments):
        reply, failed = await TOOLS.answer(Caller(service.for_model(ask)), name, arguments)
        return reply["error"]["kind"] if failed else reply

    return call


async def test_the_listing_has_the_project_and_nothing_private(user, model):
    for name, text in {".env": "A=1", "id_rsa": "", ".gitignore": "out/", "out/a.txt": ""}.items():
        user.write(name, text)

    assert [one["path"] for one in (await model("list_files"))["files"]] == [
        "notebook/",
        "out/",
        "train.py",
        "net/size.py",
    ]
    assert (await model("list_files", folder="out"))["files"] == [{"path": "out/a.txt", "bytes": 0}]
    assert [await model("list_files", folder=path) for path in ("hosts", "..")] == ["not_allowed"] * 2


async def test_a_patch_runs_only_with_leave_without_secrets_and_changes_no_file(user, model, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "planted-secret")
    user.profile("local", secret_env=["WEBHOOK"])
    asked = []

    assert await model("run_experiment", experiment="train.py", patch=PATCH) == "not_allowed"
    ran = await model("run_experiment", lambda text, _: asked.append(text) or "y", experiment="train.py", patch=PATCH)

    assert "+MS = 2" in asked[0]
    assert user.read(f"{ran['dir']}/log.txt") == "took 2 ticks None\n"
    assert user.read("net/size.py") == "MS = 8\n"
    assert [name for name in ("net/new.py", "MEMORY.md") if (user.root / name).exists()] == []
    user.profile("local", agent_code=True)
    for path in ("hosts/local.toml", "../x.py", ".env"):
        patch = f"--- /dev/null\n+++ b/{path}\n@@\n+x\n"
        assert await model("run_experiment", experiment="train.py", patch=patch) == "not_allowed"


@pytest.mark.slow
async def test_a_patch_is_compared_with_a_runs_options_in_calls_that_resume(user, service, model):
    user.profile("local", agent_code=True)
    asked = {"a": "train.py", "b": "train.py", "patch": PATCH, "metrics": {"step_ms": r"took (\d+)"}}

    first = await model("compare_runs", **asked, findings=["step_ms"], wait_s=0)
    done = await model("compare_runs", **asked, findings=["step_ms"])

    assert done["comparison_id"] == first["comparison_id"]
    assert (done["findings"][0]["ratio"], done["findings"][0]["verdict"]) == (0.25, "better")
    assert (await service.audit())["stale"] == []


async def test_a_sweeps_best_point_can_be_retracted(user, model):
    user.write("train.py", "import sys; print('loss:', sys.argv[2])")

    swept = await model("sweep", experiment="train.py", parameters={"x": [3, 1]}, timeout_s=60)
    await model("forget_run", run_id=swept["points"][0]["run"])

    assert swept["best"] == "x=1"
    assert "retracted" in user.read(swept["note"])


async def test_a_sweeps_mistyped_best_and_a_search_that_gave_up_are_told_to_the_model(user, model):
    user.write("train.py", "import sys; print('loss:', 1 / (int(sys.argv[2]) < 10))")

    assert await model("sweep", experiment="train.py", parameters={"x": [3, 1]}, best="los") == "best"
    failed = await model("sweep", experiment="train.py", parameters={"x": "int(10,99)"}, trials=20)

    assert failed["next"].startswith("No point has succeeded")


def test_a_tools_paths_start_in_the_workspace_wherever_it_is_called(user):
    user.write("job.py", "print('ours')")
    (user.home / "job.py").write_text("print('not ours')")

    ran = user.json("tool", "run_experiment", '{"experiment": "job.py"}', "--workspace", user.root, cwd=user.home)

    assert user.read(f"{ran['dir']}/log.txt") == "ours\n"


def test_all_schemas_together_stay_under_20000_characters():
    listed = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.schema} for tool in TOOLS.values()
    ]

    assert len(json.dumps(listed, ensure_ascii=False)) < 20_000
