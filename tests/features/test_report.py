"""`report`, its advice and its bundle; and `watch`."""

import os
import pty
import signal
import tarfile

import pytest

from agent.core.run import Run, State
from agent.results.telemetry import read_telemetry
from agent.results.usage import diagnose_use, slurm_seconds
from support import eventually
from support.telemetry import write_telemetry

IDLE = {"utilization_pct": 0, "memory_used_mib": 0}
LOW = [lambda at: {"utilization_pct": 12}]


@pytest.fixture
def ended(user):
    user.write("train.py", "")
    return user.json("run", "train.py")


def always(**reading):
    return lambda at: reading


CASES = [
    ({}, ""),
    ({"gpus": [lambda at: IDLE if at < 45 else {"utilization_pct": 30}]}, ""),  # Start-up does not count.
    ({"gpus": [always(**IDLE)]}, "zero_gpu_use"),
    ({"gpus": [always(**IDLE)], "seconds": 20}, ""),
    ({"gpus": [lambda at: IDLE if at % 2 else {"utilization_pct": None}]}, ""),
    ({"gpus": [always(**IDLE)], "environment": {"torch": "2.1.0+cpu", "cuda": None}}, "cpu_only_torch"),
    ({"gpus": [always(**IDLE)], "log": "The NVIDIA driver on your system is too old (found 11040)"}, "driver_mismatch"),
    ({"gpus": [always(utilization_pct=0)], "node": always(cpu_cores=0)}, "gpu_held_idle"),
    ({"gpus": [always(), always(**IDLE)]}, "idle_gpus"),
    ({"gpus": LOW, "node": always(cpu_cores=4.2, busy_workers=4)}, "starved_by_loader"),
    ({"gpus": LOW, "node": always(cpu_cores=1.1, busy_workers=0)}, "small_batches"),
    ({"gpus": LOW, "node": always(io_wait=1, network_data="/home/me/data (nfs)")}, "slow_storage"),
    ({"node": always(io_wait=1)}, ""),
    (
        {"gpus": [always(utilization_pct=5, memory_used_mib=900)], "node": always(cpu_cores=0.3)},
        "low_gpu_use smaller_gpu",
    ),
    ({"slurm": {"time": "20"}, "seconds": 1000, "requested": True}, ""),
    ({"slurm": {"time": "1-0"}, "seconds": 1000}, "too_much_time"),
    ({"slurm": {"time": "1-0"}, "seconds": 1000, "state": State.RUNNING}, ""),
    ({"slurm": {"time": None}, "requested": True, "memory_total_mib": 200_000}, "too_much_memory"),
    ({"slurm": {"time": None}, "cores": 32}, "too_many_cores"),
    ({"slurm": {"time": None}, "requested": True, "cores": 32, "node": always(partial=True, memory_mib=9)}, ""),
    ({"cores": 32, "memory_total_mib": 200_000}, ""),
]


def test_each_waste_gets_its_advice_and_a_healthy_run_none(user, ended):
    folder = user.root / ended["dir"]
    for case, expected in CASES:
        given = {"seconds": 100, **case}
        own = {key: given.pop(key) for key in ("environment", "slurm", "state") if key in given}
        (folder / "log.txt").write_text(given.pop("log", ""))
        write_telemetry(folder, **given)

        advice = diagnose_use(Run.model_validate(ended | own), read_telemetry(folder), folder)

        assert " ".join(each.rule for each in advice) == expected
        assert all(each.action_zh for each in advice)


def test_slurm_times():
    texts = ("5", "5:30", "1:05:30", "2-3", "2-3:05", "2-3:05:30")

    assert list(map(slurm_seconds, texts)) == [300, 330, 3930, 183_600, 183_900, 183_930]


def test_a_report_has_bars_its_evidence_and_what_utilisation_means(user, ended):
    assert "too little data" in user.type("report", "last").stdout
    write_telemetry(user.root / ended["dir"], 60, gpus=[always(utilization_pct=50), always(**IDLE)])

    text, made = user.type("report", "last").stdout, user.json("report", ended["id"])

    assert "GPU 0         [||||||||||          ]  50%" in text
    assert "duty cycle" in text
    assert [(each["rule"], each["place"]) for each in made["advice"]] == [("idle_gpus", "n1 GPU 1")]


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "gradient checkpointing"),
        ("tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error", "set_memory_growth"),
    ],
)
def test_out_of_memory_gets_its_frameworks_remedy(user, said, remedy):
    user.write("train.py", f"raise SystemExit({said!r})")
    user.json("run", "train.py", status=1)

    assert remedy in user.json("report", "last")["advice"][0]["action"]


@pytest.mark.slow
def test_a_bundle_has_what_a_help_desk_asks_for_and_no_secret(user, cluster):
    user.env["MY_TOKEN"] = "known-to-this-shell"
    user.profile("cluster", setup="export WANDB_API_KEY=only-in-the-profile")
    user.write(
        "train.py",
        "TOKEN = 'only-in-the-script'\nprint('known-to-this-shell https://me:in-a-url@example.com')"
        "\nprint('hf_only-in-a-call-0123456789', 'Authorization: Bearer only-in-a-header')",
    )
    run = user.json("run", "train.py", "--host", "cluster")

    made = user.json("report", "last", "--bundle")

    with tarfile.open(user.root / made["bundle"]) as archive:
        files = {member.name.partition("/")[2]: archive.extractfile(member).read().decode() for member in archive}
    assert files.keys() == {"report.txt", "job.json", "job.sh", "script/train.py", "log-end.txt"}
    assert f"Slurm job {run['job_id']}" in files["report.txt"]
    assert "#SBATCH" in files["job.sh"]
    assert not [word for word in ("known-to", "only-in", "in-a-url") if word in "".join(files.values())]
    assert user.error("report", "last", "--bundle")["kind"] == "exists"


@pytest.mark.slow
def test_watch_shows_every_host_and_its_runs_until_ctrl_c(user, gpus):
    user.profile("gone", python="/nonexistent/python", kind="local")
    run_id = user.start_gated()
    user.await_start()
    eventually(lambda: user.json("report", run_id)["usage"])

    hosts = {host["host"]: host for host in user.json("watch")}

    assert hosts["gone"]["error"]
    assert hosts["local"]["gpus"][0]["state"] == "held"
    (run,) = hosts["local"]["runs"]
    assert (run["id"], run["last_line"], len(run["nodes"])) == (run_id, "started", 1)

    user.env |= {"TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    live, shown = user.start("watch", "local", "--interval", 0.5, stdout=theirs), bytearray()
    gpus.show({"temperature.gpu": 77})
    eventually(lambda: shown.extend(os.read(ours, 2**16)) or "77 °C".encode() in shown)
    live.send_signal(signal.SIGINT)
    assert live.wait(30) == 0
    assert user.json("cancel", run_id)["state"] == "cancelled"
