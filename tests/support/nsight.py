"""Nsight Compute and its sample reports, and real cubins with samples planted where a GPU would take them."""

import csv
import io
import json
import os
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from agent.results.analysis import analyze
from gpuexp.capture_report import _entry, _number
from gpuexp.capture_source import excerpt
from gpuexp.capture_stalls import disassemble, find_program
from support import need

REASONS = ("long_sb", "short_sb", "wait", "barrier", "lg", "mio", "tex", "math", "drain", "selected")
ENABLED = "Predicated-On Thread Instructions Executed"
COUNTS = ("Instructions Executed", "L2 Theoretical Sectors Global", "L2 Theoretical Sectors Global Excessive")
COUNTS += ("L1 Wavefronts Shared", "L1 Wavefronts Shared Excessive", ENABLED)
METRICS = '"ID","Kernel Name","gpu__time_duration.sum"\n"","","ns"\n"0","kernel","1000000"\n'
BASE = 0x7F14A325D200


def find_ncu():
    """Return ncu, and the folder of the samples that come with it."""
    folder = os.environ.get("GPU_EXPERIMENT_TEST_NSIGHT")
    ncu = shutil.which("ncu", path=f"{folder}/bin" if folder else None)
    need(ncu and (samples := Path(ncu).resolve().parent / "extras/samples").is_dir(), "Nsight Compute")
    return Path(ncu), samples


def compile_cubin(source, arch, folder, *options):
    need(shutil.which("nvcc"), "nvcc")
    cubin = folder / f"{source.stem}-{arch}.cubin"
    subprocess.run(["nvcc", "-cubin", "-O3", "-lineinfo", f"-arch={arch}", *options, "-o", cubin, source], check=True)
    return cubin


@dataclass
class Row:
    text: str
    lines: list[int]  # Of every call that leads to it.
    counts: dict[str, int] = field(default_factory=lambda: {"Instructions Executed": 100, ENABLED: 3200})


class Kernel:
    """One kernel of a cubin. Its page is nvdisasm's listing, in the form that ncu gives it."""

    def __init__(self, cubin, name, source):
        need(nvdisasm := find_program("nvdisasm"), "nvdisasm")
        self.name, self.source, self.code = name, source, disassemble(cubin.read_bytes(), name)
        listing = cubin.with_suffix(".txt")
        if not listing.exists():
            listing.write_bytes(subprocess.run([nvdisasm, "-c", cubin], capture_output=True, check=True).stdout)
        text = listing.read_text().partition(f"\n.text.{name}:")[2].partition("\t.section\t")[0]
        found = re.findall(r"^(\S+):$(?=(?:\n.*)*?\n\s*/\*(\w+)\*/)", text, re.MULTILINE)
        labels = {name: BASE} | {label: BASE + int(offset, 16) for label, offset in found}
        self.rows, calls = [], []
        for at, instruction in enumerate(re.findall(r"^\s*/\*\w+\*/\s*(.*?) ?;", text, re.MULTILINE)):
            calls = self.code["inlined"].get(at, calls)
            lines = [line for file, line in calls if Path(file).name == source.name]
            self.rows.append(Row(re.sub(r"`\((.*)\)", lambda label: hex(labels[label[1]]), instruction), lines))

    def line(self, mark):
        """Return the number of the line with that comment: the first such that this kernel has code for."""
        lines = enumerate(self.source.read_text().splitlines(), 1)
        used = {line for row in self.rows for line in row.lines}
        return next(number for number, text in lines if re.search(f"(//|#) {mark}$", text) and number in used)

    def on(self, mark, opcode=""):
        number = self.line(mark)
        rows = [row for row in self.rows if number in row.lines and re.match(rf"(@\S+ +)?({opcode})", row.text)]
        assert rows, f"no {opcode} on the line {mark}"
        return rows

    def analyze(self, folder, scoreboards=True, stack=()):
        return analyze(self.save(folder, scoreboards, stack))

    def save(self, folder, scoreboards=True, stack=()):
        page = io.StringIO()
        columns = [*COUNTS, *(f"stall_{reason}" for reason in REASONS)]
        writer = csv.writer(page, quoting=csv.QUOTE_ALL)
        writer.writerows([["Kernel Name", self.name, ""], ["Address", "Source", *columns]])
        for at, row in enumerate(self.rows):
            writer.writerow([hex(BASE + 16 * at), row.text, *(row.counts.get(column, 0) for column in columns)])
        kernel = {"total_ns": 1e6, "launches": 1, "metrics_page": METRICS, "source_page": page.getvalue()}
        kernel |= {"lines_page": "", "stack": list(stack), **self.code} | ({} if scoreboards else {"controls": []})
        places = {place for calls in self.code["inlined"].values() for place in calls}
        numbers = {file: [line for other, line in places if other == file] for file in dict(places)}
        files = {file: excerpt(file, Path(file).read_text(), numbers[file]) for file in numbers}
        totals = {"launches": 1, "kernel_count": 1, "total_ns": 1e6, "thinned": False}
        export = {"stall_samples": 1, "root": str(self.source.parent), **totals, "kernels": [kernel], "files": files}
        (folder / "stalls.json").write_text(json.dumps(export))
        return folder / "stalls.json"


def shares(analysis):
    return {line.number: line.share for file in analysis.sources for line in file.lines if line.share}


def _field(number, value):
    """Encode a field of a Protocol Buffers message."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def with_python_stack(report, frames):
    """Return a report's bytes with a Python stack added to its one launch, as --call-stack-type python adds it."""
    required = _field(1, b"") + _field(2, 0) + _field(4, b"step")
    stack = b"".join(_field(1, required + _field(3, file.encode()) + _field(5, line)) for file, line in frames)
    added, data = _field(32, stack + _field(2, 2)), report.read_bytes()
    _, at = _entry(data, 4)
    while True:
        header, payload = _entry(data, at)
        if _number(header, 2):
            break
        at = payload + _number(header, 5)
    result = payload
    for _ in range(_number(header, 1)):
        _, result = _entry(data, result)
    _, end = _entry(data, result)

    def sized(*parts):
        return struct.pack("<I", sum(map(len, parts))) + b"".join(parts)

    # Of a field that is given twice, the last counts.
    new_header = sized(data[at + 4 : payload], _field(5, _number(header, 5) + len(added)))
    return b"".join([data[:at], new_header, data[payload:result], sized(data[result + 4 : end], added), data[end:]])
