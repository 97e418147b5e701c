"""What a reader is given, and what it must do."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from agent.core.text import UTF16_BOMS
from agent.results.model import Results

MAX_LINE_BYTES = 2**16
CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    max_bytes: int  # The setting `max_result_mib`.
    earlier: int = 0  # How many of its bytes were there before the run.
    before: Path | None = None  # The file of this name that the run began with.


class Reader:
    """Reads one file, and goes on where it stopped when the file has grown."""

    max_files: ClassVar[int] = 200  # Of one run.
    appends: ClassVar[bool] = True  # If false, a new reader is made whenever the file changes.
    has_rows: ClassVar[bool] = False  # Such files share a limit of size.
    is_binary: ClassVar[bool] = False  # Then a text file with the same key keeps it.

    def __init__(self, source: Source) -> None:
        self.source, self.offset = source, 0

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        raise NotImplementedError

    def advance(self, final: bool) -> None:
        """Read from `offset` on, and move it. Unless `final`, a record that is cut off is still being written.

        Raise `ValueError`, with the reason, if the rest cannot be read.
        """
        raise NotImplementedError

    def results(self) -> Results:
        """Return all that has been read. This may be called after each `advance`."""
        raise NotImplementedError


class LineReader(Reader):
    """A reader of text. It skips a line that is too long, and counts it in `too_long`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.line, self.too_long, self._in_long_line = 1, 0, False

    def skip_to(self, offset: int) -> None:
        """Go on from the first line that starts at or after `offset`."""
        with self.source.path.open("rb") as file:
            file.seek(self.offset)
            while self.offset < offset and (chunk := file.read(min(CHUNK_BYTES, offset - self.offset))):
                self.offset += len(chunk)
                self.line += len(chunk) - len(chunk.replace(b"\n", b""))  # Twice as fast as `count`.
                self._in_long_line = not chunk.endswith((b"\n", b"\r"))

    def lines(self, final: bool) -> Iterator[tuple[bytes, bool]]:
        """Yield each new line, and whether it has its ending. A carriage return ends one, but is not counted."""
        with self.source.path.open("rb") as file:
            if file.read(2) in UTF16_BOMS:
                yield from self._utf16_lines() if final else ()
                return
            file.seek(self.offset)
            rest = b""
            while chunk := file.read(CHUNK_BYTES):
                lines = (rest + chunk).splitlines(keepends=True)
                rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
                for line in lines:
                    self.offset += len(line)
                    if self._in_long_line or len(line) > MAX_LINE_BYTES:
                        self.too_long, self._in_long_line = self.too_long + (not self._in_long_line), False
                    else:
                        yield line.rstrip(b"\r\n"), True
                    self.line += line[-1] == 10
                if len(rest) > MAX_LINE_BYTES:
                    self.too_long += not self._in_long_line
                    self.offset, self._in_long_line, rest = self.offset + len(rest), True, b""
            if rest and not self._in_long_line and (final or self.is_whole(rest)):
                self.offset += len(rest)
                yield rest, False

    def is_whole(self, line: bytes) -> bool:
        """Return whether a line that has no ending yet will not grow."""
        return False

    def _utf16_lines(self) -> Iterator[tuple[bytes, bool]]:
        with self.source.path.open(encoding="utf-16", errors="replace") as file:
            self.line = 1
            while line := file.readline(MAX_LINE_BYTES):
                yield line.rstrip("\n").encode(), line.endswith("\n")
                self.line += 1
        self.offset = self.source.path.stat().st_size
