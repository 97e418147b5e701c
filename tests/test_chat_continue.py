"""A conversation goes on after its surroundings have changed, against a server that checks signed thinking."""

import asyncio
import copy
import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from agent.chat.session import Chat
from agent.hosts import passwords
from agent.tools import TOOLS, briefing
from support.chatting import Screen, send, serving
from support.messages_api import KEY, THINKING, Thought, reply

api = pytest.fixture(serving)
SECRET = "plum-tree-river"  # Nothing in its shape gives it away.
LOOK = ("list_runs", {})


class Later(datetime):
    @classmethod
    def now(cls):
        return datetime(2099, 3, 4, 12)


def stored(user):
    (path,) = user.root.glob("notebook/chats/*.json")
    return path.read_text()


CHANGES = {
    "val_loss 0.25": lambda user, _: user.write("MEMORY.md", "val_loss 0.25"),
    "Today is 2099-03-04": lambda _, patch: patch.setattr(briefing, "datetime", Later),
    "no Triton": lambda user, _: user.profile("local", constraints=["no Triton"]),
    "A newer tool": lambda _, patch: patch.setitem(TOOLS, "read", replace(TOOLS["read"], description="A newer tool")),
    "A newer rule": lambda _, patch: patch.setattr(briefing, "RULES", "A newer rule"),
    "claude-other": lambda user, _: user.write("gpu-experiment.toml", 'model = "claude-other"'),
    "opens with ***": lambda _, patch: patch.setenv("DOOR_PASSWORD", SECRET),
}
UPGRADE = "A newer tool"


@pytest.mark.parametrize(
    ("news", "resume"),
    [(news, resume) for news in CHANGES for resume in (True, False) if resume or news != UPGRADE],
    ids=lambda value: {True: "continued", False: "left open"}.get(value),
)
async def test_the_model_sees_what_changed_between_two_messages(user, service, api, monkeypatch, news, resume):
    api.script = [reply(LOOK), reply(Thought(redacted=True), "None yet."), reply(LOOK), reply("Still none.")]
    chat = Chat(service, Screen(), None, False, None)
    await chat.send(f"The door opens with {SECRET}. Any runs?")

    CHANGES[news](user, monkeypatch)
    answer = await (send(service, "And now?", resume=True) if resume else chat.send("And now?"))

    assert answer.reply == "Still none." and "None yet." in str(api.requests[-1])
    assert [news in str(request) for request in api.requests] == [False, False, True, True]


async def test_thinking_goes_back_while_nothing_changes_and_is_never_stored(user, service, api):
    api.script = [reply(Thought("one"), "\n", LOOK), reply(Thought("two"), "a", Thought("three"), "b"), reply("c")]
    chat = Chat(service, Screen(), None, False, None)

    await chat.send("first")
    await chat.send("second")

    assert [block["thinking"] for block in api.blocks(*THINKING)] == ["one", "two", "three"]
    assert "second" in stored(user) and "thinking" not in stored(user)


@pytest.mark.parametrize(
    "blocks",
    [
        (Thought(f"It is {SECRET}"), LOOK),
        (Thought(), f"It is {SECRET}", Thought(), LOOK),
        (Thought(), f"It is {SECRET}", LOOK),
        (Thought(), ("search_notebook", {"query": SECRET}), Thought(), LOOK),
        (Thought(), " ", Thought(), LOOK, LOOK),
        (Thought(), ("list_runs", "[1]"), Thought(), LOOK),
        (Thought(), LOOK, Thought()),
    ],
    ids=[
        "secret thought",
        "secret between",
        "secret after",
        "secret argument",
        "blank text",
        "bad call",
        "last thought",
    ],
)
async def test_a_reply_that_must_be_edited_does_not_end_the_turn(user, service, api, monkeypatch, blocks):
    monkeypatch.setenv("DOOR_PASSWORD", SECRET)
    api.script, screen = [reply(Thought("before"), LOOK), reply(*blocks), reply(Thought("after"), LOOK)], Screen()
    api.script.append(reply("Done."))

    answer = await send(service, screen=screen)

    assert [block["thinking"] for block in api.blocks(*THINKING)] == ["before", "after"]
    assert answer.reply.endswith("Done.") and SECRET not in f"{api.requests} {stored(user)} {answer} {screen.notices}"


