"""Reads a run's log and files into one `Results`, and again as they grow. To add a format, list its reader here."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from agent.core.files import list_files
from agent.core.messages import Message, message
from agent.core.run import Run
from agent.core.settings import MAX_RESULT_MIB, settings_of_run
from agent.core.text import END_BYTES, read_end, with_the_end
from agent.results.merge import family_of, merged, natural_order
from agent.results.model import Results
from agent.results.profiling import FOLDER as PROFILES
from agent.results.readers.base import CHUNK_BYTES, Reader, Source
from agent.results.readers.libraries import TRAINER_STATE, unmask_nan_loss
from agent.worker.files.stream import APPENDED_SUFFIXES, DATA_FILE, RESULT_WORDS
from agent.worker.files.stream import fingerprint as fingerprint
from agent.worker.folder import UNSURE

# A reader is imported only when a file's name matches its pattern. The first that also accepts the file reads it.
READERS = {
    "agent.results.readers.documents:JsonLinesReader": r"\.(jsonl?|ndjson|log|txt)$",
    "agent.results.readers.documents:DocumentReader": r"\.(jsonl?|ndjson|ya?ml)$",
    "agent.results.readers.delimited:DelimitedReader": r"\.([ct]sv|log|txt)$",
    "agent.results.readers.tensorboard:TensorBoardReader": r"tfevents",
    "agent.results.readers.wandb:WandbReader": r"\.wandb$",
    "agent.results.readers.printed:PrintedReader": r"\.(log|txt|md|out)$",
}
TEXT_LIMITS = 16  # All CSV and JSON Lines files together may be this many times `max_result_mib`.
_WANDB_OWN = re.compile(r"(^|/)wandb/(?!.*(\.wandb|/wandb-summary\.json|/files/config\.yaml)$)")


@dataclass
class _Open:
    """A file that is being read."""

    reader: Reader
    stamp: tuple[int, int] = (-1, -1)
    fingerprint: int = 0  # Of the bytes that have been read.
    results: Results = field(default_factory=Results)


@dataclass
class Reading:
    """Keeps each file's reader, so that a further `read` costs only what is new."""

    files: Path
    log: Path | None = None
    patterns: dict[str, str] = field(default_factory=dict)
    keep: list[str] = field(default_factory=list)
    only_patterns: bool = False  # An experiment records its own findings.
    skip: frozenset[str] = frozenset()  # Files, and folders at the top.
    before: list[Path] = field(default_factory=list)  # Folders with the files as they were when the run began.
    appended: dict[str, int] = field(default_factory=dict)  # The sizes that collected files had by then.
    max_bytes: int = MAX_RESULT_MIB * 2**20
    ranks: int = 1
    _open: dict[Path, _Open] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, folder: Path, files: str = "files") -> "Reading":
        resumed = [folder.with_name(run.resumed_from) / "files"] if run.resumed_from else []
        return cls(
            folder / files,
            folder / "log.txt",
            run.metrics,
            run.keep,
            run.source.uses_kit,
            frozenset([*run.placement.deleted, *([PROFILES] if run.profile else [])]),
            [*resumed, folder / "source"],
            run.placement.appended,
            settings_of_run(folder).max_result_mib * 2**20,
            run.gpus * run.nodes,
        )

    def read(self, final: bool = True) -> Results:
        """Unless `final`, a file that is cut off is still being written."""
        sources = [] if self.only_patterns else list(self._read_files(final))
        if self.log and self.log.is_file() and (self.patterns or _may_have_numbers(self.log)):
            from agent.results.readers.printed import PrintedReader

            log = with_the_end(self.log)
            make = partial(PrintedReader, patterns=self.patterns, recognises=not self.only_patterns)
            printed = self._read(Source(log.name, log, self.max_bytes), make, final)
            for series in printed.series.values() if log != self.log else ():
                series.lacks_start = True
            asked = {key: series for key, series in printed.series.items() if key in printed.asked}
            rest = {key: series for key, series in printed.series.items() if key not in asked}
            cut = [("log.txt", message("readers.log_cut", mib=END_BYTES / 2**20))] if log != self.log else []
            saved = [source for source in sources if not source.is_printed]
            sources = [
                *([Results(log.name, series=asked, asked=printed.asked)] if asked else []),
                *saved,
                replace(printed, series=rest, asked=set(), skipped=printed.skipped + cut),
                *(source for source in sources if source.is_printed),
            ]
        results = merged(sources, lambda key: key in self.keep or f"{key}.best" in self.keep, self.ranks)
        unmask_nan_loss(results)
        return results

    def _read_files(self, final: bool) -> Iterator[Results]:
        chosen = [
            (name, path, kind)
            for name, path in list_files(self.files, {*self.skip, UNSURE})
            if name not in self.skip and not _WANDB_OWN.search(name) and (kind := _reader_of(name, path))
        ]
        # Of one writer's files the latest come first, in case there are too many.
        chosen.sort(key=lambda file: natural_order(file[0]), reverse=True)
        chosen.sort(key=lambda file: _reading_order(family_of(file[0]), file[2]))
        counts, states, text_left = Counter[type[Reader]](), set(), TEXT_LIMITS * self.max_bytes
        for name, path, kind in chosen:
            if re.search(DATA_FILE, path.name) and not re.search(RESULT_WORDS, path.name):
                if family_of(name) not in states:
                    yield _left_out(name, message("readers.data_file"))
                states.add(family_of(name))
            elif family_of(name) in states:  # The Trainer's last state has the whole history.
                continue
            elif kind.has_rows and path.stat().st_size > max(text_left, CHUNK_BYTES):
                yield _left_out(name, message("readers.too_large", mib=TEXT_LIMITS * self.max_bytes >> 20))
            elif counts[kind] < kind.max_files:
                counts[kind] += 1
                text_left -= path.stat().st_size if kind.has_rows else 0
                found = self._read(Source(name, path, self.max_bytes), kind, final)
                states |= {family_of(name)} if path.name == TRAINER_STATE and found.series else set()
                yield found
            elif counts[kind] == kind.max_files:
                counts[kind] += 1
                yield _left_out(name, message("readers.too_many_files", count=kind.max_files))

    def _read(self, source: Source, make: Callable[[Source], Reader], final: bool) -> Results:
        path, status = source.path, source.path.stat()
        stamp, file = (status.st_mtime_ns, status.st_size), self._open.get(path)
        if file and file.stamp == stamp and not final:
            return file.results
        is_same = file and file.reader.appends and type(file.reader) is getattr(make, "func", make)
        if not file or not is_same or fingerprint(path, file.reader.offset) != file.fingerprint:
            file = self._open[path] = _Open(make(self._with_its_past(source)))
        problems = [message("readers.earlier_rows")] if file.reader.source.earlier and file.reader.appends else []
        file.fingerprint, found = -1, Results(source.name)
        try:
            try:
                file.reader.advance(final)
                file.fingerprint = fingerprint(path, file.reader.offset)
            finally:
                found = file.reader.results()
        except OSError:
            raise
        except Exception as error:  # Whatever a file holds, it costs only itself, and the run is finished.
            problems.append(message("readers.unreadable", error=error))
        file.stamp = stamp
        file.results = replace(found, skipped=[*found.skipped, *((source.name, problem) for problem in problems)])
        return file.results

    def _with_its_past(self, source: Source) -> Source:
        """Say how much of a file was there before the run, if the run only added to it."""
        if not source.name.lower().endswith(APPENDED_SUFFIXES) or not source.path.is_relative_to(self.files):
            return source
        before = next((folder / source.name for folder in self.before if (folder / source.name).is_file()), None)
        size = before.stat().st_size if before else 0
        if before and size < source.path.stat().st_size and fingerprint(before, size) == fingerprint(source.path, size):
            return replace(source, earlier=size, before=before)
        return replace(source, earlier=self.appended.get(source.name, 0), before=before)


def _reader_of(name: str, path: Path) -> type[Reader] | None:
    named = (reader.split(":") for reader, pattern in READERS.items() if re.search(pattern, name.lower()))
    kinds = (getattr(import_module(module), kind) for module, kind in named)
    return next((kind for kind in kinds if kind.accepts(name, path)), None) if path.is_file() else None


def _may_have_numbers(log: Path) -> bool:
    return log.stat().st_size > 2**12 or bool(re.search(rb"(?i)\d|nan|inf|oom|n/a", read_end(log, 2**12)))


def _left_out(name: str, reason: Message) -> Results:
    return Results(name, skipped=[(name, reason)])


def _reading_order(name: str, kind: type[Reader]) -> tuple[bool, bool, bool, int, str]:
    """The first file with a key keeps it, so a summary comes before a log."""
    is_binary = kind.is_binary or "wandb/" in name
    return is_binary, not re.search(RESULT_WORDS, name), kind.appends, name.count("/"), name
