"""Patches that we write apply with git, and those that models write apply despite their line numbers."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.workflows.studies.diffs import apply_patch, diff_of

TEXTS = st.lists(st.sampled_from(["a", "b", "", "  c", "好", "-- x"]), min_size=1, max_size=12).map("\n".join)


@given(TEXTS, TEXTS)
def test_a_diff_applies_to_what_it_was_made_from(before, after):
    files = {"f.py": before.encode()}
    patch = diff_of({"f.py": after.encode()}, files).decode()

    if before != after:
        assert apply_patch(patch, str, files.get) == {"f.py": after.encode()}


def test_git_applies_a_diff_of_awkward_files(tmp_path):
    before = {"a b.py": b"x\r\ny\r\n", "gbk.py": "# 好\nx".encode("gbk"), "new/模块.py": None}
    after = {"a b.py": b"x\r\nz\r\n", "gbk.py": "# 好\ny".encode("gbk"), "new/模块.py": b"n\n"}
    for name in ("a b.py", "gbk.py"):
        (tmp_path / name).write_bytes(before[name])

    subprocess.run(["git", "apply"], input=diff_of(after, before), cwd=tmp_path, check=True)

    assert {name: (tmp_path / name).read_bytes() for name in after} == after


def test_a_models_fenced_patch_with_wrong_numbers_keeps_the_files_line_endings():
    patch = "```diff\n--- m.py\n+++ m.py\n@@ -40,9 +40,1 @@\n one\n\n-two\n+2\n```\n"

    assert apply_patch(patch, str, {"m.py": b"one\r\n\r\ntwo\r\n"}.get) == {"m.py": b"one\r\n\r\n2\r\n"}


@pytest.mark.parametrize(
    "patch",
    [
        "make it faster",
        "--- a/m.py\n+++ b/m.py\n@@\n-y\n+z",
        "--- a/m.py\n+++ b/m.py\n@@\n-x\n+z",
        "--- a/m.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x",
        "--- a/n.py\n+++ b/n.py\n@@\n-x\n+z",
    ],
)
def test_a_patch_that_does_not_fit_exactly_once_is_refused(patch):
    with pytest.raises(LabError) as refusal:
        apply_patch(patch, str, {"m.py": b"x\nx\n"}.get)

    assert refusal.value.kind == "patch"
