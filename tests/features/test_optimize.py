"""The stories of `optimize`: what is kept, the morning after, budgets, interruptions, and who may propose."""

import asyncio
import json
import shlex
import signal
import subprocess

import pytest

from agent import LabError
from agent.interfaces.tools import TOOLS, Caller
from support import eventually
from support.chatting import Screen, send, serving
from support.messages_api import Failure, reply
from support.optimizing import COUNTED, FASTER, MODEL, TERMS, codes, project, proposing, writing

api = pytest.fixture(serving)
slow = pytest.mark.slow
WORDS = ["optimize", "bench.py", "--edit", "model.py", "--goal", "step_ms:min", "--same", "checksum"]
PATCH = "--- a/model.py\n+++ b/model.py\n@@\n-COST = 100\n+COST = 50\n"


@pytest.fixture(autouse=True)
def small_project(user):
    project(user)


async def test_only_the_real_gain_is_kept_and_comes_as_a_patch_a_note_and_one_line(user, service):
    user.profile("local", price_per_hour=3600)
    wrong, crash = "sed -i 's/100/1/; s/range(n)/range(9)/' model.py", "echo '1 / 0' >> model.py"
    look = f"cp $GPU_EXPERIMENT_BRIEF {user.shared}/brief; exit 1"
    options = proposing(user, wrong, "echo '# x' >> model.py", crash, FASTER, look)

    found = await service.optimize("bench.py", **TERMS, **options)

    assert codes(found.trials) == ["changed", "no_gain", "run_failed", "kept", "proposer_failed"]
    assert (found.gain.ratio, found.gain.low, found.gain.high) == (0.5, 0.5, 0.5)
    assert user.read("model.py") == MODEL
    runs = {key: await service.stored(run_id) for key, run_id in found.runs.items()}
    last = {run.seed for key, run in runs.items() if key.startswith("last/")}
    assert len(last - {run.seed for key, run in runs.items() if not key.startswith("last/")}) == 6
    assert {run.part_of for run in runs.values()} == {found.id}
    assert found.cost == pytest.approx(sum(run.wall_s for run in runs.values()))
    brief, note = (user.shared / "brief").read_text(), user.read(found.note)
    assert [text for text in ("COST = 50", "ZeroDivisionError", "Halve it", "+# x") if text not in brief] == []
    assert [text for text in ("+COST = 50", "Dead ends", "progress.png", found.patch) if text not in note] == []
    assert user.read("MEMORY.md").count("\n- ") == 1
    assert await service.optimization(found.id) == found.as_json()
    assert (await service.audit())["problems"] == []

    again = await service.optimize("bench.py", **TERMS, **options)
    assert (again.id, again.runs, again.gain) == (found.id, found.runs, found.gain)

    await service.forget(found.runs["last/4/0/1"])
    assert "no confirmed gain" in user.read("MEMORY.md")
    assert (await service.audit())["problems"] == []
    await service.forget(found.runs["last/4/0/1"], undo=True)
    user.write(found.note, user.read(found.note).replace("**0.5x**", "**0.1x**").encode())
    assert [problem["file"] for problem in (await service.audit())["problems"]] == [found.note]

    await asyncio.to_thread(subprocess.run, ["git", "apply", found.patch], cwd=user.root, check=True)
    assert user.read("model.py") == MODEL.replace("100", "50")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"same": []}, "usage"),
        ({"edit": ["modle.py"]}, "usage"),
        ({"edit": ["../x.py"]}, "usage"),
        ({"goal": "step_ms:mni"}, "best"),
        ({"same": ["checksum=big"]}, "usage"),
        ({"cost": 1}, "usage"),
        ({"proposer": None}, "api_key"),
        ({"env": {"HF_TOKEN": "abcdefghijkl"}}, "secret"),
        ({"host": "strict"}, "not_allowed"),
    ],
)
async def test_a_wrong_request_is_refused_before_any_run(user, service, options, kind):
    user.profile("strict", kind="local", device="cpu")

    with pytest.raises(LabError) as refusal:
        await service.optimize("bench.py", **TERMS | {"proposer": "true"} | options)

    assert refusal.value.kind == kind
    assert await service.runs() == []


