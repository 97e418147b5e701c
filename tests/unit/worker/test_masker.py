"""Masking a stream. Every value here is made up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.worker.secrets import Masker

PLAIN, HEX, HF = "Zq7x9Kp", "0f3a9c1d7e5b2a4c6d8e0f1a3b5c7d9e1f2a4b6c", "hf_" + "Abcd" * 8 + "xy"
PEM = "-----BEGIN RSA PRIVATE KEY-----\nTUFERSBVUCBGT1IgQSBURVNU\nTk9UIEEgS0VZ\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (f"using {HF}.", "using ***."),
        (f"Namespace(lr=0.1, wandb_key='{HEX}', seed=1)", "Namespace(lr=0.1, wandb_key='***', seed=1)"),
        (f'{{"api_key": "{HEX}"}}', '{"api_key": "***"}'),
        ("db:\n  password: hunter2\n", "db:\n  password: ***\n"),
        ("redis://:hunter2@cache", "redis://:***@cache"),
        (f"id {HEX}\n" * 20 + f"{HF}\n" + f"id {HEX}\n" * 20, f"id {HEX}\n" * 20 + "***\n" + f"id {HEX}\n" * 20),
        (f"key {PEM} end", "key *** end"),
        ("pin 123456, loss 0.123456 123456.5 step 1234", "pin ***, loss 0.123456 123456.5 step 1234"),
        (f"commit {HEX} 18234 tokens/s 0.6931471805599453 eos_token: <|endoftext|>", None),
        (f"token_checksum: {HEX} cls_pw=1.0 Acc@1 0.5", None),
        ("password = getpass()\ntoken = AutoTokenizer.from_pretrained(name)\nf(password=args.password)", None),
    ],
)
def test_a_log_loses_its_secrets_and_keeps_its_figures(printed, shown):
    assert Masker(["123456", "1234"]).whole(printed.encode()).decode() == (shown or printed)


@given(
    st.lists(st.sampled_from([HF, PEM, PLAIN, "two\nlines", f"token={HEX}", "password: x1y2", "ok", "x" * 17_000])),
    st.sampled_from([" ", "\n", "\r"]),
    st.lists(st.integers(1, 60), min_size=1),
)
def test_masking_does_not_depend_on_where_the_stream_is_cut(words, space, sizes):
    data, masker, shown, at = space.join(words[:6]).encode(), Masker([PLAIN, "two\nlines"]), b"", 0
    while at < len(data):
        size = 5000 if data[at : at + 5000] == b"x" * 5000 else sizes[at % len(sizes)] * (1 + len(data) // 5000)
        shown, at = shown + masker.feed(data[at : at + size]), at + size

    assert shown + masker.feed(b"") == masker.whole(data)


def test_a_quiet_stream_shows_its_unfinished_line_but_not_the_start_of_a_secret():
    masker = Masker([PLAIN])

    assert (masker.feed(b"50% Zq7"), masker.pause(), masker.feed(b"x9Kp\n")) == (b"", b"50% ", b"***\n")


def test_a_secret_is_masked_without_the_white_space_around_it():
    assert Masker(["planted\r"]).feed(b"token planted\n") == b"token ***\n"
