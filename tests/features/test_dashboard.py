"""The users' stories in a real browser. Every page must load nothing from elsewhere, and raise no error."""

import importlib.util
import re

import pytest
from playwright.sync_api import expect

from support import CHECKOUT, eventually, need
from support.browser import chromium, chromium_path
from support.dashboard import Ui
from support.optimizing import FASTER, project, proposing
from support.proxy import Proxy

pytestmark = pytest.mark.slow
expect.set_options(timeout=40_000)

MARKUP = "<img src=x onerror=alert(1)>"
TRAIN = f"""
    import sys
    lr = float(sys.argv[2])
    with open("metrics.csv", "w") as log:
        log.write("step,loss\\n")
        for step in range(20_000):
            log.write(f"{{step}},{{9 if step == 12_345 else lr + 1 / (step + 1)}}\\n")
    print("{MARKUP}")
    open("page.html", "w").write("{MARKUP}")
    open("plot.svg", "w").write('<svg xmlns="http://www.w3.org/2000/svg" width="70" height="9" onload="alert(1)"/>')
"""
# Writes a point for each line that the test adds to the gate, until the line is "end".
STEPPED = """
    import os, sys, time
    log, done = open("metrics.csv", "a", buffering=1), 0
    log.write("step,loss\\n" * (log.tell() == 0))
    while True:
        for value in open(sys.argv[1]).read().split()[done:]:
            if value == "end":
                sys.exit()
            done += 1
            log.write(f"{done},{value}\\n")
            print("wrote", "point" + value, flush=True)
        time.sleep(0.05)
"""
# What BokehJS has been given to draw.
PLOT = "Bokeh.documents.at(-1).roots()[0]"
DRAWN = f"window.Bokeh?.documents.length ? {PLOT}.renderers[0].data_source.data.ys : []"


@pytest.fixture
def visit(user):
    """Start the dashboard, and open it. A browser for each test, since Playwright holds the thread's event loop."""
    need(chromium_path(), "chromium")
    faults = []
    with chromium() as browser:

        def opened(address="", **options):
            ui = Ui(user)
            page = browser.new_context(**{"locale": "en-US", **options}).new_page()
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("dialog", lambda dialog: faults.append("a script ran"))
            page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
            page.on("request", lambda asked: asked.url.startswith((ui.origin, "data:")) or faults.append(asked.url))
            page.goto(ui.url + address)
            return page

        yield opened
    assert faults == []


def card(page, title):
    """By its heading, since the note's card may have the same words once it has loaded."""
    return page.locator(".card", has=page.locator("> h2", has_text=title))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def drawn(page):
    return page.evaluate(DRAWN)