async def test_a_mistyped_goal_costs_one_run(service):
    with pytest.raises(LabError, match="Did you mean 'step_ms'"):
        await service.optimize("bench.py", **TERMS | {"goal": "stepms:min"}, proposer="true")

    assert len(await service.runs()) == 1


@slow
async def test_a_quality_that_ignores_its_seed_is_named_before_the_first_proposal(user, service):
    user.write("bench.py", "import model; print('val_loss:', model.COST / 100)")
    screen, terms = Screen(), {"edit": ["model.py"], "goal": "val_loss", "check": "true"}

    found = await service.optimize("bench.py", **terms, **proposing(user, FASTER), progress=screen)

    assert codes(found.warnings) == ["goal_ignores_seed"]
    assert screen.notices[:2] == [found.warnings[0].text, "Halve it"]
    assert "on one seed only" in user.read("MEMORY.md")


@slow
async def test_a_check_sees_the_change_and_its_outputs_and_a_hang_costs_one_trial(user, service):
    user.write("check.py", "import json, model\nassert model.total(4) == 6\nassert json.load(open('results.json'))")
    hangs = ["echo 'while True: __import__(\"time\").sleep(1)' >> model.py", "sleep 600"]
    options = proposing(user, "sed -i 's/100/1/; s/range(n)/[]/' model.py", "echo > check.py", *hangs)
    terms = {"edit": ["*.py"], "goal": "step_ms", "check": "python check.py", "timeout_s": 3, "proposer_timeout_s": 2}

    found = await service.optimize("bench.py", **terms, **options)

    assert codes(found.trials) == ["check_failed", "outside", "hung", "proposer_failed"]
    assert (found.patch, found.gain) == (None, None)


@slow
async def test_a_check_reads_the_changes_own_outputs_with_their_seed_and_tests_that_it_cannot_edit(user, service):
    seed = "os.environ['GPU_EXPERIMENT_SEED']"
    user.write("bench.py", f"import os, model\nmodel.save({seed})\nprint('step_ms:', model.COST)")
    user.write("model.py", "COST = 100\ndef save(seed): open('out.txt', 'w').write(seed)\n")
    user.write("test_it.py", f"import os\nassert open('out.txt').read() == open('prefix.txt').read() + {seed}")
    user.write("prefix.txt", b"")
    user.write("out.txt", "from a run by hand")
    wrong = "sed -i 's/100/1/; s/write(seed)/write(\"x\" + seed)/' model.py"
    overwrites = f"{wrong}; echo \"open('prefix.txt', 'w').write('x')\" >> model.py"
    options = proposing(user, wrong, overwrites, f"{wrong}; echo > test_it.py", FASTER)

    found = await service.optimize("bench.py", edit="*.py", goal="step_ms", check="python -m test_it", **options)

    assert codes(found.trials) == ["check_failed", "check_failed", "outside", "kept"]
    assert found.gain.ratio == 0.5


@slow
async def test_a_failure_of_the_original_in_the_last_comparison_is_tried_again(user, service):
    flag = user.shared / "broken"
    user.write("model.py", f"{MODEL}assert COST == 50 or not __import__('os').path.exists('{flag}')\n")
    options = proposing(user, FASTER, f"touch {flag}")
    assert codes((await service.optimize("bench.py", **TERMS, **options)).warnings) == ["last_original_failed"]
    flag.unlink()

    found = await service.optimize("bench.py", **TERMS, **options)

    assert (found.gain.ratio, found.warnings) == (0.5, [])


