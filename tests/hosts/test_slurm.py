"""What is particular to Slurm, against a real cluster. The shared stories are in test_runs.py."""

import re
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import CHECKOUT, eventually, need
from support.servers import CACHE, base_rootfs, running_cluster, wrap
from support.user import GATED

GLOO = '''
    """Do the ranks meet?"""
    import socket, torch, torch.distributed as dist
    from gpuexp import Lab, experiment

    @experiment
    def main(lab: Lab) -> None:
        dist.init_process_group("gloo")
        total, names = torch.tensor(dist.get_rank() + 1), [None] * dist.get_world_size()
        dist.all_reduce(total)
        dist.all_gather_object(names, socket.gethostname())
        for key, value in {"rank": dist.get_rank(), "total": total, "nodes": len(set(names))}.items():
            lab.finding(key, value)
        dist.destroy_process_group()
'''
ONE_FAILS = """
    import os, time
    print("I am", os.environ["RANK"], "of", os.environ["WORLD_SIZE"], "at", os.environ["LOCAL_RANK"])
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        raise ValueError("bad shard")
    time.sleep(600)
"""
COUNTS_SIGNALS = (
    """
    import signal, sys
    def note(number, _):
        with open(sys.argv[1] + ".caught.starts", "a") as file:
            file.write(signal.Signals(number).name + "\\n")
    for number in (signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, note)"""
    + GATED
    + "    time.sleep(0.7)  # For a second one.\n"
)
TIMES_ITSELF = """
    import json, os, sys, time
    began = last = time.monotonic()
    print("up", file=open(sys.argv[1] + ".starts", "w"), flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
        before, last = last, time.monotonic()
        if last - before > 5:
            pause_s = last - before
            time.sleep(0.5)
            print("up", file=open(sys.argv[1] + ".resumed.starts", "w"), flush=True)
    json.dump({"total_s": time.monotonic() - began, "pause_s": pause_s}, open("results.json", "w"))
"""
LIGHTNING = """
    import sys, torch
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, num_nodes=int(sys.argv[1]), strategy="ddp")
    fabric.launch()
    fabric.print("ranks", fabric.all_gather(torch.tensor(fabric.global_rank)).int().tolist())
    fabric.barrier()
    torch.distributed.destroy_process_group()  # Otherwise gloo's threads can abort a rank as it exits.
"""


@pytest.fixture(autouse=True)
def on_the_cluster(user):
    user.write("gpu-experiment.toml", 'host = "cluster"')
    user.write("job.py", "import os; print(os.getenv('CUDA_HOME'), os.getenv('FROM_SETUP'), os.getenv('FROM_ENV'))")


def calls(user, name):
    return (user.shared / "calls").read_text().split().count(name)


def test_dry_run_prints_the_job_script_with_the_sites_own_type_and_submits_nothing(user, cluster):
    user.profile(
        "cluster",
        slurm={"gpu_type": "p100", "account": "lab", "extra": ["--exclusive"]},
        setup="conda activate x || true",
    )
    options = "--gpu-type H200 --gpus 2 --memory 32G --time 1:30:00 --modules cuda/12.4,gcc --dry-run"

    script = user.type("run", "job.py", *options.split()).stdout

    directives = set(re.findall(r"^#SBATCH (.*)", script, re.M))
    assert directives >= {"--gres=gpu:nvidia_h200:2", "--cpus-per-task=16", "--mem=32G", "--time=1:30:00"}
    assert directives >= {"--account=lab", "--exclusive"}
    assert "module load cuda/12.4 gcc" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert user.json("runs") == []
    assert not (user.shared / "work").exists()


