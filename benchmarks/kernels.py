"""Inside the kernel: how right the advice is on NVIDIA's samples, and what analysing and recording cost.

python benchmarks/kernels.py [samples] [stalls] [accesses]

It needs ncu on the PATH, nvcc and Triton, and no GPU.
"""

import copy
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from racing import race

from agent.results.analysis import analyze
from agent.results.analysis.nsight import samples, sass

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.append(str(CHECKOUT / "tests"))
from support.nsight import BASE, Kernel, compile_cubin, find_ncu  # noqa: E402

KERNELS = CHECKOUT / "tests/data/kernels"
PAIRS = {
    "transposeCoalesced": "transposeNoBankConflicts",
    "addConstDouble3": "addConstDouble",
    "sobelDouble": "sobelFloat",
}
PARTS = ("either_branch", "guarded", "pass_before", "arrived", "two_memories", "lost_suffix", "nested")
# Only the launches are timed, since importing torch and Triton would hide the cost. Every program is recorded.
LAUNCHES = """
import runpy, sys, time, torch
sys.argv = ["ordinary.py"]
kernels = runpy.run_path({path!r})
x, rows, square = torch.rand(32 * 1024), torch.randn(32, 4096), torch.randn(320, 320).half()
if "gpuexp.capture_launches" in sys.modules:
    limits = sys.modules["gpuexp.capture_launches"]
    limits.LAUNCHES_OF_A_SHAPE = limits.LAUNCHES_OF_A_KERNEL = 1000
for name, arguments in dict(add=(x, x + 1), softmax=(rows,), matmul=(square, square + 1)).items():
    started = time.process_time()
    for _ in range(3):
        kernels[name](*arguments)
    print("took", name, time.process_time() - started)
"""
# The same conveniences for a machine with no GPU, but nothing is watched.
UNWATCHED = """
import sys; sys.path.append({kit!r})
from gpuexp import capture_accesses, capture_interpreted
capture_accesses.AccessRecorder.attach = lambda self: None
capture_interpreted.Interpreted(".", 60).arm()
"""


def judge_samples(folder: Path) -> None:
    reports = find_ncu()[1]
    for pair in PAIRS.items():
        faulty, fixed = (analyze(next(reports.glob(f"*/{name}.ncu-rep"))) for name in pair)
        before, after = faulty.facts["duration_us"][0], fixed.facts["duration_us"][0]
        print(f"{pair[0]} {before} us, {pair[1]} {after} us: {before / after:.2f}x")
        for name, analysis in zip(pair, (faulty, fixed), strict=True):
            for tip in analysis.advice:
                print(f"  {name}: {tip.rule} at {tip.place}, {tip.max_speedup}x")


def long_kernel(parts: list[Any], count: int, folder: Path) -> Path:
    """Chain copies of real kernels inside one loop, each with lines of its own, and sample every instruction."""
    whole = copy.copy(parts[0])
    whole.rows, whole.code = [], {"controls": [], "inlined": {}}
    stalls = {f"stall_{reason}": 5 for reason in ("long_sb", "short_sb", "wait", "mio", "selected")}
    while len(whole.rows) < count:
        for part in parts:
            start, end = len(whole.rows), max(at for at, row in enumerate(part.rows) if row.text == "EXIT")
            for at, calls in part.code["inlined"].items():
                whole.code["inlined"][start + at] = [(file, line + 20 * start) for file, line in calls]
            whole.code["controls"] += part.code["controls"][:end]
            for row in map(copy.copy, part.rows[:end]):
                row.text = re.sub(r"0x7f\w{10}", partial(moved, 16 * start), row.text).replace("EXIT", "NOP")
                row.counts = row.counts | stalls
                whole.rows.append(row)
    whole.rows[-1].text = f"@P0 BRA {BASE:#x}"
    (folder / str(count)).mkdir()
    return Path(whole.save(folder / str(count)))


def moved(by: int, address: re.Match[str]) -> str:
    return hex(int(address[0], 16) + by)


def time_stalls(folder: Path) -> None:
    cubin = compile_cubin(KERNELS / "stalls.cu", "sm_80", folder)
    parts = [Kernel(cubin, name, KERNELS / "stalls.cu") for name in PARTS]
    rivals = {
        f"{count:,} instructions": partial(analyze, long_kernel(parts, count, folder)) for count in (10**4, 10**5)
    }
    with patch.object(samples, "parse", sass.parse.__wrapped__):  # Copies would be parsed only once.
        race("Analysing one kernel", 5, rivals)


def time_accesses(folder: Path) -> None:
    launches = LAUNCHES.format(path=str(KERNELS / "ordinary.py"))
    (folder / "plain.py").write_text(UNWATCHED.format(kit=str(CHECKOUT / "experiments")) + launches)
    (folder / "watched.py").write_text(launches)
    capture = [str(CHECKOUT / "experiments/gpuexp/capture.py"), "--mode=accesses", "--out=.", "--"]

    def seconds(*words: str) -> dict[str, float]:
        done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, check=True)
        return {name: float(value) for name, value in re.findall(r"took (\w+) (\S+)", done.stdout)}

    rounds = [(seconds("plain.py"), seconds(*capture, "watched.py")) for _ in range(5)]
    print(f"Recording every program, against the plain interpreter (5 rounds, load average {os.getloadavg()[0]:.1f})")
    for name in rounds[0][0]:
        ratios = sorted(watched[name] / plain[name] for plain, watched in rounds)
        print(f"  {name}: {ratios[2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    STEPS = {"samples": judge_samples, "stalls": time_stalls, "accesses": time_accesses}
    with tempfile.TemporaryDirectory() as scratch:
        for step in sys.argv[1:] or STEPS:
            STEPS[step](Path(scratch))
