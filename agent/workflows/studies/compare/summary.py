"""What a comparison's runs give: when it ends, and again for `audit` and `forget`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from agent.core.costs import total_cost
from agent.core.errors import UsageError
from agent.core.messages import message
from agent.core.run import Remark, Run, State
from agent.core.store import RunStore, read_each, read_stored
from agent.workflows.studies.compare.changes import mark_changes
from agent.workflows.studies.compare.differences import differences
from agent.workflows.studies.compare.record import RECORD, Comparison, Terms
from agent.workflows.studies.compare.statistics import judge_rounds


def fill(record: Comparison, rounds: Sequence[Sequence[Run]], store: RunStore, state: State) -> None:
    """Every figure of the record. A round is a run of each side."""
    runs, fresh = [run for runs in rounds for run in runs], record.kind != "stored"
    terms, final = Terms.model_validate(record.terms), fresh and state is State.SUCCEEDED
    record.findings, record.joint = judge_rounds(rounds, store, terms, final), True
    if final and record.sides[1:]:
        record.findings = mark_changes(record.findings, [(a, b) for a, b in rounds], store, terms)
    record.cost = total_cost(runs) if fresh else None
    record.differences = differences(store, *rounds[0]) if rounds and record.sides[1:] else []
    for side, run in zip(record.sides, rounds[0] if rounds else (), strict=False):
        side.device = run.device
    _caution(record, runs, deleted=False)


def up_to_date(record: Comparison, runs: Sequence[Run]) -> list[Run]:
    """Those that are meant to match today's files. Of two stored runs, the older is often the one before an edit."""
    meant = sorted(runs, key=lambda run: run.created_at)[-1:] if record.kind == "stored" else runs
    return [run for run in meant if not run.retracted]


def _caution(record: Comparison, runs: Sequence[Run], deleted: bool) -> None:
    applies = {
        "compare.retracted": any(run.retracted for run in runs),
        "compare.stale": any(run.stale for run in up_to_date(record, runs)),
        "compare.deleted": deleted,
    }
    others = [warning for warning in record.warnings if warning.code not in applies]
    record.warnings = [Remark.of(message(code)) for code in applies if applies[code]] + others


def first_process(store: RunStore, run: Run) -> str | None:
    """For a later process of `run --repeat`, the one that wrote the note."""
    with suppress(OSError, UsageError):
        record = read_stored(store.workspace.comparisons / str(run.part_of) / RECORD, Comparison)
        return record.sides[0].runs[0] if record.kind == "repeat" else None
    return None


def concluded(
    store: RunStore, with_run: str | None = None, damaged: Callable[[UsageError], object] = lambda _: None
) -> Iterator[tuple[Comparison, Comparison]]:
    """Each as it is stored, and as its runs give it. One that has lost a run keeps its figures, under a caution."""
    for stored in read_each(store.workspace.comparisons.glob(f"*/{RECORD}"), Comparison, damaged):
        if not stored.note or (with_run and not any(with_run in side.runs for side in stored.sides)):
            continue
        record, runs = stored.model_copy(deep=True), {}
        ids = [side.runs[: record.n] for side in record.sides]
        for run_id in (run_id for own in ids for run_id in own):
            with suppress(FileNotFoundError, UsageError):
                runs[run_id] = store.load(run_id)
        try:
            fill(record, [[runs[one] for one in pair] for pair in zip(*ids, strict=True)], store, record.state)
        except (KeyError, ValueError):
            _caution(record, list(runs.values()), deleted=True)
        if not stored.joint:  # It stopped by another rule, so it cannot be judged again by this one.
            record.findings, record.joint = stored.findings, False
        yield stored, record
