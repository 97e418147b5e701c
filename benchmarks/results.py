"""Reading a run's results: TensorBoard's scalars beside TensorBoard's own loader, ten times as many, and a long log.

    python benchmarks/results.py [ROUNDS]

Each figure is one whole process's CPU time and peak memory. Ours includes choosing the findings and storing the series.
"""

import math
import os
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

SCALARS, TAGS = 10**6, 10
OURS = """
import sys
from pathlib import Path
from agent.results.curves import save_series
from agent.results.findings import findings_of
from agent.results.reading import Reading
folder = Path(sys.argv[1])
results = Reading(folder / "files", folder / "log.txt").read()
findings_of(results, [], [])
save_series(folder, results.series)
assert sum(map(len, results.series.values())) == int(sys.argv[2])
"""
# The least that it can do: it parses each event, and keeps nothing.
THEIRS = """
import sys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
events = LegacyEventFileLoader(sys.argv[1] + "/files/events.out.tfevents.1").Load()
assert sum(len(event.summary.value) for event in events) == int(sys.argv[2])
"""
OVERLAY = """
import sys, time
from pathlib import Path
from agent.results.curves import load_series, points_of
import numpy
started = time.process_time()
for _ in range(50):
    (series,) = load_series(Path(sys.argv[1]), ["layer0/loss"]).values()
    points_of("loss", series, most=2000)
print(f"50 stored series of {len(series):,} points, loaded and thinned to 2,000: {time.process_time() - started:.2f} s")
"""


def write_events(folder: Path, count: int) -> None:
    """Write TensorBoard's own messages. Its writer would take minutes for the checksums."""
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    events = [Event(summary={"value": [{"tag": f"layer{tag}/loss", "simple_value": 1}]}) for tag in range(TAGS)]
    (folder / "files").mkdir(parents=True)
    with (folder / "files/events.out.tfevents.1").open("wb") as file:
        for step in range(1, count // TAGS + 1):
            for event in events:
                event.wall_time, event.step = 1.7e9 + step, step
                data = event.SerializeToString()[:-4] + struct.pack("<f", 2 + math.sin(step))
                file.write(checked(struct.pack("<Q", len(data))) + checked(data))


def measure(label: str, program: str, folder: Path, count: int) -> float:
    child = subprocess.Popen([sys.executable, "-c", program, folder, str(count)])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{label:<36}{seconds:7.2f} s{usage.ru_maxrss * 1024 / 1e6:7.0f} MB", flush=True)
    return seconds


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        small, large, printed = (Path(root, name) for name in ("small", "large", "printed"))
        for folder, count in ((small, SCALARS), (large, 10 * SCALARS)):
            # In a process of its own, since a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, __file__, "--write", folder, str(count)], check=True)
        ratios = [
            measure("TensorBoard, 1 million scalars", THEIRS, small, SCALARS)
            / measure("ours, 1 million scalars", OURS, small, SCALARS)
            for _ in range(rounds)
        ]
        print(f"TensorBoard / ours: {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")
        measure("ours, 10 million scalars", OURS, large, 10 * SCALARS)
        subprocess.run([sys.executable, "-c", OVERLAY, small], check=True)
        printed.mkdir()
        with (printed / "log.txt").open("w") as log:
            log.writelines(f"iter {step}: loss {5 / step:.6f}, time 41.20ms\n" for step in range(1, 100_001))
        measure("ours, 100,000 printed lines", OURS, printed, 200_000)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_events(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 3)
