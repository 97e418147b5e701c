"""The worker's own files on a host: locks, orders and signs of activity."""

import os
from types import SimpleNamespace

import pytest

from agent.worker import locks
from agent.worker.files import blobs
from agent.worker.folder import RunFolder
from agent.worker.locks import Pulse
from agent.worker.protocol import WorkerError


def test_a_lock_that_is_a_link_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "GPU_LOCKS", str(tmp_path / "locks"))
    os.close(locks.Locks("cuda", "").take("GPU-a"))
    assert (tmp_path / "locks").stat().st_mode & 0o7777 == 0o1777
    (tmp_path / "locks/GPU-b").symlink_to(tmp_path / "target")

    with pytest.raises(WorkerError):
        locks.Locks("cuda", "").take("GPU-b")
    assert not (tmp_path / "target").exists()


def test_sending_a_runs_files_keeps_the_host_from_being_idle(tmp_path):
    blobs.make_workdir(str(tmp_path))

    blobs.put(SimpleNamespace(body=b"x"), str(tmp_path), "digest", "upload", 0, last=False)

    assert Pulse.of_host(str(tmp_path)).age_s < 60


def test_the_first_releases_order_gains_the_keys_that_it_lacks(tmp_path):
    (tmp_path / "spec.json").write_text('{"job": {"own": null}, "hooks": null, "grace_s": 5}')

    order = RunFolder(tmp_path).order

    assert order["job"] == {"own": None, "cluster": None, "without_gres": False}
    assert (order["hooks"], order["views"], order["grace_s"]) == (None, {}, 5)
