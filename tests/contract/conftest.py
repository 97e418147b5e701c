import subprocess

import pytest

from support import CHECKOUT, need

RELEASE = "22abbdf"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The released source."""
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], capture_output=True)
    need(archive.returncode == 0, "the project's git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def released(user, release):
    """Options with which `user` types a command into the released version."""
    return {"env": user.env | {"PYTHONPATH": f"{release}:{release}/experiments"}}
