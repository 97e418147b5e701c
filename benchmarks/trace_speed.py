"""`analyze` beside HolisticTraceAnalysis on one trace, and how it scales to 50 and 500 MB.

    python benchmarks/trace_speed.py TRACE.json.gz [PYTHON_WITH_HTA]

Each figure is one whole process's CPU time and peak memory.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ANALYZE = [sys.executable, "-m", "agent", "analyze", "--json"]
# The part of HTA's work that `analyze` also does: the time split, the top kernels, and idle time by cause.
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_idle_time_breakdown(ranks=list(analysis.t.traces), visualize=False)
"""


def report(label: str, command: list[str]) -> None:
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        errors.seek(0)
        if status:
            sys.exit(f"{label} failed: {errors.read()[-1000:].decode()}")
    print(f"{label:<24}{usage.ru_utime + usage.ru_stime:7.2f} s{usage.ru_maxrss / 1024:7.0f} MiB", flush=True)


def lengthen(source: str, target: str, megabytes: int) -> None:
    """Write the trace repeatedly, each copy later than the last and with ids of its own."""
    with gzip.open(source) as packed:
        recorded = json.load(packed)["traceEvents"]
    events = [event for event in recorded if event.get("ph") in ("X", "s", "f")]
    span = max(event["ts"] + event.get("dur", 0) for event in events) - min(event["ts"] for event in events)
    with open(target, "w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            for at in range(0, len(events), 1000):
                if file.tell() < megabytes * 1e6:
                    file.write(json.dumps(events[at : at + 1000])[1:-1] + ",\n")
            for event in events:
                event["ts"] += span
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += 10**9
        file.write("{}]}")


def main(source: str, hta_python: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = shutil.copy(source, folder)
        for _ in range(5):
            report("analyze", [*ANALYZE, trace])
            if hta_python:
                report("HolisticTraceAnalysis", [hta_python, "-c", HTA, folder])
        if hta_python:
            report("  of which its import", [hta_python, "-c", "import hta.trace_analysis"])
        for megabytes in (50, 500):
            longer = Path(folder, "longer.json")
            # In a process of its own, since a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, __file__, "--lengthen", source, longer, str(megabytes)], check=True)
            report(f"analyze, {longer.stat().st_size / 1e6:.0f} MB", [*ANALYZE, str(longer)])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--lengthen"]:
        lengthen(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    elif 2 <= len(sys.argv) <= 3:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
