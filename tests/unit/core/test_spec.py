"""`RunSpec` and the message catalogue."""

import string
import tomllib

import pytest

from agent.core.messages import joined, message
from agent.core.spec import RunSpec
from support import CHECKOUT


def test_every_field_has_an_option():
    assert RunSpec.options().keys() == RunSpec.model_fields.keys()


def test_only_what_can_change_a_result_makes_two_specs_differ():
    other = RunSpec(timeout_s=5, allow_busy=True, why="x", lang="zh", seed=1, metrics={"loss": "(.)"})

    assert RunSpec().diff(other) == ["metrics", "seed"]


def test_a_spec_is_written_as_it_would_be_typed():
    spec = RunSpec(
        parameters={"ops": [1, 2]}, torchrun=True, timeout_s=1234567, seed=0, data=["a", "b"], arguments=["-x"]
    )

    assert (
        " ".join(spec.command_line()) == "--data a --data b --set ops=[1,2] --torchrun --seed 0 --timeout 1234567 -- -x"
    )


@pytest.mark.parametrize("topic", sorted(CHECKOUT.glob("agent/core/messages/*.toml")), ids=lambda path: path.stem)
def test_every_message_has_both_languages_as_format_strings(topic):
    for name, texts in tomllib.loads(topic.read_text("utf-8")).items():
        assert texts.keys() == {"en", "zh"}, name
        assert all(list(string.Formatter().parse(text)) for text in texts.values()), name


def test_a_message_inside_a_message_keeps_its_language():
    inner = joined([message("compare.identical_repeats")] * 2)

    outer = message("compare.results_differ", keys=inner)

    assert outer.en.endswith("the same value; every run gave the same value")
    assert outer.zh.endswith("各次重复完全相同；各次重复完全相同")
