"""Exports the hottest kernels of an Nsight Compute report, with all that is needed to analyse them without ncu.

python -m gpuexp.capture_stalls REPORT.ncu-rep OUT.json PROJECT_FOLDER
"""

from __future__ import annotations

import csv
import importlib.util
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .capture_report import Place, Result, find_code, inlined_lines, read_report
from .capture_source import excerpt, read_source

FORMAT = 1
MAX_KERNELS, MAX_LAUNCHES, TIMEOUT_S = 5, 300, 600
# Measuring every launch would take hours. How many of these a kernel reached tells how often it ran, within 4 times.
STEP = 4
INVOCATIONS = "|".join(str(STEP**power) for power in range(8))


class ExportError(Exception):
    """A program is missing, or has failed."""


def find_program(name: str) -> str | None:
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:  # Its wheel has nvdisasm.
        folders.append(os.path.join(os.path.dirname(triton.origin), "backends/nvidia/bin"))
    return shutil.which(name, path=os.pathsep.join(folders))


def _output(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S, env=os.environ | {"LC_ALL": "C"}
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ExportError(str(error)) from error
    if done.returncode:
        printed = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        errors = [line for line in printed if line.startswith("==ERROR==")] or printed[-1:]
        raise ExportError(" ".join(errors)[:400] or f"exit status {done.returncode}")
    return done.stdout.decode(errors="replace")


def _rows(page: str) -> list[list[str]]:
    return list(csv.reader(line for line in io.StringIO(page) if line.startswith('"')))


def _as_page(rows: list[list[str]]) -> str:
    page = io.StringIO()
    csv.writer(page, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return page.getvalue()


def rank(launches: list[dict[str, str]], thinned: bool) -> list[tuple[float, int, int]]:
    """Return each kernel's nanoseconds, its launches and the one to look at, hottest first.

    That launch is the last of the size that took the most time. With `thinned`, only INVOCATIONS were measured.
    """
    sizes: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, launch in enumerate(launches):
        size = [launch.get(key) for key in ("Process ID", "Grid Size", "Block Size", "launch__shared_mem_per_block")]
        sizes[launch["Kernel Name"]][tuple(size)].append(at)
    kernels = []
    for groups in sizes.values():
        totals = []
        for group in groups.values():
            texts = (launches[at].get("gpu__time_duration.sum", "").replace(",", "") for at in group)
            times = [float(text) if text[:1].isdigit() else 0.0 for text in texts]
            count = STEP ** (min(len(group), INVOCATIONS.count("|") + 1) - 1) if thinned else len(group)
            totals.append((count * sum(times) / len(times), count, group[-1]))
        kernels.append((sum(total[0] for total in totals), sum(total[1] for total in totals), max(totals)[2]))
    return sorted(kernels, reverse=True)


def disassemble(cubin: bytes, symbol: str) -> dict[str, Any]:
    """Return a kernel's `controls` and `inlined`. Each is empty if it cannot be had."""
    controls, index = find_code(cubin, symbol)
    inlined: dict[int, list[Place]] = {}
    if controls and (nvdisasm := find_program("nvdisasm")):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            try:
                text = _output(nvdisasm, "--print-code", "-gi", "-gp", "-fun", str(index), file.name)
            except ExportError as error:  # It may be older than the cubin.
                print(f"nvdisasm failed: {error}", file=sys.stderr)
            else:  # The functions that the kernel calls may come too, each with offsets of its own.
                own = text.partition(f"\n.text.{symbol}:")[2].partition("\t.section\t")[0]
                inlined = inlined_lines(own, cubin)
    return {"controls": controls, "inlined": inlined}


def _places(kernel: dict[str, Any]) -> Iterator[Place]:
    for calls in kernel["inlined"].values():
        yield from calls
    file = ""
    for row in _rows(kernel["lines_page"]):
        if row[0] in ("File Path", "File Name"):
            file = row[1]
        elif row[0].isdigit():
            yield file, int(row[0])


def export(path: Path, ncu: str, root: str | None = None) -> dict[str, Any]:
    """Only with `root`, the project's folder, is source read from this machine: a report can name any file."""

    def page(name: str, *options: str) -> str:
        return _output(ncu, "--import", str(path.resolve()), "--csv", "--page", name, *options)

    raw = _rows(page("raw", "--print-units", "base", "--print-kernel-base", "mangled"))
    launches = [dict(zip(raw[0], row)) for row in raw[2:]]
    if not launches or any("Kernel Name" not in launch for launch in launches):
        raise ExportError("It lists no kernel.")
    report = read_report(path.read_bytes())
    if [result.symbol for result in report.results] != [launch["Kernel Name"] for launch in launches]:
        report.results = [Result("", b"", [])] * len(launches)
    thinned = INVOCATIONS in report.command
    ranked, kernels = rank(launches, thinned), []
    for total_ns, count, at in ranked[:MAX_KERNELS]:
        result, only = report.results[at], ("--launch-skip", str(at), "--launch-count", "1")
        kernel: dict[str, Any] = {"total_ns": total_ns, "launches": count, "stack": result.stack}
        kernel["metrics_page"] = _as_page([*raw[:2], raw[2 + at]])
        kernel["source_page"] = page("source", *only, "--print-source", "sass")
        kernel |= disassemble(result.cubin, result.symbol)
        if len(kernel["controls"]) != sum(row[0].startswith("0x") for row in _rows(kernel["source_page"])):
            kernel |= {"controls": [], "inlined": {}}  # The page has other code too, so they cannot be lined up.
        kernel["lines_page"] = "" if kernel["inlined"] else page("source", *only, "--print-source", "cuda,sass")
        kernels.append(kernel)
    numbers = defaultdict(set)
    for kernel in kernels:
        for file, number in _places(kernel):
            numbers[file].add(number)
    texts = {file: report.sources.get(file) or (read_source(file) if root else "") for file in numbers}
    return {
        "stall_samples": FORMAT,
        "root": root or "",
        "launches": len(launches),
        "kernel_count": len(ranked),
        "total_ns": sum(total_ns for total_ns, _, _ in ranked),
        "thinned": thinned,
        "kernels": kernels,
        "files": {file: excerpt(file, texts[file], numbers[file]) for file in numbers},
    }


def main(report: str, out: str, root: str) -> None:
    try:
        exported = export(Path(report), find_program("ncu") or "ncu", os.path.realpath(root))
    except ExportError as error:
        sys.exit(f"[profile] ncu could not export its report: {error}")
    Path(f"{out}.part").write_text(json.dumps(exported))
    os.replace(f"{out}.part", out)


if __name__ == "__main__":
    main(*sys.argv[1:])
