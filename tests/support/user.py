"""A user in an empty folder, with a home of their own, who types commands."""

import fcntl
import json
import os
import pty
import select
import subprocess
import sys
import termios
import textwrap

import tomlkit

from support import eventually
from support.forks import Fork

PROGRAM = (sys.executable, "-m", "agent")

# Prints, then waits until the test opens the gate: no test depends on how fast the machine is.
GATED = """
    import json, os, sys, time
    print("started", flush=True)
    with open(sys.argv[1] + ".starts", "a") as starts:
        starts.write(os.environ["GPU_EXPERIMENT_RUN"] + "\\n")
    json.dump({"early": 1}, open("early.json", "w"))
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    print("finished")
"""


def _take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def plain_environment():
    """This process's variables, less those that would steer the product."""
    hidden = ("GPU_EXPERIMENT", "SSH_", "CUDA_", "ANTHROPIC_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


class User:
    """With `forks`, a `ForkServer`, commands are forked from it unless they ask for more than a fork can give."""

    def __init__(self, root, shared, forks=None):
        self.root, self.home = root / "work", root / "home"
        self.shared = shared  # A folder that scripts can use on any test host.
        self.root.mkdir()
        self.home.mkdir()
        self.env = plain_environment() | {"HOME": str(self.home)}
        self.program, self.forks = list(PROGRAM), forks
        self.started = []
        self.profile("local", device="cpu")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def read(self, name):
        return (self.root / name).read_text()

    def profile(self, name, **keys):
        """Add keys to a profile; None removes one."""
        path = self.root / f"hosts/{name}.toml"
        merged = (tomlkit.parse(path.read_text()).unwrap() if path.exists() else {}) | keys
        self.write(path, tomlkit.dumps({key: value for key, value in merged.items() if value is not None}).encode())

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.root, "env": self.env, "start_new_session": True, **pipes, **options}
        command = [*self.program, *map(str, words)]
        if self._can_fork(options):
            process = Fork(self.forks.address, command, **options)
        else:
            process = subprocess.Popen(command, **options)
        self.started.append(process)
        return process

    def _can_fork(self, options):
        if self.forks is None or tuple(self.program) != PROGRAM:
            return False
        return options.keys() <= Fork.OPTIONS and self.forks.suits(options["env"])

    def finish(self, process, status=0, timeout_s=240):
        stdout, stderr = (part.decode(errors="replace") for part in process.communicate(timeout=timeout_s))
        assert status in (process.returncode, None), stdout[-2000:] + stderr[-3000:]
        assert "/agent/" not in stderr or "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def type(self, *words, status=0, **options):
        return self.finish(self.start(*words, **options), status)

    def json(self, *words, status=0, **options):
        at = words.index("--") if "--" in words else len(words)
        printed = self.type(*words[:at], "--json", *words[at:], status=status, **options).stdout
        return json.loads(printed, parse_constant=lambda name: 1 / 0)

    def error(self, *words, status=2):
        error = self.json(*words, status=status)["error"]
        assert error["message"] and error["hint"]
        return error

    def converse(self, *words, answers, status=0):
        """Type a command at a real terminal, answering each prompt in turn. Returns all that was shown."""
        ours, theirs = pty.openpty()
        process = self.start(*words, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=_take_terminal)
        os.close(theirs)
        shown, seen, answers = b"", 0, list(answers)
        while select.select([ours], [], [], 60)[0]:
            try:
                shown += os.read(ours, 4096)
            except OSError:
                break
            if answers and answers[0][0].encode() in shown[seen:]:
                seen = len(shown)
                os.write(ours, answers.pop(0)[1].encode() + b"\n")
        os.close(ours)
        assert process.wait(10) == status and not answers, shown.decode()
        return shown.decode()

    def start_gated(self, *options, gate="gate", script=GATED):
        """Detach a run that lasts until `open_gate`. Returns its id."""
        self.write("gated.py", script)
        return self.json("run", "gated.py", "--detach", *options, "--", self.shared / gate)["id"]

    def await_start(self, gate="gate"):
        eventually(lambda: self.starts(gate))

    def starts(self, gate="gate"):
        path = self.shared / f"{gate}.starts"
        return path.read_text().split() if path.exists() else []

    def open_gate(self, gate="gate"):
        (self.shared / gate).touch()

    def close(self):
        for process in self.started:
            process.kill()
            process.communicate()
        for run in self.home.glob(".gpu-experiment/runs/*/.run/"):
            (run / "cancel").touch()
