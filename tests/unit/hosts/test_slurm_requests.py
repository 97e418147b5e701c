"""From a request, or a job script's own directives, to what Slurm is asked for."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.replies import Cluster
from agent.core.sbatch import as_line, as_request, read_directives
from agent.core.slurm import Slurm
from agent.hosts.slurm import job, resolve

TYPES = ("nvidia_l40s", "nvidia_h100", "nvidia_h100_1g.10gb", "a100_40gb", "a100_80gb")
SITE = Cluster(gpu_types=[{"type": name, "total": 4, "free": 4, "per_node": 4} for name in TYPES], partitions=["gpu"])
WITHOUT_GPUS = Cluster(gpu_types=[], partitions=["gpu"])
WITHOUT_GRES = Cluster(gpu_types=[], partitions=["gpu"], gres=False)


@pytest.mark.parametrize(
    ("said", "meant"), [("l40s", "nvidia_l40s"), ("NVIDIA H100", "nvidia_h100"), ("1g.10gb", "nvidia_h100_1g.10gb")]
)
def test_types_are_matched_as_people_say_them(said, meant):
    assert resolve(Slurm(gpu_type=said), SITE, "site").gpu_type == meant


@pytest.mark.parametrize(
    ("site", "keys", "kind", "cause"),
    [
        (SITE, {"gpu_type": "a100"}, "gpu_type", "several GPU types"),
        (SITE, {"gpu_type": "l4"}, "gpu_type", "no GPU type"),
        (SITE, {}, "gpu_type", "needs a GPU type"),
        (SITE, {"gpu_type": "l40s", "gpus": 5}, "slurm", "the most is 4"),
        (SITE, {"gpu_type": "l40s", "partition": "gpus"}, "slurm", "Did you mean 'gpu'"),
        (WITHOUT_GPUS, {}, "slurm", "set gres = false"),
        (WITHOUT_GRES, {"gpu_type": "a100"}, "gpu_type", "choose GPUs by `partition`"),
    ],
)
def test_a_request_that_the_site_cannot_meet_names_the_cause(site, keys, kind, cause):
    with pytest.raises(LabError, match=cause) as raised:
        resolve(Slurm(**keys), site, "site")

    assert raised.value.kind == kind


@pytest.mark.parametrize(("site", "keys"), [(WITHOUT_GRES, {}), (WITHOUT_GPUS, {"gres": False})])
def test_a_job_without_gres_takes_whole_nodes(site, keys):
    script = job(resolve(Slurm(**keys), site, "site"), "run", "/work", "", "python", [], None)["script"]

    assert "#SBATCH --exclusive" in script
    assert "--gres=" not in script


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

    assert read_directives(written.encode(), "job") == directives
    assert as_request(directives)["nodes"] >= 1
