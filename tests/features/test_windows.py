"""Native Windows, as far as Linux can imitate it: its name, and none of the modules and constants that it lacks."""

import sys

import pytest

WINDOWS = """
import os, signal, sys
import asyncio, click, subprocess  # These would ask for the parts of Windows that are not here.
sys.modules.update(dict.fromkeys(("fcntl", "termios", "pty", "pwd", "grp", "resource")))
del signal.SIGKILL, signal.SIGHUP, signal.SIGUSR1, os.O_NOFOLLOW, os.getuid
sys.platform = "win32"
"""


@pytest.fixture
def on_windows(user):
    user.program = [sys.executable, "-c", f"{WINDOWS}from agent.interfaces.cli.main import main; main()"]
    return user


@pytest.mark.parametrize("words", [["run", "gpu_benchmark"], ["host", "add", "--help"]])
def test_a_command_points_to_wsl_in_one_line(on_windows, words):
    (line,) = on_windows.type(*words, status=2).stderr.splitlines()

    assert "WSL" in line


def test_json_gives_the_kind_platform(on_windows):
    assert on_windows.error("check")["kind"] == "platform"


def test_the_help_still_works(on_windows):
    assert "Usage" in on_windows.type("--help").stdout


def test_the_python_api_points_to_wsl(user):
    caught = "from agent import LabError\ntry: from agent import Service\nexcept LabError as error: print(error)"
    user.program = [sys.executable, "-c", WINDOWS + caught]

    assert "WSL" in user.type().stdout
