"""`results.json`: what was read from a run's output, other than its findings and series."""

from contextlib import suppress
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Stored
from agent.core.store import read_stored
from agent.results.model import Setting, Table, Unread

RESULTS_FILE = "results.json"


class StoredResults(Stored):
    format: int = FORMAT
    settings: dict[str, Setting] = {}
    tables: list[Table] = []
    unread: list[Unread] = []

    def save(self, folder: Path) -> None:
        if self.settings or self.tables or self.unread:
            write_atomically(folder / RESULTS_FILE, self.model_dump_json() + "\n")
        else:
            (folder / RESULTS_FILE).unlink(missing_ok=True)


def load_results(folder: Path) -> StoredResults:
    with suppress(FileNotFoundError, UsageError):
        return read_stored(folder / RESULTS_FILE, StoredResults)
    return StoredResults.model_construct()
