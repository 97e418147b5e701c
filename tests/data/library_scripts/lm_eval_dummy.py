"""lm-eval's own command, with its dummy model and a task of four local questions."""

import json
import runpy
import sys
from pathlib import Path

Path("../task").mkdir(exist_ok=True)
questions = ({"question": f"{n} + 1?", "choices": [str(n + 1), "0"], "answer": 0} for n in range(4))
Path("../task/data").write_text("\n".join(map(json.dumps, questions)))
task = {
    "task": "sums",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "../task/data"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}
Path("../task/sums.yaml").write_text(json.dumps(task))
sys.argv[1:] = ["--model", "dummy", "--tasks", "../task/sums.yaml", "--output_path", "out", "--log_samples"]
runpy.run_module("lm_eval", run_name="__main__")
