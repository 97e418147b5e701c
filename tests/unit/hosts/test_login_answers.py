"""Which of the answers that a person types at a login are masked afterwards."""

import asyncio

import pytest

from agent.core.profile import parse_profile
from agent.core.secrets import learnt, printed_passwords
from agent.core.workspace import Workspace
from agent.hosts.transports.base import LoginState
from agent.hosts.transports.ssh.answers import Answers


@pytest.fixture(autouse=True)
def forget_passwords():
    yield
    learnt.clear()


async def test_a_password_of_digits_is_masked_but_a_one_time_code_is_not(tmp_path):
    workspace = Workspace(tmp_path)
    state = LoginState(workspace, ask=lambda prompt, _: "755224" if "code" in prompt else "83920174")

    async with asyncio.timeout(10) as deadline:
        answers = Answers(parse_profile("far", {"address": "far"}), state, deadline)
        await answers.answer("Password")
        await answers.answer("Verification code:")

    assert "83920174" in printed_passwords(workspace)
    assert "755224" not in printed_passwords(workspace)
