"""What a person sees: the six steps and the live log on standard error, results on standard output."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, get_args

import click

from agent.cli.common import Session
from agent.logs import decode, printable
from agent.notes.figures import doubt, figure, spread
from agent.progress import Progress, Step
from agent.results.costs import money, total_cost
from agent.results.marks import legend
from agent.runs import Run, State
from gpuexp.units import quantity

MAX_FINDINGS = MAX_LISTED = 30


class Terminal(Progress):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._mid_line = False
        self._transfer_shown_s = 0.0

    def step(self, step: Step, detail: str) -> None:
        self._line(
            click.style(f"[{get_args(Step).index(step) + 1}/6] {step:<7}", fg="cyan", bold=True) + printable(detail)
        )

    def heading(self, text: str) -> None:
        self._line(click.style(f"\n== {printable(text)}", bold=True))

    def following(self, run: Run) -> None:
        self.run = self._session.run = run

    def text(self, piece: str) -> None:
        if self._session.json:
            self._write(printable(piece))
        else:
            print(printable(piece), end="", flush=True)

    def transfer(self, name: str, done_bytes: int, total_bytes: int, elapsed_s: float) -> None:
        redrawn = sys.stderr.isatty()
        if total_bytes and abs(elapsed_s - self._transfer_shown_s) >= (0.2 if redrawn else 2):
            self._transfer_shown_s, rate = elapsed_s, quantity(round(done_bytes / elapsed_s), "bytes")
            text = f"{printable(name)}: {done_bytes / total_bytes:.0%} of {quantity(total_bytes, 'bytes')}, {rate}/s"
            # The cursor goes back, so that whatever is printed next replaces it.
            self._write(f"\x1b[K{text}\r" if redrawn else f"{text}\n")
        if redrawn and done_bytes == total_bytes:
            self._write("\x1b[K")

    def log(self, data: bytes) -> None:
        for line in data.splitlines(keepends=True) if not data.isascii() else [data]:
            try:
                self._write(self._decoder.decode(line))
            except UnicodeDecodeError:
                self._write(decode(self._decoder.getstate()[0] + line))
                self._decoder.reset()
        self._mid_line = not data.endswith(b"\n")

    def notice(self, text: str) -> None:
        self._line(click.style(printable(text), fg="yellow"))

    def _line(self, text: str) -> None:
        self._write("\n" * self._mid_line + (text if sys.stderr.isatty() else click.unstyle(text)) + "\n")
        self._mid_line = False

    def _write(self, text: str) -> None:
        with suppress(OSError):  # Nobody is reading, which is no reason to leave the note unwritten.
            sys.stderr.write(text)
            sys.stderr.flush()


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that ids and keys can be copied."""
    from rich.cells import cell_len, set_cell_size

    lines = [
        [" ".join(printable("–" if cell is None else str(cell)).split()) for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        click.secho("  ".join(map(set_cell_size, line, widths)).rstrip(), bold=number == 0)


def table_with_costs(header: Sequence[str], rows: Sequence[Sequence[object]], runs: Sequence[Run | None]) -> None:
    """A row for each run, and a last column if any of them has a cost."""
    costs = [money(run.cost) if run and run.cost is not None else None for run in runs]
    if any(costs):
        header, rows = [*header, "cost"], [[*row, cost] for row, cost in zip(rows, costs, strict=True)]
    table(header, rows)


def say(text: str, **style: Any) -> None:
    click.secho(printable(text), **style)


def show_run(session: Session, run: Run) -> None:
    def own(en: str | None, zh: str | None) -> str:
        return (zh if run.lang == "zh" else None) or en or ""

    colour = "green" if run.state is State.SUCCEEDED else "red" if run.ended else "yellow"
    say(
        f"\n{run.experiment} on {run.device.name}: {run.state}" + (f" ({run.reason})" if run.reason else ""),
        fg=colour,
        bold=True,
    )
    if run.retracted:
        say("It has been retracted, so its findings do not count.", fg="yellow")
    for sentence in run.conclusions if run.state is State.SUCCEEDED else ():
        say(own(sentence.text, sentence.text_zh))
    if run.findings:
        say("" if run.state is State.SUCCEEDED else "\nRecorded before the end; these do not count as findings:")
        table(
            ("finding", "value", "quartiles", "basis"),
            (
                (f.key, figure(f, run.lang), f"{spread(f)} {doubt(f)}".strip() or None, f.basis)
                for f in run.findings[:MAX_FINDINGS]
            ),
        )
        say(f"... and {len(run.findings) - MAX_FINDINGS} more\n" if len(run.findings) > MAX_FINDINGS else "")
        if any(f.host_bound for f in run.findings[:MAX_FINDINGS]):
            say(legend(run.lang), fg="yellow")
    if run.gates:
        say(f"Gates:   {sum(gate.passed for gate in run.gates)} of {len(run.gates)} passed")
    skipped: dict[str, list[str]] = {}
    for skip in run.skipped[:MAX_FINDINGS]:
        skipped.setdefault(own(skip.reason, skip.reason_zh), []).append(skip.name)
    for reason, names in skipped.items():
        say(f"Skipped: {', '.join(names)} ({reason})")
    for warning in run.warnings:
        say(f"Caution: {own(warning.text, warning.text_zh)}", fg="yellow")
    for advice in run.advice:
        if advice.place or advice.gain:
            say("\n" + " · ".join(filter(None, (advice.rule, advice.place, advice.gain))), fg="yellow", bold=True)
        if advice.evidence != run.reason:
            say(f"Why:     {own(advice.evidence, advice.evidence_zh)}")
        say(f"Next:    {own(advice.action, advice.action_zh)}", fg="yellow")
    if run.verdict:
        say(f"\nVerdict: {run.verdict}", fg={"PASS": "green", "FAIL": "red"}.get(run.verdict, "yellow"), bold=True)
        table(("check", "status", "evidence"), ((c.name, c.status, own(c.evidence, c.evidence_zh)) for c in run.checks))
        for check in (check for check in run.checks if check.action):
            say(f"{check.name}: {own(check.action, check.action_zh)}", fg="yellow")
        say("")
    if run.unreachable:
        say(f"This is the last state seen. {run.unreachable}", fg="yellow")
    if run.cost is not None:
        say(
            f"Cost:    {money(run.cost)} ({quantity(round(run.wall_s or 0, 1), 's')} at {run.price_per_hour:g} an hour)"
        )
    if run.note:
        say(f"Note:    {os.path.relpath(session.workspace.root / run.note)}")
    say(f"Run:     {run.id}" if run.ended else f"Follow it with: gpu-experiment wait {run.id}")


def show_summary(session: Session, rows: Sequence[tuple[str, Run | None]]) -> None:
    """One line for each of many runs."""

    def cells(run: Run | None) -> list[str | None]:
        if run is None:
            return ["not run", None, None, None]
        first = run.findings[0] if run.findings and run.state is State.SUCCEEDED else None
        return [
            f"{run.state} when last seen" if run.unreachable else run.state,
            None if run.wall_s is None else quantity(round(run.wall_s, 1), "s"),
            f"{first.key} {figure(first)} ({first.basis})" if first else run.reason and run.reason[:60],
            run.note and os.path.relpath(session.workspace.root / run.note),
        ]

    say("")
    runs = [run for _, run in rows]
    lines = [[name, *cells(run)] for name, run in rows]
    table_with_costs(("experiment", "state", "time", "finding", "note"), lines, runs)
    if (cost := total_cost(filter(None, runs))) is not None:
        say(f"Cost: {money(cost)}")


def show_fetched(session: Session, fetched: dict[str, Any]) -> None:
    folder, files = os.path.relpath(session.workspace.root / fetched["dir"] / "files"), fetched["files"]
    say(f"{len(files)} file(s) in {folder}; the run is {fetched['state']}.")
    for name in files[:MAX_LISTED] + ["..."] * (len(files) > MAX_LISTED):
        say(f"  {name}")
    for name in fetched["changing"]:
        say(f"Caution: {name} was being written as it came, so it may be torn. Fetch it again.", fg="yellow")
    for left in fetched["left"][:MAX_LISTED]:
        say(f"Left on the host: {left['path']} ({left['reason']})", fg="yellow")
    if any("limit" in left["reason"] for left in fetched["left"]):
        say("A GLOB, such as '*', fetches whatever this disk has room for.")


def show_check(report: dict[str, Any]) -> None:
    say(f"{report['host']}: {report['state']}", bold=True)
    if cluster := report["cluster"]:
        if cluster["name"]:
            say(f"Cluster: {cluster['name']}")
        if types := cluster["gpu_types"]:
            table(("gpu type", "free", "total"), ((t["type"] or None, t["free"], t["total"]) for t in types))
        else:
            say(
                f"GPUs:    Slurm lists none{' in this partition' if cluster['gres'] else '; GPU runs take whole nodes'}"
            )
        columns = ("id", "state", "nodes", "reason", "name")
        if cluster["jobs"]:
            table(columns, ([job[column] or None for column in columns] for job in cluster["jobs"]))
    elif report["gpus"]:
        table(("gpu", "name", "state", "memory", "load", "temp", "power", ""), map(_gpu_row, report["gpus"]))
    else:
        say(f"Device:  {report['device']} ({report['cpu']})" if report["device"] != "cuda" else "Device:  none")
    driver = report["gpus"][0]["driver"] if report["gpus"] else None
    versions = {"torch": report["torch"], "CUDA": report["cuda"], "ROCm": report["hip"], "driver": driver}
    say(
        f"Python:  {report['python']}" + "".join(f", {name} {version}" for name, version in versions.items() if version)
    )
    say(f"nvcc:    {report['nvcc'] or 'none'}")
    say(f"Disk:    {quantity(report['disk_free_bytes'], 'bytes')} free for {report['workdir']}")
    if modules := report["modules"]:
        shown = sorted(modules, key=lambda name: not re.search("cud|nv|rocm|torch|python|conda", name.lower()))[:12]
        more = f", and {len(modules) - len(shown)} more (--json lists them)" * (len(modules) > len(shown))
        say(f"Modules: {', '.join(shown)}{more}; loaded: {', '.join(report['loaded_modules']) or 'none'}")
    for data in report["data"]:
        say(f"Data:    {data['name']}, {data['files']:,} file(s), {quantity(data['bytes'], 'bytes')}")
    if (lacking := report["missing_imports"]) is not None:
        names = ", ".join(f"{one['name']} (in {one['file']})" for one in lacking)
        say(f"Imports: it lacks {names}" if lacking else "Imports: it has them all", fg="red" if lacking else None)
    for constraint in report["constraints"]:
        say(f"Limit:   {constraint}")
    for warning in report["warnings"]:
        say(f"Caution: {warning}", fg="yellow")


def _gpu_row(gpu: dict[str, Any]) -> list[object]:
    def reading(key: str, unit: str) -> str:
        return "unknown" if gpu[key] is None else quantity(round(gpu[key]), unit)

    memory = f"{reading('memory_used_mib', '')} / {reading('memory_total_mib', 'MiB')}"
    sensors = (reading("utilization_pct", "%"), reading("temperature_c", "°C"), reading("power_w", "W"))
    return [gpu["index"], gpu["name"], gpu["state"], memory, *sensors, gpu["reason"] or ""]
