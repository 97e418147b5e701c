"""The source of a kernel, as a profile keeps it: its own functions, and nothing else of the file."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

MAX_SOURCE_BYTES = 8 * 2**20
# A project may have folders such as cuda/include too, so only the places where toolkits are installed count.
_TOOLKIT = r"(local|opt)/cuda[^/]*|targets/[^/]+|bin/\.\./*|cuda[-/][\d.]+"
_LIBRARY = re.compile(rf"/(site|dist)-packages/|/lib/python3|/gpuexp/|^<|^/usr/(include|lib)/|/({_TOOLKIT})/include/")
_NOT_CODE = re.compile(r'//.*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"')
_HEAD = re.compile(r"__(?:global|device)__[^;{}]{0,2000}\{")
_NAME = re.compile(r"\b(?!__\w+__\b)(\w+)\s*\(")


def is_library(path: str) -> bool:
    return _LIBRARY.search(path) is not None


def read_source(path: str) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_SOURCE_BYTES)
    except OSError:
        return ""


def _python_functions(text: str) -> Iterator[tuple[int, int, str]]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.lineno, node.end_lineno or node.lineno, node.name


def _cuda_functions(text: str) -> Iterator[tuple[int, int, str]]:
    code = _NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), text)
    heads = {head.end() - 1: head[0] for head in _HEAD.finditer(code)}
    opened: list[tuple[int, str]] = []
    line = 1
    for mark in re.finditer(r"[{}\n]", code):
        if mark[0] == "\n":
            line += 1
        elif mark[0] == "{":
            opened.append((line, heads.get(mark.start(), "")))
        elif opened:
            first, head = opened.pop()
            if name := _NAME.search(head):
                yield first - head.count("\n"), line, name[1]


def excerpt(path: str, text: str, numbers: Collection[int]) -> list[dict[str, Any]]:
    """Return those lines and the rest of their functions. A line outside any known function has an empty name."""
    lines = text.split("\n") if text else []
    spans = sorted(_python_functions(text) if path.endswith(".py") else _cuda_functions(text))
    # A later span lies inside an earlier one, so each line ends up with its innermost function.
    owners = {number: span for span in spans for number in range(span[0], span[1] + 1)}
    kept = dict.fromkeys(numbers, "")
    for first, last, _ in {owners[number] for number in numbers if number in owners}:
        kept.update((number, owners[number][2]) for number in range(first, last + 1))
    return [
        {"number": number, "text": lines[number - 1].rstrip(), "function": kept[number]}
        for number in sorted(kept)
        if 0 < number <= len(lines)
    ]
