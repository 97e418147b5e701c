"""How `audit` reads the links and lines of a generated block."""

import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agent.notes.render import code_block, code_span, escape
from agent.workflows.audit.inspection import dead_links, differing_lines


@given(st.text("a1 []()!`\\\n<|", max_size=25))
def test_only_real_links_are_checked(text):
    body = (
        f"{escape(text)} {code_span(text)} [{escape(text)}](real.md)\n\n{code_block(text + '[a](b)')}\n\n![a](last.png)"
    )

    found = [target for _, target in dead_links(body, Path("/nonexistent/note.md"))]

    assert found == re.findall('(?:href|src)="(.*?)"', MarkdownIt().render(body))


def test_a_secret_that_was_masked_is_no_mismatch_but_a_figure_beside_it_is():
    assert list(differing_lines(r"key\_\*\*\* 5", r"key\_hunter22 5")) == []
    assert list(differing_lines(r"key\_\*\*\* 6", r"key\_hunter22 5"))
