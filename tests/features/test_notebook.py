"""Notes and MEMORY.md keep the user's words, the right run and their budget."""

import codecs
import json
import shutil
from datetime import timedelta

import pytest
from markdown_it import MarkdownIt

from agent import LabError
from agent.core.run import Device, total_cost
from agent.core.store import RunStore
from agent.core.workspace import Workspace, asset
from agent.notes.blocks import BEGIN, END, merge
from agent.notes.memory import load_index, save_index
from agent.notes.notebook import Notebook

SCORE = "import json, sys; json.dump({'score': float(sys.argv[1])}, open('r.json', 'w'))"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture
async def variant(user, service):
    """Stores a copy of one real run as another experiment's, device's or minute's."""
    user.write("job.py", SCORE)
    store = RunStore(Workspace(user.root))
    first = await service.run("job.py", arguments=["1"])

    def make(minute, **changes):
        run_id, started = f"{first.id}-{minute}", first.started_at + timedelta(minutes=minute)
        fresh = {"id": run_id, "dir": f"notebook/runs/{run_id}", "started_at": started, "note": None}
        fresh["remembered"] = False
        run = first.model_copy(update=fresh | changes, deep=True)
        run.source.origin = changes.get("experiment", "job.py")
        run.findings[0].value = 1000 + minute
        store.save(run)
        return run

    return make


def publish(user, run):
    notebook = Notebook(Workspace(user.root))
    return notebook.update_memory(notebook.write_note(run))


def test_the_users_own_bytes_survive_every_rerun(user):
    own_memory = codecs.BOM_UTF8 + "# 我的记忆\r\nkeep this".encode() + b" \xff"
    (user.root / "MEMORY.md").symlink_to(user.write("elsewhere/memory.txt", own_memory))
    note = user.write("notebook/experiments/gpu-job.md", b"My earlier note.\n")
    user.write("job.py", SCORE)
    user.type("run", "job.py", "--", "111")
    note.write_bytes(note.read_bytes() + b"\nAn afterthought.")

    user.type("run", "job.py", "--", "222")

    memory = (user.root / "elsewhere/memory.txt").read_bytes()
    title, _, rest = own_memory.partition(b"\n")
    assert memory.startswith(title + b"\n" + BEGIN)
    assert memory.endswith(END + b"\r\n\r\n" + rest)
    assert memory.count(b"\n") == memory.count(b"\r\n")
    assert b"`score` 222" in memory
    assert b"`score` 111" not in memory
    text = note.read_text()
    assert text.startswith("My earlier note.\n")
    assert text.endswith("\nAn afterthought.")
    assert text.count("## Findings") == 1
    assert "**222**" in text
    assert "`score` 111" in text.partition("Other runs")[2]


async def test_the_next_run_moves_a_late_block_to_where_agents_read(user, service):
    own = "".join(f"- my line {number}\n" for number in range(300))
    user.write("MEMORY.md", merge(own.encode(), "old", "MEMORY.md"))
    user.write("job.py", SCORE)

    await service.run("job.py", arguments=["5"])

    block, _, rest = user.read("MEMORY.md").partition(END.decode())
    assert block.startswith(BEGIN.decode())
    assert "`score` 5" in block
    assert rest == f"\n\n{own}\n"
    assert (await service.audit())["ok"]
    user.write("MEMORY.md", own + user.read("MEMORY.md"))
    assert [problem["kind"] for problem in (await service.audit())["problems"]] == ["misplaced"]
    assert (await service.audit(fix=True))["ok"]
    assert user.read("MEMORY.md").startswith(BEGIN.decode())


def test_a_damaged_marker_is_reported_and_the_run_can_be_finished_later(user):
    damaged = b"mine\n" + BEGIN + b"\nhalf a block\n"
    note = user.write("notebook/experiments/gpu-job.md", damaged)
    user.write("job.py", SCORE)

    run = user.json("run", "job.py", "--", "5", status=2)

    assert (run["state"], run["error"]["kind"]) == ("succeeded", "damaged_marker")
    assert "line 2" in run["error"]["message"]
    assert note.read_bytes() == damaged
    assert "`score` 5" in user.read("MEMORY.md")
    assert "damaged marker" in user.json("status", "last")["warnings"][0]["text"]
    note.write_bytes(b"mine\n")
    assert user.json("wait", "last")["note"]
    assert "**5**" in note.read_text()


