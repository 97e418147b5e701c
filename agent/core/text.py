"""Readable text from a log that may be huge, in any encoding, and full of progress bars."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from gpuexp.units import quantity

WINDOW_BYTES = 256 * 2**10
LINE_CHARS = 400
END_NAME, END_BYTES = "log-end.txt", 4 * 2**20  # Kept beside a log that was over its limit.
UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>` writes UTF-16.
# Each common Chinese character is two high bytes in GBK. An accent or a µ usually stands alone, or beside another
# lower-case one, as in Größe, and such a pair is only a rare character in GBK. 0xFF is binary.
_NOT_WESTERN = re.compile(rb"(?![\xdf-\xfe]{2})[\x80-\xff]{2}|\xff")
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decode(data: bytes) -> str:
    """Return the text of a log or a user's file, which may be UTF-8, UTF-16 with a BOM, GBK or Windows-1252."""
    if data.startswith(UTF16_BOMS):
        return data.decode("utf-16", errors="replace")
    for encoding in ("utf-8-sig", "gbk" if _NOT_WESTERN.search(data) else "cp1252"):
        with suppress(UnicodeDecodeError):
            return data.decode(encoding)
    return data.decode("utf-8-sig", errors="replace")


def printable(text: str) -> str:
    """Return `text` without terminal escapes or control characters, other than tabs and line feeds."""
    return _ESCAPES.sub("", text)


def duration(seconds: float) -> str:
    """Write a run's length to three digits."""
    return quantity(float(f"{seconds:.3g}"), "s")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def excerpt(line: str, start: int, chars: int) -> str:
    """Return part of a line, with an ellipsis at each end that was cut."""
    return ("…" if start else "") + line[start : start + chars] + ("…" if start + chars < len(line) else "")


def _as_shown(line: bytes) -> str:
    """Return one line as a terminal would finally show it."""
    text = printable(decode(line.rstrip(b"\r").rpartition(b"\r")[2])).rstrip()
    return text if len(text) <= LINE_CHARS else f"{text[: LINE_CHARS // 2]} … {text[-LINE_CHARS // 2 :]}"


def shown_lines(window: bytes, lines: int) -> list[str]:
    """Return the last lines of a log's end, which may begin inside a character."""
    if len(window) >= WINDOW_BYTES:
        window = window.lstrip(bytes(range(0x80, 0xC0)))
    return [_as_shown(line) for line in window.rstrip().split(b"\n")[-lines:]] if window.strip() else []


def with_the_end(log: Path) -> Path:
    """Return the file that has the run's last output."""
    end = log.with_name(END_NAME)
    return end if log.name == "log.txt" and end.is_file() else log


def read_end(path: Path, most_bytes: int) -> bytes:
    """Return a file's last bytes, or nothing if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - most_bytes, 0))
        return file.read(most_bytes)


def tail(path: Path, lines: int) -> list[str]:
    return shown_lines(read_end(with_the_end(path), WINDOW_BYTES), lines)
