"""A workdir on NFS, whose rules for locks a preloaded library applies to the worker."""

import shutil
import subprocess
import sys

import pytest

from support import CHECKOUT, eventually, need


def mount(user, *flags):
    need(shutil.which("cc") and sys.platform == "linux", "Linux and a C compiler")
    library = user.shared / "nfs.so"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, CHECKOUT / "tests/support/nfs.c", "-o", library], check=True)
    user.profile("local", setup=f"export LD_PRELOAD={library}")


def test_runs_take_turns_and_can_be_cancelled(user):
    mount(user)
    user.write("data/a", "1")
    first = user.start_gated("--data", "data")
    user.await_start()
    second, third = user.start_gated(), user.start_gated()
    eventually(lambda: "waiting for another run" in user.json("status", third)["reason"])

    assert user.json("cancel", second)["state"] == "cancelled" and user.starts() == [first]
    user.open_gate()

    assert user.json("wait", third)["state"] == "succeeded" and user.starts() == [first, third]


@pytest.mark.slow
def test_a_file_system_without_locks_is_named(user):
    mount(user, "-DNO_LOCKS")

    error = user.error("run", "--command", "true", status=3)

    assert "cannot lock files" in error["message"] and "`workdir`" in error["hint"]
    assert user.json("status", "last")["state"] == "failed"
