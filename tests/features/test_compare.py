"""The stories of `compare` and `run --repeat`."""

import json
import math
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
from mcp import Client

from agent import LabError
from agent.core.events import Progress
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.interfaces import mcp
from agent.interfaces.tools import TOOLS, Caller
from agent.notes.notebook import repeat_command as command_of
from agent.results.findings import findings_of
from agent.results.reading import Reading
from agent.workflows.studies.compare.record import Comparison
from agent.workflows.studies.compare.request import Own, read_side
from agent.workflows.studies.compare.summary import fill
from support import eventually

SCORE = "import json, sys; json.dump({'latency_ms': float(sys.argv[1])}, open('r.json', 'w'))"
RACE = '''
    """Which nap is shorter?"""
    import time
    from gpuexp import experiment, timing

    @experiment
    def main(lab, n: int = 1):
        timing.WARM_S, timing.RACE_ROUNDS = 0, 5
        def long(): time.sleep(0.06)
        def short(): time.sleep(0.01)
        slow, fast = lab.race(long, short)
        lab.finding("nap_speedup", slow / fast)
'''


@pytest.fixture
def user(user):
    """Compiling the page of each of 36 runs would take most of a test's time."""
    user.write("notebook/templates/note.md.j2", "{{ run.id }}")
    return user


async def test_sides_can_be_named_in_many_ways(user, service):
    user.write("experiments/nap.py", RACE)
    user.write("my job.py", "")

    def side(text, **own):
        return read_side(service._context(), text, None, RunSpec(), Own(**own))

    for text in ("nap n=2", "nap --set n=2", "experiments/nap.py --set=n=2"):
        assert side(text).spec.parameters == {"n": "2"}
    assert side("nap n=2", parameters={"n": 3}).label == "nap n=3"
    assert side("my job.py").program == "my job.py"
    options = side("A=1 'my job.py' -- --lr 'x y' k=v").spec
    assert (options.env, options.arguments) == ({"A": "1"}, ["--lr", "x y", "k=v"])
    assert side("'my job.py' --hf-token abcdefghij").label.startswith("my job.py --hf-token ***env.HF_TOKEN")


async def test_a_wrong_request_is_refused_before_anything_runs(user, service):
    user.write("experiments/nap.py", RACE)
    user.write("job.py", "")
    wrong = [
        ("usage", ["nap"], {}),
        ("usage", ["nap", ""], {}),
        ("usage", ["nap", "nap 'n=1"], {}),
        ("usage", ["nap", "nap"], {"margin_pct": 0}),
        ("usage", ["nap", "nap"], {"better": {"x": "up"}}),
        ("usage", ["nap", "nap"], {"profile": "torch"}),
        ("unknown_side", ["nap", "npa"], {}),
        ("parameter", ["nap", "nap 2"], {}),
        ("parameter", ["job.py", "nap m=2"], {}),
    ]
    for kind, sides, options in wrong:
        with pytest.raises(LabError) as refusal:
            await service.compare(*sides, **options)
        assert refusal.value.kind == kind, sides
    with pytest.raises(LabError, match="plain script"):
        await service.repeat("job.py")
    assert await service.runs() == []


async def test_two_stored_runs_get_a_ratio_and_what_differed_but_no_verdict(user, service):
    user.write("score.py", SCORE)
    user.write("helper.py", "")
    a = await service.run("score.py", arguments=["2"])
    user.write("score.py", SCORE + "\n")
    user.write("helper.py", "# edited")
    await service.run("score.py", arguments=["8"], env={"HF_TOKEN": "abcdefghijkl"})

    reply = await TOOLS["compare_runs"].call(Caller(service), {"a": a.id[-8:], "b": "last"})

    latency, wall = reply["findings"]
    assert [latency[key] for key in ("key", "ratio", "low", "high", "verdict")] == [
        "latency_ms",
        4,
        None,
        None,
        "unclear",
    ]
    assert (wall["key"], wall["verdict"]) == ("wall_time", "unclear")
    differed = {one["what"]: one["b"] for one in reply["differences"]}
    assert differed.keys() == {"source", "arguments", "env.HF_TOKEN", "source/helper.py"}
    assert "| 4x |" in user.read(reply["note"]) and differed["env.HF_TOKEN"].startswith("***env.HF_TOKEN")
    record = (user.root / reply["note"]).with_name("comparison.json")
    assert '"ratio": 4.0,' in record.read_text()  # Another machine's last digit is no mismatch.
    record.write_text(record.read_text().replace('"ratio": 4.0,', '"ratio": 4.000000000000001,'))
    audited = await service.audit()
    assert audited["ok"] and not audited["stale"] and "stale" not in user.read(reply["note"])
    await service.forget(a.id)
    assert "has been retracted" in user.read(reply["note"]) and (await service.audit())["ok"]
    await service.forget(a.id, undo=True)
    assert "retracted" not in user.read(reply["note"])
    with pytest.raises(LabError, match="is something to run"):
        await service.compare(a.dir, "score.py")
    shutil.rmtree(user.root / a.dir)
    assert (await service.audit(fix=True))["ok"] and "can no longer be checked" in user.read(reply["note"])


