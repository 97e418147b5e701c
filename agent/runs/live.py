"""Keeps a copy of a running script's result files in the run's `live/` folder, and reads them as they grow."""

import asyncio
import os
import shutil
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from agent.core.files import list_files
from agent.core.replies import ProtocolError
from agent.core.run import Run
from agent.core.settings import Settings
from agent.hosts.client import HostClient
from agent.runs.download import stays_inside

if TYPE_CHECKING:
    from agent.results.reading import Reading
    from agent.results.reported import Reported

T = TypeVar("T")
FOLDER = "live"
MAX_FILES, MAX_FOLLOWED = 2000, 64
MAX_BYTES_AT_ONCE = 256 * 2**20


async def copier(host: HostClient, run: Run, folder: Path, settings: Settings) -> Callable[[], Awaitable[None]]:
    """Return a call that downloads what the result files have gained. It sends its request at once.

    Like the log's, each byte is written at its offset on the host.
    """
    from agent.results.reading import fingerprint

    root = folder / FOLDER

    def held() -> dict[str, list[int]]:
        with suppress(FileNotFoundError):
            sizes = {name: path.stat().st_size for name, path in list_files(root, [".gitignore"])}
            return {name: [size, fingerprint(root / name, size)] for name, size in sizes.items()}
        return {}

    have = await asyncio.to_thread(held)
    ends = {name: size for name, (size, _) in have.items()}
    bytes_left = min(settings.max_fetch_mib * 2**20 - sum(ends.values()), MAX_BYTES_AT_ONCE)

    def receive(event: dict[str, Any], body: bytes) -> None:
        nonlocal bytes_left
        name, offset = str(event.get("name")), event.get("offset")
        bytes_left -= len(body)
        if type(offset) is not int or offset not in (0, ends.get(name)) or bytes_left < 0 or len(ends) > MAX_FILES:
            raise ProtocolError(host.name, "data out of order")
        ends[name] = offset + len(body)
        if stays_inside(name) and name.count("/") < 64 and name != ".gitignore":
            with suppress(OSError, ValueError):  # The file comes again when the run ends, and then any error is told.
                _write(root, name, offset, body)

    return partial(host.grown, run, have, max(bytes_left, 0), MAX_FILES - len(have), receive)


def _write(root: Path, name: str, offset: int, body: bytes) -> None:
    if not root.is_dir():  # Nobody has searched these files for secrets yet.
        root.mkdir(exist_ok=True)
        (root / ".gitignore").write_text("*\n")
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(root / name, os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC), 0o666), "wb") as file:
        file.seek(offset)
        file.write(body)


def remove_copies(folder: Path) -> None:
    shutil.rmtree(folder / FOLDER, ignore_errors=True)


class Followed:
    """The readers of the runs that were asked about last, so that asking again costs only what is new."""

    def __init__(self) -> None:
        self._readings: dict[str, tuple[threading.Lock, Reading]] = {}
        self._lock = threading.Lock()

    def read(self, run: Run, folder: Path, take: "Callable[[Reported], T]") -> T:
        """Return what `take` makes of a running run's results. It must copy what it keeps. This blocks."""
        from agent.results.reading import Reading
        from agent.results.reported import Reported

        with self._lock:
            entry = self._readings.pop(run.id, None) or (threading.Lock(), Reading.of(run, folder, FOLDER))
            self._readings = dict(list(self._readings.items())[1 - MAX_FOLLOWED :]) | {run.id: entry}
        with entry[0]:
            with suppress(FileNotFoundError):  # Another process may see the run end, and remove the copies.
                return take(Reported.read(run, folder, entry[1]))
            return take(Reported.read(run, folder, entry[1]))

    def forget(self, run_id: str) -> None:
        self._readings.pop(run_id, None)
