"""Guesses from a finding's key and unit which direction is better, and whether it depends on timing."""

import re
from typing import Literal

from agent.core.run import Finding
from gpuexp.units import meaning_of, mentions_timing

Direction = Literal["higher", "lower"]


def direction(finding: Finding) -> Direction | None:
    if finding.better or finding.basis != "reported":
        return finding.better
    return implied_by(finding.key)


def implied_by(key: str) -> Direction | None:
    meaning = meaning_of(key)
    return meaning.better if meaning else None


def sounds_timed(finding: Finding) -> bool:
    return mentions_timing(f"{finding.key}_{finding.unit}")


def is_speed(finding: Finding) -> bool:
    """Return whether the finding can be a time or a rate. A loss, an accuracy or a speed-up cannot."""
    meaning = meaning_of(finding.key)
    if meaning and meaning.better and (not meaning.is_timing or meaning.unit == "x"):
        return False
    return re.fullmatch(r"|[mu]?s(/.+)?|.+/s|TFLOPS", finding.unit) is not None
