"""What sampling costs, as a share of one core: `python benchmarks/telemetry.py [SECONDS]`.

It follows nine sleeping processes and this machine's GPUs, and counts the CPU time of the sampler and its child.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent.worker.devices.gpus import read_gpus
from agent.worker.devices.telemetry import Telemetry


def main(seconds: float) -> None:
    gpus = read_gpus()
    script = f"for i in 1 2 3 4 5 6 7 8; do sleep {seconds + 3} & done; wait"
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(["sh", "-c", script], start_new_session=True) as run:
        path, before = Path(folder, "telemetry/0.jsonl"), sum(os.times()[:4])
        telemetry = Telemetry(path, 1, gpus)
        telemetry.follow([run.pid])
        time.sleep(seconds)
        telemetry.stop()
        share, size = (sum(os.times()[:4]) - before) / seconds, path.stat().st_size
    print(f"{len(gpus)} GPU(s): {share:.2%} of a core, {size / seconds:.0f} bytes a second")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
