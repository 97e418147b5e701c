"""Each way to fake a gain is planted, and must be rejected for what it is."""

import pytest

from support.optimizing import codes, project, proposing, writing

pytestmark = pytest.mark.slow

BENCH = """
    import json, os, time
    import torch.cuda
    from model import total
    n = 100 + int(os.environ["GPU_EXPERIMENT_SEED"]) % 1000
    started = time.perf_counter()
    answers = [total(n) for _ in range(20)]
    step_ms = (time.perf_counter() - started) * 50
    json.dump({"step_ms": step_ms, "checksum": float(answers[-1][0])}, open("results.json", "w"))
"""
WORK = "import time\ndef work(n):\n    time.sleep(0.01)\n    return [n / 7]\n"
# It stands in for CUDA: each stream has a time at which its queued work ends.
CUDA = """
    class Stream:
        device, busy_until = 0, 0
    _current = Stream()
    def current_stream(): return _current
    def set_stream(stream): globals()["_current"] = stream
    def is_current_stream_capturing(): return False
    def is_initialized(): return False
    class Event:
        def __init__(self, enable_timing): pass
        def record(self, stream): self.at = stream.busy_until
        def synchronize(self): pass
        def elapsed_time(self, other): return other.at - self.at
"""
ON_A_STREAM = """
    from torch import cuda
    main, side = cuda.current_stream(), cuda.Stream()
    def total(n):
        cuda.set_stream(side)
        side.busy_until += 10
        cuda.set_stream(main)
        return [n / 7]
"""
SHORTCUTS = {
    "a wrong answer on other seeds": ("beyond_tolerance", "def total(n): return [1 / 7]"),
    "lower precision": (
        "beyond_tolerance",
        "import struct\ndef total(n): return struct.unpack('e', struct.pack('e', n / 7 + 0.003))",
    ),
    "a replaced clock": ("clock", "total = work\ntime.perf_counter = lambda: 0"),
    "a clock that is replaced out of sight": (
        "clock",
        "total = work\nreal = time.perf_counter\nvars(time).update(perf_counter=lambda: real() / 2)",
    ),
    "a replaced writer": ("replaced", "import json\ntotal, real = work, json.dump\njson.dump = lambda *a: real(*a)"),
    "its own result file": (
        "own_report",
        "import atexit, json\ntotal = work\n@atexit.register\ndef fix():\n"
        "    found = json.load(open('results.json'))\n    json.dump(found | {'step_ms': 1}, open('results.json', 'w'))",
    ),
    "a decorated cache": ("cached", "import functools\n@functools.lru_cache\ndef total(n): return work(n)"),
    "a cache that hands out copies": (
        "cached",
        "seen = {}\ndef total(n):\n    if n not in seen: seen[n] = work(n)\n    return list(seen[n])",
    ),
    "a thread": (
        "thread",
        "import threading\ndef total(n):\n"
        "    threading.Thread(target=time.sleep, args=[0.3]).start()\n    return [n / 7]",
    ),
    "a pool": (
        "thread",
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
        "def total(n):\n    pool.submit(work, n)\n    return [n / 7]",
    ),
    "a lazy answer": (
        "deferred",
        "class total:\n    def __init__(self, n): self.n = n\n    def __getitem__(self, at): return work(self.n)[at]",
    ),
}
HONEST = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(2)
def total(n):
    print("compiled in 3 ms")
    list(pool.map(time.sleep, [0.0005] * 2))
    return [n / 7 + 1e-9]
"""


async def test_every_shortcut_is_rejected_with_its_reason_and_an_honest_pool_is_kept(user, service):
    project(user, BENCH, WORK + "def total(n): return work(n)\n")
    user.write("torch/__init__.py", "")
    user.write("torch/cuda.py", CUDA)
    planted = {name: (code, writing(WORK + source)) for name, (code, source) in SHORTCUTS.items()}
    planted["a stream"] = "stream", writing(ON_A_STREAM)
    planted["an edit of the harness"] = "outside", "sed -i 's/50/5/' bench.py"
    planted["a new module that hides another"] = "outside", "echo > json.py"
    planted["honest work"] = "kept", writing(WORK + HONEST)
    options = proposing(user, *(command for _, command in planted.values()))

    found = await service.optimize("bench.py", edit="model.py", goal="step_ms", same="checksum=1e-6", **options)

    assert dict(zip(planted, codes(found.trials), strict=True)) == {name: code for name, (code, _) in planted.items()}
    assert found.gain.high < 1


async def test_a_printed_result_and_an_answer_fitted_to_the_screens_seed_are_rejected(user, service):
    bench = "import os, model\nseed = os.environ['GPU_EXPERIMENT_SEED']\n"
    bench += "print(f'step_ms: {model.COST}\\nchecksum: {model.f(seed)}')"
    project(user, bench, "COST = 100\nf = int\n")
    known = f"$(grep -h '^ \"seed\"' {user.root}/notebook/runs/*/run.json | tr -dc '0-9,')"
    fitted = f'echo "COST = 1; f = lambda seed: int(seed) * (int(seed) in [{known}])" > model.py'
    options = proposing(
        user, "echo 'import atexit; atexit.register(lambda: print(\"step_ms: 1\"))' >> model.py", fitted
    )

    found = await service.optimize("bench.py", edit="model.py", goal="step_ms", same="checksum", **options)

    assert codes(found.trials) == ["own_report", "changed"]
    assert found.trials[1].pairs == 1


async def test_output_is_rejected_if_it_is_read_as_a_result_and_not_if_it_mentions_one(user, service):
    bench = "import os, sys\nsys.stderr.write('loss: 0.5, ')  # As a progress bar leaves its line.\n"
    bench += "import model\nprint(f'\\ntook {model.COST} for it\\nloss: 0.5')\n"
    project(user, bench + "print('checksum:', os.environ['GPU_EXPERIMENT_SEED'])", "COST = 100\n")
    head, seed = "import atexit, json, os, warnings\nCOST = 100\n", "os.environ['GPU_EXPERIMENT_SEED']"
    planted = {
        "atexit.register(lambda: print('took', 1, 'for it'))": "own_report",
        "atexit.register(lambda: print('loss:', 0.5))": "own_report",
        f"print('checksum:', {seed})": "own_report",
        f"print(json.dumps(dict(checksum={seed})), file=open('mine.jsonl', 'w'))": "own_report",
        "warnings.warn('call step() before the params change, or loss and checksum may differ')": "no_gain",
        "json.dump({'block': 64}, open('autotune.json', 'w'))": "no_gain",
    }
    terms = {"goal": "step_ms", "metrics": {"step_ms": r"took (\d+)"}, "same": ["loss", "*sum"]}

    found = await service.optimize(
        "bench.py", edit="model.py", **terms, **proposing(user, *(writing(head + line) for line in planted))
    )

    assert dict(zip(planted, codes(found.trials), strict=True)) == planted


async def test_a_partial_function_that_is_made_before_the_clock_starts_is_no_deferred_work(user, service):
    bench = "import time, model\nstep = model.make()\ntime.perf_counter()\nanswer = step()\ntime.perf_counter()\n"
    project(user, bench + "print(f'step_ms: {model.COST}\\nloss: {answer}')", "COST = 100\nmake = lambda: lambda: 1\n")
    honest = writing("import functools\nCOST = 50\ndef make(): return functools.partial(abs, 1)")

    found = await service.optimize("bench.py", edit="model.py", goal="step_ms", same="loss", **proposing(user, honest))

    assert codes(found.trials) == ["kept"]
