"""Whether a run used its GPU, judged from a real process with stand-ins for the driver and the libraries."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from agent.hosts.program import INJECTED_FILES
from agent.worker.devices import telemetry
from support import CHECKOUT, need

PRELUDE = """
import ctypes, multiprocessing, os, subprocess, sys
from types import ModuleType, SimpleNamespace as Space

def imports(*names):
    sys.modules.update({name: ModuleType(name) for name in names})

def load():
    return ctypes.CDLL("libcuda.so.1")

def start():
    load().cuInit(0)

def context():
    start(), load().cuDevicePrimaryCtxRetain(None, 1)

def torch(started=False, allocated_on=None):
    imports("torch", "cuda", "cuda.bindings")  # As a CUDA build of torch 2.13 does.
    vars(sys.modules["torch"]).update(
        bindings=sys.modules["cuda.bindings"], __version__="2", version=Space(cuda="13", hip=None),
        backends=Space(mps=Space(is_available=bool)),
        cuda=Space(is_initialized=lambda: started, _is_in_bad_fork=lambda: started, device_count=lambda: 2,
                   memory_stats=lambda device: {"allocation.all.allocated": device == allocated_on}))
    started and start()

def worker():
    process = multiprocessing.get_context("fork").Process(target=lambda: print(os.getpid(), flush=True))
    process.start(), process.join()

def seen():
    print(os.getpid(), flush=True)
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    need(shutil.which("cc") and sys.platform == "linux", "Linux and a C compiler")
    folder, source = tmp_path_factory.mktemp("kit"), CHECKOUT / "tests/support" / "cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    shutil.copy(folder / "libcuda.so.1", folder / "libamdhip64.so.6")
    for name, path in INJECTED_FILES.items():
        shutil.copy(path, folder / name)
    return folder


@pytest.mark.parametrize(
    ("script", "used"),
    [
        ("torch()", False),
        ("torch(); imports('jax', 'tensorflow', 'numba.cuda', 'pycuda')", False),
        ("load(); imports('cupy', 'pycuda')", False),
        ("torch(started=True); imports('tensorflow', 'numba')", False),
        ("torch(started=True); context(); seen(); worker()", False),
        ("torch(); start(); imports('jax')", False),
        ("torch(started=True, allocated_on=1)", True),
        ("torch(started=True); imports('jax'); seen()", True),
        ("torch(); worker()", True),
        ("torch(started=True); subprocess.run(['sh', '-c', 'echo $$'], preexec_fn=os.setsid)", True),
        ("torch(started=True); context(); imports('cupy')", None),
        ("torch(); context()", None),
        ("start(); imports('pycuda')", None),
        ("start(); imports('cuda')", None),
        ("torch(started=True); imports('mine'); sys.modules['mine'].driver = sys.modules['cuda.bindings']", None),
        ("torch(started=True); os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] = '1'", None),
        ("ctypes.CDLL('libamdhip64.so.6'); imports('jax')", None),
        ("imports('cupy'); print = lambda *_, **__: None; worker()", None),
        ("torch(started=True); worker(); os._exit(0)", None),
    ],
)
def test_only_evidence_of_use_keeps_a_run_on_its_gpu(kit, tmp_path, script, used):
    """What the script prints are the pids that were seen on the GPU."""
    path = tmp_path / "usage.jsonl"
    env = os.environ | {"PYTHONPATH": str(kit), "LD_LIBRARY_PATH": str(kit), "GPU_EXPERIMENT_USAGE": str(path)}

    done = subprocess.run([sys.executable, "-c", PRELUDE + script], env=env, capture_output=True, check=True)

    assert telemetry.reported_use(path, set(map(int, done.stdout.split())), only_python=True)["used_gpu"] is used
    assert not done.stderr
    assert all(map(json.loads, path.read_text().splitlines()))
