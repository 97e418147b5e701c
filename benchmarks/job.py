"""The whole job (check, push, run, fetch) beside the usual ways to do it, and under size and numbers.

    python benchmarks/job.py [job] [latency] [files] [large] [stored]

It starts its own OpenSSH server, so it needs root, the tests' packages, sshpass and `pip install fabric`.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from racing import race

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from agent import Service
from agent.core.events import Progress
from support.proxy import Proxy
from support.sshd import PASSWORD, USER, Sshd

FAR_S = 0.1
CHECK = "nvidia-smi -L || true"
FABRIC = f"""
import fabric, os, sys
login = {{"password": os.environ["SSHPASS"], "look_for_keys": False, "allow_agent": False}}
with fabric.Connection("{USER}@127.0.0.1:" + sys.argv[1], connect_kwargs=login) as box:
    box.run("{CHECK}", in_stream=False)
    box.put("job/job.py")
    box.run("python3 job.py", in_stream=False)
    box.get("result.json")
"""
FLOOR = f"""
import asyncio, asyncssh, os, sys
async def main():
    login = {{"username": "{USER}", "password": os.environ["SSHPASS"], "known_hosts": None, "client_keys": None}}
    async with asyncssh.connect("127.0.0.1", int(sys.argv[1]), **login) as box:
        await box.run("true", check=True)
