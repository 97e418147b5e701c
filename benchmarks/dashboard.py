"""The dashboard beside TensorBoard and Trackio, in Chromium, on the same data.

    pip install --target FOLDER trackio
    python benchmarks/dashboard.py FOLDER [--rounds N] [table] [overlay] [live] [memory]

The data are copies of one real CPU run, written for each rival by its own library.
"""

import argparse
import asyncio
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from playwright.sync_api import TimeoutError as PageTimeout

from agent import Service

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import chromium

PATIENCE_S, PAGE_S = 120, 30  # A page that takes longer counts as taking that long.
TRAIN = """
import random, sys
w, lr = 0.0, float(sys.argv[2])
with open("metrics.csv", "w") as log:
    log.write("step,loss\\n")
    for step in range(int(sys.argv[4])):
        x = random.gauss(0, 1)
        error = w * x - 3 * x + random.gauss(0, 0.3)
        w -= lr * error * x
        log.write(f"{step},{error * error:.6g}\\n")
"""
TICKER = """
import time
with open("metrics.csv", "w", buffering=1) as log:
    log.write("step,loss\\n")
    for step in range(100):
        log.write(f"{step},{time.time()}\\n")
        time.sleep(0.83)
"""
# The first run goes through Trackio's writer, and SQLite copies its rows.
FOR_TRACKIO = """
import json, sys
from trackio.sqlite_storage import SQLiteStorage as Storage
import sqlite3
values, count = json.load(sys.stdin)
Storage.bulk_log("bench", "run0", [{"loss": it} for it in values], range(len(values)), config={"lr": 0}, run_id="run0")
with sqlite3.connect(Storage.get_project_db_path("bench")) as db:
    for name in (f"run{number}" for number in range(1, count)):
        db.execute("INSERT INTO metrics (run_id, run_name, timestamp, step, metrics) "
                   "SELECT ?, ?, timestamp, step, metrics FROM metrics WHERE id <= ?", (name, name, len(values)))
        db.execute("INSERT INTO configs (run_id, run_name, config, created_at) "
                   "SELECT ?, ?, config, created_at FROM configs WHERE id = 1", (name, name))
"""
LAST_VALUE = "Bokeh.documents[0]?.roots()[0].renderers[0].data_source.data.ys[0]?.at(-1)"


def workspace(root: Path, count: int, points: int) -> tuple[list[str], list[float]]:
    """Return the runs' ids, and the values of their series."""
    (root / "hosts").mkdir(parents=True)
    (root / "hosts/local.toml").write_text('device = "cpu"\n')
    (root / "train.py").write_text(TRAIN)

    async def first() -> Any:
        async with Service(root) as service:
            run = await service.run(root / "train.py", arguments=["--lr", "0.0001", "--steps", str(points)])
            return run, list((await service.series(run.id))["loss"].values)

    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop.
        run, values = pool.submit(asyncio.run, first()).result()
    ids, results = [run.id], (root / run.dir / "results.json").read_text()
    for number in range(1, count):
        then = run.created_at - timedelta(minutes=number)
        ids.append(f"{then:%Y%m%d-%H%M%S}-train-{number:08x}")
        copy = run.model_copy(update={"id": ids[-1], "dir": f"notebook/runs/{ids[-1]}", "created_at": then})
        (root / copy.dir).mkdir()
        (root / copy.dir / "run.json").write_text(copy.model_dump_json(indent=1))
        (root / copy.dir / "results.json").write_text(results.replace("0.0001", f"{number}e-6"))
        shutil.copy(root / run.dir / "series.bin", root / copy.dir)
    return ids, values


def for_tensorboard(folder: Path, values: list[float], count: int) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder / "run0"), max_queue_size=len(values))
    for step, value in enumerate(values):
        summary = Summary(value=[Summary.Value(tag="loss", simple_value=value)])
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.close()
    for number in range(1, count):
        shutil.copytree(folder / "run0", folder / f"run{number}")


