"""What is particular to the files of some libraries: which parts are results, and what their names are."""

import math
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from agent.results.model import Results

TRAINER_STATE = "trainer_state.json"
_NOT_MEASURED = (
    "family_index",
    "per_family_instance_index",
    "repetition_index",
    "repetitions",
    "threads",
    "iterations",
)


def results_of(document: Any) -> tuple[Any, dict[str, Any], list[str]]:
    """Split a JSON document into its results, its settings, and the names of raw data that it also holds."""
    if not isinstance(document, dict):
        return document, {}, []
    if isinstance(document.get("log_history"), list) or {"global_step", "best_metric"} <= document.keys():
        return _trainer_state(document)
    if isinstance(document.get("benchmarks"), list) and isinstance(document.get("context"), dict):
        return {"benchmarks": _google_benchmarks(document["benchmarks"])}, {"context": document["context"]}, []
    if isinstance(document.get("results"), dict) and {"versions", "config"} <= document.keys():  # lm-eval
        settings = {name: document[name] for name in ("n-shot", "n-samples", "versions") if name in document}
        return {name: document.get(name) for name in ("results", "config")}, settings, []
    if "request_throughput" in document or {"avg_latency", "latencies"} <= document.keys():  # vLLM
        raw = [name for name, value in document.items() if isinstance(value, list)]
        settings = {name: value for name, value in document.items() if isinstance(value, str) and name != "date"}
        return {name: value for name, value in document.items() if name not in (*raw, *settings)}, settings, raw
    return document, {}, []


def _trainer_state(state: dict[str, Any]) -> tuple[Any, dict[str, Any], list[str]]:
    """The Trainer's own bookkeeping is neither a result nor a setting. Keys that a script added are results."""
    own = ("is_", "best_global_step", "best_model", "trial_", "stateful_callbacks", "total_flos")
    return {name: value for name, value in state.items() if not name.startswith(own)}, {}, []


def _google_benchmarks(entries: list[Any]) -> list[dict[str, Any]]:
    """Return a row for each benchmark: the median of its repetitions, if it had any."""
    rows: dict[str, dict[str, Any]] = {}
    for entry in (entry for entry in entries if isinstance(entry, dict)):
        if entry.get("aggregate_name") in (None, "median"):
            name = str(entry.get("run_name") or entry.get("name"))
            row = {key: it for key, it in entry.items() if type(it) in (int, float) and key not in _NOT_MEASURED}
            if entry.get("error_occurred") or entry.get("skipped"):
                row = {"real_time": "failed"}
            elif "time_unit" in entry:
                row |= {key: f"{row[key]:.6g} {entry['time_unit']}" for key in ("real_time", "cpu_time") if key in row}
            rows[name] = {"name": name, **row}
    return list(rows.values())


def configuration(document: Any, file: PurePosixPath) -> Any:
    """Return a configuration as plain names and values."""
    if file.name == "overrides.yaml" and isinstance(document, list):  # Hydra
        return dict(str(word).partition("=")[::2] for word in document)
    if isinstance(document, dict) and ("_wandb" in document or "wandb_version" in document):
        return {name: it.get("value") for name, it in document.items() if isinstance(it, dict) and name != "_wandb"}
    return document


def with_trainer_names(results: Results) -> Results:
    """The Trainer logs its `eval_loss` as `eval/loss`, and its `loss` as `train/loss`. Give them one name each."""
    is_trainer = "train/epoch" in results.series and {"train/learning_rate", "eval/runtime", "train/total_flos"}
    if not is_trainer or is_trainer.isdisjoint(results.series):
        return results

    def renamed(key: str) -> str:
        section, _, name = key.partition("/")
        return name if section == "train" and name else f"{section}_{name}" if section in ("eval", "test") else key

    series = {renamed(key): series for key, series in results.series.items()}
    return replace(results, series=series, figures={renamed(key): one for key, one in results.figures.items()})


def unmask_nan_loss(results: Results) -> None:
    """The Trainer logs a loss of NaN as 0. Its gradient's norm gives that away."""
    loss, norm = results.series.get("loss"), results.series.get("grad_norm")
    if loss and norm and loss.values[-1] == 0 and not math.isfinite(norm.values[-1]):
        values = loss.values[:]
        for at in range(len(values) - 1, -1, -1):
            if values[at]:
                break
            values[at] = math.nan
        results.series["loss"] = replace(loss, values=values, exact=None)
        results.figures.pop("loss", None)
        if (mean := results.figures.get("train_loss")) is not None:
            results.figures["train_loss"] = replace(mean, value=math.nan)
