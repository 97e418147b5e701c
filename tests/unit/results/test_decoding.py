"""Logs and users' files are read in the encoding that they were written in."""

import pytest

from agent.core.text import decode


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("température 5 µs", "cp1252"),
        ("72 °C", "cp1252"),
        ("Größe 5", "cp1252"),
        ("validação: 0.9", "cp1252"),
        ("CPU和GPU", "gbk"),
        ("瑕疵 3", "gbk"),
        ("loss 好", "gbk"),
        ("準確率：93.5%", "gbk"),
        *(("显存 5 µs", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
def test_text_comes_back_as_it_was_written(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_binary_bytes_are_replaced():
    assert decode(b"a \xff b") == "a \ufffd b"