async def test_two_scripts_run_in_turns_and_leave_one_note_and_no_memory(user, service):
    # Each run spoils the script at home, as an edit in mid-comparison would.
    user.write("score.py", f"{SCORE}; open({str(user.root / 'helper.py')!r}, 'w').write('edited')")
    user.write("helper.py", "")

    found = await service.compare("score.py 2", "score.py 3", findings=["latency*"], lang="zh")

    assert [(f.key, f.ratio, f.low, f.high, f.verdict, f.n) for f in found.findings] == [
        ("latency_ms", 1.5, None, None, "worse", 6)
    ]
    assert "for this seed only" in found.findings[0].reason and "仅对该随机种子成立" in user.read(found.note)
    runs = (await service.runs())[::-1]
    assert [sorted(run.arguments[0] for run in runs[at : at + 2]) for at in range(0, 12, 2)] == [["2", "3"]] * 6
    assert len(runs) == 12 and {run.part_of for run in runs} == {found.id}
    assert {user.read(f"{run.dir}/source/helper.py") for run in runs} == {""}
    assert "**更差**" in user.read(found.note) and all(run.id in user.read(found.note) for run in runs)
    assert sorted(path.name for path in (user.root / found.dir).iterdir()) == ["comparison.json", "note.md"]
    assert json.loads(user.read(f"{found.dir}/comparison.json")) == found.as_json()
    assert not (user.root / "MEMORY.md").exists() and not list(user.root.glob("notebook/experiments/*"))

    user.write("helper.py", "")
    whole = {name: user.read(name) for name in (found.note, f"{found.dir}/comparison.json")}
    for name, text in whole.items():  # The two agree, and only the runs say otherwise.
        user.write(name, re.sub(r"\b1\.5", "1.7", text).replace('"cost": null', '"cost": 5').encode())
    assert {problem["file"] for problem in (await service.audit())["problems"]} == whole.keys()
    assert (await service.audit(fix=True))["ok"] and {name: user.read(name) for name in whole} == whole

    script = user.read("score.py")
    user.write("score.py", f"{script}# changed".encode())
    assert (await service.audit())["stale"] and "已过时" in user.read(found.note) and (await service.audit())["ok"]
    hits = (await service.search("latency"))["hits"]
    assert {(hit["kind"], "out of date" in hit["caution"]) for hit in hits} == {("note", True), ("run", True)}
    user.write("score.py", script.encode())
    assert (await service.audit())["ok"] and {name: user.read(name) for name in whole} == whole


@pytest.mark.slow
async def test_each_pair_has_its_seed_in_the_command_line_and_in_a_variable(user, service):
    script = """
        import json, os, sys
        seeds = map(int, [sys.argv[1], os.environ["OWN"], os.environ["GPU_EXPERIMENT_SEED"]])
        json.dump(dict(zip(["typed", "second", "third"], seeds), width=8), open("r.json", "w"))
    """
    user.write("job.py", script)
    options = {"env": {"OWN": "{seed}"}, "seed": 7, "findings": ["typed", "width"]}

    of_scripts = await service.compare("job.py {seed}", "job.py {seed}", **options)
    command = "seed=0; python3 job.py ${seed}{seed}"
    of_commands = await service.compare(command, command, commands=True, root=str(user.root), **options)

    for side in (*of_scripts.sides, *of_commands.sides):
        runs = [await service.stored(run_id) for run_id in side.runs]
        assert [[run.seed, *(f.value for f in run.findings[:3])] for run in runs] == [[n] * 4 for n in range(7, 13)]
    assert runs[1].source.command == "seed=0; python3 job.py ${seed}8"
    assert [f.reason for f in of_scripts.findings] == [None, "identical at every seed"]
    assert (await service.verify(runs[1].id))["verdict"] == "reproduced"
    again = await service.run("job.py", arguments=["0"], env={"OWN": "0"}, seed=0)
    assert "--seed 0" in command_of(again) and again.findings[2].value == 0