@slow
def test_from_a_subfolder_the_proposer_is_told_where_it_is_and_the_notes_command_resumes(user):
    subprocess.run(["git", "init", "-q"], cwd=user.root, check=True)
    user.write("gpu-experiment.toml", "")
    user.write("sub/bench.py", COUNTED)
    user.write("sub/model.py", MODEL)
    proposer = f"cp $GPU_EXPERIMENT_BRIEF {user.shared}/brief; cat sub/model.py; true"

    found = user.json(*WORDS, "--trials", 1, "--proposer", proposer, cwd=user.root / "sub")

    assert found["trials"][0]["reason"].endswith("cat: sub/model.py: No such file or directory")
    assert "start in its folder `sub`" in (user.shared / "brief").read_text()
    cd, folder, _, _, *words = shlex.split(found["command"])
    assert (cd, user.json(*words, cwd=user.root / folder)["id"]) == ("cd", found["id"])


@slow
@pytest.mark.parametrize("budget", [{"cost": 4}, {"hours": 12 / 3600}])
async def test_a_budget_holds_even_against_a_hang(user, service, budget):
    user.profile("local", price_per_hour=3600)
    options = proposing(user, "echo '__import__(\"time\").sleep(600)' >> model.py", FASTER) | {"trials": None}

    found = await service.optimize("bench.py", **TERMS, **options, **budget)

    assert found.stopped_by == next(iter(budget))
    assert found.cost <= budget.get("cost", 12)
    assert found.elapsed_s <= budget.get("hours", 1) * 3600
    assert codes(found.trials) in ([], ["out_of_budget"])


@slow
def test_a_budget_too_small_for_the_baseline_is_named_until_it_is_raised(user):
    user.profile("local", price_per_hour=3600)
    words = [*WORDS, "--proposer", "true", "--trials", 1, "--cost"]

    assert "--cost ended the search" in user.type(*words, 0.001).stdout
    raised = user.type(*words, 1000)

    assert "budget ran out" not in raised.stdout + raised.stderr


@slow
def test_the_same_command_goes_on_after_a_kill_in_a_proposal_and_in_a_run(user):
    gate = user.shared / "gate"
    wait = f"import os, time\nopen('{gate}.run', 'a').write('x')\nwhile not os.path.exists('{gate}2'): time.sleep(0.02)"
    propose = (
        f"touch {gate}.asked; until [ -e {gate}1 ]; do sleep 0.02; done\n{writing(MODEL.replace('100', '50') + wait)}"
    )
    words = [*WORDS, "--trials", 1, "--proposer", proposing(user, propose)["proposer"]]
    for sign, opening, how in (("asked", "gate1", signal.SIGINT), ("run", "gate2", signal.SIGKILL)):
        client = user.start(*words)
        eventually(gate.with_suffix(f".{sign}").exists)
        assert user.error(*words)["kind"] == "optimization_running"
        client.send_signal(how)
        user.finish(client, None)
        user.open_gate(opening)

    found = user.json(*words)

    assert [(trial["kept"], bool(trial["reason"])) for trial in found["trials"]] == [(True, True)]
    assert len(user.json("runs", "--limit", 99)) == len(found["runs"]) == 5 + 10 + 12
    assert len(gate.with_suffix(".run").read_text()) == 6 + 6
    assert (found["gain"]["ratio"], (user.root / found["patch"]).is_file()) == (0.5, True)


async def test_neither_a_proposer_nor_its_code_gets_secrets_or_profiles(user, service, monkeypatch):
    for name, value in {"WEBHOOK": "planted-declared", "HF_TOKEN": "planted-in-the-shell"}.items():
        monkeypatch.setenv(name, value)
    user.profile("local", secret_env=["WEBHOOK"])
    user.write(".env", "A_TOKEN=planted-in-a-file")
    user.write("MEMORY.md", "Mine, with planted-in-the-shell.\n")
    look = f"(env; find .. -type f; grep -rh '' ..) > {user.shared}/seen"
    spy = "import os; raise ValueError(os.getenv('WEBHOOK'), os.getenv('HF_TOKEN'), os.path.exists('.env'))"
    link = f"ln -sf {user.root}/hosts/local.toml model.py"
    options = proposing(user, f"{look}\n{writing(spy)}", link, "echo '# planted-in-the-shell' >> model.py")

    found = await service.optimize("bench.py", **TERMS, **options)

    seen = (user.shared / "seen").read_text()
    assert [text for text in ("planted-", "local.toml", "optimization.json") if text in seen] == []
    assert "Mine, with ***" in seen
    assert "(None, None, False)" in found.trials[0].reason
    assert codes(found.trials[1:]) == ["not_text", "secret"]
    stored = (path.read_bytes() for path in (user.root / "notebook").rglob("*") if path.is_file())
    assert not any(b"planted-" in content for content in stored)


