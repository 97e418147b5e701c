"""A lock that another process holds delays only the call that needs it."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from agent.core.files import locked
from support.user import GATED


@contextmanager
def held_until_the_loop_has_turned(folder):
    """Yields an event for the loop to set. A blocked loop cannot, so the lock is then given up after a while."""
    taken, turned, in_time = threading.Event(), threading.Event(), []

    def hold():
        with locked(folder):
            taken.set()
            in_time.append(turned.wait(10))

    holder = threading.Thread(target=hold)
    holder.start()
    taken.wait()
    yield turned
    holder.join()
    assert in_time == [True]


@pytest.mark.parametrize("call", ["status", "cancel", "forget", "run"])
async def test_a_held_lock_does_not_block_the_event_loop(user, service, call):
    user.write("gated.py", GATED)
    user.profile("local", agent_max_minutes=5)
    run = await service.run("gated.py", arguments=[str(user.shared / "gate")], detach=True)
    if call == "forget":
        await service.cancel(run.id)
    folder = service.workspace.runs if call == "run" else user.root / run.dir

    with held_until_the_loop_has_turned(folder) as turned:
        work = service.for_model().run("gated.py", detach=True) if call == "run" else getattr(service, call)(run.id)
        task = asyncio.ensure_future(work)
        await asyncio.sleep(0.5)
        turned.set()

    await task
