"""This machine as a host."""

from agent.core.errors import HostError
from agent.core.profile import Profile
from agent.core.secrets import without_passwords
from agent.core.workspace import Workspace
from agent.hosts.transports.base import LoginState, Notice, Pipe, Transport, process_pipe


class Local(Transport):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    @classmethod
    async def open(cls, profile: Profile, state: LoginState, notice: Notice) -> Transport:
        return cls(state.workspace)

    async def start(self, script: str) -> Pipe:
        # A script that prints its environment must not put another host's password in its log.
        env, root = without_passwords(self._workspace), self._workspace.root
        try:
            return await process_pipe(["bash", "-c", script], cwd=root if root.is_dir() else None, env=env)
        except FileNotFoundError as error:
            raise HostError("shell", "bash was not found on this machine.", "Put it on PATH.") from error

    async def close(self) -> None:
        pass
