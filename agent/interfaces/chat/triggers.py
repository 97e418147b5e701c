"""Recognises the trigger phrases as people type them. It only reads text: `shortcuts` acts on it."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from agent.core.catalog import SUFFIXES

Kind = Literal["experiment", "benchmark", "test"]

_GAP = r"[\s_-]*"
_PHRASES: dict[Kind, str] = {
    "experiment": rf"\brun(?:\s+(?:an?|the|my))?{_GAP}gpu{_GAP}experiments?\b"
    r"|(?:跑|运行|做)\s*(?:一下|一个|一次|个|下)?\s*gpu\s*[实實][验驗]",
    "benchmark": rf"\b(?:gpu|(?P<card>CARDS)){_GAP}benchmarks?\b",
    "test": rf"\bgpu{_GAP}test\b",
}
_FILLER = (
    r"\b(?:please|pls|kindly|hi|hey|ok|now|just|thanks?|let'?s|run|do|start|an?|the|my|for|me|i|you|we"
    r"|want\s+to|again|on|about|with|of|using|host|called|named|experiments?)\b"
    "|请|可以|帮我|帮忙|麻烦|给我|替我|我想|我要|你好|你|现在|一下|一个|谢谢|吧|在|用|关于|的|实验|主机"
    "|再|重新|看看|试试|一次|一遍|[跑做来][个下]?|运行|执行|(?<![准能])测试?|上面|上(?!下)"
)
_QUESTION = (
    r"\?|\b(?:what(?:'s)?|how(?:\s+to)?|why|when|which|whether|should|shall|can|could|would|will|does|did|is|are|was)\b"
    r"|\bdo\s+(?:i|we|you)\b|^\s*(?:about\b|关于)\s*(?:the\s*)?$|你(?:正?在|是)"
    "|怎[么样]样?|如何|为什么|是?什么|是否|能否|能不能|可不可以|要不要|多久|多少|吗|么|呢"
)
_REFUSAL = (
    r"\b(?:don'?t|do\s+not|not|never|no\s+need\s+to|no|stop|cancel|skip|without)\b"
    "|先?(?:不要|不用|不必|不想|不需要|无需|(?<![区差级类分识])别|勿|不(?![同一]))|停止|取消"
)


@dataclass(frozen=True)
class Trigger:
    kind: Kind
    words: list[str]  # What remains: an experiment, a file or a topic, and perhaps a host.
    card: str | None  # The A16 of "A16 benchmark".
    held_back: bool  # It is a question or a refusal, so nothing may run.
    forbids: bool  # So plainly that not even the model may run anything.
    leads: bool  # Only politeness, a host or a question word stands before the phrase.


def is_chinese(text: str) -> bool:
    return re.search(r"[\u4e00-\u9fff]", text) is not None


def _search(pattern: str, text: str) -> re.Match[str] | None:
    # ASCII, so that a Chinese character next to a Latin word counts as a boundary.
    return re.search(pattern, text, re.IGNORECASE | re.ASCII)


def parse(message: str, hosts: Collection[str], cards: Collection[str]) -> Trigger | None:
    """`cards` are the words that may stand for "gpu" before "benchmark"."""
    text = " ".join(unicodedata.normalize("NFKC", message).replace("’", "'").split())
    names = "|".join(map(re.escape, sorted({"a16", *cards}, key=len, reverse=True)))
    found = [(match, kind) for kind, p in _PHRASES.items() if (match := _search(p.replace("CARDS", names), text))]
    if not found:
        return None
    match, kind = min(found, key=lambda pair: pair[0].start())
    (before, held_before), (after, held_after) = (
        _words(part, hosts) for part in (text[: match.start()], text[match.end() :])
    )
    leads = all(word in hosts for word in before)
    return Trigger(
        kind, before + after, match.groupdict().get("card"), held_before or held_after, leads and held_before, leads
    )


def _words(text: str, hosts: Collection[str]) -> tuple[list[str], bool]:
    """The words that carry meaning, and whether any of the others asks or refuses."""
    by_lower = {host.lower(): host for host in hosts}
    host = "|".join(map(re.escape, sorted(hosts, key=len, reverse=True)))
    # Paths, hosts and names like my_test are set aside first, since they may hold any of the words above.
    suffix = f"(?:{'|'.join(map(re.escape, SUFFIXES))})"
    path = rf""""[^"]+{suffix}"|'[^']+{suffix}'|[^\s,:;"'`()\[\]“”「」《》]+{suffix}\b"""
    whole = rf"""({path}|(?<![\w.-])(?:{host})(?![\w-])|\w+(?:[_-]\w+)+)"""
    words, held = [], False
    for index, part in enumerate(re.split(whole, text, flags=re.IGNORECASE | re.ASCII)):
        if index % 2:
            words.append(by_lower.get(part.lower(), part.strip("\"'")))
            continue
        part, count = re.subn(f"{_QUESTION}|{_REFUSAL}", " ", part, flags=re.IGNORECASE | re.ASCII)
        part = re.sub(_FILLER, " ", part, flags=re.IGNORECASE | re.ASCII)
        words += re.findall(r"[A-Za-z0-9=]+|[^\W\x00-\x7f]+", part)
        held |= count > 0
    return words, held