def fetched(url: str) -> Any:
    with suppress(OSError, ValueError), urllib.request.urlopen(url, timeout=PATIENCE_S) as reply:
        return json.load(reply) if "json" in reply.headers["Content-Type"] else True
    return None


@contextmanager
def started(command: list[str], env: dict[str, str]) -> Iterator["subprocess.Popen[str]"]:
    quiet: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | env, text=True, **quiet) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, 9)


@contextmanager
def ours(root: Path) -> Iterator[tuple[str, int]]:
    words = ["ui", "--workspace", str(root), "--port", "0", "--no-open", "--json"]
    with started([sys.executable, "-m", "agent", *words], {}) as process:
        assert process.stdout
        yield json.loads(process.stdout.readline())["url"], process.pid


@contextmanager
def rival(command: list[str], env: dict[str, str], is_ready: Callable[[str], object]) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with started([word.replace("PORT", str(port)) for word in command], env) as process:
        deadline = time.monotonic() + PATIENCE_S
        while not is_ready(f"http://127.0.0.1:{port}"):
            assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", process.pid


@dataclass
class Contender:
    serve: Callable[[], Any]
    path: str
    shown: str  # JavaScript that is true once the page has drawn the data.


def load_s(browser: Any, url: str, shown: str) -> float:
    """Open a page with an empty cache, and return the page's own clock at the first frame that has the data."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        (page := context.new_page()).goto(url, wait_until="commit")
        ready = None
        try:
            ready = page.wait_for_function(f"() => ({shown}) && performance.now()", timeout=1000 * PAGE_S)
        except PageTimeout:
            print(f"  {page.title()} showed nothing in {PAGE_S} s", flush=True)
        seconds = float(ready.json_value()) / 1000 if ready else PAGE_S
        if folder := os.environ.get("SCREENSHOTS"):  # To see that each was timed at the right moment.
            page.screenshot(path=Path(folder, f"{time.time():.0f}.png"))
        return seconds


def contest(browser: Any, folder: Path, trackio: str, rounds: int, count: int, points: int) -> None:
    ids, values = workspace(folder / "ours", count, points)
    for_tensorboard(folder / "events", values, count)
    env = {"PYTHONPATH": trackio, "TRACKIO_DIR": str(folder / "trackio"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-c", FOR_TRACKIO],
        input=json.dumps([values, count]),
        text=True,
        env=os.environ | env,
        check=True,
    )

    def has_read_all(url: str) -> bool:
        loading = fetched(f"{url}/data/plugin/scalars/tags")
        if len(loading or ()) < count:
            return False
        names = [f"run{number}" for number in range(count)][:: max(count // 50, 1)]
        ends = (fetched(f"{url}/data/plugin/scalars/scalars?tag=loss&run={name}") for name in reversed(names))
        return all(end and end[-1][1] == points - 1 for end in ends)

    board = [sys.executable, "-m", "tensorboard.main", "--logdir", str(folder / "events")]
    board += ["--host", "127.0.0.1", "--port", "PORT"]
    show = "import trackio; trackio.show('bench', open_browser=False, block_thread=True, server_port=PORT)"
    is_table, has = points < 1000, "document.querySelector('{}')".format
    contenders = {
        "gpu-experiment": Contender(
            lambda: ours(folder / "ours"),
            "" if is_table else f"#/runs?runs={','.join(ids)}",
            has(".grid tbody a" if is_table else '.chart[aria-busy="false"]'),
        ),
        "TensorBoard": Contender(
            lambda: rival(board, {}, has_read_all),
            "/",
            has("runs-data-table tb-data-table-content-row")
            if is_table
            else f"{has('scalar-card-component line-chart')} && !{has('scalar-card-component mat-spinner')}",
        ),
        "Trackio": Contender(
            lambda: rival([sys.executable, "-c", show], env, fetched),
            "/runs?project=bench" if is_table else "/?project=bench",
            has(".runs-table tbody tr" if is_table else ".plot-container canvas, .plot-container svg.marks"),
        ),
    }
    times: dict[str, dict[str, list[float]]] = {"from the command": {}, "on a running server": {}}
    for _ in range(rounds):
        for name, one in contenders.items():
            began = time.perf_counter()
            with one.serve() as (url, _):
                start_s = time.perf_counter() - began
                first_s = best_s = load_s(browser, url + one.path, one.shown)
                if first_s < PAGE_S / 3:  # A slower one is still busy with the first page's requests.
                    best_s = min(first_s, load_s(browser, url + one.path, one.shown))
            for each, seconds in zip(times.values(), (start_s + first_s, best_s), strict=True):
                each.setdefault(name, []).append(seconds)
    print(f"{count:,} runs of {points:,} points ({rounds} rounds, load average {os.getloadavg()[0]:.1f})")
    for title, each in times.items():
        ratios = [mine / min(others) for mine, *others in zip(*each.values(), strict=True)]
        medians = ", ".join(f"{name} {statistics.median(seconds):.2f} s" for name, seconds in each.items())
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {title}: {medians}; against the faster rival {spread}", flush=True)


def live(browser: Any, root: Path) -> None:
    """The script writes the time as its value, so the page's clock tells how long each point took."""
    workspace(root, 1, 10)
    (root / "ticker.py").write_text(TICKER)
    with ours(root) as (url, _), browser.new_context() as context:
        words = [sys.executable, "-m", "agent", "run", "ticker.py", "--detach", "--json"]
        run_id = json.loads(subprocess.run(words, cwd=root, capture_output=True, check=True).stdout)["id"]
        (page := context.new_page()).goto(f"{url}#/run/{run_id}")
        page.wait_for_selector('.chart[aria-busy="false"]')
        seen, delays, replies = page.evaluate(LAST_VALUE), [], list[Any]()
        page.on("response", lambda reply: replies.append(reply))
        began = time.monotonic()
        for _ in range(12):
            newer = f"seen => {LAST_VALUE} > seen && [{LAST_VALUE}, Date.now() / 1000]"
            shown, now = page.wait_for_function(newer, arg=seen).json_value()
            delays.append(now - min(shown, seen + 0.83))  # Of the oldest point that was not there before.
            seen = shown
        rate = sum(int(reply.headers.get("content-length", 0)) for reply in replies) / (time.monotonic() - began)
    subprocess.run([sys.executable, "-m", "agent", "cancel", run_id], cwd=root, capture_output=True, check=True)
    print(f"load average {os.getloadavg()[0]:.1f}")
    print(f"a new point: median {statistics.median(delays):.2f} s, at most {max(delays):.2f} s; {rate:,.0f} bytes/s")


