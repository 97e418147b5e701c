"""What a run costs on the link, counted rather than timed."""

import os
from contextlib import closing

import pytest

from agent.core.errors import HostError
from agent.hosts import channel
from support.proxy import Proxy


@pytest.fixture
async def trips(service, monkeypatch):
    """The first operation of each round trip. One begins whenever the client sends with no reply still owed to it."""
    send, trips = channel.Channel.send, []

    def counting(self, operation, *arguments, **keywords):
        if not self._calls:
            trips.append(operation)
        return send(self, operation, *arguments, **keywords)

    await service.exec("true")
    monkeypatch.setattr(channel.Channel, "send", counting)
    return trips


async def test_a_run_takes_three_round_trips_and_a_status_one(user, service, trips):
    user.write("job.py", "open('result.json', 'w').write('1')")
    user.write("slow/slow.py", "import time; time.sleep(600)")
    for start in ("put", "start"):
        trips.clear()
        assert (await service.run("job.py")).findings[0].value == 1
        assert trips == ["lacking", start, "sync"]
    run = await service.run("slow/slow.py", detach=True)
    trips.clear()
    await service.status(run.id)
    assert trips == ["sync"]


async def test_a_new_shell_script_is_checked_by_the_host_in_the_same_three_round_trips(user, service, trips):
    user.write("job.sh", "echo new")

    assert (await service.run("job.sh")).state == "succeeded"
    assert trips == ["lacking", "put", "sync"]


async def test_a_rerun_sends_no_file_again_and_not_the_script_either(user, box, service):
    user.write("job.sh", f"# {os.urandom(100_000).hex()}")
    for name, size in {"small.bin": 200_000, "large.bin": 2_000_000}.items():
        user.write(name, os.urandom(size))
    with closing(Proxy(box.port)) as proxy:
        user.profile("box", port=proxy.port)
        await service.run("job.sh", "box")
        first = proxy.bytes_up

        assert (await service.run("job.sh", "box")).state == "succeeded"

    assert first > 2_400_000
    assert proxy.bytes_up - first < 10_000


def test_a_damaged_cache_of_the_compiled_worker_is_passed_over(user):
    user.json("run", "--command", "true")
    (cache,) = user.home.glob(".gpu-experiment/blobs/worker-*")
    cache.write_bytes(cache.read_bytes()[:5000])

    assert user.json("run", "--command", "true")["state"] == "succeeded"
    assert cache.stat().st_size > 5000


async def test_a_supervisor_that_cannot_start_is_reported_though_nobody_waited_for_it(user, service):
    user.write("job.py", "")
    user.profile("local", env={"PYTHONHOME": "/nonexistent"})

    with pytest.raises(HostError, match="The supervisor exited"):
        await service.run("job.py")

    assert (await service.stored("last")).state == "failed"