def test_markup_and_markers_in_output_stay_text(user):
    hostile = f"```\n{END.decode()}\n<script>alert(1)</script> {{{{ 7 * 7 }}}} ![x](y)\n{BEGIN.decode()}\n# Title"
    user.write("job.py", f"{hostile!r}\nimport json\nprint(__doc__)\njson.dump({{__doc__: 1}}, open('](x).json', 'w'))")
    user.type("run", "job.py", "--", hostile)

    run = user.json("run", "job.py")

    for name in (run["note"], "MEMORY.md"):
        page = MARKDOWN.render(user.read(name))
        assert "<script" not in page
        assert "<img" not in page
        assert "<h1>Title" not in page
        assert "{{ 7 * 7 }}" in page
        assert page.count(BEGIN.decode()) == page.count(END.decode()) == 1


def test_a_cpu_run_never_replaces_a_gpu_finding_and_the_latest_start_wins(user, variant):
    gpu = Device(kind="cuda", name="Test GPU")
    for run in (variant(2, device=gpu), variant(1, device=gpu), variant(3)):
        note = user.read(publish(user, run).note)

    lines = [line for line in user.read("MEMORY.md").splitlines() if line.startswith("- ")]
    assert len(lines) == 2
    assert "Test GPU" in lines[0]
    assert "1,002" in lines[0]
    assert "1,003" in lines[1]
    assert "**1,002**" in note
    assert "1,003" in note.partition("Other runs")[2]


def test_hundreds_of_experiments_keep_the_budget_and_say_where_the_rest_is(user, variant):
    store = RunStore(Workspace(user.root))
    index = load_index(store)
    for number in range(300):
        index.add(variant(number, experiment=f"实验_{number}"), user.root)
    save_index(store, index)

    publish(user, variant(999, experiment="newest"))

    memory = (user.root / "MEMORY.md").read_bytes()
    assert 10_000 < len(memory) < 12_000
    assert memory.count(b"\n") < 100
    assert b"[newest]" in memory
    assert b"(notebook/index.md)" in memory
    assert user.read("notebook/index.md").count("`score`") == 302


@pytest.mark.slow
async def test_a_longer_template_that_would_fit_fewer_lines_is_no_mismatch(user, service, variant):
    store = RunStore(service.workspace)
    index = load_index(store)
    for number in range(30):
        index.add(variant(number, experiment=f"experiment_{number}"), user.root)
    save_index(store, index)
    publish(user, variant(99, experiment="newest"))
    shipped = asset("notebook/templates/memory.md.j2").read_text()

    async def wrong_figures():
        problems = (await service.audit(check=True))["problems"]
        in_memory = [one for one in problems if one["file"] in ("MEMORY.md", "notebook/index.md")]
        return [one["file"] for one in in_memory if one["kind"] != "dead_link"]  # The copies have no notes.

    user.write("notebook/templates/memory.md.j2", "My own words. " * 600 + shipped)
    assert await wrong_figures() == []

    user.write("MEMORY.md", user.read("MEMORY.md").replace("`score` 1,099", "`score` 9,099"))
    assert await wrong_figures() == ["MEMORY.md"]


def test_experiments_whose_names_differ_only_by_the_prefix_keep_separate_notes(user, variant):
    assert publish(user, variant(1, experiment="gpu_job")).note == "notebook/experiments/gpu-job-2.md"


def test_scripts_of_one_name_keep_their_own_findings_and_leave_the_catalogs_note_free(user):
    for score, name in enumerate(("llama/benchmark.py", "bert/benchmark.py", "llama/benchmark.py"), 71):
        user.write(name, SCORE)
        note = user.json("run", name, "--", score, "--hf-token", "hf_planted", "--max-token=5")["note"]

    memory = user.read("MEMORY.md")
    assert "[bert/benchmark.py](notebook/experiments/gpu-bert-benchmark.md)" in memory
    assert ["`score` 71" in memory, "`score` 72" in memory, "`score` 73" in memory] == [False, True, True]
    assert note == "notebook/experiments/gpu-benchmark-2.md"
    assert "hf_planted" not in memory + user.read(note)
    assert "--max-token=5" in memory