def memory(browser: Any, root: Path) -> None:
    ids, _ = workspace(root, 10_000, 100)
    with ours(root) as (url, pid):
        seconds = [load_s(browser, url, "document.querySelector('.grid tbody a')") for _ in range(2)]
        for path, shown in {
            f"runs?where=loss<9&sort=lr&q=train&runs={','.join(ids[:100])}": '.chart[aria-busy="false"]',
            "hosts": ".stats",
            "notebook?q=loss": ".hit",
        }.items():
            load_s(browser, f"{url}#/{path}", f"document.querySelector('{shown}')")
        peak_kib = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    print(f"10,000 runs: the table in {seconds[0]:.2f} s, then {seconds[1]:.2f} s; peak {peak_kib * 1.024e-3:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trackio")
    parser.add_argument("parts", nargs="*", default=["table", "overlay", "live", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_intermixed_args()
    parts: dict[str, Callable[[Any, Path], None]] = {
        "table": lambda browser, folder: contest(browser, folder, given.trackio, given.rounds, 1000, 100),
        "overlay": lambda browser, folder: contest(browser, folder, given.trackio, given.rounds, 50, 100_000),
        "live": live,
        "memory": memory,
    }
    for part in given.parts:
        with tempfile.TemporaryDirectory() as folder, chromium() as browser:
            parts[part](browser, Path(folder))


if __name__ == "__main__":
    main()
