"""Unchanged scripts that use the real training and benchmarking libraries get the right result with no flag."""

import csv
import json
from importlib.util import find_spec

import pytest

from support import CHECKOUT, need
from support.reading import read

pytestmark = pytest.mark.slow


@pytest.fixture
def run_script(user, service):
    async def run_script(name, library, *arguments, **options):
        need(find_spec(library), library)
        user.write(name, (CHECKOUT / "tests/data/library_scripts" / name).read_bytes())
        run = await service.run(name, arguments=list(arguments), **options)
        assert run.state == "succeeded", user.read(f"{run.dir}/log.txt")[-2000:]
        return run, {finding.key: finding.value for finding in run.findings}, user.root / run.dir

    return run_script


def part_of(folder, pattern, target):
    """Read only some of a run's output."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob(f"files/**/{pattern}")}
    return read(target, files, log=None if files else (folder / pattern).read_bytes())


async def test_a_trainers_state_events_and_printed_dicts_are_one_curve(user, service, run_script, tmp_path):
    run, values, folder = await run_script("hf_trainer.py", "transformers")

    history = json.loads((folder / "files/out/checkpoint-60/trainer_state.json").read_text())["log_history"]
    true = {key: [(row["step"], row[key]) for row in history if key in row] for key in ("loss", "eval_loss")}
    assert list(values.items())[:2] == [("eval_loss", true["eval_loss"][-1][1]), ("loss", true["loss"][-1][1])]
    assert [key for key in values if "loss" in key and ".best" not in key] == ["eval_loss", "loss", "train_loss"]
    assert (await service.results(run.id))["settings"]["learning_rate"] == 0.01
    assert "attn_pdrop" not in user.read("MEMORY.md")
    assert "![eval_loss, loss]" in user.read(run.note)
    for number, alone in enumerate(("*tfevents*", "log.txt")):
        for key, points in true.items():
            found = part_of(folder, alone, tmp_path / str(number)).points(key)
            assert found == [(step, pytest.approx(value, rel=1e-3)) for step, value in points]


async def test_lightnings_two_loggers_give_one_result_and_a_damaged_one_costs_only_itself(
    service, run_script, tmp_path
):
    run, values, folder = await run_script("lightning_fit.py", "lightning", "both")

    rows = list(csv.DictReader(next(folder.rglob("metrics.csv")).read_text().splitlines()))
    true = {
        key: [float(row[key]) for row in rows if row[key]] for key in ("test_acc", "val_acc", "val_loss", "train_loss")
    }
    assert list(values.items())[:4] == [(key, column[-1]) for key, column in true.items()]
    assert values["train_loss.best"] == min(true["train_loss"])
    assert (await service.results(run.id))["settings"] == {"hidden": 16, "lr": 0.05}
    assert part_of(folder, "*tfevents*", tmp_path / "a").values == pytest.approx({k: v[-1] for k, v in true.items()})

    events = max(folder.rglob("*tfevents*"), key=lambda path: path.stat().st_size).read_bytes()
    flipped = events[:-6] + bytes([events[-6] ^ 1]) + events[-5:]
    for code, damaged in {"unreadable": events[:-5], "damaged_records": flipped}.items():
        reported = read(tmp_path / code, {"events.out.tfevents.1": damaged, "r.json": '{"f1": 0.5}'})
        assert [(skip.name, skip.code) for skip in reported.skipped] == [("events.out.tfevents.1", code)]
        assert (reported.values["f1"], len(reported.points("train_loss"))) == (0.5, 16)


async def test_keras_gives_the_same_from_its_log_file_and_its_progress_bar(run_script, tmp_path):
    _, values, folder = await run_script("keras_fit.py", "keras")

    *_, last = csv.DictReader((folder / "files/training.log").read_text().splitlines())
    true = {key: float(last[key]) for key in ("val_mae", "val_loss", "mae", "loss")}
    assert list(values.items())[:4] == list(true.items())
    assert part_of(folder, "log.txt", tmp_path).values == pytest.approx(true, abs=1e-4)


async def test_an_offline_wandb_run_gives_its_history_summary_and_configuration(service, run_script, tmp_path):
    run, values, folder = await run_script("wandb_offline.py", "wandb")

    assert list(values.items())[:3] == [("test_acc", 0.75), ("val/acc", 0.8), ("train.loss", 1 / 400)]
    assert values["val/acc.best"] == 0.9
    assert list((await service.series(run.id))["train.loss"].values) == [1 / step for step in range(1, 401)]
    assert (await service.results(run.id))["settings"]["model.layers"] == 2
    half = read(tmp_path, {"run.wandb": next(folder.rglob("*.wandb")).read_bytes()[:100_001]})
    assert [skip.name for skip in half.skipped] == ["run.wandb"]
    assert 0 < len(half.points("train.loss")) < 400


async def test_each_job_of_a_hydra_multirun_keeps_its_results_under_its_overrides(service, run_script):
    run, values, _ = await run_script("hydra_app.py", "hydra", "-m", "lr=0.3,0.6")

    assert list(values.items())[:4] == [
        ("lr=0.3.val_acc", 0.7),
        ("lr=0.6.val_acc", 0.4),
        ("lr=0.3.loss", 0.1),
        ("lr=0.6.loss", 0.2),
    ]
    assert (await service.results(run.id))["settings"] == {"lr": "0.3,0.6", "layers": 2}


async def test_google_benchmark_gives_each_benchmarks_median(run_script):
    options = "--benchmark_out=b.json", "--benchmark_min_time=0.01s", "--benchmark_repetitions=3"
    run, values, folder = await run_script("google_bench.py", "google_benchmark", *options)

    saved = {entry["name"]: entry for entry in json.loads((folder / "files/b.json").read_text())["benchmarks"]}
    assert values["small_sum.real_time"] == pytest.approx(saved["small_sum_median"]["real_time"], rel=1e-5)
    assert [(f.key, f.unit) for f in run.findings[:2]] == [
        ("small_sum.real_time", "ns"),
        ("large_sum/1000.real_time", "us"),
    ]
    assert len(values) == 5


async def test_tritons_report_gives_its_largest_size_and_one_table(user, service, run_script):
    run, values, _ = await run_script("triton_report.py", "triton")

    assert list(values.values())[:-1] == [8.192, 12.288]
    assert run.findings[0].label == "M=4096, N=4096"
    assert [len(table["rows"]) for table in (await service.results(run.id))["tables"]] == [3]


async def test_lm_eval_gives_each_tasks_accuracy(run_script):
    _, values, folder = await run_script("lm_eval_dummy.py", "lm_eval", env={"HF_HUB_OFFLINE": "1"})

    saved = json.loads(next(folder.rglob("results_*.json")).read_text())["results"]["sums"]
    assert next(iter(values.items())) == ("results.sums.acc,none", saved["acc,none"])
    assert len(values) == 5


def test_tensorboards_tensors_hyperparameters_and_folders_are_read(tmp_path):
    need(find_spec("tensorboard"), "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "files") as writer:
        for step in (1, 300, 70_000):
            writer.add_scalars("loss", {"train": 1 / step, "val": 2 / step}, step)
            writer.add_scalar("acc", 0.85, step, new_style=True)
        writer.add_hparams({"width": 8, "act": "gelu"}, {"f1": 0.5}, run_name="final")

    reported = read(tmp_path)

    assert reported.values == pytest.approx(
        {"loss_val.loss": 2 / 70_000, "acc": 0.85, "f1": 0.5, "loss_train.loss": 1 / 70_000}
    )
    assert [step for step, _ in reported.points("loss_val.loss")] == [1, 300, 70_000]
    assert reported.results.settings == {"width": 8, "act": "gelu"}