@pytest.mark.slow
def test_a_request_that_cannot_be_met_is_refused(user, cluster):
    assert "h100, nvidia_h200, nvidia_l40s, p100, v100" in user.error("run", "job.py", "--gpu-type", "a100")["hint"]
    assert "--torchrun" in user.error("run", "job.py", "--nodes", "2")["hint"]
    assert "for Slurm" in user.error("run", "job.py", "--host", "local", "--memory", "1G")["message"]
    assert user.error("run", "job.py", "--modules", "a; touch b")["kind"] == "usage"
    assert '"01:00:00"' in user.error("run", "job.py", "--time", "1h")["message"]
    assert user.json("runs") == []

    assert "Memory specification" in user.error("run", "job.py", "--memory", "9T")["message"]
    assert user.json("status", "last")["state"] == "failed"
    assert len(user.json("clean")["removed"]) == 1

    user.profile("cluster", device="cuda")
    assert "shows no GPU" in user.json("run", "job.py", status=1)["reason"]

    user.profile("cluster", slurm={"gpus": 0})
    assert "would make this a CPU run" in user.error("run", "job.py")["message"]
    assert user.json("run", "job.py", "--gpus", "0")["device"]["kind"] == "cpu"


def test_a_profile_with_no_gpus_and_no_device_runs_on_the_cpu(user, cluster):
    user.profile("cluster", device=None, slurm={"gpus": 0})

    assert user.json("run", "job.py")["device"]["kind"] == "cpu"


@pytest.mark.slow
def test_modules_setup_and_env_reach_the_job_and_a_bad_module_is_named(user, cluster):
    need(Path("/usr/share/modules/init/bash").exists(), "environment-modules")
    (user.shared / "modules/cuda").mkdir(parents=True)
    for version in ("11.8", "12.4"):
        (user.shared / f"modules/cuda/{version}").write_text(
            f"#%Module\nconflict cuda\nsetenv CUDA_HOME /cuda-{version}\n"
        )
    user.profile("cluster", slurm={"gpu_type": "h100", "modules": ["cuda/11.8"]})
    env = {"MODULEPATH": f"{user.shared}/modules", "FROM_ENV": "env"}
    user.profile("cluster", env=env, setup="export FROM_SETUP=$SLURM_JOB_NUM_NODES")

    run = user.json("run", "job.py", "--module", "cuda/12.4")
    failed = user.json("run", "job.py", "--module", "cudaa", status=1)

    assert user.read(f"{run['dir']}/log.txt") == "/cuda-12.4 1 env\n"
    assert run["job_id"] in user.read(run["note"])
    assert failed["state"] == "failed"
    assert "cudaa" in failed["reason"]


@pytest.mark.slow
def test_a_waiting_job_shows_its_reason_and_check_shows_it_with_the_free_gpus(user, cluster):
    wrap(user, squeue='exec $real "$@"')
    running = user.start_gated("--gpu-type", "l40s")
    user.await_start()
    waiting = [user.start_gated("--gpu-type", "l40s", "--gpus", "2", "--cpus", "2") for _ in range(2)]
    eventually(
        lambda: re.search(r"\((Resources|Priority)\); expected start", user.json("status", waiting[0])["reason"])
    )

    before = calls(user, "squeue")
    assert [user.json("status", run_id)["state"] for run_id in (running, *waiting) * 2] == [
        "running",
        "queued",
        "queued",
    ] * 2
    assert calls(user, "squeue") - before <= 3

    report = user.json("check")["cluster"]
    assert {"type": "nvidia_l40s", "total": 2, "free": 1, "per_node": 2} in report["gpu_types"]
    assert {job["name"]: job["nodes"] for job in report["jobs"]}.items() >= {running: "node3", waiting[1]: ""}.items()
    assert user.json("cancel", waiting[0])["state"] == "cancelled"


@pytest.mark.parametrize(
    "sbatch",
    [
        'echo "Maintenance in"; echo 30; $real "$@"; echo "Your quota: 95"',
        '$real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        '$real "$@" >/dev/null; kill -9 $PPID',
    ],
    ids=["notices", "time-out", "worker killed"],
)
def test_whatever_sbatch_does_there_is_exactly_one_job_with_the_right_id(user, cluster, sbatch):
    wrap(user, sbatch=sbatch)

    run_id = user.start_gated()

    assert cluster.run("squeue", "-h", "-o%i", "-n", run_id).split() == [user.json("status", run_id)["job_id"]]
    assert calls(user, "sbatch") == 1


