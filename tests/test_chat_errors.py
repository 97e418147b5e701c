"""Failures of the Messages API: those that pass are retried, and the others name their cause."""

import pytest

from agent import LabError
from support.chatting import Screen, send, serving
from support.messages_api import KEY, Failure, Page, reply

api = pytest.fixture(serving)
OVERLOADED = Failure(529, "Overloaded")


def limited(seconds):
    return Failure(429, "Too many tokens a minute. See the billing page.", headers={"retry-after": str(seconds)})


async def failure(service, **options):
    with pytest.raises(LabError) as caught:
        await send(service, **options)
    return caught.value


@pytest.mark.parametrize(
    "cut", [OVERLOADED, Failure(500, "Internal"), limited(0), "drop", True], ids=["529", "500", "429", "drop", "end"]
)
async def test_a_reply_that_breaks_off_goes_on_and_nothing_happens_twice(service, api, cut):
    look, screen = ("list_runs", {}), Screen()
    api.script = [reply(look), reply(look, cut=cut), reply("The first half", look, cut=cut), reply("and the rest.")]

    answer = await send(service, screen=screen)

    assert screen.printed == "The first half\nand the rest.\n" and answer.reply == "The first half\n\nand the rest."
    assert sum(notice.startswith("→") for notice in screen.notices) == 1 == len(api.results())
    said, asked = (block["text"] for block in api.blocks("text")[-2:])
    assert api.requests[1] == api.requests[2] and said == "The first half" and "without repeating" in asked
    assert answer.usage["input_tokens"] == 40


async def test_retries_back_off_obey_the_server_and_end(service, api):
    screen = Screen()
    api.script = [OVERLOADED, limited(30), Page(502, "Bad Gateway"), *[reply("So", cut=OVERLOADED)] * 2, reply("Here.")]

    error = await failure(service, screen=screen)

    assert api.waits_s == [1, 30, 4, 8] and "Overloaded\nTrying again in 1 s." in screen.notices[0]
    assert error.exit_status == 3 and "(overloaded_error): Overloaded" in error.message and "--continue" in error.hint
    assert (await send(service, resume=True)).reply == "Here."


@pytest.mark.parametrize(
    ("refusal", "kind", "status", "step"),
    [
        (Failure(401, "This key has expired"), "api_key", 2, "ANTHROPIC_API_KEY"),
        (Failure(403, "Request not allowed"), "forbidden", 2, "region"),
        (Failure(400, "Your credit balance is too low to access the API"), "billing", 2, "Add credit"),
        (Failure(400, "You have reached your specified workspace API usage limits"), "billing", 2, "raise the limit"),
        (Failure(402, "The card was declined"), "billing", 2, "billing page"),
        (Failure(429, "Paused until March", code="enforced_spend_limit_reached"), "billing", 2, "raise the limit"),
        (Failure(400, "prompt is too long: 1000001 tokens > 1000000 maximum"), "too_long", 2, "new chat"),
        (Failure(400, "the request exceeds the available context size"), "too_long", 2, "larger context"),
        (Failure(413, "Too many bytes"), "too_long", 2, "new chat"),
        (Failure(404, "No such route"), "base_url", 2, "ANTHROPIC_BASE_URL"),
        (Failure(400, "max_tokens: at most 8192"), "model", 2, "what the server names"),
        (limited(3600), "rate_limit", 3, "Wait 3600 s"),
    ],
    ids=lambda value: getattr(value, "message", ""),
)
async def test_a_refusal_has_the_servers_words_and_is_not_retried(service, api, refusal, kind, status, step):
    api.script = [refusal]

    error = await failure(service)

    assert (error.kind, error.exit_status, len(api.requests)) == (kind, status, 1)
    assert f"127.0.0.1 said (HTTP {refusal.status}): {refusal.message}" in error.message and step in error.hint


@pytest.mark.parametrize(
    ("sent", "kind", "said", "step"),
    [
        (Page(403, "<html><style>p {}</style><p>Blocked by IT</p></html>"), "forbidden", "): Blocked by IT", "proxy"),
        (Page(200, "<html>Welcome</html>"), "base_url", "sent text/html", "ANTHROPIC_BASE_URL"),
        (reply("So", cut=Failure(402, "No funds")), "billing", "(billing_error): No funds", "Add credit"),
        (reply("So", stop="model_context_window_exceeded"), "too_long", "context window", "new chat"),
        (reply(("list_runs", {}), stop="model_context_window_exceeded"), "too_long", "context window", "new chat"),
        (reply("No", stop="refusal"), "refusal", "against the policy", "new chat"),
        (Failure(401, f"{'x' * 385} {KEY}"), "api_key", "x ***", "gpu benchmark"),
    ],
    ids=["proxy", "web site", "in the stream", "full", "full in a call", "declined", "echoed key"],
)
async def test_other_answers_name_their_cause(service, api, sent, kind, said, step):
    api.script = [sent]

    error = await failure(service)

    assert (error.kind, len(api.requests)) == (kind, 1) and said in error.message and step in error.hint


@pytest.mark.parametrize(
    ("url", "said", "step"),
    [
        ("{}/v1", "/v1/v1/messages", "Remove /v1 from"),
        ("{}/v1/", "/v1/v1/messages", "Remove /v1 from"),
        ("{}/v1/messages", "Not found", "Remove /v1/messages from"),
        ("{}x", "Invalid port", "ANTHROPIC_BASE_URL"),
    ],
)
async def test_a_wrong_base_url_is_not_blamed_on_the_model(service, api, monkeypatch, url, said, step):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url.format(api.url))

    error = await failure(service)

    assert error.exit_status == 2 and said in error.message and step in error.hint


async def test_a_wrong_model_or_key_is_named_and_the_chat_then_goes_on(service, api, monkeypatch):
    error = await failure(service, model="clod")
    assert "no model 'clod'" in error.message and "--model" in error.hint

    with monkeypatch.context() as patch:
        patch.setenv("ANTHROPIC_API_KEY", "wrong")
        assert "refused the key" in (await failure(service, resume=True)).message

    api.script = [reply("Here.")]
    assert (await send(service, "not UTF-8: \udcff", resume=True)).reply == "Here."


async def test_a_server_that_is_down_is_named(service, api):
    api.shutdown()
    api.server_close()

    error = await failure(service)

    assert error.exit_status == 3 and "127.0.0.1 cannot be reached" in error.message and "network" in error.hint
