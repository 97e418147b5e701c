"""A user's own job script keeps its directives."""

import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.sbatch import as_line, as_request, read_directives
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
    assert re.match("/cuda a b\n", seen) and re.fullmatch(r"( +2 \S+\n){2}", user.read(f"{run['dir']}/log.txt"))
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

    assert run["state"] == "cancelled" and user.json("fetch", run_id)["files"] == ["saved0", "saved1"]


@pytest.mark.parametrize(
    ("line", "nodes", "gpus"),
    [
        ("--gres=gpu", 1, 1),
        ("-N2-4 --gres=nsight:1,gpu:a100:2", 4, 2),
        ("--nodes 2 -G h100:8", 2, 4),
        ("-n 6 --gpus-per-t=1", 1, 6),
    ],
)
def test_the_gpus_that_it_asks_for_are_counted(line, nodes, gpus):
    request = as_request(read_directives(f"#SBATCH {line}".encode(), "job"))

    assert (request["nodes"], request["gpus"]) == (nodes, gpus)


@pytest.mark.parametrize("line", ["--array=1-4", "-a 1-4", "--arr=1", "stray", '--comment="open'])
def test_a_directive_that_cannot_be_kept_is_refused(line):
    with pytest.raises(LabError, match="job"):
        read_directives(f"#!/bin/bash\n#SBATCH {line}".encode(), "job")


@given(st.text("-=abNgres:pu 12,'\"#\\"))
def test_directives_survive_being_written_out_again(line):
    directives = []
    with suppress(LabError):
        directives = read_directives(f"#SBATCH --comment=x {line}".encode(), "job")
    written = "".join(f"#SBATCH {as_line(directive)}\n" for directive in directives)

    assert read_directives(written.encode(), "job") == directives and as_request(directives)["nodes"] >= 1
