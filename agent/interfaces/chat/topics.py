"""Which experiments a name or a topic, in English or Chinese, could mean."""

import re
from typing import Any

Entry = dict[str, Any]


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())


def _covers(words: list[str], texts: list[str]) -> bool:
    """Whether every word is in the texts. Latin words match whole, singular or plural, or run together."""
    known = set()
    for text in texts:
        parts = re.findall(r"[a-z0-9]+", text.lower())
        known |= {"".join(parts[at : at + n]).removesuffix("s") for at in range(len(parts)) for n in (1, 2, 3, 4)}
    joined = " ".join(map(_squeezed, texts))
    return all(word.removesuffix("s") in known if word.isascii() else word in joined for word in map(_squeezed, words))


def candidates(words: list[str], entries: list[Entry]) -> tuple[list[Entry], bool]:
    """The best tier that has any match, and whether it is sure: a name or a topic is, a question's word is not."""
    # A model must not be able to draw a person's trigger to its own source by choosing its name or topics.
    entries = [entry for entry in entries if not entry.get("by_model")]
    wanted = _squeezed("".join(words))
    exact = [entry for entry in entries if _squeezed(entry["name"]) in (wanted, f"gpu{wanted}")]
    named = [entry for entry in entries if _covers(words, [entry["name"], *entry.get("topics", ())])]
    asked = [entry for entry in entries if _covers(words, [entry["question"], entry.get("question_zh") or ""])]
    return exact or named or asked, bool(exact or named)
