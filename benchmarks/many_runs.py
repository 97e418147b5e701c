"""What the number of stored runs costs: `python benchmarks/many_runs.py [RUNS]`. The runs are copies of a real one."""

import asyncio
import shutil
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from agent import Service
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.memory import Index, save_index
from agent.notes.notebook import Notebook

ROUNDS, EXPERIMENTS = 11, 30


async def filled(root: Path, count: int) -> RunStore:
    (root / "hosts").mkdir(parents=True)
    (root / "hosts/local.toml").write_text('device = "cpu"\n')
    store, firsts = RunStore(Workspace(root)), list[Run]()
    async with Service(root) as service:
        for number in range(EXPERIMENTS):
            (script := root / f"job{number}.py").write_text("open('r.json', 'w').write('{\"score\": 1}')")
            firsts.append(await service.run(script))
    for number in range(EXPERIMENTS, count):
        first = firsts[number % EXPERIMENTS]
        then = first.created_at - timedelta(minutes=number)
        run_id = f"{then:%Y%m%d-%H%M%S}-job-{number:08x}"
        run = first.model_copy(update={"id": run_id, "dir": f"notebook/runs/{run_id}"})
        run.created_at = run.started_at = then
        shutil.copytree(root / first.dir, root / run.dir, ignore=shutil.ignore_patterns("kit", "telemetry", "note.md"))
        (root / run.dir / "run.json").write_text(run.model_dump_json())
    save_index(store, Index().rebuilt(store.newest_first(), root))
    return store


def publish_s(store: RunStore) -> float:
    run, notebook, start = store.find("last"), Notebook(store.workspace), time.process_time()
    notebook.update_memory(notebook.write_note(run))
    return time.process_time() - start


async def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        few, many = await filled(Path(folder, "few"), 10 * EXPERIMENTS), await filled(Path(folder, "many"), count)
        rounds = [(publish_s(few), publish_s(many)) for _ in range(ROUNDS)]
        low, ratio, high = statistics.quantiles([b / a for a, b in rounds], n=4)
        took_ms = 1e3 * statistics.median(b for _, b in rounds)
        print(f"note and MEMORY.md: {took_ms:.0f} ms of CPU; {ratio:.2f}x ({low:.2f} to {high:.2f}) that of 300 runs")
        async with Service(many.workspace.root) as service:
            await service.audit(fix=True)  # Writes the copies' own pages.
            start = time.process_time()
            found = await service.audit()
            print(f"audit: {time.process_time() - start:.1f} s of CPU, {len(found['problems'])} problems")
            start = time.process_time()
            await service.forget("last")
            print(f"forget: {time.process_time() - start:.1f} s of CPU")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))
