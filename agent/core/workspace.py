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


def is_workspace(folder: Path) -> bool:
    return os.path.isfile(folder / SETTINGS_FILE) or os.path.isdir(folder / "notebook/experiments")


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings_file = root / SETTINGS_FILE
        self.memory = root / "MEMORY.md"
        self.hosts = root / "hosts"
        self.experiments = root / "experiments"
        self.drafts = self.experiments / "agent"  # Where source that a model wrote is kept.
        self.notebook = root / "notebook"
        self.index = self.notebook / "index.json"
        self.runs = self.notebook / "runs"
        self.comparisons = self.notebook / "comparisons"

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