async def test_a_password_learnt_during_a_turn_is_masked_in_all_that_came_before(user, service, api, monkeypatch):
    user.write("MEMORY.md", f"Log in with {SECRET}")
    api.script = [reply(Thought(f"So it is {SECRET}"), LOOK), reply(("list_hosts", {})), reply("Done.")]

    class LoggingIn(Screen):
        def notice(self, text):
            if "list_hosts" in text:
                monkeypatch.setattr("agent.masking.learnt", {*passwords.learnt, SECRET})

    await send(service, f"Try {SECRET}", screen=LoggingIn())

    assert str(api.requests[1]).count(SECRET) == 3 and SECRET not in f"{api.requests[2]} {stored(user)}"


async def test_cutting_a_long_memory_leaves_no_half_of_a_secret(user, service, api):
    user.write("MEMORY.md", "x" * (briefing.MEMORY_BYTES - 18) + f"\n{KEY}\n")
    api.script = [reply("Done.")]

    await send(service)

    assert "x\n(Cut here" in api.requests[0]["system"][1]["text"] and KEY[:10] not in str(api.requests)


async def test_a_chat_interrupted_between_two_calls_goes_on_the_next_day(user, service, api, monkeypatch):
    class Interrupting(Screen):
        def notice(self, text):
            if "list_hosts" in text:
                raise asyncio.CancelledError

    api.script = [reply(LOOK, ("list_hosts", {})), reply("Good morning.")]
    with pytest.raises(asyncio.CancelledError):
        await send(service, screen=Interrupting())
    monkeypatch.setattr(briefing, "datetime", Later)

    assert (await send(service, resume=True)).reply == "Good morning."
    assert api.results()[0]["runs"] == [] and "interrupted" in api.results()[1]


@pytest.mark.parametrize("ending", ["interrupted", "only-thinking"])
async def test_a_transcript_that_release_22abbdf_wrote_goes_on(user, service, api, monkeypatch, ending):
    old = (Path(__file__).parent / f"data/chat-22abbdf-{ending}.json").read_text()
    user.write("notebook/chats/old.json", old.encode())
    user.write("MEMORY.md", "val_loss 0.25")
    monkeypatch.setenv("DOOR_PASSWORD", SECRET)
    api.script = [reply(LOOK), reply("It went well.")]

    assert (await send(service, "昨晚的训练怎么样了？", resume=True)).reply == "It went well."

    assert '"signature"' in old and SECRET in old and SECRET not in f"{api.requests} {stored(user)}"
    assert "The door opens with ***" in str(api.requests[0]) and "val_loss 0.25" in str(api.requests[0]["system"])
    assert json.loads(stored(user))["format"] == 1


async def test_the_scripted_server_refuses_what_the_real_one_does(service, api):
    api.script = [reply(Thought("one"), LOOK), reply(LOOK), reply(LOOK), reply("Done.")]
    await send(service)
    sent = api.requests[-1]

    def refusal(edit):
        api.script, request = [reply("Accepted.")], copy.deepcopy(sent)
        edit(request, [message["content"] for message in request["messages"]])
        return getattr(api.answer("/v1/messages", KEY, request), "message", "accepted")

    assert refusal(lambda _, contents: contents[1].pop(0)) == "accepted"
    assert refusal(lambda _, contents: contents[5].pop(0)) == "accepted"
    assert "different conversation" in refusal(lambda _, contents: contents[3].pop(0))
    assert "different conversation" in refusal(lambda request, _: request["system"].pop())
    assert "different conversation" in refusal(lambda request, _: request["tools"].pop())
    assert "different conversation" in refusal(lambda _, contents: contents[0][0].update(text="edited"))
    assert "Invalid `signature`" in refusal(lambda _, contents: contents[1][0].update(thinking="***"))
    assert "tool_result" in refusal(lambda _, contents: contents[6][0].update(tool_use_id="other"))
    assert "end with a user" in refusal(lambda request, _: request["messages"].pop())
    assert "blank" in refusal(lambda _, contents: contents[6].append({"type": "text", "text": " "}))
