"""What ncu's command line does not print of a report: each launch's cubin and Python stack, and the source files.

The container is described under "Report File Format" in Nsight Compute's Customization Guide. The field numbers are
those of its ProfilerReport.proto.
"""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, field

from .protobuf import fields, inside, integer

MAGIC = b"NVR\0"
INSTRUCTION_BYTES = 16  # From Volta on.
_PTX = ".nv_debug_ptx_txt"
_LINE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_OFFSET = re.compile(r"\s*/\*([0-9a-f]{4,})\*/")

Place = tuple[str, int]  # A file and a line.


@dataclass
class Result:
    symbol: str
    cubin: bytes
    stack: list[Place]  # Innermost first.


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    command: str = ""


def _repeated(data: bytes, number: int) -> list[bytes]:
    """Return the items of the list that a field holds."""
    return [value for item, value in fields(inside(data, number)) if item == 1]


def _text(data: bytes, *numbers: int) -> str:
    return inside(data, *numbers).decode(errors="replace")


def _number(data: bytes, *numbers: int) -> int:
    return integer(inside(data, *numbers))


def _entry(data: bytes, at: int) -> tuple[bytes, int]:
    (size,) = struct.unpack_from("<I", data, at)
    return data[at + 4 : at + 4 + size], at + 4 + size


def read_report(data: bytes) -> Report:
    """Return an empty report for a layout that is not known."""
    report = Report()
    cubins: dict[int, bytes] = {}
    try:
        _, at = _entry(data, len(MAGIC))
        while at < len(data):
            block, at = _entry(data, at)
            end = at + max(_number(block, 5), 0)
            report.command = _text(block, 3, 11) or report.command
            for _ in range(_number(block, 1)):
                module, at = _entry(data, at)
                cubins[_number(module, 1)] = inside(module, 4)
                report.sources.update((_text(file, 1), _text(file, 2)) for file in _repeated(module, 8))
            for _ in range(_number(block, 2)):
                result, at = _entry(data, at)
                stack = [(_text(frame, 3), _number(frame, 5)) for frame in _repeated(result, 32)]
                report.results.append(Result(_text(result, 5), cubins.get(_number(result, 15, 1), b""), stack))
            at = end
    except (struct.error, LookupError, ValueError):
        return Report()
    return report


def _section(cubin: bytes, name: str) -> tuple[bytes, int]:
    """Return the content and the `info` of a section of an ELF file. The content is empty if there is none."""
    try:
        (table,) = struct.unpack_from("<Q", cubin, 0x28)
        entry_bytes, count, names_at = struct.unpack_from("<3H", cubin, 0x3A)
        sections = [struct.unpack_from("<IIQQQQII", cubin, table + n * entry_bytes) for n in range(count)]
        for name_at, _, _, _, offset, size, _, info in sections:
            if cubin.startswith(f"{name}\0".encode(), sections[names_at][4] + name_at):
                return cubin[offset : offset + size], info
    except (struct.error, IndexError, OverflowError):
        pass
    return b"", 0


def find_code(cubin: bytes, symbol: str) -> tuple[list[int], int]:
    """Return the control bits of each of a kernel's instructions, and the index of its symbol."""
    code, info = _section(cubin, f".text.{symbol}")
    ends = range(INSTRUCTION_BYTES, len(code) + 1, INSTRUCTION_BYTES)
    return [int.from_bytes(code[end - 8 : end], "little") >> 41 & 0x1FFFF for end in ends], info & 0xFFFFFF


def _lines_into_assembly(ptx: list[bytes], number: int) -> int:
    """Return by how many lines Triton has misplaced a line of PTX.

    Triton writes a load as several lines of inline assembly. In Triton 3.9, LLVM counts each as a further
    line of the Python source. In the cubin's PTX, such lines have no tab, and a blank line between them.
    """

    def is_assembly(at: int) -> bool:
        return 0 <= at < len(ptx) and bool(ptx[at]) and b" \t" not in ptx[at] and not ptx[at].startswith(b"$L")

    at = number - 1
    while is_assembly(at) and is_assembly(at - 2) and not ptx[at - 1]:
        at -= 2
    return (number - 1 - at) // 2


def inlined_lines(disassembly: str, cubin: bytes) -> dict[int, list[Place]]:
    """Read `nvdisasm -gi -gp`: the instructions at which the source changes, each with its calls, outermost first."""
    ptx = _section(cubin, _PTX)[0].split(b"\0")
    changes: dict[int, list[Place]] = {}
    calls: list[Place] = []
    last: list[Place] = []
    ptx_line, is_new = 0, True
    for line in disassembly.splitlines():
        if (source := _LINE.match(line)) and source[1].startswith(_PTX):
            ptx_line = int(source[2])
        elif source:
            calls, is_new = [(source[1], int(source[2])), *([] if is_new else calls)], False
        elif calls and (offset := _OFFSET.match(line)):
            (file, number), is_new = calls[-1], True
            number -= _lines_into_assembly(ptx, ptx_line) if file.endswith(".py") else 0
            if (corrected := [*calls[:-1], (file, number)]) != last:
                changes[int(offset[1], 16) // INSTRUCTION_BYTES] = last = corrected
    return changes
