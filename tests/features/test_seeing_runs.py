"""`runs`, `show` and `diff` on real runs, and the server of `ui` as any client meets it."""

import csv
import io
import signal
import socket
import subprocess

import pytest

from agent import LabError
from agent.interfaces.tools import TOOLS, Caller
from support import eventually
from support.dashboard import Ui
from support.proxy import Proxy

TRAIN = "import sys; print('val_loss:', {factor} * float(sys.argv[2]))"


def test_two_runs_are_told_apart_in_the_terminal(user):
    user.write("train.py", TRAIN.format(factor=1))
    a = user.json("run", "train.py", "--", "--lr", "0.75")
    user.write("train.py", TRAIN.format(factor=2))
    b = user.json("run", "train.py", "--", "--lr", "0.125")

    header, *rows = (line.split() for line in user.type("runs", "--sort", "val_loss:max").stdout.splitlines())
    wide = csv.DictReader(io.StringIO(user.type("runs", "--csv", "--wide").stdout.lstrip("\ufeff")))

    assert header == ["id", "name", "state", "age", "duration", "host", "device", "code", "lr", "val_loss"]
    assert [(row[0], *row[-2:]) for row in rows] == [(a["id"], "0.75", "0.75"), (b["id"], "0.125", "0.25")]
    assert [row["set.lr"] for row in wide] == ["0.125", "0.75"]
    assert user.json("runs", "--where", "val_loss<0.5") == [b]
    assert "**0.75**" in user.type("show", a["id"]).stdout
    assert f"+{TRAIN.format(factor=2)}" in user.type("diff", a["id"], "last").stdout


@pytest.mark.slow
def test_a_difference_is_confirmed_from_the_stored_sources_with_their_data(user):
    subprocess.run(["git", "init", "-q"], cwd=user.root, check=True)  # Git ignores the stored sources.
    user.write("sets/text/size", "4")
    user.write("src/train.py", "import model; print('loss:', model.LOSS * int(open('sets/text/size').read()))")
    ids = []
    for loss in (2, 1):
        user.write("src/model.py", f"LOSS = {loss}")
        ids.append(user.json("run", "src/train.py", "--data", "sets/text")["id"])
    user.write("src/model.py", "LOSS = 100")

    found = user.json("diff", *ids, "--confirm", status=None)

    assert (found["kind"], found["state"]) == ("fresh", "succeeded")
    assert [(it["a"], it["b"]) for it in found["findings"] if it["key"] == "loss"] == [(8, 4)]


async def patched_and_plain(user, service):
    user.profile("local", agent_code=True, secret_env=["WEBHOOK"])
    user.write("notebook/templates/note.md.j2", "{{ run.id }}")
    user.write("train.py", "import os, model; print('loss:', model.LOSS); print('has', 'WEBHOOK' in os.environ)")
    user.write("model.py", "LOSS = 8\n")
    asked = {"experiment": "train.py", "patch": "--- a/model.py\n+++ b/model.py\n@@\n-LOSS = 8\n+LOSS = 2\n"}
    patched = await TOOLS["run_experiment"].call(Caller(service.for_model()), asked)
    return patched["run_id"], (await service.run("train.py")).id


async def test_a_run_with_a_patch_stands_alone_and_never_passes_for_the_users_code(user, service, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "planted-secret")
    patched, plain = await patched_and_plain(user, service)

    rows, shown = (await service.table(fold=True)).as_json()["rows"], await service.details(patched)

    assert [(row["id"], row["study"], row["cells"]["code"][7:]) for row in rows] == [
        (plain, None, ""),
        (patched, None, "+patch"),
    ]
    assert await service.studies() == []
    assert (shown["study"], shown["patched"], shown["diffs"]) == (None, ["model.py"], ["patch.diff"])
    assert shown["repeat"] == f"gpu-experiment verify {patched}"
    assert (await service.verify(patched))["verdict"] == "reproduced"
    with pytest.raises(LabError, match="had a patch"):
        await service.rerun(patched)


@pytest.mark.slow
async def test_confirming_a_patch_gives_the_models_code_no_secret(user, service, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "planted-secret")
    patched, plain = await patched_and_plain(user, service)

    found = await service.confirm(plain, patched, findings=["loss"])

    logs = [{user.read(f"notebook/runs/{run_id}/log.txt") for run_id in side.runs} for side in found.sides]
    assert logs == [{"loss: 8\nhas True\n"}, {"loss: 2\nhas False\n"}]


