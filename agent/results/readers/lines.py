"""Finds the names of the numbers in one printed line."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any

from agent.results import keys
from agent.results.cells import UNIT, unit_named

MAX_NUMBERS, MAX_KINDS = 100, 5000
_LIKELY = re.compile("(?i)loss|acc|step|epoch|iter|latency|throughput|损失|准确率|耗时")
_PROSE = frozenset(
    """a an and are as at be been by for from has have in into is it its of on out over than that the this to using
    was we were will with after before got not no if""".split()  # noqa: SIM905
)
_FILLER = frozenset(
    """info done finished completed complete end start starting results result summary metrics stats set final
    at after of for on 结果 完成 最终 结束""".split()  # noqa: SIM905
)
_OPENING = re.compile(r"""(?:[\s"'\[(（#]|\b(?:tensor|array|np\.\w+)\()*$""")
_DELIMITER = re.compile(r"""["']?\s*(?:[:=：＝|│]|->|=>)$""")
_UNIT_IN_NAME = re.compile(r" ?[(（\[]([^()（）\[\]]{1,12})[)）\]]$")
_BETWEEN = re.compile(r"""[,，;；|│:：\[\](){}<>（）【】、!！*#"'=]|\s{2,}|\t|(?:^|\s)[-–—.]+(?=\s|$)|-{2,}|\.{2,}""")
_LABEL = re.compile(
    r"\b(\w+)(?:=['\"]?([^\W\d][\w./+-]*)['\"]?(?=[\s,|;])|[:：] ?([^\W\d][\w./+-]*)(?=\s*[,，|;]|\s{2,}))"
)
_ORDINAL = re.compile(r"\s*(?:个\s*)?(轮|步|次迭代|epoch|step)")
# How a line starts, with \0 for each number, and the same with names.
_UNNAMED_COUNTERS = {
    r"\[\0, *\0\] ": "epoch \0 step \0] ",  # [1, 2000], in PyTorch's tutorial
    r"\[\0/\0\]\[": "epoch \0/\0][",  # [1/5][50/1583], in its DCGAN
    r"\[\0\]\t": "step \0\t",  # XGBoost and LightGBM
    r"Train: \0 \[": "train epoch \0 [",  # timm
    r"(Epoch|Iter)\((train|val|test)\)": r"\2 \1",  # mmengine
}
_IN_EPOCH = ("batch", "batch_idx", "批次")


@dataclass
class Slot:
    at: int  # Which of the line's numbers.
    name: str = ""
    unit: str = ""
    magnitude: str | None = None
    total: int | None = None  # The number after its slash.


@dataclass
class Shape:
    values: list[Slot] = field(default_factory=list)
    step: Slot | None = None
    epoch: Slot | None = None
    labels: dict[str, str] = field(default_factory=dict)  # As in `model=resnet`.
    prefix: str = ""  # Words that lead the line, as in `[student] loss 0.3`.
    phase: str = ""
    mentions_best: bool = False
    has_prose: bool = False  # Whether some number or word has no place in it.

    @property
    def is_held_out(self) -> bool:
        """Whether the line is an evaluation's alone."""
        phases = {keys.phase_of(slot.name) for slot in self.values if keys.is_quality(slot.name)}
        return keys.is_held_out(self.phase) and phases <= {"val", "test"}

    @property
    def counts(self) -> bool:
        return bool(self.step or self.epoch)


def _split(text: str) -> tuple[list[str], str, str, bool]:
    """Split what precedes a number into earlier words, the name, its unit, and whether `:` or `=` follows the name."""
    text = text[:-80] + _OPENING.sub("", text[-80:]).replace("'s ", " ")
    delimiter = _DELIMITER.search(text[-40:])
    text = text[: len(text) - len(delimiter[0])].rstrip() if delimiter else text
    unit = _UNIT_IN_NAME.search(text)
    is_unit = bool(unit and UNIT.fullmatch(unit[1]) and unit.start())
    *earlier, name = _BETWEEN.split(text[: unit.start()] if unit and is_unit else text)
    if name.startswith("/"):  # It parts `a=1/b=2`, or else ends a unit that is not known.
        name = name[1:] if delimiter else ""
    return (" ".join(earlier).split(), name.strip(" .-"), unit[1] if unit and is_unit else "", bool(delimiter))


def _key(words: list[str]) -> str:
    return "_".join(word.rstrip(".") for word in words).lower()[: keys.MAX_KEY_CHARS]


class _Parser:
    def __init__(self, texts: tuple[str, ...]) -> None:
        self.shape, self._last = Shape(), Slot(-1)
        self._unsure: list[Slot] = []  # Only a counter on the line makes any word a name.
        self._is_about_best = "best" in keys.words(texts[0])[:2]
        self.shape.mentions_best = "best" in keys.words(" ".join(texts))
        before = texts[0]
        for at, after in enumerate(texts[1:]):
            suffix = UNIT.match(after)
            assert suffix
            self._take(Slot(at, "", unit_named(suffix["unit"]), suffix["magnitude"]), before)
            before = after[suffix.end() :] if suffix["unit"] or suffix["magnitude"] else after
            if self._last in self.shape.values and re.match("[A-Za-z]", before):  # An id, or a unit that is not known.
                self.shape.values.remove(self._last)
                self.shape.has_prose = True
        rest = self._without_labels(f"{before} ")
        self.shape.has_prose |= any(word not in _FILLER and not keys.phase_of_word(word) for word in keys.words(rest))
        if not self.shape.counts:
            self.shape.has_prose |= bool(self._unsure)
            self.shape.values = [] if self.shape.has_prose else self.shape.values
        if not self.shape.values and (self.shape.has_prose or self.shape.prefix):
            self.shape.step = self.shape.epoch = None

    def _without_labels(self, text: str) -> str:
        self.shape.labels |= {match[1]: match[2] or match[3] for match in _LABEL.finditer(text)}
        return _LABEL.sub(",", text)

    def _take(self, slot: Slot, before: str) -> None:
        shape, last, bare = self.shape, self._last, before.strip()
        if slot.at and bare in ("/", "of"):
            last.total = slot.at
            shape.values = [one for one in shape.values if one is not last]
            has_loss = any(keys.meaning(one.name)[0] is keys.Kind.LOSS for one in shape.values)
            is_progress = not last.name and (shape.epoch or last.at == 0 or has_loss)
            if not shape.step and (is_progress or last.name in _IN_EPOCH):
                shape.step = last
            return
        if slot.at and before in (":", ",") and last not in (shape.step, shape.epoch) and not last.unit:
            shape.values = [one for one in shape.values if one is not last]  # A part of 0:01:30, or of 1,5.
            shape.has_prose |= before == ","
            return
        if before.endswith("'cuda:"):  # In a printed tensor.
            return
        if slot.at and bare in ("±", "+/-", "+-"):
            last.unit = last.unit or slot.unit
            return
        earlier, name, unit, is_delimited = _split(self._without_labels(before))
        if bare == "(" and slot.unit == "%" and last.total and last.name and last not in (shape.step, shape.epoch):
            slot.name = last.name  # As in `Accuracy: 9897/10000 (99%)`.
            shape.values.append(slot)
            return
        self._last, words, slot.unit = slot, name.split(), slot.unit or unit_named(unit)
        axis = keys.axis_of(words[-1]) if words and "/" not in words[-1] and "per" not in words else None
        if words and words[-1].lower() in _IN_EPOCH and shape.epoch:
            axis = "step"
        if axis and not slot.unit and not (keys.is_total(words[-1]) and (slot.at or words[1:])):
            slot.name = axis
            self._lead([*earlier, *(word for word in words[:-1] if word.lower() != "global")])
            if not self._is_about_best and getattr(shape, axis) is None:
                setattr(shape, axis, slot)
            return
        self._lead(earlier)
        is_aside = slot.unit == last.unit or (shape.counts and "/" not in slot.unit)  # Such as a running mean.
        if not words and not is_aside and (keys.is_measure("", slot.unit) or (slot.unit == "x" and shape.values)):
            words, is_delimited = slot.unit.split(), True
        self._add_value(slot, words, is_delimited)

    def _lead(self, words: list[str]) -> None:
        """Take the words before a name as the line's phase or label."""
        own = []
        for word in words:
            if keys.phase_of_word(word):
                self.shape.phase = word.lower()
            elif word.lower() not in (*_FILLER, "loss") and keys.words(word):
                own.append(word)
        is_prose = len(own) > 3 or not _PROSE.isdisjoint(map(str.lower, own))
        if is_prose or (own and (self.shape.values or self.shape.prefix)):
            self.shape.has_prose = True
        elif own:
            self.shape.prefix = _key(own)

    def _add_value(self, slot: Slot, words: list[str], is_delimited: bool) -> None:
        shape, key = self.shape, _key(words)
        prose = _PROSE - {"to", "of"} if is_delimited and len(words) > 2 else _PROSE
        is_prose = not prose.isdisjoint(map(str.lower, words)) or bool(re.search("[了的是为在到]", key))
        if not keys.words(key) or len(words) > (5 if is_delimited else 3) or (is_prose and len(key) > 1):
            shape.has_prose = True
            return
        if len(words) > 1 and keys.phase_of_word(words[0]):
            shape.phase = words[0].lower()
        slot.name = keys.in_phase(shape.phase, key)
        if any(one.name == slot.name for one in shape.values):
            shape.has_prose = True
            return
        is_of_a_size = bool(shape.values) and keys.is_size(shape.values[0].name) and keys.is_measure("", slot.unit)
        if not (is_delimited or is_of_a_size or keys.is_measure(key) or keys.is_size(key) or "/" in slot.unit):
            self._unsure.append(slot)
        first = shape.values[0] if shape.values and not shape.counts else None
        if first and keys.is_measure("", first.unit) and not keys.is_measure(first.name) and "/" not in first.name:
            slot.name = f"{first.name}.{slot.name}"  # In `tiled: 1.1 ms, 120 GB/s`, the first name labels the line.
        shape.values.append(slot)


def _with_named_counters(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Name the counters of `第 3/10 轮`, `200/2983 batches` and `_UNNAMED_COUNTERS` as other lines do."""
    line = "\0".join(texts)
    for pattern, named in _UNNAMED_COUNTERS.items():
        line = re.sub(f"^{pattern}", named, line)
    plain = line.split("\0")
    for at in range(len(plain) - 1):
        noun_at = at + 2 if plain[at + 1].strip() == "/" and at + 2 < len(plain) else at + 1
        if plain[at].rstrip().endswith("第") and (noun := _ORDINAL.match(plain[noun_at])):
            plain[at] = f"{plain[at].rstrip()[:-1]} {'epoch' if noun[1] in ('轮', 'epoch') else 'step'} "
            plain[noun_at] = f" {plain[noun_at][noun.end() :]}"
        if plain[at].strip() == "/":
            plain[at + 1] = re.sub(r"^ (batches|steps|iters)\b", "", plain[at + 1])
    return tuple(plain)


def shape_of(texts: tuple[str, ...]) -> Shape:
    """Return what a line's numbers are, given the texts around them."""
    return _Parser(_with_named_counters(texts)).shape if len(texts) <= MAX_NUMBERS else Shape(has_prose=True)


class Shapes:
    """A loop's lines differ only in their numbers, so each kind is parsed once. Generated text has endless kinds."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], Shape] = {}
        self._parsed = 0

    @property
    def is_choosy(self) -> bool:
        return self._parsed >= MAX_KINDS

    def of(self, parts: list[str]) -> Shape:
        """`parts` are a line's texts and numbers in turn. The caller must not change the result."""
        texts = tuple(parts[::2])
        if (shape := self._known.get(texts)) is None:
            is_passed_over = self.is_choosy and (self._parsed >= 5 * MAX_KINDS or not _LIKELY.search("".join(texts)))
            if len(texts) == 1 or is_passed_over:
                return Shape()
            self._parsed += 1
            shape = self._known[texts] = shape_of(texts)
        return shape


def parse_dict(text: str) -> dict[str, Any] | None:
    """Parse a printed dict or Namespace. `tensor(0.8)` gives its number, and other objects give nothing."""
    try:
        try:  # Most printed dicts differ from JSON only in their quotes, and JSON parses ten times faster.
            value = json.loads(text if '"' in text else text.replace("'", '"'))
        except ValueError:
            value = _literal(ast.parse(text, mode="eval").body)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int | float | str) else None
    if isinstance(node, ast.Dict):
        return {str(_literal(key)): _literal(item) for key, item in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_literal, node.elts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -value if isinstance(value := _literal(node.operand), int | float) else None
    if isinstance(node, ast.Call):
        if not node.args:
            return {word.arg: _literal(word.value) for word in node.keywords if word.arg}
        value = _literal(node.args[0])
        return value[0] if isinstance(value, list) and len(value) == 1 else value
    return float(node.id) if isinstance(node, ast.Name) and node.id in ("nan", "inf") else None
