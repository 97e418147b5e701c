"""Chooses among the printed lines that stayed unread, and writes the `--metric` that would read each."""

import re

from agent.core.text import excerpt
from agent.results import keys
from agent.results.cells import TOKEN, UNIT, to_number
from agent.results.model import Figure, Unread

MAX_OFFERS, MAX_KINDS = 5, 500
MAX_CHARS, MAX_NUMBERS = 200, 30
_NOISE = re.compile(
    r"(?i)^\s*[│┃|]|%\||\[\d\d:\d\d|load average|params\b|dataloader|requirement already|download|' saved \["
    r'|warning|error\b.*:|^\s*File "|://|\.py:\d|version|\b(python|torch|cuda|driver)\W{1,3}\d'
)


def _literal(text: str) -> str:
    return re.sub(r"\s+", lambda _: r"\s+", re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", text))


def _offer(parts: list[str], at: int, line: int, name: str | None = None) -> Unread | None:
    """`parts` are a line's texts and numbers in turn, and `at` counts its numbers."""
    texts = [re.sub(r"\s+", " ", text) for text in parts[::2]]
    before, after = texts[at][-40:], texts[at + 1][:20]
    named, following = keys.words(before), keys.words(after)
    if not named and not following:
        return None
    known = [word for word in (*reversed(named), *following, *keys.words(parts[0])) if keys.is_measure(word)]
    name = re.sub(r"[^\w./@-]", "_", name or (known[0] if known else "_".join(named[-2:] or following[:1])))[:60]
    # The same words may lead another of its numbers, so take what follows too.
    is_alone = named and sum(text.endswith(before) for text in texts[:-1]) == 1
    pattern = _literal(before.lstrip()) + r"([-+.,\de]+)" + ("" if is_alone else _literal(after.rstrip()))
    if at and keys.words(parts[0]):  # Other lines may differ only in how they start.
        gap = ".*" if not is_alone and not any(text.endswith(before) for text in texts[at + 1 : -1]) else ".*?"
        pattern = _literal(parts[0].strip()[:30]) + gap + pattern
    text = excerpt("".join(parts).strip(), max(len("".join(parts[: 2 * at + 1])) - MAX_CHARS + 40, 0), MAX_CHARS)
    return Unread(line=line, text=text, metric=f"{'value' if name == 'wall_time' else name}={pattern}")


class Offers:
    def __init__(self) -> None:
        self._kinds: dict[tuple[str, ...], tuple[list[str], set[int], int, bool]] = {}  # The last line of each kind.

    def add(self, parts: list[str], read: set[int], line: int, is_counted: bool) -> None:
        """Note a line that has prose. `read` are those of its numbers that have a name."""
        kind = tuple(parts[::2])
        if kind not in self._kinds and len(self._kinds) == MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        self._kinds[kind] = parts, read, line, is_counted

    def best(self, unsure: list[tuple[str, str, Figure]]) -> list[Unread]:
        """Return the likeliest results, in the log's order. `unsure` are names with their last line and value."""
        found: list[tuple[bool, Unread | None]] = []
        for parts, read, line, is_counted in self._kinds.values():
            if len(parts) > 2 * MAX_NUMBERS or (not is_counted and sum(map(len, parts)) > MAX_CHARS):
                continue
            for at, number in enumerate(parts[1::2]):
                if parts[2 * at] == ":" or parts[2 * at + 2].startswith(":"):  # A part of 0:01:30, or of a name.
                    continue
                unit = UNIT.match(parts[2 * at + 2])
                is_named = any(map(keys.is_measure, keys.words(parts[2 * at])[-4:]))
                is_reading = re.search(r"\d\.\d", number) or (unit and unit["unit"] in ("%", "ms", "us", "s", "x"))
                is_reading = is_reading or (is_named and number[-1].isdigit())
                if at not in read and is_reading and _is_new(keys.words(parts[2 * at]), is_counted):
                    found.append((is_named, _offer(parts, at, line)))
        for key, text, figure in unsure:
            parts = TOKEN.split(text)
            places = [at for at, number in enumerate(parts[1::2]) if to_number(number) == figure.value]
            if places and figure.value:
                is_likely = keys.is_measure(key, figure.unit) or isinstance(figure.value, float)
                found += [(is_likely, _offer(parts, places[-1], figure.line or 0, key))] if _may_matter(key) else []
        offers = [(likely, it) for likely, it in found if it and not _NOISE.search(it.text)]
        offers.sort(key=lambda pair: (pair[0], pair[1].line), reverse=True)
        by_name = {offer.metric.partition("=")[0]: offer for _, offer in reversed(offers[: 4 * MAX_OFFERS])}
        chosen = [offer for _, offer in offers if any(offer is one for one in by_name.values())][:MAX_OFFERS]
        return sorted(chosen, key=lambda offer: offer.line)


def _is_new(name: tuple[str, ...], is_counted: bool) -> bool:
    """Beside a counter, a number with no name is a running mean. `improved from 2 to 1` repeats a series."""
    return name[-2:] != ("improved", "from") and name != ("to",) and bool(name or not is_counted)


def _may_matter(key: str) -> bool:
    """Libraries print the size of the model and of the data."""
    return not re.search("params|parameters|modules|flops$|examples|load_average", key)
