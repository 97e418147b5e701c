"""`audit` catches what no run says, and `forget` takes back what one did."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent import LabError
from agent.core.store import RunStore
from agent.notes.blocks import BEGIN, END, write_block
from agent.notes.notebook import Notebook
from agent.workflows.audit import audit_notebook

SCORE = "import json, sys; json.dump({'score': float(sys.argv[1])}, open('r.json', 'w'))"
NOTE = "notebook/experiments/gpu-job.md"


@pytest.fixture
def scored(user, service):
    async def run(score, script="job.py", **options):
        if not (user.root / script).exists():
            user.write(script, SCORE)
        return await service.run(script, arguments=[str(score)], **options)

    return run


def edit(user, name, old, new):
    path = user.root / name
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))


def snapshot(user):
    return {path: path.read_bytes() for path in user.root.rglob("*") if path.is_file()}


async def problems(service, **options):
    return {(problem["kind"], problem["file"]) for problem in (await service.audit(**options))["problems"]}


async def test_an_edited_figure_is_caught_wherever_it_is_and_fixed(user, service, scored):
    run = await scored(731.5)
    own = f"{run.dir}/note.md"
    edits = [
        ("MEMORY.md", "` 731.5", "` 731.6", "mismatch"),
        ("MEMORY.md", "reported", "measured", "mismatch"),
        (NOTE, "| **731.5**", "| **831.5**", "mismatch"),
        (own, "**731.5**", "**731.5 ms**", "mismatch"),
        ("notebook/index.json", ":731.5", ":731.50001", "mismatch"),
        ("notebook/index.json", "{", "", "damaged"),
        (f"{run.dir}/run.json", '"value": 731.5', '"value": 731.50001', "edited_run"),
    ]
    for name, old, new, kind in edits:
        whole = user.read(name)
        edit(user, name, old, new)
        before = snapshot(user)

        assert (kind, name) in await problems(service)
        assert snapshot(user) == before
        fixed = await service.audit(fix=True)

        assert fixed["ok"]
        assert name in fixed["fixed"]
        assert user.read(name) == whole
        assert not name.endswith(".md") or new in user.read(fixed["replaced"])


async def test_edited_findings_are_restored_with_their_secrets_masked(user, service, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "zebra12345678")
    user.profile("local", secret_env=["MY_TOKEN"])
    user.write("job.py", "import json, os; json.dump({'of ' + os.environ['MY_TOKEN']: 731.5}, open('r.json', 'w'))")
    run = await service.run("job.py")
    edit(user, f"{run.dir}/run.json", '"value": 731.5', '"value": 999.5')

    assert await problems(service, fix=True) == set()

    restored = (await service.status(run.id)).findings[0]
    assert (restored.key, restored.value) == ("of ***", 731.5)


async def test_restoring_findings_skips_a_file_that_the_run_deleted(user, service, scored):
    run = await scored(731.5)
    user.write(f"{run.dir}/files/early.json", '{"early": 1}')  # As if it had been fetched in mid-run.
    RunStore(service.workspace).update(run.id, lambda stored: stored.placement.deleted.append("early.json"))
    edit(user, f"{run.dir}/run.json", '"value": 731.5', '"value": 999.5')

    assert await problems(service, fix=True) == set()

    assert (await service.status(run.id)).findings == run.findings


async def test_an_audit_reads_each_run_once(service, scored, monkeypatch):
    ids = [(await scored(score)).id for score in (1, 2)]
    read, load = [], RunStore.load
    monkeypatch.setattr(RunStore, "load", lambda store, run_id: read.append(run_id) or load(store, run_id))

    await service.audit()

    assert sorted(read) == sorted(ids)


@pytest.mark.slow
async def test_an_edited_run_that_cannot_be_restored_never_reaches_memory(user, service, scored):
    run = await scored(731.5)
    for name in ("run.json", "files/r.json"):
        edit(user, f"{run.dir}/{name}", ": 731.5", ": 999.5")

    assert ("edited_run", f"{run.dir}/run.json") in await problems(service, fix=True)
    assert "999.5" not in user.read("MEMORY.md")
    await service.forget(run.id)
    assert await problems(service) == set()


@pytest.mark.slow
async def test_the_users_text_line_endings_and_time_zone_are_no_mismatch(user, scored):
    await scored(731.5)
    for name in ("MEMORY.md", NOTE):
        mine = "\ufeffMine: score 999, [dead](nowhere.md)\n" + user.read(name)
        user.write(name, mine.replace("\n", "\r\n").encode())
    before = snapshot(user)
    user.env["TZ"] = "Pacific/Kiritimati"

    assert user.json("audit", "--fix")["blocks"] == 3
    assert snapshot(user) == before
    edit(user, "MEMORY.md", "` 731.5", "` 1")
    assert re.search(r"MEMORY.md:7: .*`score` 1 .*`score` 731.5 ", user.type("audit", status=1).stdout)


@pytest.mark.slow
async def test_a_users_template_is_honoured_before_and_after_it_changes(user, service, scored):
    await scored(7001)
    user.write("notebook/templates/note.md.j2", "Mine: {{ run.findings[0] | figure }}")
    await scored(7002)
    assert await problems(service) == set()
    user.write("notebook/templates/note.md.j2", "Now: {{ run.findings[0] | figure }}")
    assert await problems(service) == set()

    edit(user, NOTE, "Mine: 7,002", "Mine: 7,003")

    assert await problems(service) == {("mismatch", NOTE)}
    assert (await service.audit(fix=True))["outdated"] == []
    assert "Now: 7,002" in user.read(NOTE)


async def test_deleted_runs_leave_dead_links_until_they_are_fixed(user, service, scored):
    _, second = await scored(7001), await scored(7002)
    user.write(NOTE, user.read(NOTE) + "Mine.")
    other = user.root / "notebook/others/other.md"
    write_block(
        other,
        f"[gone](../runs/{second.id}/run.json) [here](../experiments/gpu-job.md#findings) [web](https://a.example)",
    )
    shutil.rmtree(user.root / second.dir)

    dead = {name for kind, name in await problems(service) if kind == "dead_link"}

    assert dead == {"MEMORY.md", NOTE, "notebook/others/other.md"}
    assert await problems(service, fix=True) == set()
    assert "`score` 7,001" in user.read("MEMORY.md")
    assert "gone (✗) [here]" in other.read_text()
    shutil.rmtree(user.root / "notebook/runs")  # As in a clone that left them out.
    before = snapshot(user)
    with pytest.raises(LabError) as raised:
        await service.audit(fix=True)
    assert raised.value.kind == "no_runs"
    assert await problems(service) == {("no_runs", "notebook")}
    assert snapshot(user) == before
    (user.root / "notebook/runs").mkdir()
    assert await problems(service, fix=True) == set()
    assert "7,001" not in user.read("MEMORY.md") + user.read(NOTE)
    assert user.read(NOTE).endswith("Mine.")


@pytest.mark.slow
async def test_a_missing_block_is_written_again_but_a_damaged_one_is_only_reported(user, service, scored):
    await scored(7001)
    (user.root / NOTE).unlink()
    edit(user, "MEMORY.md", END.decode(), "")
    damaged = user.read("MEMORY.md")

    assert await problems(service) == {("missing", NOTE), ("damaged_marker", "MEMORY.md")}
    assert await problems(service, fix=True) == {("damaged_marker", "MEMORY.md")}
    assert user.read("MEMORY.md") == damaged
    assert "**7,001**" in user.read(NOTE)


async def test_a_finding_is_stale_while_a_file_that_it_used_differs(user, service, scored):
    files = {"job.py": f"import lib.used\n{SCORE}", "lib/used.py": "F = 'set.yaml'\n", "set.yaml": "", "other.py": ""}
    for name, text in files.items():
        user.write(name, text)
    await scored(7001)
    fresh = user.read("MEMORY.md")

    for name, text in files.items():
        user.write(name, text + "# changed")
        assert bool((await service.audit(check=True))["stale"]) == (name != "other.py")
        assert user.read("MEMORY.md") == fresh
        found = await service.audit()
        assert found["ok"]
        assert [stale["changed"] for stale in found["stale"]] == [[name]] * (name != "other.py")
        assert ("stale" in user.read("MEMORY.md")) == ("Stale" in user.read(NOTE)) == (name != "other.py")
        user.write(name, text.replace("\n", "\r\n").encode())
        assert (await service.audit())["stale"] == []
        assert user.read("MEMORY.md") == fresh

    (user.root / "job.py").unlink()
    edit(user, "MEMORY.md", "7,001", "7,003")
    assert (await service.audit())["stale"]
    assert await problems(service) == {("mismatch", "MEMORY.md")}


async def test_forgetting_brings_the_earlier_finding_back_and_at_last_none(user, service, scored):
    first, second = await scored(7001), await scored(7002)

    assert user.json("forget", "last")["retracted"]

    assert "`score` 7,001" in user.read("MEMORY.md")
    assert "**7,001**" in user.read(NOTE)
    assert "7,002" not in user.read("MEMORY.md") + user.read(NOTE)
    assert "retracted" in user.read(NOTE)
    assert "**7,002**" in user.read(f"{second.dir}/note.md")
    assert "retracted" in user.read(f"{second.dir}/note.md")
    await service.forget(first.id)
    await service.update_memory(first.id)
    assert "`score`" not in user.read("MEMORY.md") + user.read(NOTE)
    assert await service.wait_all() == []
    (user.root / "notebook/index.json").unlink()
    assert await problems(service) == set()
    await service.forget(second.id, undo=True)
    assert "`score` 7,002" in user.read("MEMORY.md")
    assert await problems(service) == set()


@pytest.mark.slow
async def test_a_rebuilt_index_gives_scripts_of_one_name_their_own_notes(user, service, scored):
    await scored(1, "a/job.py")
    await scored(2, "b/job.py")
    shutil.move(user.root / "a", user.root / "c")
    await service.write_note((await scored(3, "c/job.py")).id, "zh")
    index = json.loads(user.read("notebook/index.json"))

    user.write("notebook/index.json", "")

    assert (await service.audit(fix=True))["fixed"] == ["notebook/index.json"]
    assert json.loads(user.read("notebook/index.json")) == index


@pytest.mark.slow
async def test_a_damaged_note_does_not_keep_a_retracted_finding_in_memory(user, service, scored):
    run = await scored(7001)
    edit(user, NOTE, BEGIN.decode(), "")

    with pytest.raises(LabError) as raised:
        await service.forget(run.id)

    assert raised.value.kind == "damaged_marker"
    assert "`score`" not in user.read("MEMORY.md")


@pytest.mark.slow
async def test_whatever_a_run_says_its_fresh_blocks_pass(user, service, scored):
    run, store = await scored(1), RunStore(service.workspace)
    pieces = [
        BEGIN.decode(),
        END.decode(),
        "<!-- templates a -->",
        "[a](b)",
        "```",
        "***",
        *"`\\[]|\r\n\x0b\x85\u2028 1中",
    ]
    texts = st.lists(st.sampled_from(pieces), max_size=6).map("".join)

    @settings(max_examples=40)
    @given(texts, texts, texts, st.sampled_from(["en", "zh"]))
    def check(key, why, log, lang):
        run.findings[0].key, run.why, run.arguments, run.lang, run.seal = key, why, [why, key], lang, None
        store.save(run)
        user.write(f"{run.dir}/log.txt", log.encode())
        Notebook(service.workspace).write_note(run)

        found = audit_notebook(service.workspace)

        assert found.problems == found.outdated == []

    check()


@pytest.mark.slow
def test_forgetting_gives_up_on_a_run_only_when_its_host_is_gone(user, box):
    run_id = user.start_gated("--host", "box")
    user.await_start()
    assert user.json("status", run_id)["state"] == "running"
    assert user.error("forget", run_id)["kind"] == "not_ended"
    user.open_gate()
    box.stop()
    user.json("wait", "--all", status=3)

    run = user.json("forget", run_id)

    assert (run["state"], run["retracted"]) == ("cancelled", True)
    assert "given up" in run["reason"]
    assert user.json("wait", "--all") == []
    assert not (user.root / "MEMORY.md").exists()
    assert user.json("audit")["ok"]


@pytest.mark.slow
async def test_a_catalog_note_passes_and_its_plots_and_building_blocks_are_watched(user, service):
    run = await service.run("gpu_cuda_graph_deep", parameters={"ops": (1, 10)})
    found = await service.audit()
    assert found["ok"]
    assert found["stale"] == []

    copy = next(user.root.glob("notebook/experiments/plots/*/*.png"))
    copy.write_bytes(b"another picture")
    shutil.rmtree(user.root / run.dir / "plots")
    for name in ("graphs.py", "report.py"):
        user.write(f"{run.dir}/kit/gpuexp/{name}", "# As it was in an earlier release.")

    assert await problems(service) == {("dead_link", f"{run.dir}/note.md")}
    await service.audit(fix=True)
    found = await service.audit(fix=True)
    assert found["ok"]
    assert copy.read_bytes().startswith(b"\x89PNG")
    assert found["stale"][0]["changed"] == ["gpuexp/graphs.py"]
