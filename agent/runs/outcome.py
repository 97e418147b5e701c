"""Turns what the host said, and the files that came back, into the run's stored result."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from agent.core.errors import UsageError, suggest
from agent.core.files import ignore_in_git
from agent.core.messages import joined, message
from agent.core.packages import save_packages
from agent.core.replies import ENDED, EXCLUDED, MAX_LISTED, OVER_LOG_LIMIT, UNSURE, Gpu, LeftFile, Status
from agent.core.run import Device, Finding, Remark, Run, Skip, State
from agent.core.text import counted, tail
from agent.results import profiling
from agent.results.failures import advise, diagnose, divergence
from agent.results.findings import matches_any
from agent.results.health import record_verdict, run_checks
from agent.results.records import Observation, Records, read_records
from agent.results.telemetry import THROTTLE_REASONS, Node, read_telemetry
from agent.results.usage import diagnose_use, summarise

if TYPE_CHECKING:
    from agent.results.reported import Reported

_OVER_FETCH_LIMIT = "over the fetch limit"  # A `reason` that the worker gives for leaving a file on the host.


def device_of(kind: str, gpu: Gpu | None, cpu: str) -> Device:
    if gpu is None:
        return Device(kind=kind, name=f"{kind.upper()} ({cpu})")
    return Device(kind=kind, name=(gpu.name or f"{gpu.vendor.upper()} GPU") + (" (MIG)" if gpu.mig else ""))


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def note_progress(run: Run, status: Status) -> None:
    """Copy the host's status into the run. Only `conclude` ends a run, once its files are downloaded."""
    if run.ended or status.state in ("absent", "unstarted"):
        return
    run.placement.accepted = True
    run.started_at = _moment(status.started_at) or run.started_at
    if run.slurm:
        run.job_id, run.attempt = status.job_id or run.job_id, max(status.attempt, run.attempt)
        run.slurm |= {"cluster": status.cluster} if status.cluster else {}
    run.environment |= status.machine
    if status.gpus:
        run.device = device_of("cuda", status.gpus[0], "")
        run.environment |= {"driver": status.gpus[0].driver, "gpu_uuids": [gpu.uuid for gpu in status.gpus]}
    elif status.machine and run.device.kind == "cpu":
        run.device = device_of("cpu", None, run.environment["cpu"])
    # Only a Slurm job goes back to the queue; any other "queued" is an old status from a slower client.
    if status.state not in ENDED and (run.state is State.QUEUED or status.job_id or status.state == "running"):
        run.state, run.reason = State(status.state), status.reason


def conclude(run: Run, status: Status, folder: Path) -> None:
    if run.ended:
        return
    note_progress(run, status)
    run.state, run.exit_code, run.wall_s = State(status.state), status.exit_code, status.wall_s
    run.ended_at = _moment(status.ended_at)
    if run.price_per_hour is not None and run.wall_s is not None:
        run.cost = run.price_per_hour * run.wall_s / 3600
    run.fetched, run.placement.outside, run.placement.deleted = True, status.outside, status.deleted
    run.placement.secret_files, run.placement.links = status.secret_files, status.links
    run.placement.overwritten, run.placement.appended = status.overwritten, status.appended
    ignore_in_git(folder, [f"files/{name}" for name in status.secret_files or ()])
    run.environment |= status.versions
    save_packages(folder, status.packages)
    observations = _store_results(run, folder)
    log_tail = tail(folder / "log.txt", 60)
    diverged = divergence(run, log_tail) if run.state is State.SUCCEEDED and not run.allow_crashes else None
    run.state = State.INVALID if diverged else run.state
    _check_gpu_use(run, run.environment.pop("used_gpu", True) if run.source.uses_kit else status.used_gpu)
    _add_warnings(run, status, folder)
    leave_on_host(run, status.left_on_host, status.left_count)
    cause = diverged or diagnose(run, status, log_tail)
    if cause and status.failed_rank is not None and run.state is State.FAILED:
        cause.evidence = f"rank {status.failed_rank} failed first: {cause.evidence}"
    run.advice[:0] = [cause] if cause else []
    run.reason = cause.evidence if cause else status.reason
    nodes = read_telemetry(folder)
    run.usage, run.advice = [summarise(node) for node in nodes], diagnose_use(run, nodes, folder)
    _warn_of_throttling(run, nodes)
    if run.profile:
        profiling.conclude_profile(run, folder)
    if observations:
        run.checks = run_checks(
            observations, next(iter(nodes), None), run.device.kind == "cuda", bool(status.disturbed)
        )
        record_verdict(run, folder)


