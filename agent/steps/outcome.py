"""Turns what the host said, and the files that came back, into the run's stored result."""

from datetime import UTC, datetime
from pathlib import Path

from agent.config import settings_of_run
from agent.errors import suggest
from agent.files import ignore_in_git
from agent.health import record_verdict, run_checks
from agent.hosts.replies import OVER_LOG_LIMIT, Gpu, LeftFile, Status
from agent.logs import tail
from agent.masking import masked
from agent.placeholders import at_hand
from agent.results import profiling
from agent.results.advice import advise, diagnose, divergence
from agent.results.curves import save_curves
from agent.results.records import Observation, read_records
from agent.results.reported import Reported, is_kept
from agent.results.telemetry import FAULT_BITS, Node, read_telemetry
from agent.results.utilisation import diagnose_use, summarise
from agent.runs import Device, Finding, Remark, Run, State
from agent.worker.folder import ENDED, UNSURE
from agent.workspace import SETTINGS_FILE


def device_of(kind: str, gpu: Gpu | None, cpu: str) -> Device:
    if gpu is None:
        return Device(kind=kind, name=f"{kind.upper()} ({cpu})")
    return Device(kind=kind, name=(gpu.name or f"{gpu.vendor.upper()} GPU") + (" (MIG)" if gpu.mig else ""))


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def note_progress(run: Run, status: Status) -> None:
    """Follow a run that the host has. Its end is stored only by `conclude`, once all is fetched."""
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
    # Only a Slurm job goes back to the queue; otherwise that is a slower client's stale news.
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
    run.placement.overwritten = status.overwritten
    ignore_in_git(folder, [f"files/{name}" for name in status.secret_files or ()])
    run.environment |= status.versions
    observations = _read_kit_results(run, folder) if run.source.uses_kit else []
    _read_reported(run, status, folder)
    log_tail = tail(folder / "log.txt", 60)
    diverged = divergence(run, log_tail) if run.state is State.SUCCEEDED and not run.allow_crashes else None
    run.state = State.INVALID if diverged else run.state
    _check_gpu_use(run, run.environment.pop("used_gpu", True) if run.source.uses_kit else status.used_gpu)
    _add_cautions(run, status, folder)
    leave_on_host(run, status.left_on_host, status.left_count)
    cause = diverged or diagnose(run, status, log_tail)
    if cause and status.failed_rank is not None and run.state is State.FAILED:
        cause.evidence = f"rank {status.failed_rank} failed first: {cause.evidence}"
    run.advice[:0] = [cause] if cause else []
    run.reason = cause.evidence if cause else status.reason
    nodes = read_telemetry(folder)
    run.usage, run.advice = [summarise(node) for node in nodes], diagnose_use(run, nodes, folder)
    _caution_of_throttling(run, nodes)
    if run.profile:
        profiling.conclude_profile(run, folder)
    if observations:
        run.checks = run_checks(
            observations, next(iter(nodes), None), run.device.kind == "cuda", bool(status.disturbed)
        )
        record_verdict(run, folder)


def _caution_of_throttling(run: Run, nodes: list[Node]) -> None:
    throttled = [(node, gpu) for node in nodes for gpu in node.gpus if gpu.faults()]
    for node, gpu in throttled[:4]:
        where = f"{node.name} " * (len(nodes) > 1) + f"GPU {gpu.about['index']}"
        en, zh = zip(*gpu.faults(), strict=True)
        slowed, whole = f"{gpu.throttled_s(sum(FAULT_BITS)):.0f}", f"{node.elapsed_s:.0f}"
        text = f"Timings were disturbed: {where} was throttled for {slowed} of {whole} s ({', '.join(en)})."
        text_zh = f"计时受到了干扰：{where} 在 {whole} 秒中有 {slowed} 秒被降频（{'、'.join(zh)}）。"
        run.disturbed = True
        run.warnings.append(Remark(text=text, text_zh=text_zh))


def _read_kit_results(run: Run, folder: Path) -> list[Observation]:
    records = read_records(folder)
    run.findings, run.gates, run.skipped = records.findings, records.gates, records.skipped
    run.conclusions, run.warnings = records.remarks["conclusion"], records.remarks["warning"]
    name = records.environment.pop("device", None)
    run.environment |= records.environment
    if run.device.kind == "cuda" and isinstance(name, str):
        run.device.name = name  # torch's name tells a MIG slice from its card.
    if run.state in (State.SUCCEEDED, State.FAILED) and not all(gate.passed for gate in run.gates):
        run.state = State.INVALID
    if records.unreadable:
        text = f"{records.unreadable} of the run's records could not be read."
        run.warnings.append(Remark(text=text, text_zh=f"有 {records.unreadable} 条记录无法读取。"))
    if records.left_out:
        text = f"Later records are only in records.jsonl. To read more, raise max_records_mib in {SETTINGS_FILE}."
        text_zh = f"靠后的记录只保存在 records.jsonl 中。如需读取更多，请在 {SETTINGS_FILE} 中调大 max_records_mib。"
        run.warnings.append(Remark(text=text, text_zh=text_zh))
    return records.observations


