"""Parameters as people type them."""

import ast
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuexp.kinds import Kind
from gpuexp.signature import as_typed


def kind(annotation):
    return Kind.from_annotation(ast.parse(annotation, mode="eval").body)


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        *(("tuple[int, ...]", text, (1, 10)) for text in ("[1,10]", "(1, 10,)", " 1,10", "［１，１０］", [1, 10.0])),
        ("tuple[int, ...]", "7", (7,)),
        ("tuple[int, ...]", "【1、10】", (1, 10)),
        ("tuple[str, ...]", "[“a,b”，‘c’]", ("a,b", "c")),
        ("float", "1e−3", 0.001),
        ("int", "7e9", 7_000_000_000),
        ("int", "2**10", 1024),
        ("int", "007", 7),
        ("float", "-1/4", -0.25),
        ("bool", "False", False),
        ("str", " ０1 ", " ０1 "),
        ("Literal[8, 16]", "16", 16),
        ("tuple[str, int]", "['a,b', 2]", ("a,b", 2)),
        ("tuple[tuple[int, int], ...]", "[[1,2]]", ((1, 2),)),
    ],
)
def test_a_typed_value_gets_its_type(annotation, typed, value):
    assert repr(kind(annotation).coerce(typed)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "typed"),
    [
        *(("int", text) for text in ("1.5", True, "", "1,000", "9**9**9", "(" * 999, "__import__('os')")),
        *(("float", text) for text in ("nan", "1e999", "0,5", None, "1/0", "(-1)**0.5")),
        *(("tuple[int, ...]", text) for text in ("[]", "[1,2", "1 2", {"a": 1})),
        *(("tuple[int, ...]", text) for text in ("1,000", "[512,1,024]", "1-10", "1#2")),
        ("tuple[int, int]", "[1]"),
        ("bool", "maybe"),
    ],
)
def test_a_wrong_value_is_refused(annotation, typed):
    with pytest.raises(ValueError):
        kind(annotation).coerce(typed)


@given(
    st.lists(
        st.tuples(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text("ab ,[]'中")), min_size=1
    )
)
def test_the_command_in_a_note_gives_back_the_same_values(rows):
    assert kind("tuple[tuple[int, float, str], ...]").coerce(as_typed(rows)) == tuple(rows)


@given(st.text("[](),'\"019.e*-x ，"))
def test_any_text_gives_integers_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert {type(item) for item in kind("tuple[int, ...]").coerce(text)} == {int}