@pytest.mark.slow
def test_with_accounting_off_a_forgotten_job_still_ends_in_the_right_state(user, cluster):
    ids = [user.start_gated("--cpus", "2", gate=gate) for gate in ("done", "stopped")]
    for gate in ("done", "stopped"):
        user.await_start(gate)
    user.open_gate("done")
    cluster.run("scancel", "-n", ids[1])
    eventually(lambda: not cluster.run("squeue", "-h", "-n", ",".join(ids)))
    wrap(user, squeue="true")  # As it answers once MinJobAge has passed, which takes a minute here.

    assert [user.json("wait", run_id, status=None)["state"] for run_id in ids] == ["succeeded", "cancelled"]


def test_the_users_slurm_variables_change_nothing_and_a_warning_signal_reaches_the_script(user, cluster):
    user.profile("cluster", env={"SQUEUE_PARTITION": "urgent", "SBATCH_GRES": "gpu:p100:1"})
    # Slurm and the supervisor may both send it, and a second one would kill a Python that is exiting.
    handler = "lambda number, _: (signal.signal(number, signal.SIG_IGN), open(sys.argv[1], 'w'))"
    script = f"\n    import signal, sys; signal.signal(signal.SIGUSR1, {handler})" + GATED
    run_id = user.start_gated("--gpu-type", "h200", script=script)
    user.await_start()

    cluster.run("scancel", "--signal=USR1", "-n", run_id)

    run = user.json("wait", run_id)
    assert (run["state"], run["environment"]["node"]) == ("succeeded", "node2")


def test_the_batch_shells_signal_reaches_the_script_once_and_setup_stays_private(user, cluster):
    user.profile("cluster", setup="set -eu; umask 022; export TOKEN=abc")
    run_id = user.start_gated(script=COUNTS_SIGNALS)
    user.await_start()

    cluster.run("scancel", "--batch", "--signal=USR1", "-n", run_id)
    user.await_start("gate.caught")
    user.open_gate()

    assert user.json("wait", run_id)["state"] == "succeeded"
    assert user.starts("gate.caught") == ["SIGUSR1"]
    holders = [
        path for path in (user.shared / "work").rglob("*") if path.is_file() and b"TOKEN=abc" in path.read_bytes()
    ]
    assert {path.name: path.stat().st_mode & 0o777 for path in holders} == {"job.sh": 0o600, "spec.json": 0o600}


@pytest.mark.slow
def test_the_signal_that_extra_asks_for_reaches_each_rank_on_each_node_once(user, cluster):
    user.profile("cluster", slurm={"gpu_type": "h100", "time": "5", "extra": ["--signal=B:HUP@60"]})
    run_id = user.start_gated("--nodes", "2", "--gpus", "2", "--cpus", "2", "--torchrun", script=COUNTS_SIGNALS)
    eventually(lambda: len(user.starts()) == 4)

    cluster.run("scancel", "--batch", "--signal=HUP", "-n", run_id)
    eventually(lambda: len(user.starts("gate.caught")) >= 4)
    user.open_gate()

    assert user.json("wait", run_id)["state"] == "succeeded"
    assert user.starts("gate.caught") == ["SIGHUP"] * 4


@pytest.mark.slow
def test_a_suspended_job_is_shown_as_waiting_and_its_pause_is_not_timed(user, cluster):
    run_id = user.start_gated("--timeout", "9", "--stall", "0.15", script=TIMES_ITSELF)
    user.await_start()
    job_id = user.json("status", run_id)["job_id"]

    cluster.as_root("scontrol", "suspend", job_id)
    resume_at = time.monotonic() + 12
    paused = eventually(lambda: (run := user.json("status", run_id))["state"] == "queued" and run)
    time.sleep(max(resume_at - time.monotonic(), 0))
    cluster.as_root("scontrol", "resume", job_id)
    user.await_start("gate.resumed")
    user.open_gate()

    run = user.json("wait", run_id)
    found = {finding["key"]: finding["value"] for finding in run["findings"]}
    assert "is suspended" in paused["reason"]
    assert found["pause_s"] > 9
    assert found["wall_time"] == pytest.approx(found["total_s"] - found["pause_s"], abs=1)
    assert "Slurm suspended the job" in run["warnings"][0]["text"]
    assert "timings disturbed" in user.read("MEMORY.md")


