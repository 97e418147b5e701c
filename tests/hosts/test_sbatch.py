"""A user's own job script keeps its directives."""

import re

import pytest

from support import eventually

JOB = """\
#!/bin/bash
#SBATCH -J theirs -o theirs.out   # both are the run's
#SBATCH -N 2 --ntasks-per-node=2
#SBATCH --gres gpu:h100:1
#SBATCH --mem-per-cpu=100M --time=00:09:00
#SBATCH --comment="two words"
module load cuda/12.4
cd "$SLURM_SUBMIT_DIR"
echo "$CUDA_HOME" "$1" > seen.txt
scontrol show job "$SLURM_JOB_ID" >> seen.txt
srun hostname | sort | uniq -c
#SBATCH --exclusive
"""


def test_a_job_script_keeps_its_directives_and_starts_its_own_steps(user, cluster):
    (user.shared / "cuda").mkdir()
    (user.shared / "cuda/12.4").write_text("#%Module\nsetenv CUDA_HOME /cuda\n")
    site = {"partition": "gpu", "gpu_type": "p100", "memory": "100M"}
    user.profile("cluster", slurm=site, env={"MODULEPATH": str(user.shared)})
    user.write("job.sbatch", JOB)

    run = user.json("run", "job.sbatch", "--host", "cluster", "--time", "00:07:00", "--", "a b")

    seen = user.read(f"{run['dir']}/files/seen.txt")
    assert re.match("/cuda a b\n", seen)
    assert re.fullmatch(r"( +2 \S+\n){2}", user.read(f"{run['dir']}/log.txt"))
    for fact in ("TimeLimit=00:07:00", "gpu:h100:1", "MinMemoryCPU=100M", "Comment=two words", "Partition=gpu"):
        assert fact in seen
    assert (run["nodes"], run["gpus"], run["slurm"]["gpu_type"]) == (2, 1, "h100")


@pytest.mark.slow
def test_the_tasks_of_a_cancelled_job_script_have_time_to_save(user, cluster):
    task = (
        f"trap 'sleep 1; touch saved$SLURM_NODEID; exit' TERM; echo up >> {user.shared}/gate.starts; sleep 600 & wait"
    )
    user.write("task.sh", task)
    user.write("job.sbatch", "#SBATCH -N 2 --gres=gpu:h100:1\nsrun bash task.sh")
    run_id = user.json("run", "job.sbatch", "--host", "cluster", "--detach")["id"]
    eventually(lambda: len(user.starts()) == 2)

    run = user.json("cancel", run_id)

    assert run["state"] == "cancelled"
    assert user.json("fetch", run_id)["files"] == ["saved0", "saved1"]