def read_findings(run: Run, folder: Path) -> tuple[list[Finding], list[Skip], Records, "Reported | None"]:
    """Return an ended run's findings, what its log and files left unread, and what all was read from."""
    records = read_records(folder) if run.source.uses_kit else Records()
    findings, skipped, reported = list(records.findings), list[Skip](), None
    if run.metrics or not run.source.uses_kit:
        from agent.results.reported import Reported  # An experiment needs none of the readers.

        reported = Reported.read(run, folder)
        found, skipped = reported.findings({"wall_time", *(finding.key for finding in findings)})
        findings += found
    if run.wall_s is not None and not run.source.uses_kit:
        wall_time = Finding(key="wall_time", value=run.wall_s, unit="s", basis="measured", better="lower")
        _, wall_time.title, wall_time.title_zh = message("outcome.wall_time")
        findings.append(wall_time)
    findings.sort(key=lambda finding: [not matches_any(finding.key, [wanted]) for wanted in run.keep])
    return findings, skipped, records, reported


def _store_results(run: Run, folder: Path) -> list[Observation]:
    """Put all that the script recorded into the run. Return the observations that its health checks need."""
    run.findings, skipped, records, reported = read_findings(run, folder)
    if run.source.uses_kit:
        _store_records(run, records)
    run.skipped += skipped
    if reported:
        reported.save()
    _warn_of_unmatched_keep(run)
    return records.observations


def read_again(run: Run, folder: Path, must_match: Sequence[str]) -> None:
    """Replace a stored run's results. Nothing is written if a pattern named in `must_match` finds no number."""
    before = run.findings
    run.findings, skipped, records, reported = read_findings(run, folder)
    for skip in skipped:
        if skip.name in must_match and skip.code in ("no_match", "pattern_timeout", "unreadable"):
            hint = f"Nothing was changed. To see the log: gpu-experiment logs {run.id[-8:]}"
            raise UsageError("usage", f"{skip.name}: {skip.reason}.", hint)
    run.skipped, run.seal = records.skipped + skipped, run.seal and run.findings_digest
    if reported:
        reported.save()
    run.warnings = [warning for warning in run.warnings if warning.code != "outcome.keep_unmatched"]
    _warn_of_unmatched_keep(run)
    if {(f.key, f.value) for f in run.findings} - {(f.key, f.value) for f in before}:  # No rerun has confirmed these.
        run.verifications = [done for done in run.verifications if done.verdict == "differs"]
    if run.state is State.SUCCEEDED and not run.allow_crashes and (diverged := divergence(run, [])):
        run.state, run.reason, run.advice = State.INVALID, diverged.evidence, [diverged, *run.advice]


def _warn_of_unmatched_keep(run: Run) -> None:
    keys = [finding.key for finding in run.findings]
    for pattern in run.keep:
        if run.state is State.SUCCEEDED and not any(matches_any(key, [pattern]) for key in keys):
            _warn(run, "outcome.keep_unmatched", pattern=pattern, suggestion=suggest(pattern, keys))


