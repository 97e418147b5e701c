"""Native Windows, as far as Linux can imitate it: its name, and none of the modules and constants that it lacks."""

import sys

WINDOWS = """
import os, signal, sys
import asyncio, click, subprocess  # These would ask for the parts of Windows that are not here.
sys.modules.update(dict.fromkeys(("fcntl", "termios", "pty", "pwd", "grp", "resource")))
del signal.SIGKILL, signal.SIGHUP, signal.SIGUSR1, os.O_NOFOLLOW, os.getuid
sys.platform = "win32"
"""


def test_one_line_points_to_wsl(user):
    user.program = [sys.executable, "-c", f"{WINDOWS}from agent.cli import main; main()"]

    (line,) = user.type("run", "gpu_benchmark", status=2).stderr.splitlines()

    assert "WSL" in line and "WSL" in user.error("check")["hint"] and "Usage" in user.type("--help").stdout


def test_the_python_api_does_too(user):
    caught = "from agent import LabError\ntry: from agent import Service\nexcept LabError as error: print(error)"
    user.program = [sys.executable, "-c", WINDOWS + caught]

    assert "WSL" in user.type().stdout
