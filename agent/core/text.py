"""Readable text from a log that may be huge, in any encoding, and full of progress bars."""

import re
from contextlib import suppress
from pathlib import Path

WINDOW_BYTES = 256 * 2**10
LINE_CHARS = 400
END_NAME, END_BYTES = "log-end.txt", 4 * 2**20  # Kept beside a log that was over its limit.
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decode(data: bytes) -> str:
    for encoding in ("utf-8", "gbk"):
        with suppress(UnicodeDecodeError):
            return data.decode(encoding)
    return data.decode(errors="replace")


def printable(text: str) -> str:
    """`text` without terminal escapes or control characters, other than tabs and line feeds."""
    return _ESCAPES.sub("", text)


def _as_shown(line: bytes) -> str:
    """What a terminal would be left showing of one line."""
    text = printable(decode(line.rstrip(b"\r").rpartition(b"\r")[2])).rstrip()
    return text if len(text) <= LINE_CHARS else f"{text[: LINE_CHARS // 2]} … {text[-LINE_CHARS // 2 :]}"


def shown_lines(window: bytes, lines: int) -> list[str]:
    """The last lines of a log's end, which may begin inside a character."""
    if len(window) >= WINDOW_BYTES:
        window = window.lstrip(bytes(range(0x80, 0xC0)))
    return [_as_shown(line) for line in window.rstrip().split(b"\n")[-lines:]] if window.strip() else []


def with_the_end(log: Path) -> Path:
    """The file that has the run's last output."""
    end = log.with_name(END_NAME)
    return end if log.name == "log.txt" and end.is_file() else log


def tail(path: Path, lines: int) -> list[str]:
    path = with_the_end(path)
    if not path.is_file():
        return []
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - WINDOW_BYTES, 0))
        return shown_lines(file.read(WINDOW_BYTES), lines)