@pytest.mark.slow
async def test_a_faster_side_with_another_checksum_does_not_pass(user):
    script = "import json; json.dump({{'step_ms': {}, 'checksum': {}}}, open('r.json', 'w'))"
    user.write("old.py", script.format(2, 10**17))
    user.write("new.py", script.format(1, 10**17 + 1))

    found = user.json("compare", "old.py", "new.py", "--finding", "step_ms", status=1)

    checksum, step = found["findings"]
    assert (checksum["verdict"], checksum["reason"]) == ("changed", f"{10**17} in A, {10**17 + 1} in B")
    assert step["verdict"] == "better" and step["reason"].endswith("but the results differ: checksum")
    assert "A and B computed different results: `checksum`" in user.read(found["note"]) and user.json("audit")["ok"]

    # A record without the field has verdicts that were given one by one. They stay, and are not said to hold together.
    record = user.root / found["dir"] / "comparison.json"
    del found["joint"], found["findings"][0]
    found["findings"][0] |= {"low": 0.5, "high": 0.5, "reason": None, "reason_zh": None}
    record.write_text(json.dumps(found))
    user.json("audit", "--fix")
    assert json.loads(record.read_text()) == found and "In each row" in user.read(found["note"])


@pytest.fixture
async def outcome(user, service):
    """What a comparison makes of a B that is twice as fast and has other results, without running the twelve."""
    user.write("job.py", "")
    first, store = await service.run("job.py"), RunStore(service.workspace)

    def run(name, seed, step_ms, results, arguments):
        results = {"step_ms": step_ms} | {k: v(seed) if callable(v) else v for k, v in results.items()}
        folder = f"notebook/runs/{name}{seed}"
        user.write(f"{folder}/log.txt", results.pop("log", ""))
        user.write(f"{folder}/files/r.json", json.dumps(results))
        findings, skipped = findings_of(Reading(user.root / folder / "files").read(), [], [])
        own = {"id": f"{name}{seed}", "arguments": [word.format(seed=seed) for word in arguments]}
        return first.model_copy(update=own | {"findings": findings, "skipped": skipped})

    def compared(a, b, arguments=(), **terms):
        record = Comparison.model_construct(kind="fresh", terms=terms, sides=[SimpleNamespace(), SimpleNamespace()])
        fill(
            record, [(run("a", n, 2, a, arguments), run("b", n, 1, b, arguments)) for n in range(6)], store, first.state
        )
        rows = {entry.key: entry for entry in record.findings}
        named = rows["step_ms"].reason.partition("but the results differ: ")[2]
        return named, rows[named].verdict if named in rows else None, any(entry.regressed for entry in rows.values())

    return compared


def test_no_changed_result_is_passed_over(outcome):
    for key, a, b in [
        ("checksum", 1000.5, 1000.6),
        ("out.crc32", lambda seed: seed, lambda seed: seed + (seed == 4)),
        ("checksum", 5, math.nan),
        ("sha256", "ab12", "ab13"),
    ]:
        for terms in ({}, {"findings": ["step_ms"]}):
            assert outcome({key: a}, {key: b}, **terms) == (key, "changed", True)
    assert outcome({"log": "Checksum: 9f3a\n"}, {"log": "Checksum: 9f3b\n"}) == ("Checksum", "changed", True)
    assert outcome({"total": 1000}, {"total": 1001}) == ("total", "changed", False)
    assert outcome({"accuracy": 0.9}, {"accuracy": 0.89}) == ("accuracy", "same", False)
    assert outcome({"accuracy": 0.9}, {"accuracy": 0.1}, findings=["step_ms"]) == ("accuracy", "changed", False)
    by_seed = {"total": lambda seed: 1 + seed}, {"total": lambda seed: 6 - seed}
    assert outcome(*by_seed, ["{seed}"]) == ("total", "unclear", False)


def test_noise_settings_and_what_the_user_allows_are_no_changed_results(outcome):
    for a, b, more in [
        ({"checksum": lambda seed: seed}, {"checksum": lambda seed: seed}, {}),
        ({"checksum": 0.1 + 0.2}, {"checksum": 0.3}, {}),
        ({"checksum": 1000.5}, {"checksum": 1000.6}, {"margins": {"checksum": 1}}),
        ({"git_hash": "ab12", "mode": "slow"}, {"git_hash": "cd34", "mode": "fast"}, {}),
        ({"batch_size": 32}, {"batch_size": 64}, {"arguments": ["--batch-size"]}),
        ({"total": lambda seed: 1 + seed}, {"total": lambda seed: 6 - seed}, {}),
    ]:
        assert outcome(a, b, **more) == ("", None, False)