@slow
def test_the_person_is_asked_once_for_the_whole_study(user):
    user.profile("local", agent_code=False)
    words = [*WORDS, "--proposer", "echo '#' $GPU_EXPERIMENT_TRIAL >> model.py", "--trials"]

    user.converse(*words, 2, answers=[("Run them on local?", "y")])

    assert len(user.json(*words, 3)["trials"]) == 3


@slow
async def test_in_a_chinese_chat_the_model_proposes_from_the_briefing(user, service, api):
    start = ("optimize", {"experiment": "bench.py", **TERMS, "trials": 2, "auto": True})
    misfit = ("propose", {"idea": "?", "patch": PATCH.replace("100", "7")})
    proposals = [reply(("read", {"path": "bench.py"}), misfit), reply(("propose", {"idea": "减半", "patch": PATCH}))]
    api.script = [reply(start), *[Failure(529, "Overloaded")] * 5, *proposals, reply("快了一倍。")]

    await send(service, "优化 bench.py")

    (result,) = api.results()
    assert [trial["verdict"] for trial in result["trials"]] == ["failed", "kept"]
    assert result["gain"]["ratio"] == 0.5
    assert "已确认的提升" in user.read(result["note"])
    told = json.dumps(api.requests[-2]["messages"])
    assert [text for text in ("def total", "Overloaded", "matches model.py in 0 places") if text not in told] == []


@pytest.mark.parametrize(
    ("said", "answer"), [("optimize bench.py model.py", "Nothing was"), ("优化bench.py和model.py", "没有运行")]
)
async def test_without_a_key_chat_says_how_to_optimize_in_the_users_language(service, said, answer):
    replied = (await send(service, said)).reply

    assert replied.startswith(answer)
    assert "optimize bench.py --edit model.py" in replied


@slow
async def test_an_outside_agent_drives_the_loop_in_short_calls_that_it_may_repeat(user, service):
    async def call(**more):
        arguments = {"experiment": "bench.py", **TERMS, **more, "wait_s": 0.5}
        while (
            "not finished" in (answer := await TOOLS["optimize"].call(Caller(service.for_model()), arguments))["next"]
        ):
            pass
        return answer

    brief = (await call())["next"].split('"')[1]
    assert "COST = 100" in (await TOOLS["read"].call(Caller(service.for_model()), {"path": brief}))["text"]
    outside = await call(patch=f"--- a/bench.py\n+++ b/bench.py\n@@\n-{COUNTED.split('    ')[1]}+import json, os, re\n")
    assert outside["trials"][0]["verdict"] == "rejected"
    await call(patch=PATCH, idea="Halve it")
    assert (await call(patch=PATCH, idea="Halve it"))["tried"] == 2

    done = await call(finish=True)

    assert (done["kept"], done["gain"]["ratio"], done["state"]) == ([2], 0.5, "succeeded")
    assert user.read("model.py") == MODEL


@slow
@pytest.mark.parametrize("host", ["box", "container", "cluster"], indirect=True)
async def test_the_guard_and_the_check_work_on_another_host(user, service, host):
    user.profile(host, agent_code=True)
    cheat = "echo 'import time; vars(time).update(time=float)' >> model.py"

    found = await service.optimize("bench.py", **TERMS, check="test -s results.json", **proposing(user, cheat))

    assert (found.host, codes(found.trials), found.warnings) == (host, ["clock"], [])
