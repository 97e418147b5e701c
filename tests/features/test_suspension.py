"""A job's telemetry leaves out the time for which it was suspended. SIGSTOP stands in for Slurm."""

import json
import signal
import subprocess
import sys
import time

from support import eventually

SAMPLES = """
import os, pathlib, sys, time
from agent.worker.devices.telemetry import Telemetry
from agent.worker.run.state import Clock

clock = Clock(in_job=True)
telemetry = Telemetry(pathlib.Path(sys.argv[1]), 1, [], clock.now)
telemetry.follow([os.getpid()])
while clock.elapsed_s < 3.5:
    time.sleep(0.1)
telemetry.stop()
"""


def test_telemetry_seconds_do_not_count_a_suspension(tmp_path):
    path = tmp_path / "telemetry/0.jsonl"
    with subprocess.Popen([sys.executable, "-c", SAMPLES, path]) as supervisor:
        eventually(path.exists)
        supervisor.send_signal(signal.SIGSTOP)
        time.sleep(4)
        supervisor.send_signal(signal.SIGCONT)

    seconds = [row[0] for row in map(json.loads, path.read_text().splitlines()) if isinstance(row, list)]
    assert seconds[-1] in (3, 4)