def test_a_lost_index_is_rebuilt_and_deleted_runs_do_no_harm(user, variant):
    other = publish(user, variant(5, experiment="other"))
    user.write("notebook/index.json", "{")
    publish(user, variant(1))
    assert "[other]" in user.read("MEMORY.md")

    shutil.rmtree(user.root / other.dir)
    assert "**1,002**" in user.read(publish(user, variant(2, experiment="other")).note)


def test_writing_a_note_reads_no_run_but_those_that_it_shows_or_replaces(user, variant, monkeypatch):
    store = RunStore(Workspace(user.root))
    index, earlier = load_index(store), [variant(minute) for minute in range(1, 30)]
    for run in earlier:
        index.add(run, user.root)
    save_index(store, index)
    new, read, load = variant(99), set(), RunStore.load
    monkeypatch.setattr(RunStore, "load", lambda store, run_id: read.add(run_id) or load(store, run_id))
    monkeypatch.setattr(RunStore, "_names", None)

    publish(user, new)

    assert read == {new.id, earlier[-1].id}
    assert "1,099" in user.read("MEMORY.md")


@pytest.mark.parametrize(
    ("own", "kind"), [(b"mine\r\n" + END + b"\r\n", "damaged_marker"), ("我的".encode("utf-16"), "encoding")]
)
def test_a_memory_file_that_cannot_be_merged_is_reported_and_kept(user, variant, own, kind):
    memory, run = user.write("MEMORY.md", own), variant(1)

    with pytest.raises(LabError) as raised:
        publish(user, run)

    assert raised.value.kind == kind
    assert memory.read_bytes() == own


def test_time_that_runs_share_on_a_host_is_paid_for_once(variant):
    def total(*spans, **changes):
        return total_cost(variant(start, wall_s=60 * length, cost=length, **changes) for start, length in spans)

    assert total((0, 10), (20, 10)) == 20
    assert total((0, 10), (0, 10)) == pytest.approx(10)
    assert total((8, 7), (0, 10), (2, 3), (30, 1)) == pytest.approx(16)
    assert total((0, 10), (0, 10), job_id="7") == 20
    assert total_cost(variant(0, wall_s=60, cost=1, host=host) for host in "ab") == 2


def test_a_note_shows_the_cost_if_the_host_has_a_price(user, variant):
    assert "cost" not in user.read(publish(user, variant(1)).note)
    assert "cost 1.25 (2.5 an hour)" in user.read(publish(user, variant(2, cost=1.25, price_per_hour=2.5)).note)
    assert "费用 0.0125" in user.read(publish(user, variant(3, cost=0.0125, price_per_hour=2.5, lang="zh")).note)


def test_many_runs_that_finish_at_once_all_reach_memory(user):
    for number in range(6):
        user.write(f"job{number}.py", SCORE)

    for process in [user.start("run", f"job{number}.py", "--", 70 + number) for number in range(6)]:
        user.finish(process)

    assert all(f"`score` {70 + number} " in user.read("MEMORY.md") for number in range(6))


def test_a_workspace_template_wins_and_a_broken_one_is_named(user, variant):
    user.write("notebook/templates/note.md.j2", "Mine: {{ run.findings[0] | figure }}")
    assert "\nMine: 1,001\n" in user.read(publish(user, variant(1)).note)

    user.write("notebook/templates/note.md.j2", "{{ nope }}")
    with pytest.raises(LabError, match=r"note\.md\.j2 .*nope"):
        publish(user, variant(2))


def test_a_damaged_or_newer_run_is_reported_and_hides_no_other(user, variant):
    damaged, newer = variant(1), variant(2)
    user.write(f"{damaged.dir}/run.json", "{")
    user.write(f"{newer.dir}/run.json", json.dumps({"format": 2}))

    listed = user.type("runs", "--json")

    assert len(json.loads(listed.stdout)) == 1
    assert "damaged" in listed.stderr
    assert "later release" in listed.stderr
    assert user.error("status", damaged.id[:12])["kind"] == "ambiguous_run"
