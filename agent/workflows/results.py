"""A run's settings, tables and series, at its end or so far; and `reread`, which reads its stored output again."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from agent.core.errors import UsageError
from agent.core.run import Run
from agent.core.secrets import known_secrets, masked
from agent.core.settings import validate
from agent.core.spec import RunSpec
from agent.results.curves import Points, load_series, points_of
from agent.results.model import Series, Setting
from agent.results.readers.log import refuse_bare
from agent.results.settings import given_settings
from agent.results.stored import StoredResults, load_results
from agent.runs.context import Context
from agent.runs.live import Followed
from agent.runs.outcome import read_again
from agent.workflows import run as runs
from agent.workflows.publish import on_run_revised, resolve_original_run

MIN_POINTS = 8


async def _as_of_now(context: Context, followed: Followed, run_id: str, refresh: bool) -> Run:
    run = await asyncio.to_thread(context.store.find, run_id)
    if refresh and not run.ended:
        run = await runs.refreshed(context, run.id)
    if run.ended:
        followed.forget(run.id)
    return run


async def series(
    context: Context,
    followed: Followed,
    run_id: str,
    keys: Sequence[str] | None,
    after: Mapping[str, int],
    between: tuple[float, float] | None,
    points: int | None,
    refresh: bool,
) -> dict[str, Points]:
    if (points is not None and points < MIN_POINTS) or min(after.values(), default=0) < 0:
        raise UsageError("usage", f"`points` must be at least {MIN_POINTS}, and `after` at least 0.", "Correct that.")
    wanted = [keys] if isinstance(keys, str) else keys

    def taken(found: Mapping[str, Series]) -> dict[str, Points]:
        chosen = (key for key in found if wanted is None or key in wanted)
        return {key: points_of(key, found[key], after.get(key, 0), between, points) for key in chosen}

    run = await _as_of_now(context, followed, run_id, refresh)
    folder = context.store.folder(run.id)
    if run.ended:
        return await asyncio.to_thread(lambda: taken(load_series(folder, wanted)))
    return await asyncio.to_thread(followed.read, run, folder, lambda reported: taken(reported.series))


async def results(context: Context, followed: Followed, run_id: str, refresh: bool) -> dict[str, Any]:
    run = await _as_of_now(context, followed, run_id, refresh)
    folder = context.store.folder(run.id)

    def stored() -> StoredResults:
        if not run.ended:
            return followed.read(run, folder, lambda reported: reported.stored)
        found = load_results(folder)
        given: dict[str, Setting] = {} if found.settings else given_settings(run, folder)
        return (
            found.model_copy(update={"settings": masked(given, known_secrets(context.workspace))}) if given else found
        )

    found = await asyncio.to_thread(stored)
    return {"id": run.id, **found.model_dump(mode="json", include={"settings", "tables", "unread"})}


def reread(context: Context, run_id: str, metrics: Mapping[str, str], keep: Sequence[str] | None) -> Run:
    """Read a run's stored log and files again. The other runs of its study follow, so that they stay comparable."""
    store, run = context.store, resolve_original_run(context.store, run_id)
    spec = validate(RunSpec, {"metrics": run.metrics | dict(metrics), "keep": list(keep or ())}, "usage", "reread")
    refuse_bare(dict(metrics))
    added = {name: spec.metrics[name] for name in metrics}
    if not run.ended:
        raise UsageError("not_ended", f"Run {run.id} is still {run.state}.", "Wait for it to end first.")
    if not run.fetched or run.started_at is None or not (store.folder(run.id) / "log.txt").is_file():
        raise UsageError("not_started", f"Run {run.id} has no stored output to read.", "Run it again.")
    others = (other for other in store.newest_first() if other.part_of == run.part_of and other.id != run.id)
    members = [run, *(other for other in others if other.fetched and other.started_at)] if run.part_of else [run]

    def change(stored: Run, must_match: Sequence[str]) -> None:
        stored.metrics, stored.keep = stored.metrics | added, spec.keep or stored.keep
        read_again(stored, folder := store.folder(stored.id), must_match)
        for plot in [*folder.glob("plots/series-*.png"), *folder.glob("plots/table-*.png")]:
            plot.unlink(missing_ok=True)

    changed = [store.update(one.id, partial(change, must_match=list(added) if one is run else [])) for one in members]
    for other in changed[1:]:
        on_run_revised(store, other)
    return on_run_revised(store, changed[0])
