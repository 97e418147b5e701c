"""Chooses the host for each trial of a study."""

from collections.abc import Iterable
from dataclasses import dataclass

from agent.core.errors import HostError
from agent.core.replies import Survey
from agent.core.run import Run
from agent.runs.context import Context
from agent.workflows.studies.study import Trial

MAX_QUEUED = 64  # On one cluster, or with --detach on one host, where each waiting run is a process.


@dataclass
class _Capacity:
    is_counted: bool  # Whether a trial waits here for a free GPU, so that it gets whichever host is first.
    total: int = 0  # The GPUs that the host can give. A CPU counts as one, whatever the number of processes.
    free: int = 0
    has_gpus: bool = False

    def need(self, gpus: int | None) -> int:
        return (gpus or 1) if self.has_gpus else 1


class Placement:
    def __init__(self, context: Context, parallel: bool, detach: bool) -> None:
        self._context, self._parallel, self._detach = context, parallel, detach
        self.running: dict[str, Run] = {}  # By trial key.
        self.unusable: dict[str, HostError] = {}
        self._hosts: dict[str, _Capacity] = {}
        self._host_of_series: dict[str, str] = {}

    def add_trials(self, trials: list[Trial], hosts_of_series: dict[str, str]) -> None:
        for host in {host for trial in trials for host in trial.hosts} - self._hosts.keys():
            has_own_queue = self._detach or self._context.profile(host).slurm
            self._hosts[host] = _Capacity(is_counted=self._parallel and not has_own_queue)
        self._host_of_series |= hosts_of_series

    def usable(self, trials: Iterable[Trial]) -> list[str]:
        return [host for host in dict.fromkeys(h for trial in trials for h in trial.hosts) if host not in self.unusable]

    def give_up(self, host: str, error: HostError) -> None:
        if host not in self.unusable and self._hosts.keys() - {host, *self.unusable}:
            self._context.progress.notice(f"Continuing without host {host}. {error.message}")
        self.unusable[host] = error

    async def survey(self, host: str) -> Survey | None:
        profile = self._context.profile(host)
        try:
            return await self._context.on_host(profile, lambda client: client.survey())
        except HostError as error:
            self.give_up(host, error)
            return None

    async def count_free_gpus(self, waiting: list[Trial]) -> None:
        for host in (host for host in self.usable(waiting) if self._hosts[host].is_counted):
            capacity = self._hosts[host]
            capacity.free = 0
            if self._load(host) >= capacity.total > 0 or not (found := await self.survey(host)):
                continue
            states: list[str] = [gpu.state for gpu in found.gpus] or [found.state]
            usable = [state for state in states if state != "busy" or waiting[0].spec.allow_busy]
            capacity.has_gpus, capacity.total = bool(found.gpus), len(usable)
            # A run that has just been started may not hold its lock yet.
            capacity.free = min(sum(state != "held" for state in usable), capacity.total - self._load(host))

    def candidates(self, trial: Trial) -> list[str]:
        """Return the hosts that may take a trial, the least loaded first."""
        hosts = self.usable([trial])
        if trial.series is not None and (same := self._host_of_series.get(trial.series, "")) in hosts:
            return [same]
        return sorted(hosts, key=lambda host: self._load(host) / max(self._hosts[host].total, 1))

    def has_room(self, host: str, trial: Trial, most_queued: int | None) -> bool:
        if self._hosts[host].is_counted:
            return self._hosts[host].need(trial.spec.gpus) <= self._hosts[host].free
        queued = sum(run.host == host for run in self.running.values())
        return not self._parallel or queued < min(most_queued or MAX_QUEUED, MAX_QUEUED)

    def take(self, trial: Trial, run: Run) -> None:
        self.running[trial.key] = run
        self._hosts[run.host].free -= self._hosts[run.host].need(trial.spec.gpus)
        if trial.series is not None:
            self._host_of_series[trial.series] = run.host

    def _load(self, host: str) -> int:
        return sum(self._hosts[host].need(run.gpus) for run in self.running.values() if run.host == host)