def test_a_newcomer_starts_a_run_reruns_it_and_asks_if_the_difference_is_real(user, visit):
    user.write(
        "train.py",
        "import os, sys\nprint('loss:', float(sys.argv[2]) + int(os.environ.get('GPU_EXPERIMENT_SEED', 0)) / 1e3)",
    )
    page = visit()
    expect(page.get_by_text("No runs yet")).to_be_visible()
    press(page, "Start a run from here")
    page.get_by_label("Script, from the workspace").fill("trian.py")
    page.get_by_label("Arguments").fill("--lr 0.5")
    confirm(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("trian.py")
    page.get_by_label("Script, from the workspace").fill("train.py")
    confirm(page, "Start")
    expect(page.locator(".tile").first).to_have_text(re.compile("loss0.5reported"))

    press(page, "Rerun")
    expect(page.get_by_label("Arguments")).to_have_value("--lr 0.5")
    page.get_by_label("Arguments").fill("--lr 0.25")
    confirm(page, "Rerun")
    expect(page.locator(".tile").first).to_have_text(re.compile("loss0.25reported"))
    press(page, "Verify")
    confirm(page, "Verify")
    expect(page.get_by_role("heading", name="Verification")).to_be_visible()

    go(page, "Runs")
    page.get_by_label("Filter", exact=True).fill("loss<1")
    for run in user.json("runs")[-2:]:
        page.get_by_label(f"Select train {run['id'][-8:]}").last.check()
    go(page, "Compare")
    expect(page.get_by_role("row", name="arguments")).to_contain_text("--lr 0.5--lr 0.25")
    press(page, "Is the difference real?")
    confirm(page, "Run the comparison")
    expect(page.get_by_role("row").filter(has_text="loss").first).to_contain_text("better", timeout=120_000)
    expect(page.locator(".strip .span").first).to_be_attached()


def test_a_sweep_is_filtered_sorted_overlaid_and_read_and_each_view_survives_a_reload(user, visit):
    user.write("train.py", TRAIN)
    user.json("sweep", "train.py", "--set", "lr=0.3,0.1,0.2")
    alone = user.json("run", "train.py", "--why", MARKUP, "--", "--lr", "0.7")
    user.write("notebook/runs/20200101-000000-broken-00000000/run.json", "{")
    page = visit()
    rows = page.locator(".grid tbody tr")
    expect(rows).to_have_text([re.compile(text) for text in (re.escape(MARKUP), "3 runs.*0.1 … 0.3", "damaged")])

    page.get_by_label("Fold studies").uncheck()
    page.get_by_label("Filter", exact=True).fill("los<0.5")
    expect(page.get_by_text("Did you mean 'loss'?")).to_be_visible()
    page.get_by_label("Filter", exact=True).fill("loss<0.5")
    expect(rows).to_have_count(3)
    page.get_by_role("button", name=re.compile("^loss")).press("Enter")
    expect(page.locator("td.setting")).to_have_text(["0.1", "0.2", "0.3"])
    press(page, "Columns")
    page.get_by_role("dialog").get_by_label("wall_time").check()
    page.keyboard.press("Escape")
    expect(page.get_by_role("columnheader", name="wall_time")).to_be_visible()
    page.get_by_label("Select all on this page").press("Space")
    expect(page.locator('.chart[aria-busy="false"]')).to_have_count(1)
    assert [max(line) for line in drawn(page)] == [9, 9, 9]

    page.locator(".area").scroll_into_view_if_needed()
    box = page.locator(".area").bounding_box()
    page.mouse.move(box["x"] + 0.55 * box["width"], box["y"] + 100)
    expect(page.locator(".readout")).to_contain_text("lr=0.2")
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 101, steps=4)
    page.mouse.up()
    page.wait_for_url(re.compile("zoom"))
    page.get_by_label("Smoothing").fill("50")
    page.get_by_label("Log scale").check()
    page.reload()

    expect(page.locator("td.setting")).to_have_text(["0.1", "0.2", "0.3"])
    expect(page.get_by_role("columnheader", name="wall_time")).to_be_visible()
    expect(page.locator('.chart[aria-busy="false"]')).to_have_count(1)
    start, end, scale = page.evaluate(f"[{PLOT}.x_range.start, {PLOT}.x_range.end, {PLOT}.y_scale.type]")
    assert (10_000 < start < 12_345 < end < 15_000, scale) == (True, "LogScale")
    assert [max(line) == 9 for line in drawn(page)] == [True] * 3 + [False] * 3  # Raw, then smoothed.
    page.locator(".area").press("0")
    page.get_by_label("Time", exact=True).check()
    expect(page.locator(".caption")).to_contain_text("Estimated")
    for kind, check in {
        "PNG": lambda data: data.startswith(b"\x89PNG"),
        "CSV": lambda data: data.count(b"\n") == 60_001,
    }.items():
        with page.expect_download() as saved:
            page.locator(".chart").get_by_role("button", name=kind).click()
        assert check(saved.value.path().read_bytes())

    go(page, "Studies")
    page.get_by_role("link", name="train").click()
    expect(card(page, "Ranking").get_by_role("link")).to_have_text(["lr=0.1", "lr=0.2", "lr=0.3"])
    expect(card(page, "Each setting's effect")).to_contain_text("medians differ by 0.2")
    expect(page.locator(".prose img").first).to_have_attribute("src", re.compile("^data:image/png"))

    page.evaluate(f"location.hash = '#/run/{alone['id']}/files'")
    expect(page.locator(".file img")).to_have_js_property("naturalWidth", 70)
    page.get_by_role("link", name="page.html").click()
    expect(page.locator(".file")).to_contain_text(MARKUP)
    for tab, text in {"Log": MARKUP, "Source": "import sys", "Settings": "lr0.7", "Note": "Findings"}.items():
        go(page, tab)
        expect(page.locator("main > .stack")).to_contain_text(text)
    page.get_by_label("Your own words").fill(f"Quokkas prefer this. {MARKUP}")
    press(page, "Add to the note")
    expect(page.locator("section.own")).to_contain_text(MARKUP)
    press(page, "Forget")
    confirm(page, "Forget")
    expect(page.get_by_role("button", name="Restore")).to_be_visible()
    assert "Quokkas" in user.read(alone["note"])
    assert alone["id"] not in user.read("MEMORY.md")
    go(page, "Notebook")
    expect(page.locator(".list")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("quokkas")
    expect(page.locator(".hit")).to_contain_text("Quokkas prefer")


def test_an_optimisation_is_watched_from_its_first_idea_to_its_confirmed_gain(user, visit):
    project(user)
    gate = user.shared / "gate"
    cheat = f"sed -i 's/100/1/; s/range(n)/range(9)/' model.py; echo '{MARKUP}'"
    options = proposing(user, cheat, f"until [ -e {gate} ]; do sleep 0.05; done; {FASTER}")
    terms = ["--edit", "model.py", "--goal", "step_ms:min", "--same", "checksum", "--trials", 2]
    page = visit()
    search = user.start("optimize", "bench.py", *terms, "--proposer", options["proposer"])
    rows, tiles = page.locator(".grid tbody tr"), page.locator(".tile b")
    expect(rows).to_have_text([re.compile("benchOptimisation")])
    go(page, "bench")

    dead_end = page.locator(".card", has=page.get_by_role("heading", name="Dead ends")).locator(".idea")
    expect(dead_end).to_contain_text(re.compile(f"{re.escape(MARKUP)}It changes the result.*rejected"))
    expect(tiles).to_have_text(["not confirmed yet", "100", "1 / 2", re.compile(".")])
    dead_end.locator("summary").press("Enter")
    page.wait_for_url(re.compile("open=1"))
    gate.touch()
    user.finish(search)

    expect(tiles).to_have_text(["0.5x", "100", "2 / 2", re.compile(".")])
    expect(dead_end.get_by_text("+COST = 1")).to_be_visible()
    expect(page.locator(".idea", has_text="Halve it")).to_contain_text("kept0.5x")
    expect(page.locator(".tile").first).to_contain_text("100 → 50")
    go(page, "Read the patch")
    expect(page.locator(".patch .added")).to_have_text("+COST = 50")
    go(page, "Runs")
    expect(rows).to_have_count(1)


def test_a_sweeps_seeds_share_a_colour_and_a_diverged_curve_is_shown_on_request(user, visit):
    script = """
        import sys
        for step in range(1, 4):
            print("step", step, "loss", float(sys.argv[3]) ** step + int(sys.argv[1]))
    """
    user.write("train.py", script)
    sweep = user.json("sweep", "train.py", "--set", "rate=1000,1,0.5", "--seeds", 2, "--", "{seed}")
    page = visit(f"#/study/{sweep['id']}")

    ranking = card(page, "Ranking").locator("tbody tr")
    expect(ranking).to_have_text([re.compile(it) for it in ("rate=0.5.*0.625 ± 0.7071", "rate=1 *.*1.5 ±", "diverged")])
    eventually(lambda: [line[-1] for line in drawn(page)] == [0.125, 1.125, 1, 2])
    first, again, second, _ = page.evaluate(f"{PLOT}.renderers[0].data_source.data.color")
    assert first == again != second
    press(page, "rate=1000")
    page.reload()
    eventually(lambda: [line[-1] for line in drawn(page)][4:] == [1e9, 1e9 + 1])


def test_a_kernels_costly_line_is_marked_and_a_rerun_profiles_it_again(user, visit):
    need(importlib.util.find_spec("triton"), "Triton")
    source = user.write("planted.py", (CHECKOUT / "tests/data/kernels/planted.py").read_bytes()).read_text()
    number, text = next((at, line) for at, line in enumerate(source.splitlines(), 1) if "# out_of_bounds" in line)
    run = user.json("run", "planted.py", "--profile", "accesses")
    page = visit(f"#/run/{run['id']}")

    expect(page.locator(".annotated span", has_text="# out_of_bounds")).to_have_text(f"100.0%{number}{text}")
    press(page, "Rerun")
    confirm(page, "Rerun")
    page.wait_for_url(lambda url: run["id"] not in url)
    assert user.json("wait", "last")["profile"] == "accesses"
    assert "profiled" in user.type("runs").stdout


def test_a_run_over_ssh_is_followed_through_a_cut_link_to_its_note(user, box, visit):
    link = Proxy(box.port)
    user.profile("box", port=link.port)
    gate = user.write(user.shared / "gate", "5 4 ")
    run_id = user.start_gated("--host", "box", script=STEPPED)
    page = visit(f"#/run/{run_id}")
    eventually(lambda: drawn(page) == [[5, 4]])
    replies = []
    page.on("response", lambda reply: reply.url.endswith("/curves") and reply.status == 200 and replies.append(reply))
    gate.write_text("5 4 3 ")
    eventually(lambda: drawn(page) == [[5, 4, 3]])
    assert {value for reply in replies for value in reply.json()["charts"][0]["lines"][0]["y"]} == {4, 3}

    link.close()
    gate.write_text("5 4 3 2 ")
    expect(page.get_by_text("box cannot be reached")).to_be_visible()
    page.reload()
    eventually(lambda: drawn(page) == [[5, 4, 3]])
    go(page, "Hosts")
    expect(page.get_by_role("region", name="box")).to_contain_text("offline")
    page.go_back()

    link = Proxy(box.port, port=link.port)
    eventually(lambda: drawn(page) == [[5, 4, 3, 2]], seconds=90)
    expect(page.get_by_text("box cannot be reached")).to_be_hidden()
    expect(page.locator(".log")).to_have_text("wrote point5 wrote point4 wrote point3 wrote point2")
    gate.write_text("5 4 3 2 1 end")
    expect(page.locator(".title")).to_contain_text("succeeded")
    eventually(lambda: drawn(page) == [[5, 4, 3, 2, 1]] and (user.root / "MEMORY.md").exists())
    assert not (user.root / f"notebook/runs/{run_id}/live").exists()
    link.close()


def test_on_a_phone_in_chinese_a_run_on_a_gpu_is_seen_cancelled_and_resumed(user, gpus, visit):
    gpus.show({"utilization.gpu": 87}, {"memory.used": 9000}, processes=[(1, 4242)])
    user.profile("local", price_per_hour=3600)
    gate = user.write(user.shared / "gate", "5 4 ")
    run_id = user.start_gated(script=STEPPED)
    phone = {"viewport": {"width": 375, "height": 700}, "has_touch": True}
    page = visit("#/hosts", locale="zh-CN", color_scheme="dark", **phone)

    expect(page.locator(".gpu")).to_have_text([re.compile(f"87%.*占用者gated {run_id[-8:]}"), re.compile("pid 4242")])
    expect(page.locator(".stats")).to_have_text(re.compile(r"累计费用\d+\.\d\d"))
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.locator(".gpu a").click()
    go(page, "硬件")
    expect(page.locator(".chart").first).to_contain_text("GPU 利用率")
    press(page, "取消运行")
    confirm(page, "取消运行")
    expect(page.locator(".title")).to_contain_text("已取消")
    gate.write_text("3 end")
    press(page, "续跑")
    confirm(page, "续跑")
    expect(page.locator(".title")).to_contain_text("成功")
    assert user.json("status", "last")["resumed_from"] == run_id

    for address, shown in {
        "runs": ".grid a",
        f"compare/{run_id}/last": ".chart",
        "notebook": ".prose",
        "hosts": ".gpu",
    }.items():
        page.evaluate(f"location.hash = '#/{address}'")
        expect(page.locator(shown).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    press(page, "切换浅色与深色")
    press(page, "English")
    expect(page.get_by_role("heading", name="Hosts")).to_be_visible()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
