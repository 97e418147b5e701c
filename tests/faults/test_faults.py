"""The faults of tests/faults/README.md that belong to no other file's subject."""

import json
import os
import re
import socket
from contextlib import closing

import pytest

from agent import LabError
from support import CHECKOUT, eventually, on_hosts, processes_with


def test_each_fault_in_the_manual_names_tests_that_exist():
    table = (CHECKOUT / "tests/faults/README.md").read_text()
    rows = re.findall(r"^\|(?! What goes wrong|---).*\|(.*)\|$", table, re.M)
    named = [re.findall(r"`(\w+)::(\w+)`", row) for row in rows]

    assert rows
    assert all(named)
    sources = {path.stem: path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py")}
    pairs = [pair for row in named for pair in row]
    missing = [f"{file}::{test}" for file, test in pairs if f"def test_{test}(" not in sources.get(f"test_{file}", "")]
    assert missing == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "startup",
    [
        "set -eu -o pipefail -o noclobber; export SHELLOPTS",
        "read -t 0.2 -p 'Accept the terms? ' answer; stty sane; clear; alias base64=false; cd /",
        "echo; echo 0123456789abcdef python 2.7; head -c 500000 /dev/urandom; exec 3</dev/null 4>/dev/null",
        "export LC_ALL=C PYTHONIOENCODING=gbk PYTHONWARNINGS=error PYTHONINSPECT=1 PYTHONOPTIMIZE=2; IFS=:",
        "for n in $(seq 150); do echo 'An update is available'; sleep 0.02; done &",
    ],
    ids=["strict", "prompt", "noise", "variables", "background"],
)
async def test_a_start_up_file_has_no_effect_on_a_run(user, box, service, startup):
    box.write("miniconda3/etc/profile.d/conda.sh", "conda() { export WHICH=$2$NEVER_SET; }\n")
    box.write(".bashrc", f"{startup}\n")
    user.profile("box", setup="conda activate mine")

    run = await service.run(host="box", command="echo $WHICH; echo 1 > 结果.json")

    assert user.read(f"{run.dir}/log.txt") == "mine\n" and run.findings[0].key == "结果"


async def test_pushed_files_that_a_power_cut_has_zeroed_are_sent_again(user, service):
    user.write("job/job.py", "print(open('input.txt').read())")
    user.write("job/input.txt", "whole")
    await service.push("job/job.py")
    for blob in user.home.glob(".gpu-experiment/blobs/[!.]*"):
        blob.write_bytes(bytes(blob.stat().st_size))
        os.utime(blob, (0, 0))  # Before the boot.

    run = await service.run("job/job.py")

    assert user.read(f"{run.dir}/log.txt") == "whole\n"


@pytest.mark.slow
async def test_a_port_that_never_speaks_is_named_by_the_systems_ssh_too(user, service):
    with closing(socket.create_server(("127.0.0.1", 0))) as mute:
        user.profile("far", address="127.0.0.1", port=mute.getsockname()[1], client="openssh")

        with pytest.raises(LabError, match="no SSH server answered"):
            await service.check("far")


@pytest.mark.slow
def test_a_read_only_disk_at_home_is_named_and_earlier_notes_are_whole(user, box):
    """`box` only proves that mounts can be made here."""
    first = user.json("run", "--command", "echo 1 > r.json")
    before = {path: path.read_bytes() for path in user.root.rglob("*") if path.is_file()}
    script = 'mount --bind -o ro "$PWD" "$PWD" && cd "$PWD" && exec "$@"'
    user.program = ["unshare", "--mount", "sh", "-c", script, "sh", *user.program]

    assert user.error("run", "--command", "true", status=3)["kind"] == "read_only"

    assert user.json("status", "last") == first and all(path.read_bytes() == before[path] for path in before)


@pytest.mark.slow
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
async def test_a_host_without_nvidia_smi_does_not_fall_back_to_the_cpu(user, box, service):
    user.profile("box", device="cuda", env={"PATH": str(user.shared)})

    with pytest.raises(LabError) as refusal:
        await service.run(user.write("job.py", ""), "box")

    assert "nvidia-smi and rocm-smi are missing" in str(refusal.value)
    assert (refusal.value.kind, refusal.value.exit_status, await service.runs()) == ("absent", 3, [])


@on_hosts(slow=["local", "box"])
async def test_a_time_limit_ends_children_that_have_left_the_session_or_cleared_their_environment(user, host, service):
    child = f"bash -c 'sleep 600; :' {user.shared}/child"
    command = f"(setsid {child} &); (env -i {child} &); (env -i setsid {child} &); nohup {child} & sleep 600"
    run = await service.run(command=command, timeout_s=3, detach=True)
    eventually(lambda: len(processes_with(user.shared / "child")) >= 4)

    assert (await service.wait(run.id)).state == "timed_out" and processes_with(user.shared / "child") == []


@pytest.mark.slow
async def test_running_out_of_ram_is_named_and_earlier_results_are_kept(user, service):
    user.write("job.py", "open('early.json', 'w').write('1'); bytearray(2**60)")

    run = await service.run("job.py")

    assert (run.state, run.advice[0].rule, run.findings[0].key) == ("failed", "killed_for_memory", "early")
    assert json.loads(user.read(f"{run.dir}/files/early.json")) == 1 and "RAM" in user.read(run.note)
