"""The words of a search, in English and Chinese, and how well a text matches them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from agent.core.errors import UsageError
from agent.core.text import excerpt

MAX_CHARS, MAX_TERMS = 1000, 40
_HAN = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?P<han>[{_HAN}]+)|\d+(?:\.\d+)+|[^\W_{_HAN}]+")
_FILLER = "a an and are as at be by did do does for from has have how i in is it much of on or than that the this to"
_FILLER += " vs was we were what when which why with"
_FILLER_ZH = re.compile("怎么样|为什么|有没有|是不是|什么|多少|如何|是否|我们|[的了吗呢是和与在]")
_WIDE = re.compile("[µ\\uff01-\\uff5e]")
_PHRASE_BONUS = 1.5


class Score(NamedTuple):
    weight: float
    missing: list[str]


def fold(text: str) -> str:
    """Return `text` in lower case, with full-width letters as plain ones."""
    return (text if text.isascii() else _WIDE.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)).lower()


def _stem(word: str) -> str:
    """Strip common endings, so that `graphs` finds `graph`, and `caching` finds `cache`."""
    return re.sub(r"(?<=[a-z]{4})(es|e|ies|y)$|(?<=[a-z]{3})(ing|(?<!e)ed|(?<!s)s)$", "", word)


def _terms(text: str, drop_filler: bool) -> dict[str, str]:
    """Map each word to its stem. Chinese has no spaces, so each two adjacent characters are a word."""
    terms: dict[str, str] = {}
    for match in _WORD.finditer(_FILLER_ZH.sub(" ", text) if drop_filler else text):
        if word := match["han"]:
            terms |= {word[at : at + 2]: word[at : at + 2] for at in range(max(len(word) - 1, 1))}
        elif not (drop_filler and match[0] in _FILLER.split()):
            terms[match[0]] = _stem(match[0])
    return terms


def _pattern(stem: str) -> re.Pattern[str]:
    """Match the start of a word, or a whole number. The literal comes first, which keeps the scan fast."""
    if not stem.isascii():
        return re.compile(re.escape(stem))
    start = rf"(?<![{'0-9.' if stem[0].isdigit() else 'a-z'}].{{{len(stem)}}})"
    end = r"(?!\d)" if stem[-1].isdigit() else "(?![a-z])" if len(stem) < 3 else ""
    return re.compile(re.escape(stem) + start + end)


class Query:
    def __init__(self, text: str) -> None:
        self._phrase = " ".join(fold(text[:MAX_CHARS]).split())
        terms = _terms(self._phrase, True) or _terms(self._phrase, False)
        if not terms or len(terms) > MAX_TERMS or len(text) > MAX_CHARS:
            message = f"A search takes 1 to {MAX_TERMS} words, in at most {MAX_CHARS:,} characters."
            raise UsageError("usage", message, "For example: gpu-experiment search 'cuda graph'")
        self._patterns = {word: _pattern(stem) for word, stem in terms.items()}
        # JSON may spell a number in another way, and `bytes.lower` knows only ASCII.
        plain = [stem for stem in terms.values() if re.match(f"[a-z][a-z0-9]*$|[{_HAN}]", stem)]
        self._spellings = [dict.fromkeys([stem.encode(), json.dumps(stem)[1:-1].encode()]) for stem in plain]

    def may_match(self, data: bytes) -> bool:
        """Whether undecoded JSON has enough of the words. This halves the time of a search for a rare word."""
        data, needed = data.lower(), len(self._spellings) - len(self._patterns) // 2
        for spellings in self._spellings:
            if needed > 0 and any(map(data.__contains__, spellings)):
                needed -= 1
        return needed <= 0

    def __len__(self) -> int:
        return len(self._patterns)

    def score(self, fields: Sequence[tuple[float, str]]) -> Score | None:
        """Score folded texts, given in order of weight. Return None unless they have at least half of the words."""
        weight, missing = 0.0, []
        for word, pattern in self._patterns.items():
            for worth, text in fields:
                if pattern.search(text):
                    weight += worth
                    break
            else:
                missing.append(word)
        if 2 * len(missing) > len(self._patterns):
            return None
        whole = not missing and any(self._phrase in text for _, text in fields)
        return Score(weight * (_PHRASE_BONUS if whole else 1), missing)

    def fit(self, text: str) -> int:
        """Count the words that are in `text`, and one more for the whole phrase."""
        text = fold(text)
        return sum(bool(pattern.search(text)) for pattern in self._patterns.values()) + (self._phrase in text)

    def excerpt(self, line: str, chars: int) -> str:
        """Return the part of a long line in which the first word is found."""
        text = fold(line)
        at = min((match.start() for pattern in self._patterns.values() if (match := pattern.search(text))), default=0)
        start = max(min(at - chars // 4, len(line) - chars), 0)
        return excerpt(line, start, chars)