asyncio.run(main())
"""


class Bench:
    """A workspace whose default host is the server, through `port`."""

    def __init__(self, folder: Path, server: Sshd, port: int) -> None:
        self.folder, self.server, self.port = folder, server, port
        self.options = [f"-oPort={port}", f"-oUser={USER}", "-oUserKnownHostsFile=known", "-oStrictHostKeyChecking=no"]
        self.write("gpu-experiment.toml", 'host = "box"')
        login = f'address = "{USER}@127.0.0.1:{port}"\npassword_env = "SSHPASS"'
        self.write("hosts/box.toml", f'{login}\ndevice = "auto"')
        self.edit()

    def write(self, name: str, content: str | bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def edit(self) -> None:
        """So that every rival has a script to send."""
        self.write("job/job.py", f"print('done')\nopen('result.json', 'w').write('{{\"at\": {time.time()}}}')")

    def call(self, *words: str) -> bytes:
        return subprocess.check_output(words, cwd=self.folder, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def ours(self, *words: str) -> bytes:
        return self.call(sys.executable, "-m", "agent", *words)

    def by_hand(self, before: list[str], options: list[str]) -> None:
        ssh, scp = ([*before, program, *self.options, *options] for program in ("ssh", "scp"))
        self.call(*ssh, "127.0.0.1", CHECK)
        self.call(*scp, "job/job.py", "127.0.0.1:")
        self.call(*ssh, "127.0.0.1", "python3 job.py")
        self.call(*scp, "127.0.0.1:result.json", ".")

    @contextmanager
    def open_service(self) -> Iterator[Any]:
        """Gives a blocking `run` on a Service that has done one already."""
        with asyncio.Runner() as runner:
            service = Service(self.folder)

            def run(script: str = "job/job.py", **options: Any) -> None:
                assert runner.run(service.run(self.folder / script, **options)).state == "succeeded"

            try:
                run()
                yield run
            finally:
                runner.run(service.__aexit__())


@contextmanager
def bench(round_trip_s: float = 0) -> Iterator[tuple[Bench, Proxy]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        server = Sshd(folder / "box").start(MaxSessions=10, Subsystem="sftp internal-sftp")
        stack.callback(server.stop)
        proxy = stack.enter_context(closing(Proxy(server.port, round_trip_s)))
        yield Bench(folder / "work", server, proxy.port if round_trip_s else server.port), proxy


def job() -> None:
    for round_trip_s in (0, FAR_S):
        with bench(round_trip_s) as (lab, _), lab.open_service() as warm:
            master = ["-oControlPath=master"]
            lab.call("sshpass", "-e", "ssh", *lab.options, *master, "-M", "-oControlPersist=600", "127.0.0.1", "true")
            rivals = {
                "by hand": partial(lab.by_hand, ["sshpass", "-e"], []),
                "ControlMaster": partial(lab.by_hand, [], master),
                "Fabric": partial(lab.call, sys.executable, "-c", FABRIC, str(lab.port)),
                "floor": partial(lab.call, sys.executable, "-c", FLOOR, str(lab.port)),
                "cold run": partial(lab.ours, "run", "job/job.py"),
                "open Service": warm,
            }
            pairs = [("cold run", rival) for rival in ("by hand", "Fabric", "floor")]
            pairs.append(("open Service", "ControlMaster"))
            race(f"The job at {round_trip_s * 1e3:.0f} ms", 9, rivals, lab.edit, pairs)


def latency() -> None:
    late_s: list[float] = []

    class Clock(Progress):
        def log(self, data: bytes) -> None:
            late_s.extend(time.time() - float(line) for line in data.split(b"\n") if line.strip())

    with bench(FAR_S) as (lab, _), lab.open_service() as warm:
        lab.write("clock/clock.py", "import time\nfor _ in range(100):\n    print(time.time())\n    time.sleep(0.037)")
        warm("clock/clock.py", progress=Clock())
    print(f"A log line arrives after {statistics.median(late_s) * 1e3:.0f} ms, at worst {max(late_s) * 1e3:.0f} ms")


def files() -> None:
    """Each run is sent new files, and writes as many."""
    script = "for n in range({}): open(f'out-{{n}}', 'wb').write(bytes({}))"
    with bench(FAR_S) as (lab, proxy):

        def renew() -> None:
            for name, count in (("one", 1), ("many", 1000)):
                lab.write(f"{name}/{name}.py", script.format(count, 10**6 // count))
                for n in range(count):
                    lab.write(f"{name}/part_{n}.py", f"# {os.urandom(10**6 // count // 2).hex()}")

        rivals = {name: partial(lab.ours, "run", f"{name}/{name}.py") for name in ("one", "many")}
        race("1 MB each way, as one file or 1,000", 7, rivals, renew)
        for attempt in ("A run", "Its rerun"):
            before = proxy.bytes_up
            rivals["one"]()
            print(f"{attempt} with a 1 MB file sends {(proxy.bytes_up - before) / 1e3:.0f} KB, the worker included")


def large() -> None:
    with bench() as (lab, _):
        with (lab.server.home / "result.bin").open("wb") as file:
            file.writelines(os.urandom(10**7) for _ in range(100))
        os.chown(file.name, lab.server.home.stat().st_uid, -1)
        lab.write("big/big.py", f"import os; os.link({file.name!r}, 'result.bin')")

        def clear() -> None:
            for path in lab.folder.glob("**/result.bin"):
                path.unlink()

        scp = partial(lab.call, "sshpass", "-e", "scp", *lab.options, "127.0.0.1:result.bin", ".")
        race("A 1 GB result", 5, {"scp": scp, "run": partial(lab.ours, "run", "big/big.py")}, clear)
        clear()

        lab.write("noisy/noisy.py", "for _ in range(1000): print(('x' * 99 + '\\n') * 10_000, end='')")
        command, peaks = [sys.executable, "-m", "agent", "run", "noisy/noisy.py"], dict[str, int]()
        with subprocess.Popen(command, cwd=lab.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as client:
            while client.poll() is None:
                on_host = {"worker": lab.server.processes("<worker>"), "supervisor": lab.server.processes("--compiled")}
                for name, pids in {"client": [client.pid], **on_host}.items():
                    peaks[name] = max([peaks.get(name, 0), *map(_peak_mb, pids)])
                time.sleep(0.1)
        assert client.returncode == 0
        print(f"Peak memory in MB under a 1 GB log: {peaks}")


def _peak_mb(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 // 10**6
    except (OSError, IndexError):
        return 0


def stored() -> None:
    with bench() as (few, _), bench() as (many, _):
        for lab, count in ((few, 10), (many, 10_000)):
            run = json.loads(lab.ours("run", "job/job.py", "--json"))
            for n in range(count - 1):
                name = f"{20250101 + n // 1000}-{n % 1000:06}-job-{n:08x}"
                lab.write(f"notebook/runs/{name}/run.json", json.dumps(run).replace(run["id"], name))
                (lab.server.home / ".gpu-experiment/runs" / name).mkdir()
        for words in (["run", "job/job.py"], ["runs"], ["status", "last"]):
            rivals = {"10 runs": partial(few.ours, *words), "10,000": partial(many.ours, *words)}
            race(f"`{words[0]}`", 9, rivals)


if __name__ == "__main__":
    os.environ["SSHPASS"] = PASSWORD
    parts = {part.__name__: part for part in (job, latency, files, large, stored)}
    for name in sys.argv[1:] or parts:
        parts[name]()
