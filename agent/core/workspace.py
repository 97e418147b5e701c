"""The folder that holds a user's profiles, experiments, runs and notes."""

import os
import zlib
from pathlib import Path

from agent.core.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[1]


def asset(relative: str) -> Path:
    packaged = _PACKAGE / "data"
    return (packaged if packaged.is_dir() else _PACKAGE.parent) / relative


SETTINGS_FILE = "gpu-experiment.toml"
# All else in a folder named notebook/ is the user's.
NOTEBOOK_OWN = {"experiments", "runs", "comparisons", "sweeps", "batches", "chats", "replaced", "templates"}
NOTEBOOK_OWN |= {"optimizations", "index.json", "index.md", ".gitignore", ".lock"}
_IGNORED_HOSTS = "# Addresses and host keys are yours alone.\n*.toml\nknown_hosts\n.lock\n.gitignore\n"
_IGNORED_IN_NOTEBOOK = """\
# Notes, their plots and each run's record can be committed. Logs, outputs and copies of your code stay out.
runs/*/*
!runs/*/run.json
!runs/*/note.md
!runs/*/plots/
!runs/*/records.jsonl
!runs/*/results.json
!runs/*/curves.json
!runs/*/packages.txt
comparisons/*/*/
!comparisons/*/plots/
chats/
replaced/
.lock
"""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-experiment")


def is_workspace(folder: Path) -> bool:
    return os.path.isfile(folder / SETTINGS_FILE) or os.path.isdir(folder / "notebook/experiments")


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings_file = root / SETTINGS_FILE
        self.memory = root / "MEMORY.md"
        # MPI and DeepSpeed projects have a file of that name.
        self.hosts = root / ("gpu-experiment-hosts" if os.path.isfile(root / "hosts") else "hosts")
        self.experiments = root / "experiments"
        self.drafts = self.experiments / "agent"  # Where source that a model wrote is kept.
        self.notebook = root / "notebook"
        self.index = self.notebook / "index.json"
        self.runs = self.notebook / "runs"
        self.comparisons = self.notebook / "comparisons"
        self.optimizations = self.notebook / "optimizations"

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Workspace":
        named = given or os.environ.get("GPU_EXPERIMENT_WORKSPACE")
        if not named:
            here = Path.cwd()
            return cls(next((folder for folder in (here, *here.parents) if is_workspace(folder)), here))
        root = Path(named).expanduser().resolve()
        if not (root.is_dir() if root.exists() else root.parent.is_dir()):
            raise UsageError("workspace", f"The workspace {root} is not a folder.", "Create it, or name another.")
        return cls(root)

    @classmethod
    def of_user(cls) -> "Workspace":
        """Return the folder whose hosts every workspace knows."""
        return cls(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "gpu-experiment"))

    def owner_of(self, host: str) -> "Workspace":
        """Return the workspace that keeps a host's profile and key: this one, unless only the user's has it."""
        shared = Workspace.of_user()
        is_shared = os.path.isfile(shared.hosts / f"{host}.toml") and not os.path.isfile(self.hosts / f"{host}.toml")
        return shared if is_shared else self

    @property
    def profile_files(self) -> list[Path]:
        return [path for owner in (self, Workspace.of_user()) for path in owner.hosts.glob("*.toml")]

    def create_hosts(self) -> None:
        if not self.hosts.exists():
            self.hosts.mkdir(parents=True, exist_ok=True)
            (self.hosts / ".gitignore").write_text(_IGNORED_HOSTS)

    def create_notebook(self) -> None:
        """Mark the folder as a workspace. Only a new one gets rules for git, so the user's choice stands."""
        if not (self.notebook / "experiments").exists():
            (self.notebook / "experiments").mkdir(parents=True, exist_ok=True)
            for folder, rules in {self.notebook: _IGNORED_IN_NOTEBOOK, self.hosts: _IGNORED_HOSTS}.items():
                if folder.is_dir() and not (folder / ".gitignore").exists():
                    (folder / ".gitignore").write_text(rules)

    @property
    def project(self) -> str:
        """Tells this workspace's data sets on a host from another's of the same name."""
        return place_id(self.root)

    def locate(self, typed: str) -> Path | None:
        """A path from the current folder, else from the workspace, if it exists. A link keeps its own name."""
        for path in (Path(os.path.abspath(base / os.path.expanduser(typed))) for base in (Path.cwd(), self.root)):
            if os.path.exists(path):
                return path.parent.resolve() / path.name
        return None

    def relative(self, path: Path) -> str:
        """`path` as stored and printed: relative if it is inside the workspace."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


def place_id(folder: Path) -> str:
    """Of the path alone: a laptop's host name changes with its network."""
    return f"{zlib.crc32(os.fsencode(folder.resolve())):08x}"