@pytest.mark.parametrize("edited", ["prompts.txt", "conf/model.yaml"])
async def test_a_comparison_goes_on_only_while_its_inputs_are_the_same(user, service, edited):
    async def go_on():
        return (await service.compare("job.py 1", "job.py 2", wait_s=0)).id

    user.write("job.py", "import time; open('prompts.txt'); time.sleep(0.2)")
    for name in ("prompts.txt", "conf/model.yaml"):
        user.write(name, "1")
    first = await go_on()
    user.write("out.log", "going")
    assert await go_on() == first

    user.write(edited, "2")
    await service.wait_all()
    second = await go_on()

    assert second != first and user.read(f"{(await service.stored('last')).dir}/source/{edited}") == "2"
    await service.wait_all()


async def test_a_side_that_fails_ends_it_at_once_with_no_verdict(user, service):
    user.write("score.py", SCORE)

    found = await service.compare("score.py 1", "score.py oops")

    failed = await service.stored("last")
    assert (found.state, found.findings, failed.state) == ("failed", [], "failed") and len(await service.runs()) <= 2
    assert failed.id in found.warnings[0].text and "ValueError" in user.read(found.note)
    with pytest.raises(LabError, match="no findings that count"):
        await service.compare("last", "last")


async def test_a_models_comparison_keeps_to_the_guard_and_its_caps(user, service):
    async def kind(may_run=True, **arguments):
        caller = Caller(service.for_model(may_run=may_run))
        return (await TOOLS.answer(caller, "compare_runs", {"a": "job.py", "b": "job.py", **arguments}))[0]["error"][
            "kind"
        ]

    user.write("job.py", "")
    (user.shared / "outside.py").touch()
    user.profile("local", agent_max_minutes=1)

    assert await kind(b=str(user.shared / "outside.py")) == "not_allowed"
    assert await kind(b="BASH_ENV=x job.py") == "not_allowed"
    assert await kind(timeout_s=61) == "over_cap"
    assert await kind(may_run=False) == "not_asked"
    assert await service.runs() == [] and not list(user.root.glob("notebook/comparisons/2*"))


@pytest.mark.slow
async def test_each_of_a_models_runs_counts_against_the_days_hours(user, service):
    user.write("job.py", "import time; time.sleep(0.5)")
    user.profile("local", agent_gpu_hours_per_day=3 / 3600)

    caller = Caller(service.for_model())
    reply, _ = await TOOLS.answer(caller, "compare_runs", {"a": "job.py", "b": "job.py"})

    runs = await service.runs()
    assert 1 <= len(runs) <= 5 and all(run.by_model and run.timeout_s <= 3 for run in runs)
    assert reply.get("state") == "failed" or reply["error"]["kind"] == "over_cap"  # Its last run may time out.


@pytest.mark.slow
async def test_what_cannot_be_told_stops_at_eighteen_pairs_in_random_order(user, service):
    counter = user.shared / "count"
    script = (
        f"import json, os; open({str(counter)!r}, 'a').write('x'); n = (os.path.getsize({str(counter)!r}) - 1) // 2"
    )
    user.write("b.py", script + "; json.dump({'loss': [0.5, 2][n % 2]}, open('r.json', 'w'))")
    user.write("a.py", script + "; json.dump({'loss': 1}, open('r.json', 'w'))")

    found = await service.compare("a.py", "b.py", findings=["loss"])

    (loss,), runs = found.findings, (await service.runs())[::-1]
    assert (loss.verdict, loss.n, len(runs)) == ("unclear", 18, 36) and loss.low < 1 < loss.high
    assert {run.experiment for run in runs[::2]} == {"a", "b"}


@pytest.mark.slow
def test_after_ctrl_c_the_same_command_goes_on_over_ssh(user, box):
    starts, gate = user.shared / "starts", user.shared / "gate"
    waits = f"""
        import os, time
        open({str(starts)!r}, "a").write("x")
        while os.path.getsize({str(starts)!r}) == 4 and not os.path.exists({str(gate)!r}):
            time.sleep(0.02)
        {SCORE}
    """
    user.write("score.py", waits)
    words = ("compare", "score.py 2", "score.py 1", "--host", "box", "--finding", "latency_ms", "--margin", "5%")
    first = user.start(*words)
    eventually(lambda: starts.exists() and len(starts.read_text()) == 4)
    assert user.error(*words)["kind"] == "comparison_running"

    first.send_signal(signal.SIGINT)
    assert "same command" in user.finish(first, 130).stderr
    gate.touch()
    shown = user.type(*words).stdout

    assert len(starts.read_text()) == 12 and len(user.json("runs")) == 12
    assert "0.5x" in shown and "better" in shown and "within 5%" in shown


