"""Does the kit's timer agree with Triton's `do_bench`?"""

from __future__ import annotations

import time
from functools import partial

import torch
from triton.testing import do_bench  # type: ignore[import-not-found, import-untyped, unused-ignore]

from gpuexp import Lab, experiment
from gpuexp.timing import REST_S


@experiment
def main(lab: Lab, sizes: tuple[int, ...] = (1024, 4096, 8192)) -> None:
    for n in sizes:
        a, b, out = (torch.randn(n, n, device=lab.device, dtype=lab.dtype) for _ in range(3))
        works = {"gemm": partial(torch.mm, a, b, out=out), "add": partial(torch.add, a, b, out=out)}
        for name, work in works.items():
            totals_ms = {"kit": 0.0, "do_bench": 0.0}
            # In this order and from rest, a card that heats up slows both alike.
            for timer in ("kit", "do_bench", "do_bench", "kit"):
                time.sleep(REST_S)
                if timer == "kit":  # do_bench flushes the cache and uses events, so its like is the cold timing.
                    totals_ms[timer] += lab.time(work, clock="events", cold=True, seconds=0.5).median * 1e3
                else:
                    totals_ms[timer] += do_bench(work, warmup=200, rep=500, return_mode="median")
            ratio = totals_ms["kit"] / totals_ms["do_bench"]
            lab.row("timers", work=name, n=n, kit_ms=totals_ms["kit"] / 2, do_bench_ms=totals_ms["do_bench"] / 2)
            lab.finding(f"{name}_{n}_ratio", ratio, en=f"The kit's time over do_bench's ({name}, n={n})")
