"""A site with two real clusters. The login node's own is `testbed`; `annex` has no GRES."""

import pytest

from support import eventually
from support.gpus import FakeGpus
from support.servers import running_cluster, wrap

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two clusters")]


@pytest.fixture(scope="module")
def two_clusters():
    with running_cluster(TESTBED_ACCOUNTING="1") as site:
        yield site


@pytest.fixture
def site(user, two_clusters):
    two_clusters.serve(user)
    user.write("gpu-experiment.toml", 'host = "cluster"')
    user.profile("cluster", slurm={"cluster": "annex"})
    user.write("job.sh", "echo $SLURM_CLUSTER_NAME")
    yield two_clusters
    for name in ("testbed", "annex"):
        two_clusters.run("scancel", "-M", name, "--user", two_clusters.user)
    eventually(lambda: not queue(two_clusters, "annex"))


def queue(site, name):
    return [line for line in site.run("squeue", "-M", name, "-h", "-o%j").splitlines() if "CLUSTER:" not in line]


@pytest.mark.parametrize(
    ("profile", "directive"),
    [
        ({"slurm": {"cluster": "annex"}, "setup": "export SLURM_CLUSTERS=testbed"}, ""),
        ({"slurm": {}, "setup": "export SLURM_CLUSTERS=annex"}, ""),
        ({"slurm": {}, "env": {"SBATCH_CLUSTERS": "annex"}}, ""),
        ({"slurm": {"cluster": "testbed"}}, "#SBATCH -M annex"),
        ({"slurm": {"cluster": "all", "partition": "whole", "gres": False}}, ""),
    ],
    ids=["key", "SLURM_CLUSTERS", "SBATCH_CLUSTERS", "directive", "all"],
)
def test_a_job_runs_on_the_cluster_that_was_chosen(user, site, profile, directive):
    user.profile("cluster", **profile)
    user.write("job.sh", f"{directive}\necho $SLURM_CLUSTER_NAME")

    run = user.json("run", "job.sh")

    assert user.read(f"{run['dir']}/log.txt") == "annex\n" and run["slurm"]["cluster"] == "annex"


def test_jobs_there_are_followed_listed_cancelled_and_accounted_for(user, site):
    running = user.start_gated()
    user.await_start()
    ours, theirs = user.start_gated(), user.start_gated()

    waiting = user.json("status", ours)
    assert waiting["state"] == "queued" and "on annex is pending" in waiting["reason"]
    assert {job["name"] for job in user.json("check")["cluster"]["jobs"]} == {running, ours, theirs}
    assert user.json("cancel", ours)["state"] == "cancelled" and set(queue(site, "annex")) == {running, theirs}

    site.run("scancel", "-M", "annex", "-n", theirs)
    eventually(lambda: "CANCELLED" in site.run("sacct", "-M", "annex", "-X", "--name", theirs))
    wrap(user, squeue="true")  # As it answers once MinJobAge has passed.
    assert user.json("wait", theirs, status=1)["state"] == "cancelled"


@pytest.mark.parametrize(
    "sbatch",
    ['$real "$@" >/dev/null; echo "sbatch: error: Socket timed out" >&2; exit 1', '$real "$@" | cut -d";" -f1'],
    ids=["time-out", "bare id"],
)
def test_a_job_is_found_whatever_sbatch_answers(user, site, sbatch):
    user.profile("cluster", slurm={"cluster": "testbed,annex", "partition": "whole", "gres": False})
    wrap(user, sbatch=sbatch)

    run_id = user.start_gated()

    assert queue(site, "annex") == [run_id] and user.json("status", run_id)["slurm"]["cluster"] == "annex"


def test_an_unknown_cluster_is_named(user, site):
    user.profile("cluster", slurm={"cluster": "anex"})

    error = user.error("run", "job.sh", status=3)

    assert "anex" in error["message"] and "`cluster`" in error["hint"]


def test_without_gres_a_run_takes_the_node_and_only_the_gpus_it_asked_for_and_never_the_cpu(user, site):
    user.profile("cluster", device="auto")
    user.write("job.sh", "echo $CUDA_VISIBLE_DEVICES")
    assert "annex1, shows no GPU" in user.json("run", "job.sh", status=1)["reason"]

    fake = FakeGpus(user.shared / "gpus")
    fake.show({}, {})
    fake.folder.chmod(0o777)
    tool = fake.folder / "nvidia-smi"
    tool.write_text("#!/usr/bin/python3\n" + tool.read_text().partition("\n")[2])
    user.profile("cluster", env={"PATH": f"{fake.folder}:/usr/bin:/bin"})
    run = user.json("run", "job.sh")

    assert run["device"] == {"kind": "cuda", "name": "Test GPU"} and run["environment"]["gpu_uuids"] == fake.uuids[:1]
    assert user.read(f"{run['dir']}/log.txt") == f"{fake.uuids[0]}\n"
    assert "OverSubscribe=NO" in site.run("scontrol", "-M", "annex", "show", "job", run["job_id"])
    assert "shows 2 GPU(s), and the run needs 3" in user.json("run", "job.sh", "--gpus", "3", status=1)["reason"]