def _read_reported(run: Run, status: Status, folder: Path) -> None:
    taken = {"wall_time", *(finding.key for finding in run.findings)}
    reported = Reported(taken, run.keep, settings_of_run(folder).max_result_mib)
    if run.metrics:
        reported.read_log(folder / "log.txt", run.metrics)
    if not run.source.uses_kit:
        reported.read_files(folder / "files", skip=[profiling.FOLDER] * bool(run.profile) + status.deleted)
    # The host masks the log, but a key comes from a file of the script's.
    secrets = [value.strip() for value in at_hand([*run.secret_env, *run.withheld]).values()]
    for finding in reported.findings:
        finding.key, finding.title = masked([finding.key, finding.title], secrets)
    for curve in reported.curves:
        curve.key, curve.source, curve.x = masked([curve.key, curve.source, curve.x], secrets)
    run.findings += reported.findings
    run.skipped += reported.skipped
    reported.curves.sort(key=lambda curve: not is_kept(curve.key, run.keep))
    save_curves(folder, reported.curves, folder.with_name(run.resumed_from) if run.resumed_from else None)
    if status.wall_s is not None and not run.source.uses_kit:
        wall_time = Finding(key="wall_time", value=status.wall_s, unit="s", basis="measured", better="lower")
        wall_time.title, wall_time.title_zh = "Wall time, start-up included", "总耗时（含启动）"
        run.findings.append(wall_time)
    run.findings.sort(key=lambda finding: [not is_kept(finding.key, [wanted]) for wanted in run.keep])
    keys = [finding.key for finding in run.findings]
    for wanted in run.keep if run.state is State.SUCCEEDED else ():
        if not any(is_kept(key, [wanted]) for key in keys):
            text = f"--keep {wanted} matches no finding. {suggest(wanted, keys)}".strip()
            run.warnings.append(Remark(text=text, text_zh=f"--keep {wanted} 没有匹配到任何结果。"))


def _check_gpu_use(run: Run, used: bool | None) -> None:
    if run.device.kind == "cpu" or run.state is not State.SUCCEEDED or used:
        return
    if used is None:
        text, zh = (
            "No use of the GPU was seen, so the script may have run on the CPU.",
            "未观察到 GPU 的使用，脚本可能在 CPU 上运行。",
        )
        run.warnings.append(Remark(text=text, text_zh=zh))
    else:
        given = run.environment["unused_gpu"] = run.device.name
        run.device = device_of("cpu", None, run.environment["cpu"])
        run.advice.append(advise("ran_on_cpu", f"nothing was allocated on the {given}"))
        text = f"The script was given a GPU ({given}) but ran on the CPU, so these are CPU figures."
        run.warnings.append(
            Remark(text=text, text_zh=f"脚本分到了 GPU（{given}），却在 CPU 上运行，因此这些是 CPU 的数据。")
        )


def _add_cautions(run: Run, status: Status, folder: Path) -> None:
    for crash in [crash for crash in status.crashes if crash.caught][:3]:
        text = f"{crash.program} crashed, which the run allows for: {crash.what}"
        run.warnings.append(Remark(text=text, text_zh=f"{crash.program} 曾崩溃（本次运行允许）：{crash.what}"))
    if jobs := ", ".join(status.stopped_jobs[:3]):
        text = f"Still running when the script ended, and stopped as a server or a monitor: {jobs}."
        run.warnings.append(Remark(text=text, text_zh=f"脚本结束时仍在运行、被视为服务或监控而停止的进程：{jobs}。"))
    if (folder / "files" / UNSURE).is_dir():
        text = f"The files in files/{UNSURE} give no findings, since a run that overlapped may have written them."
        text_zh = f"files/{UNSURE} 中的文件可能由同时进行的另一次运行写出，因此不计入结果。"
        run.warnings.append(Remark(text=text, text_zh=text_zh))
    if status.disturbed:
        run.disturbed = True
        text, zh = f"Timings were disturbed: {status.disturbed}.", f"计时受到了干扰：{status.disturbed}。"
        run.warnings.append(Remark(text=text, text_zh=zh))
    if run.attempt > 1:
        text, zh = (
            f"The job was requeued; this was attempt {run.attempt}. Its files may include earlier attempts'.",
            f"作业曾被重新排队，这是第 {run.attempt} 次尝试；其文件可能包含之前尝试的输出。",
        )
        run.warnings.append(Remark(text=text, text_zh=zh))
    if status.disk_full:
        text, zh = (
            "The host's disk was full, so the log and files may be cut short.",
            "主机磁盘已满，日志和文件可能不完整。",
        )
        run.warnings.append(Remark(text=text, text_zh=zh))


def leave_on_host(run: Run, left: list[LeftFile], count: int) -> None:
    """Record what is only on the host, in place of what was before a fetch."""
    run.left_on_host = left
    run.warnings = [warning for warning in run.warnings if " stayed on the host" not in warning.text]
    fetch = f"gpu-experiment fetch {run.id[-8:]}"
    cut = [one for one in left if one.reason == OVER_LOG_LIMIT]
    for one in cut:
        text = f"The rest of {one.path} stayed on the host. To get it, raise max_log_mib in {SETTINGS_FILE}, then: "
        text_zh = f"{one.path} 的其余部分留在了主机上。请在 {SETTINGS_FILE} 中调大 max_log_mib，然后运行："
        run.warnings.append(Remark(text=text + fetch, text_zh=text_zh + fetch))
    if (count := count - len(cut)) > 0:
        how = f" {fetch} '*'" if len(run.unfetched) > len(cut) else ""
        text = f"{count} file(s) stayed on the host." + (how and f" To get them:{how}")
        text_zh = f"有 {count} 个文件留在了主机上。" + (how and f"取回：{how}")
        if any(one.reason == "over the fetch limit" for one in left):
            text += f" (for later runs, raise max_fetch_mib or max_fetch_files in {SETTINGS_FILE})"
            text_zh += f"（今后可在 {SETTINGS_FILE} 中调大 max_fetch_mib 或 max_fetch_files）"
        run.warnings.append(Remark(text=text, text_zh=text_zh))