def _store_records(run: Run, records: Records) -> None:
    run.gates, run.skipped = records.gates, records.skipped
    run.conclusions = records.remarks["conclusion"]
    run.warnings += records.remarks["warning"]
    name = records.environment.pop("device", None)
    run.environment |= records.environment
    if run.device.kind == "cuda" and isinstance(name, str):
        run.device.name = name  # torch's name tells a MIG slice from its card.
    if run.state in (State.SUCCEEDED, State.FAILED) and not all(gate.passed for gate in run.gates):
        run.state = State.INVALID
    if records.unreadable:
        _warn(run, "outcome.unreadable_records", count=records.unreadable)
    if records.left_out:
        _warn(run, "outcome.records_left_out")


def _warn(run: Run, code: str, /, **values: object) -> None:
    warning = Remark.of(message(code, **values))
    warning.text = warning.text.strip()
    run.warnings.append(warning)


def _warn_of_throttling(run: Run, nodes: list[Node]) -> None:
    throttled = [(node, gpu) for node in nodes for gpu in node.gpus if gpu.throttle_reasons()]
    for node, gpu in throttled[:4]:
        prefix = f"{node.name} " if len(nodes) > 1 else ""
        causes = joined(gpu.throttle_reasons(), ", ", "、")
        times = {"throttled_s": gpu.throttled_s(sum(THROTTLE_REASONS)), "elapsed_s": node.elapsed_s}
        run.disturbed = True
        _warn(run, "outcome.throttled", gpu=f"{prefix}GPU {gpu.about['index']}", causes=causes, **times)


def _check_gpu_use(run: Run, used: bool | None) -> None:
    if run.device.kind == "cpu" or run.state is not State.SUCCEEDED or used:
        return
    if used is None:
        _warn(run, "outcome.gpu_use_unknown")
    else:
        given = run.environment["unused_gpu"] = run.device.name
        run.device = device_of("cpu", None, run.environment["cpu"])
        run.advice.append(advise("ran_on_cpu", f"nothing was allocated on the {given}"))
        _warn(run, "outcome.ran_on_cpu", gpu=given)


def _add_warnings(run: Run, status: Status, folder: Path) -> None:
    for crash in [crash for crash in status.crashes if crash.caught][:3]:
        _warn(run, "outcome.crash_allowed", program=crash.program, cause=crash.what)
    if status.stopped_jobs:
        _warn(run, "outcome.processes_stopped", processes=", ".join(status.stopped_jobs[:3]))
    if (folder / "files" / UNSURE).is_dir():
        _warn(run, "outcome.files_of_unknown_run", folder=UNSURE)
    if status.disturbed:
        run.disturbed = True
        _warn(run, "outcome.disturbed", cause=status.disturbed)
    if run.attempt > 1:
        _warn(run, "outcome.requeued", attempt=run.attempt)
    if status.disk_full:
        _warn(run, "outcome.disk_full")


def leave_on_host(run: Run, left: list[LeftFile], count: int) -> None:
    """Record which files are only on the host, and replace any earlier warning about such files."""
    run.left_on_host = left
    run.warnings = [one for one in run.warnings if one.code not in ("outcome.log_left", "outcome.files_left")]
    logs = [one for one in left if one.reason == OVER_LOG_LIMIT]
    for log in logs:
        _warn(run, "outcome.log_left", path=log.path, run=run.id[-8:])
    excluded = sum(one.reason == EXCLUDED for one in left)
    if excluded and len(left) == MAX_LISTED:  # They are listed last, so the rest are excluded too.
        excluded += count - MAX_LISTED
    if (others := count - len(logs) - excluded) > 0:
        sentences = [message("outcome.files_left", count=others, files=counted(others, "file"))]
        if any(one.reason == _OVER_FETCH_LIMIT for one in left):
            sentences.append(message("outcome.raise_fetch_limit"))
        if len(run.awaited) > len(logs):
            sentences.append(message("outcome.fetch_files", run=run.id[-8:]))
        run.warnings.append(Remark.of(joined(sentences, " ", "")))
