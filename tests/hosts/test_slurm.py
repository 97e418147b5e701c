"""What is particular to Slurm, against a real cluster. The shared stories are in test_runs.py."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.replies import Cluster
from agent.hosts.slurm import Slurm, resolve
from agent.worker import jobs
from agent.worker import slurm as tools
from agent.worker.folder import RunFolder
from support import CHECKOUT, eventually, need
from support.servers import CACHE, base_rootfs, running_cluster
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


@pytest.fixture(autouse=True)
def on_the_cluster(user):
    user.write("gpu-experiment.toml", 'host = "cluster"')
    user.write("job.py", "import os; print(os.getenv('CUDA_HOME'), os.getenv('FROM_SETUP'), os.getenv('FROM_ENV'))")


def wrap(user, **scripts):
    """Put bash in front of Slurm's own commands, which it can call as $real."""
    (user.shared / "bin").mkdir(exist_ok=True)
    for name, script in scripts.items():
        path = user.shared / "bin" / name
        path.write_text(f"#!/bin/bash\nreal=/usr/bin/{name}\necho {name} >> {user.shared}/calls\n{script}\n")
        path.chmod(0o755)
    user.profile("cluster", env={"PATH": f"{user.shared}/bin:/usr/bin:/bin"})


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
    assert directives >= {"--account=lab", "--exclusive"} and "module load cuda/12.4 gcc" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert user.json("runs") == [] and not (user.shared / "work").exists()


@pytest.mark.slow
def test_a_request_that_cannot_be_met_is_refused(user, cluster):
    assert "h100, nvidia_h200, nvidia_l40s, p100, v100" in user.error("run", "job.py", "--gpu-type", "a100")["hint"]
    assert "--torchrun" in user.error("run", "job.py", "--nodes", "2")["hint"]
    assert "for Slurm" in user.error("run", "job.py", "--host", "local", "--memory", "1G")["message"]
    assert user.error("run", "job.py", "--modules", "a; touch b")["kind"] == "usage"
    assert '"01:00:00"' in user.error("run", "job.py", "--time", "1h")["message"]
    assert user.json("runs") == []

    assert "Memory specification" in user.error("run", "job.py", "--memory", "9T")["message"]
    assert user.json("status", "last")["state"] == "failed" and len(user.json("clean")["removed"]) == 1

    user.profile("cluster", device="cuda")
    assert "shows no GPU" in user.json("run", "job.py", status=1)["reason"]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"gpu_type": "l40s"}, "nvidia_l40s"),
        ({"gpu_type": "NVIDIA H100"}, "nvidia_h100"),
        ({"gpu_type": "1g.10gb"}, "nvidia_h100_1g.10gb"),
        ({"gpu_type": "a100"}, "several GPU types"),
        ({"gpu_type": "l4"}, "no GPU type"),
        ({}, "needs a GPU type"),
        ({"gpu_type": "l40s", "gpus": 5}, "the most is 4"),
        ({"gpu_type": "l40s", "partition": "gpus"}, "Did you mean 'gpu'"),
    ],
)
def test_types_are_matched_as_people_say_them(request_, expected):
    names = ("nvidia_l40s", "nvidia_h100", "nvidia_h100_1g.10gb", "a100_40gb", "a100_80gb")
    site = Cluster(
        gpu_types=[{"type": name, "total": 4, "free": 4, "per_node": 4} for name in names], partitions=["gpu"]
    )

    try:
        assert resolve(Slurm(**request_), site, "site").gpu_type == expected
    except LabError as error:
        assert expected in str(error)


def test_a_real_sites_sinfo_is_counted_by_node(corpus):
    expected = json.loads((corpus / "expected.json").read_text())["files"]["slurm/sinfo-gres.txt"]

    types, _ = tools.parse_gpu_types((corpus / "slurm/sinfo-gres.txt").read_text(), None)

    assert sum(found["total"] for found in types) == expected["gpu_total"]
    assert 0 < sum(found["free"] for found in types) <= expected["gpu_total"] - expected["gpu_used"]


@given(st.text() | st.text("gpu:a1(),S \nidle"))
def test_any_sinfo_output_gives_sane_counts(text):
    assert all(0 <= found["free"] <= found["total"] for found in tools.parse_gpu_types(text, None)[0])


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

    assert user.read(f"{run['dir']}/log.txt") == "/cuda-12.4 1 env\n" and run["job_id"] in user.read(run["note"])
    assert failed["state"] == "failed" and "cudaa" in failed["reason"]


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


@pytest.mark.parametrize(
    ("said", "state"),
    [
        ("gpu-experiment: done", "cancelled"),
        ("srun: Job step aborted", "lost"),
        ("srun: error: Node failure on node3\ngpu-experiment: srun failed", "lost"),
        ("*** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "cancelled"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "failed"),
    ],
)
def test_a_stopped_job_that_slurm_has_forgotten_is_judged_by_its_last_attempts_output(
    tmp_path, monkeypatch, said, state
):
    """Endings that the test bed cannot make on demand."""
    monkeypatch.setattr(tools, "output", lambda *words: "")
    folder = RunFolder.of(str(tmp_path), "run")
    folder.path.mkdir(parents=True)
    folder.write("job.json", {"id": "7", "at": 0})
    folder.write("stopped.json", {"attempt": 2, "ended_at": 1})
    (folder.path / "slurm.log").write_text(f"DUE TO TIME LIMIT\ngpu-experiment: attempt\n{said}\n")

    assert jobs.status(folder)["state"] == state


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
    assert user.read(f"{run['dir']}/log.txt") == "started\nstarted\nfinished\n" and "requeued" in user.read(run["note"])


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

    assert "Pulling" in first.stderr and "Pulling" not in second.stderr
    assert re.search(r"^True \d$", second.stderr, re.M)
    assert "apptainer exec --nv" in user.type("run", "job.py", "--dry-run").stdout
