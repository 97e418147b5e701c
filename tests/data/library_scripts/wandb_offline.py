"""Logs to W&B with no account, and prints nothing of its own."""

import wandb

with wandb.init(mode="offline", config={"lr": 0.01, "model": {"layers": 2}, "notes": "x" * 40_000}) as run:
    for step in range(1, 401):
        run.log({"train": {"loss": 1 / step}} | ({"val/acc": 0.9 - abs(step - 300) / 1000} if step % 100 == 0 else {}))
    run.summary["test_acc"] = 0.75