@pytest.mark.slow
def test_a_suspended_job_can_be_cancelled(user, cluster):
    run_id = user.start_gated()
    user.await_start()
    cluster.as_root("scontrol", "suspend", user.json("status", run_id)["job_id"])

    assert user.json("cancel", run_id)["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "nodes"), [([], 1), (["--torchrun"], 1), (["--torchrun", "--nodes", "2"], 2)], ids=str
)
def test_a_lightning_script_uses_every_gpu(user, cluster, options, nodes):
    need(find_spec("lightning_fabric"), "lightning-fabric")
    user.write("lit.py", LIGHTNING)
    user.profile("cluster", env={"GLOO_SOCKET_IFNAME": "lo"})

    run = user.json("run", "lit.py", "--gpus", "2", "--cpus", "2", *options, "--", nodes)

    assert f"ranks {list(range(2 * nodes))}" in user.read(f"{run['dir']}/log.txt")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param("--gpus 1", ["0 0 1 1 1 127.0.0.1"], marks=pytest.mark.slow),
        ("--gpus 2", ["- - - - 2 -"]),
        pytest.param(
            "--gpus 2 --nodes 2 --torchrun",
            [f"{rank} {rank % 2} 4 2 2(x2) node2" for rank in range(4)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_slurms_task_variables_describe_the_script_or_are_absent(user, cluster, options, expected):
    names = "SLURM_PROCID SLURM_LOCALID SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE MASTER_ADDR"
    words = " ".join(f"${{{name}:--}}" for name in names.split())
    user.write("job.sh", f'echo "{words} $SLURM_JOB_ID" >> {user.shared}/seen')

    run = user.json("run", "job.sh", "--cpus", "2", *options.split())

    assert sorted((user.shared / "seen").read_text().splitlines()) == [f"{line} {run['job_id']}" for line in expected]


@pytest.mark.slow
def test_jobs_that_the_last_release_started_are_followed_and_cancelled(user, cluster, released):
    user.env["PYTHONPATH"] = released["env"]["PYTHONPATH"]
    kept, stopped = (user.start_gated("--cpus", "2", gate=gate) for gate in ("gate", "never"))
    del user.env["PYTHONPATH"]
    assert (user.shared / "work/runs" / kept / "job.json").exists()
    eventually(lambda: user.json("status", kept)["state"] == "running")
    user.open_gate()

    assert [user.json("wait", kept)["state"], user.json("cancel", stopped)["state"]] == ["succeeded", "cancelled"]


@pytest.mark.slow
def test_a_pre_empted_job_is_followed_through_its_requeue(user, cluster):
    run_id = user.start_gated("--gpu-type", "p100")
    user.await_start()
    job_id = user.json("status", run_id)["job_id"]

    cluster.run("sbatch", "-p", "urgent", "-w", "node1", "-c", "8", "-o", "/dev/null", "--wrap", "sleep 1")
    eventually(lambda: "is requeued" in (user.json("status", run_id)["reason"] or ""))
    user.open_gate()
    eventually(lambda: cluster.as_root("scontrol", "update", f"job={job_id}", "StartTime=now") == "")

    run = user.json("wait", run_id)
    assert (run["attempt"], run["job_id"], user.starts()) == (2, job_id, [run_id] * 2)
    assert user.read(f"{run['dir']}/log.txt") == "started\nstarted\nfinished\n"
    assert "requeued" in user.read(run["note"])


@pytest.mark.slow
def test_two_nodes_meet_over_gloo_and_rank_0_reports(user, cluster):
    user.write("meet.py", GLOO)
    user.profile("cluster", env={"GLOO_SOCKET_IFNAME": "lo"})

    run = user.json("run", "meet.py", "--nodes", "2", "--torchrun")

    assert [(f["key"], f["value"]) for f in run["findings"]] == [("rank", 0), ("total", 3), ("nodes", 2)]


@pytest.mark.parametrize(("options", "last"), [(["--host", "local"], 1), (["--nodes", "2", "--cpus", "2"], 3)])
@pytest.mark.slow
def test_a_failing_rank_ends_the_others_and_its_log_is_shown(user, cluster, options, last):
    user.write("job.py", ONE_FAILS)

    run = user.json("run", "job.py", "--gpus", "2", "--torchrun", *options, status=1)

    assert (run["exit_code"], run["reason"]) == (1, f"rank {last} failed first: ValueError: bad shard")
    assert f"[rank {last}] I am {last} of {last + 1} at 1" in user.read(run["note"])
    assert "bad shard" in user.read(f"{run['dir']}/files/ranks/rank-{last}.log")


def test_the_service_can_run_on_the_login_node_itself(user, cluster):
    user.profile("local", python=str(cluster.python), workdir=f"{user.shared}/here", slurm={"gpu_type": "v100"})
    pid = (cluster.state / "pid").read_text().split()[0]
    user.program = ["nsenter", "-t", pid, "--pid", "--mount", "--net", "--uts", f"--wdns={user.root}", *user.program]

    assert user.json("run", "job.py", "--host", "local")["environment"]["node"] == "node1"


@pytest.mark.slow
@pytest.mark.parametrize("accounting", ["0", "1"])
def test_time_limit_memory_and_node_failure_are_told_apart_after_slurm_has_forgotten(user, accounting):
    with running_cluster(TESTBED_ACCOUNTING=accounting, TESTBED_MIN_JOB_AGE="2") as cluster:
        cluster.serve(user)
        user.profile("cluster", slurm={"gpu_type": "p100", "cpus": 2, "extra": ["--no-requeue"]})
        user.write("hungry.py", "import time; data = b'x' * 2**29; time.sleep(600)")
        ids = [user.start_gated("--time", "1"), user.json("run", "hungry.py", "--memory", "200M", "--detach")["id"]]
        ids.append(user.start_gated("--gpu-type", "l40s", gate="doomed"))
        user.await_start("doomed")
        cluster.as_root("scontrol", "update", "node=node3", "state=down", "reason=test")
        eventually(lambda: not cluster.run("squeue", "-h", "-t", "all"), 300)

        runs = [user.json("wait", run_id, status=1) for run_id in ids]

    assert [(run["state"], run["advice"][0]["rule"]) for run in runs] == [
        ("timed_out", "time_limit"),
        ("failed", "killed_for_memory"),
        ("lost", "lost"),
    ]
    assert runs[0]["findings"][0]["key"] == "early"


@pytest.mark.slow
def test_a_docker_image_is_pulled_once_and_the_job_runs_inside_it(user, cluster):
    tool = CACHE / "apptainer/bin"
    need((tool / "apptainer").exists(), "Apptainer, as .ci/run installs it")
    layer = user.shared / "layer.tar.gz"
    subprocess.run(f"tar -C {base_rootfs()} --exclude=./dev/* -c . | gzip -1 > {layer}", shell=True, check=True)
    registry = shutil.copy(CHECKOUT / "tests/support/registry.py", user.shared)
    cluster.as_root("sh", "-c", f"setsid -f python3 {registry} 5000 {layer} >{user.shared}/served 2>&1")
    eventually((user.shared / "served").read_text)
    # An ordinary user cannot mount an image where /dev/fuse is root's.
    env = {"PATH": f"/usr/bin:/bin:{tool}", "APPTAINER_UNSQUASH": "1", "APPTAINER_NOHTTPS": "1"}
    user.profile(
        "cluster", python=None, env=env, slurm={"gpu_type": "v100", "image": "docker://127.0.0.1:5000/base:v1"}
    )
    user.write("job.py", "import os; print(os.path.exists('/.singularity.d'), os.environ['CUDA_VISIBLE_DEVICES'])")

    first, second = (user.type("run", "job.py") for _ in range(2))

    assert "Pulling" in first.stderr
    assert "Pulling" not in second.stderr
    assert re.search(r"^True \d$", second.stderr, re.M)
    assert "apptainer exec --nv" in user.type("run", "job.py", "--dry-run").stdout
