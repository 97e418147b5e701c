import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from agent import Service
from agent.core.placeholders import held
from support import CHECKOUT, CORPUS, need
from support.forks import ForkServer
from support.gpus import FakeGpus
from support.servers import running_cluster, running_engine
from support.sshd import PASSWORD, Sshd
from support.user import User, plain_environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests run side by side, and torch's idle threads spin.
os.environ["OMP_NUM_THREADS"] = "1"
# Each test has a new home, where matplotlib would scan all fonts again.
os.environ.setdefault("MPLCONFIGDIR", str(Path(__file__).parents[1] / ".matplotlib_cache"))

# These type each command into a new interpreter, since a fork would hide a missing import or an import cycle.
NEVER_FORKED = ("tests/contract/", "tests/packaging/", "tests/features/test_main_job.py")
# Each mark, and the fixtures and paths that give it to a test.
NEEDS = {
    "ssh": ({"box"}, ("tests/faults/test_campaign.py::test_the_campaign",)),
    "slurm": ({"slurm", "cluster"}, ("tests/hosts/test_slurm.py::test_time_limit",)),
    "docker": ({"engine", "container"}, ()),
    "torch": ({"conda"}, ("tests/kit/", "tests/catalog/", "tests/packaging/", "tests/features/test_main_job.py")),
}
# These take long or mostly wait. Started late, they would leave the cores idle at the end.
STARTED_FIRST = ("tests/hosts/test_slurm.py", "tests/faults/test_campaign.py", "tests/packaging/")


@pytest.fixture(autouse=True)
def forget_secrets():
    """Each test stands for a new process."""
    held.clear()


@pytest.fixture
def public():
    """A folder that the SSH account can use too, unlike `tmp_path`."""
    folder = Path(tempfile.mkdtemp(prefix="gpuexp-"))
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def product_forks():
    with closing(ForkServer([CHECKOUT / "tests/support/preload.py"], plain_environment())) as server:
        yield server


@pytest.fixture
def user(request, tmp_path, public, product_forks):
    """GPU_EXPERIMENT_TEST_NO_FORKS=1 gives every command a new interpreter."""
    is_new = request.node.nodeid.startswith(NEVER_FORKED) or os.environ.get("GPU_EXPERIMENT_TEST_NO_FORKS")
    user = User(tmp_path, public, forks=None if is_new else product_forks)
    yield user
    user.close()


@pytest.fixture
async def service(user, monkeypatch):
    """The user's workspace and environment, in this process."""
    for name in os.environ.keys() - user.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.setenv("BOX_PASSWORD", PASSWORD)
    monkeypatch.chdir(user.root)
    async with Service(user.root) as service:
        yield service


@pytest.fixture
def box(user, public):
    """An SSH server with a password, known to the user as the host `box`."""
    server = Sshd(public / "box").start()
    user.profile("box", **server.profile)
    user.env["BOX_PASSWORD"] = PASSWORD
    yield server
    server.stop()


@pytest.fixture(scope="session")
def slurm():
    """Accounting is off, and ended jobs are soon forgotten: the hardest site to follow a job on."""
    with running_cluster(TESTBED_MIN_JOB_AGE="2") as cluster:
        yield cluster


@pytest.fixture
def cluster(user, slurm):
    """A Slurm cluster behind an SSH login node, known to the user as the host `cluster`."""
    slurm.serve(user)
    yield slurm
    slurm.run("scancel", "--user", slurm.user)


@pytest.fixture(scope="session")
def engine():
    with running_engine() as engine:
        yield engine


@pytest.fixture
def container(user, engine):
    """A Docker engine, known to the user as the host `container`."""
    # The lock folder is the one place where a container can write for the test to see.
    user.shared = Path(tempfile.mkdtemp(dir=engine.locks))
    user.profile("container", **engine.profile)
    yield engine
    shutil.rmtree(user.shared)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks each test with what it needs, gives all the tests of a server to one worker, and starts long ones first."""
    for item in items:
        used = {*item.fixturenames, getattr(item, "callspec", None) and item.callspec.params.get("host")}
        for mark, (fixtures, paths) in NEEDS.items():
            if used & fixtures or item.nodeid.startswith(paths):
                item.add_marker(mark)
            if used & fixtures and mark in ("slurm", "docker"):
                item.add_marker(pytest.mark.xdist_group(mark))
    items.sort(key=lambda item: not item.nodeid.startswith(STARTED_FIRST))


@pytest.fixture(params=["local", "box", "container", "cluster"])
def host(request, user):
    """Each kind of host in turn, as the user's default."""
    if request.param != "local":
        request.getfixturevalue(request.param)
    user.write("gpu-experiment.toml", f'host = "{request.param}"\n')
    return request.param


@pytest.fixture
def gpus(user, public):
    """Host `local` with one idle stand-in GPU."""
    fake = FakeGpus(public / "gpus")
    user.profile("local", device="cuda", env={"PATH": f"{fake.folder}:{os.environ['PATH']}"})
    yield fake
    fake.close()


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of real tool output is not beside the checkout")
    return CORPUS


@pytest.fixture
def conda():
    """A conda like the rented box's, whose `myconda` has Python 3.9 and torch 2.0."""
    root = Path(os.environ.get("GPU_EXPERIMENT_TEST_CONDA", "/nonexistent"))
    need((root / "envs/myconda/bin/python").exists(), "GPU_EXPERIMENT_TEST_CONDA, as .ci/run sets it")
    return root


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The released source."""
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", "22abbdf"], capture_output=True)
    need(archive.returncode == 0, "the project's git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def released(user, release):
    """Options with which `user` types a command into the released version."""
    return {"env": user.env | {"PYTHONPATH": f"{release}:{release}/experiments"}}
