import os
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
CORPUS = CHECKOUT.parent / "shared/corpus"
HURRY = CHECKOUT / "tests/support/hurry"  # On a run's PYTHONPATH, it shortens the timing loops.


def need(present, what):
    """A missing program skips the test for a user, and fails it in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def eventually(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def on_hosts(*quick, slow=()):
    """Narrow a test's `host` fixture. Each pairing costs seconds, so the less telling ones are in the slow tier."""
    later = [pytest.param(name, marks=pytest.mark.slow) for name in slow]
    return pytest.mark.parametrize("host", [*quick, *later], indirect=True)


def processes_with(text):
    def mentions(process):
        try:
            return str(text).encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if mentions(process)]
