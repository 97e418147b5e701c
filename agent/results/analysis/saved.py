"""Decodes the JSON that the kit's profilers save."""

from typing import Annotated, TypeVar

import msgspec

from agent.results.analysis.report import Unreadable, cut_off

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Report = TypeVar("Report")


def decoded(text: str | bytes, model: type[Report]) -> Report:
    try:
        return msgspec.json.decode(text, type=model)
    except (msgspec.DecodeError, RecursionError) as error:
        raise cut_off(f"its JSON is not valid ({error})") from error


def other_release() -> Unreadable:
    return Unreadable("wrong_form", "was written by another release", "Upgrade gpu-experiment, or profile again.")
