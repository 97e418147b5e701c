"""Writing a generated block changes none of the user's bytes, and printed text stays text."""

import codecs
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agent import LabError
from agent.notes.blocks import BEGIN, END, as_written, extract, merge
from agent.notes.render import code_span, escape

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
OWN_BYTES = st.binary().filter(lambda own: b"gpu-experiment:" not in own)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("head", "rest"),
    [
        (b"", b"- mine\n# Later\n"),
        (codecs.BOM_UTF8, b"mine \xff\n"),
        (b"# Memory\n\n", b"## Mine\n"),
        (b"Memory\n======\n", b"mine\n"),
        (codecs.BOM_UTF8 + b"---\nname: a\n# why\n---\n\n# Memory\n", b"mine\n---\n"),
        (b"+++\nname = 1\n+++\n", b"mine\n"),
        (b"", b"---\n" + b"between two rules\n" * 150 + b"---\n"),
        (b"", b"# " + b"long " * 5000 + b"\n"),
    ],
    ids=range(8),
)
def test_memorys_block_comes_after_only_what_must_be_first(head, rest, newline):
    head, rest = (text.replace(b"\n", newline) for text in (head, rest))
    block = newline.join([BEGIN, b"new", END, b"", b""])
    late = merge(head + rest, "old", "MEMORY.md") + b"after"

    assert merge(head + rest, "new", "MEMORY.md", at_start=True) == head + block + rest
    moved = merge(late, "new", "MEMORY.md", at_start=True)
    assert moved == head + block + rest + newline + b"after" == merge(moved, "new", "MEMORY.md", at_start=True)


@given(st.lists(st.sampled_from([b"---", b"# T", b"===", b"\n", b"\r\n", b"\r", b" ", b"x", b"\xff"])).map(b"".join))
def test_putting_the_block_first_only_inserts(own):
    merged = merge(own, "body", "MEMORY.md", at_start=True)

    assert own.startswith(merged.partition(BEGIN)[0].rstrip(b"\r\n"))
    assert own.endswith(merged.partition(END)[2].lstrip())
    assert b"".join(re.split(rb"(?s)%b.*%b|\s" % (BEGIN, END), merged)) == b"".join(own.split())
    assert merge(merged, "body", "MEMORY.md", at_start=True) == merged


@pytest.mark.parametrize(
    "lines",
    [[END], [END, BEGIN], [BEGIN, BEGIN, END], [BEGIN, END[:-2]], [BEGIN[1:], END[1:]], [BEGIN + b" mine", END]],
)
def test_no_damage_to_the_markers_is_guessed_at(lines):
    with pytest.raises(LabError) as raised:
        merge(b"\n".join(lines), "body", "MEMORY.md")

    assert raised.value.kind == "damaged_marker"


@given(
    OWN_BYTES.filter(lambda own: own[:2] not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
    OWN_BYTES,
    st.lists(
        st.lists(st.text() | st.sampled_from([BEGIN.decode(), END.decode()])).map("\n".join), min_size=2, max_size=2
    ),
)
def test_merging_changes_only_the_block(before, after, bodies):
    once = merge(before, bodies[0], "note") + after
    twice = merge(once, bodies[1], "note")

    assert twice.startswith(before)
    assert twice.endswith(after)
    assert twice == merge(before, bodies[1], "note") + after or b"\n" not in before
    assert merge(twice, bodies[1], "note") == twice


PIECES = [BEGIN, END, codecs.BOM_UTF8, *b"\n,\r\n,\r, ,\t,<!--,-->,gpu-experiment:,x,\xff".split(b",")]


JUMBLE = st.lists(st.sampled_from(PIECES), max_size=8).map(b"".join)


@given(JUMBLE, JUMBLE, JUMBLE, st.booleans(), JUMBLE.map(lambda body: body.decode(errors="replace")))
@example(b"", b"", b"", False, "\r" + END.decode())
def test_any_jumble_of_markers_is_either_refused_or_read_back(before, inside, after, has_block, body):
    existing = before + (b"\n" + BEGIN + b"\n" + inside + b"\n" + END + b"\n") * has_block + after
    try:
        merged = merge(existing, body, "note")
    except LabError as error:
        assert error.kind == "damaged_marker"
        return

    read, line = extract(merged, "note")
    assert read.split() == as_written(body).split()
    assert BEGIN in merged.split(b"\n")[line - 2]
    assert merge(merged, body, "note") == merged
    if extract(existing, "note") is None:
        assert merged.startswith(existing)


@given(st.text("ab1 *_`[]()<>|&#;!\\~$-+={}%中", min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_any_text_stays_text_in_a_table(text):
    for written in (escape(text), code_span(text)):
        cell = [token for token in MARKDOWN.parse(f"| h |\n|---|\n| {written} |") if token.type == "inline"][-1]
        assert {child.type for child in cell.children} <= {"text", "code_inline"}
        assert "".join(child.content for child in cell.children) == text
