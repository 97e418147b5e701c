"""Stores runs without running anything, for tests of what reads them."""

from array import array
from datetime import UTC, datetime, timedelta

from agent.core.run import Run
from agent.core.store import RunStore, new_id
from agent.results.curves import save_series
from agent.results.findings import implied_by
from agent.results.model import Series
from agent.results.stored import StoredResults


def store_run(workspace, name="train", settings=(), findings=(), files=(), series=(), hours_ago=0, **fields):
    """A finding's value may be a pair of a number and its unit."""
    store, then = RunStore(workspace), datetime.now(UTC) - timedelta(hours=hours_ago)
    run_id = new_id(name, then)
    pairs = {key: it if isinstance(it, tuple) else (it, "") for key, it in dict(findings).items()}
    values = {
        "id": run_id,
        "experiment": name,
        "host": "local",
        "state": "succeeded",
        "dir": f"notebook/runs/{run_id}",
        "lang": "en",
        "size": None,
        "seed": None,
        "timeout_s": None,
        "allow_busy": False,
        "constraints": [],
        "parameters": {},
        "overrides": [],
        "arguments": [],
        "environment": {},
        "wall_s": 10,
        "device": {"kind": "cpu", "name": "CPU (test)"},
        "source": {
            "script": f"{name}.py",
            "origin": f"{name}.py",
            "sha256": "0",
            "git_commit": None,
            "uses_kit": False,
        },
        "placement": {"endpoint": "local", "workdir": "~", "secret_files": []},
        "created_at": then,
        "started_at": then,
        "findings": [
            {"key": key, "value": value, "unit": unit, "basis": "reported", "better": implied_by(key)}
            for key, (value, unit) in pairs.items()
        ],
    }
    store.save(run := Run.model_validate(values | fields))
    folder = store.folder(run_id)
    StoredResults(settings=dict(settings)).save(folder)
    for path, content in ({f"source/{name}.py": ""} | dict(files)).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    made = {
        key: Series("step", "log.txt", "", array("d", range(len(it))), array("d", it))
        for key, it in dict(series).items()
    }
    save_series(folder, made)
    return run
