"""Runs the GPU acceptance against the CPU, and opens its archive."""

import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

from support import CHECKOUT


def make_test_gpu(folder, *variables, **environment):
    command = ["make", "--no-print-directory", "-C", CHECKOUT, "test-gpu", f"PYTHON={sys.executable}", f"OUT={folder}"]
    return subprocess.run([*command, *variables], capture_output=True, text=True, env=os.environ | environment)


def unpack(folder, status, printed):
    (path,) = folder.glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    report = json.loads((folder / "report.json").read_bytes())
    assert report["verdict"] in printed and str(path) in printed
    results = {check["name"]: check["result"] for check in report["checks"]}
    return SimpleNamespace(folder=folder, status=status, printed=printed, report=report, results=results)


def rehearse(folder, *variables, **environment):
    # Other tests share the cores, so the limit that suits a GPU is too tight.
    done = make_test_gpu(folder, "REHEARSE=1", "MINUTES=30", *variables, **environment)
    return unpack(folder, done.returncode, done.stdout)
