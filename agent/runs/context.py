"""Everything that one call of `Service` works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

from agent.core.events import Progress
from agent.core.profile import Profile, load_profile
from agent.core.settings import Settings, load_settings
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.client import HostClient
from agent.hosts.pool import Pool
from agent.runs.policy import Policy

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """Each call gets a new context, so an edit of the settings takes effect without a restart."""

    workspace: Workspace
    pool: Pool
    policy: Policy
    progress: Progress

    @cached_property
    def store(self) -> RunStore:
        return RunStore(self.workspace)

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.workspace)

    def profile(self, host: str | None) -> Profile:
        return load_profile(self.workspace, host)

    def reporting_to(self, progress: Progress) -> Self:
        return replace(self, progress=progress)

    def silent(self) -> Self:
        return self.reporting_to(Progress())

    async def on_host(self, profile: Profile, action: Callable[[HostClient], Awaitable[T]], patient: bool = False) -> T:
        """Run `action`, which must be safe to repeat. If `patient`, wait for a host that goes offline meanwhile."""
        return await self.pool.use(profile, action, self.settings.reconnect_s if patient else 0, self.progress.notice)