def test_the_server_wants_its_token_and_its_own_origin(user):
    opened = user.shared / "opened"
    browser = user.write("browser", f'#!/bin/sh\necho "$1" > {opened}.part; mv {opened}.part {opened}\n')
    browser.chmod(0o755)
    user.env["BROWSER"] = str(browser)
    ui = Ui(user, "--workspace", user.root)
    ticket = eventually(lambda: opened.exists() and opened.read_text().strip())

    with ui.client() as stranger:
        assert {stranger.get(path).status_code for path in ("/", "/?token=x", "/static/app.js", "/lib/bokeh.js")} == {
            401
        }
        assert stranger.post(f"/api/overview?token={ui.token}").status_code == 401
    with ui.client() as page:
        assert ui.token not in ticket
        assert ui.token in page.get(ticket).text
        assert ui.token not in page.get(ticket).text  # It works once, and the cookie alone gives no token.
        assert [page.get(path).status_code for path in ("/", "/lib/bokeh.js", "/static/%2e%2e/guard.py")] == [
            200,
            200,
            404,
        ]
        assert page.post("/api/overview").status_code == 401
        assert "default-src 'none'" in page.get("/").headers["content-security-policy"]
    for headers in ({"Host": "example.com"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert ui.post("overview", headers).status_code == 403
    first = ui.post("overview", {"Origin": ui.origin})
    assert ui.post("overview", {"X-Have": first.headers["x-version"]}).status_code == 204
    assert ui.call("log", id=[])["error"]["kind"] == "arguments"
    ui.call("act", order={"action": "start", "experiment": "../elsewhere.py"})
    assert eventually(lambda: ui.call("overview")["jobs"][0]["error"])["kind"] == "not_allowed"
    assert user.error("ui", "--port", ui.origin.rpartition(":")[2])["kind"] == "listen"
    ui.process.send_signal(signal.SIGINT)
    assert user.finish(ui.process).stdout == ""


def test_the_server_finishes_a_run_while_another_host_hangs(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        user.profile("silent", kind="ssh", address="127.0.0.1", port=silent.getsockname()[1], user="nobody")
        run_id, ui = user.start_gated(), Ui(user)
        hosts = eventually(lambda: (found := ui.call("hosts"))[0]["seen"] and found)
        rows = ui.call("table", query={}, have=[])["rows"]

        assert [(host["name"], len(host["queue"]), bool(host["seen"])) for host in hosts] == [
            ("local", 1, True),
            ("silent", 0, False),
        ]
        user.open_gate()
        eventually(lambda: (user.root / "MEMORY.md").exists() and ui.call("run", id=run_id, lang="en")["is_published"])

    (ended,) = ui.call("table", query={}, have=[rows[0]["version"]])["rows"]
    assert (ended["state"], user.starts()) == ("succeeded", [run_id])
    assert ui.call("table", query={}, have=[ended["version"]])["rows"] == [{"version": ended["version"]}]


@pytest.mark.slow
def test_the_server_follows_a_result_file_on_every_kind_of_host(user, host):
    script = """
        import os, sys, time
        open("metrics.csv", "w").write("step,loss\\n1,3\\n2,2\\n")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
    """
    run_id, ui = user.start_gated(script=script), Ui(user)

    (chart,) = eventually(lambda: ui.call("curves", request={"runs": [run_id]})["charts"])
    user.open_gate()

    assert chart["lines"][0]["y"] == [3, 2]
    assert eventually(lambda: ui.call("run", id=run_id, lang="en")["note"])


@pytest.mark.slow
def test_a_refused_login_is_not_tried_again_until_the_user_asks(user, box):
    user.profile("box", port=(link := Proxy(box.port)).port)
    for gate in ("one", "two"):
        user.start_gated("--host", "box", gate=gate)
    user.profile("box", password_env=None)
    ui = Ui(user)
    eventually(lambda: "refused" in ui.call("overview")["unreachable"].get("box", ""))
    before = link.connections

    # Finishing a local run takes the server several of its rounds.
    local = user.start_gated()
    assert ui.call("hosts")[0]["seen"]["state"] == "unusable"
    user.open_gate()
    eventually(lambda: ui.call("run", id=local, lang="en")["is_published"])

    assert link.connections == before
    user.profile("box", password_env="BOX_PASSWORD")
    ui.call("retry", host="box")
    eventually(lambda: not ui.call("overview")["unreachable"])
    link.close()