@pytest.mark.slow
async def test_over_mcp_the_same_call_goes_on_until_the_verdict(user, service):
    user.write("score.py", SCORE)
    arguments = {"a": "score.py 1", "b": "score.py 2", "findings": ["latency_ms"], "wait_s": 0}
    replies = []

    async with mcp.serving(service) as server, Client(server) as client:
        for wait_s in (0, 0, *[30] * 10):
            replies.append((await client.call_tool("compare_runs", arguments | {"wait_s": wait_s})).structured_content)
            if replies[-1]["state"] != "running":
                break

    assert replies[0]["state"] == "running" and "again" in replies[0]["next"]
    assert len({reply["comparison_id"] for reply in replies}) == 1 and len(await service.runs()) == 12
    assert replies[-1]["findings"][0]["verdict"] == "worse"


@pytest.mark.slow
def test_repeat_judges_the_races_and_remembers_its_first_run(user):
    user.write("experiments/nap.py", RACE)

    found = user.json("run", "nap", "--repeat", "--set", "n=2", "--seed", "5")

    assert [(f["key"], f["verdict"]) for f in found["findings"]] == [
        ("nap_speedup", "better"),
        ("short / long", "better"),
    ]
    speedup, race = found["findings"]
    assert race["low"] < race["ratio"] < race["high"] < 1 and speedup["ratio"] * race["ratio"] == pytest.approx(1)
    runs = user.json("runs")[::-1]
    assert [(run["seed"], run["parameters"]) for run in runs] == [(5 + n, {"n": 2}) for n in range(found["n"])]
    assert runs[0]["id"] in user.read("MEMORY.md") and "`short / long`" in user.read(found["note"])
    assert user.json("audit")["unchecked"] == []
    assert user.json("forget", "last")["id"] == runs[0]["id"] and "nap_speedup" not in user.read("MEMORY.md")
    assert user.error("run", "nap", "--repeat", "6")["kind"] == "usage"


@pytest.mark.slow
def test_a_slower_command_is_worse_by_its_wall_time_and_exits_1(user):
    found = user.json("compare", "--commands", "sleep 0.05", "sleep 0.6", status=1)

    (wall,) = found["findings"]
    assert (wall["key"], wall["verdict"]) == ("wall_time", "worse") and 1 < wall["low"] < wall["ratio"] < wall["high"]
    assert {"what": "command", "a": "sleep 0.05", "b": "sleep 0.6"} in found["differences"]


@pytest.mark.slow
async def test_a_gpu_that_becomes_busy_pauses_it_and_leaves_no_run_waiting(user, gpus, service):
    class Intruder(Progress):
        def step(self, step, detail):
            if detail.startswith("pair 2"):
                gpus.show({"memory.used": 9000})

    user.write("score.py", SCORE)
    with pytest.raises(LabError) as stop:
        await service.compare("score.py 1", "score.py 1", findings=["latency_ms"], progress=Intruder())
    assert stop.value.kind == "busy" and "same command" in stop.value.hint
    assert [run.state for run in await service.runs()] == ["succeeded"] * 2

    gpus.show({})
    found = await service.compare("score.py 1", "score.py 1", findings=["latency_ms"])

    assert (found.id, found.findings[0].verdict) == (stop.value.context["comparison"]["id"], "same")
    assert len(await service.runs()) == 12


async def test_a_nan_or_a_mistyped_key_never_passes(user, service):
    user.write("score.py", SCORE)

    diverged = await service.compare("score.py 1", "score.py nan", findings=["latency_ms"])
    mistyped = await service.compare("score.py 1", "score.py 2", findings=["latency", "wall*"], better={"lat": "lower"})

    (entry,), said = diverged.findings, user.read(mistyped.note)
    assert entry.regressed and entry.reason == "NaN or infinite in B"
    assert mistyped.state == "failed" and "finding latency matches no" in said and "better lat matches no" in said
    with pytest.raises(LabError, match="The findings: latency_ms, wall_time"):
        await service.compare(*(side.runs[0] for side in mistyped.sides), findings=["latency"])
    assert (await service.audit())["problems"] == []
