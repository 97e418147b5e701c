"""Opens a file and tells from its content which tool wrote it."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.text import UTF16_BOMS, decode, printable
from agent.results.analysis import accesses, slurm_jobs, smi
from agent.results.analysis.nsight import ncu, nsys, samples
from agent.results.analysis.report import Analysis, Limits, Unreadable, cut_off, too_large
from agent.results.analysis.trace import chrome, summary, values
from gpuexp import capture_report

HEAD_BYTES = 4 * 2**20  # A trace of thousands of ranks lists them all before its events.
TEXT_SHARE = 16  # Other text is held whole, so it may have only this part of a trace's bytes.
_KNOWN = (
    "It reads torch.profiler traces, Nsight Compute's reports and CSV pages, Nsight Systems' SQLite and summaries, "
    "`nvidia-smi -q -x` or `--query-gpu=... --format=csv`, `rocm-smi -a --json`, `amd-smi metric --json`, "
    "seff and jobstats."
)
# What a terminal shows around a tool's output: the prompts of sh, conda, PowerShell and cmd, and warnings.
_TERMINAL_NOISE = re.compile(
    r"\s*(\([\w.-]+\) )?(\[[\w.-]+@[^]]*\] ?[$#]|[\w.-]+@[\w.-]+[: ][^,]{0,200}?[$#%]|\$|(PS |[A-Z]:\\)[^,>]*>.*)( |$)"
    r"|(WARNING|Warning|NOTICE|srun|salloc):"
)
_TOOL_ERROR = r"^(==(ERROR|WARNING)==|SKIPPED:|NVIDIA-SMI has failed|Failed to initialize NVML|No devices were).{0,200}"
# A mark near the start of the text, and its reader.
_TEXTS: dict[str, Callable[[str], Analysis]] = {
    r'\A\s*\{\s*"value_patterns"': values.read,
    r'\A\s*\{\s*"kernel_accesses"': accesses.read,
    r'\A\s*\{\s*"stall_samples"': samples.read_export,
    r"<nvidia_smi_log\b": smi.read_nvidia_xml,
    ncu.CSV_HEADER: ncu.read_csv,
    samples.PAGE_HEADER: samples.read_page,
    r"^ +Section: .*\n +-{5}(?!.*\n.* Minimum +Maximum +Average$)": ncu.read_text,
    nsys.SUMMARY_MARK: nsys.read_summary,
    r'"card\d+"\s*:\s*\{': smi.read_rocm_smi,
    r'\[\s*\{\s*"gpu"\s*:\s*\d|"(gpu_data|gfx_activity|socket_power|asic_serial|market_name)"\s*:': smi.read_amd_smi,
    r"Slurm Job Statistics": slurm_jobs.read_jobstats,
    r"^[ \t]*Job ID: \S+\n(.*\n){0,4}[ \t]*State: ": slurm_jobs.read_seff,
    smi.CSV_HEADER: smi.read_nvidia_csv,
}
_NCU_RAW = "ncu --import REPORT --page raw --csv > raw.csv, or ncu --set full --page raw --csv PROGRAM > raw.csv"
_NCU_SOURCE = "ncu --import REPORT --page source --csv --print-source cuda,sass > source.csv"
_NSYS_OTHER = "a report of nsys with no `Total Time` column"
_NSYS_KERNELS = "nsys stats --report cuda_gpu_kern_sum REPORT > kernels.txt"
# Files of the right tools in a form that is not read: the mark, what it is, and the command that gives the right one.
_OTHER_FORMS = (
    (r'^"Line No","Source"$', "ncu's source page without its SASS", _NCU_SOURCE),
    (r', Invocations \d+$|,"Invocations",', "the output of ncu's --print-summary", _NCU_RAW),
    (r", Context \d+, Stream \d+|^Launch Attribute +Value", "a text page of ncu with no table of details", _NCU_RAW),
    (r"^-{5}.*\nKernel Name  ", "ncu's source page as text", _NCU_SOURCE),
    (r"<th>Total Time", "a summary of nsys as HTML", _NSYS_KERNELS),
    (r"^ *\*\* .+ \(\w+\):\n\n.+\n.|^Start \(\w+\),Duration", _NSYS_OTHER, _NSYS_KERNELS),
    (r"^Processing \[.*\.py\]\.\.\.\n(?!SKIPPED).+\n.", _NSYS_OTHER, _NSYS_KERNELS),
    (r"\ANVIDIA Tegra Profiler|\AQdstrm", "an Nsight Systems report", "nsys export --type sqlite FILE"),
    (r"=NVSMI LOG=|\| NVIDIA-SMI \d|^GPU \d+: .*UUID", "nvidia-smi's text", "nvidia-smi -q -x > gpus.xml"),
    (r"^.{0,80}\bpid, .*used_(gpu_)?memory", "nvidia-smi's process list", "nvidia-smi -q -x > gpus.xml"),
    (r"^.{0,200}, \d+ (MiB|%)(,|$)", "nvidia-smi's CSV with no header", "nvidia-smi --query-gpu=... --format=csv"),
    (r"ROCm System Management|Concise Info", "rocm-smi's table", "rocm-smi -a --showmeminfo vram --json > gpus.json"),
    (r"^GPU: \d+\n +[A-Z_]+:|^GPU +(POWER|VRAM_USED|XCP)", "amd-smi's text", "amd-smi metric --json > gpus.json"),
    (r"\bJobID(Raw)?\||\bJobId=\d", "Slurm's accounting", "seff JOBID > job.txt"),
)


def analyze(path: Path, limits: Limits) -> Analysis:
    """Analyse a file, blocking while it is read. Raise `UsageError` with the cause if it cannot be used."""
    try:
        return _read(path, limits)
    except Unreadable as error:
        raise UsageError(error.kind, f"{path} {error.cause}.", error.hint) from error


def _read(path: Path, limits: Limits) -> Analysis:
    try:
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise Unreadable("no_file", cause, "Give the path of one saved file.")
        limits.check(size=path.stat().st_size)
        with path.open("rb") as file:
            magic = file.read(16)
            file.seek(0)
            if magic == nsys.MAGIC:
                return nsys.read_sqlite(path, limits)
            if magic.startswith(capture_report.MAGIC):
                return samples.read_report(path)
            return _recognise(gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file, limits)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise cut_off("its gzip stream does not end properly") from error
    except MemoryError as error:
        raise too_large("this machine has too little memory for it") from error
    except csv.Error as error:
        raise cut_off(f"its CSV is not valid ({error})") from error
    except OSError as error:
        raise Unreadable("no_file", f"cannot be read: {error.strerror}", "Check its path and permissions.") from error


def _recognise(stream: io.BufferedIOBase, limits: Limits) -> Analysis:
    head = stream.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    if not head.strip():
        raise Unreadable("empty", "is empty", "Check that the tool that should have written it succeeded.")
    if head.startswith(nsys.MAGIC):
        raise Unreadable("wrong_form", "is a gzipped SQLite file", "Unpack it first: gunzip FILE")
    if head.startswith(capture_report.MAGIC):
        raise Unreadable("wrong_form", "is a gzipped Nsight Compute report", "Unpack it first: gunzip FILE")
    if head.startswith(UTF16_BOMS):
        head, stream = _text(_whole(head, stream, limits)).encode(), io.BytesIO()
    if chrome.is_trace(head):
        return summary.analyze_trace(chrome.read_trace(head, stream, limits))
    start = _text(head)
    for mark, read in _TEXTS.items():
        if re.search(mark, start, re.MULTILINE):
            return read(_text(_whole(head, stream, limits)))
    for mark, what, command in _OTHER_FORMS:
        if re.search(mark, start, re.MULTILINE) or re.match(mark.encode(), head):
            raise Unreadable(
                "wrong_form", f"is {what}, which `analyze` cannot read", f"Analyze the output of: {command}"
            )
    if error := re.search(_TOOL_ERROR, start, re.MULTILINE):
        raise Unreadable("empty", f"contains only an error message: {error[0]}", "Fix that, and save it again.")
    if re.match(r'\s*\{\s*"schemaVersion"', start):
        raise cut_off("the trace ends before its events")
    raise Unreadable("foreign", "is not the output of a GPU tool that `analyze` knows", _KNOWN)


def _whole(head: bytes, stream: io.BufferedIOBase, limits: Limits) -> bytes:
    text, max_bytes = bytearray(head), limits.mib * 2**20 // TEXT_SHARE
    while len(text) <= max_bytes and (more := stream.read(2**20)):
        text += more
    if len(text) > max_bytes:
        raise too_large(f"it has over {max_bytes / 2**20:g} MiB of text", "max_trace_mib")
    if sum(map(text.count, (b",", b"\n", b"<", b"[", b"{"))) > 2 * limits.events:
        raise too_large(f"it has over {2 * limits.events:,} values", "max_trace_events")
    return bytes(text)


def _text(data: bytes) -> str:
    """Decode the text, and drop the shell prompts and warnings that were copied with it."""
    lines = map(str.rstrip, printable(decode(data)).split("\n"))
    # A prompt at the end leaves the line feed before it, which shows that the last value is whole.
    *whole, last = lines
    return "".join(f"{line}\n" for line in whole if not _TERMINAL_NOISE.match(line)) + (
        "" if _TERMINAL_NOISE.match(last) else last
    )
