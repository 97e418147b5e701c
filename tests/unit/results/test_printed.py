"""What a script prints is read with no pattern where it is unambiguous, and otherwise offered."""

import pytest

from agent.results.readers import printed
from support.reading import read

TQDM = "\rEpoch {}:  50%|█████     | {}/2 [00:01<00:01,  3.1it/s, loss={}, lr=0.1]"


@pytest.mark.parametrize(
    ("log", "values"),
    [
        ("iter 10: loss 3.1, time 1.2s\niter 20: loss 2.31, time 41ms", {"loss": 2.31, "time": 0.041}),
        (
            "step 0: train loss 4.2, val loss 4.3\nstep 9: train loss 1.2, val loss 1.3",
            {"val_loss": 1.3, "train_loss": 1.2},
        ),
        (
            "Epoch 1/2\n-----\ntrain Loss: 0.5 Acc: 0.7\nval Loss: 0.4 Acc: 0.8",
            {"val_acc": 0.8, "val_loss": 0.4, "train_loss": 0.5, "train_acc": 0.7},
        ),
        (
            "Train Epoch: 1 [640/60000 (1%)]\tLoss: 0.12\nTest set: Average loss: 0.03, Accuracy: 9897/10000 (99%)",
            {"test_accuracy": 99, "test_average_loss": 0.03, "train_loss": 0.12},
        ),
        (
            "2025-01-02 03:04:05,678 - train - INFO - epoch=1 loss=2.7e-05 | 1,204.5 tok/s",
            {"loss": 2.7e-05, "tok/s": 1204.5},
        ),
        ("第1轮 损失：0.9，验证准确率：80%\n第2轮 损失：0.5，验证准确率：93.5%", {"验证准确率": 93.5, "损失": 0.5}),
        ("{'loss': tensor(0.9), 'step': 1}\n{'loss': tensor(0.8, device='cuda:0'), 'step': 2}", {"loss": 0.8}),
        ('Namespace(lr=0.1, top=3)\nresults: {\n  "f1": 0.5,\n  "seed": 1\n}', {"f1": 0.5}),
        (TQDM.format(1, 1, 0.9) + TQDM.format(1, 2, 0.8) + TQDM.format(2, 1, 0.7), {"loss": 0.7}),
        (
            "epoch 1 val_acc 0.9\nepoch 2 val_acc 0.8\nSaving model with val_acc 0.9\nBest epoch: 1, val_acc: 0.9",
            {"val_acc": 0.8, "best.val_acc": 0.9},
        ),
        ("step 1: loss=tensor(0.4, device='cuda:0') acc=0.9", {"acc": 0.9, "loss": 0.4}),
        ("Initial val loss: 4.5\nFinal val loss: 1.5", {"final_val_loss": 1.5, "initial_val_loss": 4.5}),
        ("naive: 3.2 ms\ntiled: 1.1 ms", {"naive": 3.2, "tiled": 1.1}),
        ("a: 4 ms, 30 GB/s\nb: 1 ms, 120 GB/s", {"a.gb/s": 30, "b.gb/s": 120, "a": 4, "b": 1}),
        ("N=1024: 0.5 ms, 4 TFLOPS\nN=2048: 3.1 ms, 5 TFLOPS", {"tflops": 5, "ms": 3.1}),
        ("[1,  2000] loss: 2.2\n[2,  2000] loss: 1.4", {"loss": 1.4}),
        ("| epoch 1 | 200/ 2983 batches | lr 20.00 | loss 7.6", {"loss": 7.6}),
        ("batch=1 latency=2ms\nbatch=8 latency=5ms", {"latency": 5}),
        ("model=a acc=0.9\nmodel=b acc=0.7", {"a.acc": 0.9, "b.acc": 0.7}),
        ("fold 1 epoch 1 loss 3\nfold 2 epoch 1 loss 4", {"fold=1.loss": 3, "fold=2.loss": 4}),
        ("step 1 loss 0.5\nstep 2 loss N/A", {}),
        ("Epoch: 01 | Epoch Time: 1m 23s\n\t Val. Loss: 0.8", {"val_loss": 0.8, "epoch_time": 83}),
        ("Duration: 1h2m3s\n总耗时：1分23秒\nruntime: 3 minutes", {"duration": 3723, "总耗时": 83, "runtime": 3}),
        ("Epoch: [2] Total time: 0:01:30\nlatency: 1,5 ms\nerror code: 2\ntop_k: 50", {}),
        ("step 1 loss 3 request 0f3a\nstep 2 loss 2 request 5c1d\nstep 3 loss 1 request 7e", {"loss": 1}),
        ("seq=128 fwd 1.2 ms bwd 2.4 ms\nseq=256 fwd 2.2 ms bwd 4.4 ms", {"fwd": 2.2, "bwd": 4.4}),
        ("Epoch: [0][1/9]\tAcc@1 3.1\nTest: [1/5]\tAcc@1 5.0 (4.0)\n * Acc@1 4.2", {"test_acc@1": 4.2, "acc@1": 3.1}),
        ("Epoch 1\nloss: 2.3  [ 64/600]\nTest Error: \n Accuracy: 43.5%", {"test_accuracy": 43.5, "loss": 2.3}),
        ("[rank0]:[titan] 2025-01-01 10:00:01,123 - root - INFO - step:  1  loss:  8.1", {"loss": 8.1}),
        ("[2024-01-01 10:00:01,123] [INFO] [timer.py:260:stop] epoch=0/global_step=10, fps=3", {"fps": 3}),
        (
            " [2024-05-01 12:00:01] iteration 10/ 100 | consumed samples: 640 | speed (TFLOP/s/GPU): 151.2 |",
            {"speed": 151.2},
        ),
        (
            "05/01 12:00:01 - mmengine - INFO - Epoch(train)  [1][ 50/200]  eta: 0:10:00  time: 0.25  loss: 4.5\n"
            "05/01 12:00:02 - mmengine - INFO - Epoch(val)  [1][60/60]    accuracy/top1: 71.1  time: 0.02",
            {"val_accuracy/top1": 71.1, "train_loss": 4.5, "time": 0.25, "val_time": 0.02},
        ),
        ("Train: 0 [ 50/390 ( 12%)]  Loss: 5.5 (5.91)  Time: 0.5s,  250.1/s  (0.6s,", {"train_loss": 5.5, "time": 0.5}),
        ("[1]\ttrain-rmse:1.0\tvalid-rmse:2.0", {"valid-rmse": 2, "train-rmse": 1}),
        ("Throughput: 17.9 requests/s, 3555.8 output tokens/s", {"throughput": 17.9, "output_tokens/s": 3555.8}),
        ("313/313 - 0s - loss: 0.11 - 1ms/step", {"eval_loss": 0.11, "ms/step": 1}),
        ("rank 0 step 1 loss 3\nrank 0 step 2 loss 2\nrank 1 step 1 loss 4", {"rank=0.loss": 2, "rank=1.loss": 4}),
        (
            "epoch 1 val_loss 0.3\nepoch 2 val_loss 0.6\nepoch 1 val_loss 0.3 (best)",
            {"val_loss": 0.6, "best.val_loss": 0.3},
        ),
        ("Step 1: Load the data\nLoaded 5000 samples\nPython 3.11.7\nworkers ready\nport 8080\nport 8081", {}),
    ],
)
def test_lines_of_names_and_numbers_are_read(tmp_path, log, values):
    assert list(read(tmp_path, log=log).values.items()) == list(values.items())


@pytest.mark.parametrize(
    ("log", "values", "rows"),
    [
        ("| kernel | ms |\n|---|--:|\n| naive | 3.5 |\n| **tiled** | 1.5 |", {"naive.ms": 3.5, "tiled.ms": 1.5}, 2),
        ("┏━━━┳━━━┓\n┃ Test metric ┃ DataLoader 0 ┃\n┡━━━╇━━━┩\n│ test_acc │ 0.9 │\n└───┴───┘", {"test_acc": 0.9}, 1),
        (
            "批大小    延迟(ms)   吞吐量\n--------\n1      2.5    400\n8      5.0    1,600",
            {"吞吐量": 1600, "延迟(ms)": 5},
            2,
        ),
        ("        M  Torch (GB/s)\n0   256.0   1.5\n1  1024.0   2.5", {"Torch (GB/s)": 2.5}, 2),
        ("batch   ms    tok/s\n1   2.5   40\nUserWarning: slow\n2   OOM", {}, 2),
        (
            "name      time   speedup\neager   3.0 ms\ngraph   1.0 ms      3.0x",
            {"graph.speedup": 3, "eager.time": 3, "graph.time": 1},
            2,
        ),
        ("| a | ms |\n|-|-|\n| x | 1 |\n| y | 2 |", {"x.ms": 1, "y.ms": 2}, 2),
        ("方法 耗时 加速比\n分块 2.1 5.0", {"耗时": 2.1, "加速比": 5}, 1),
        ("epoch loss acc\n1 0.9 0.5\n2 0.4 0.7", {"acc": 0.7, "loss": 0.4}, 2),
    ],
)
def test_a_printed_table_is_kept_whole_and_its_rows_give_findings(tmp_path, log, values, rows):
    reported = read(tmp_path, log=f"Warming up\n{log}\nAll done in 3 rounds\n")

    assert reported.values == values
    assert [len(table.rows) for table in reported.results.tables] == [rows]


def test_two_tables_with_the_same_columns_are_told_apart_by_their_titles(tmp_path):
    log = "".join(f"=== {name} ===\nsize   ms\n1   1\n2   {ms}\n\n" for name, ms in (("FP16", 2), ("FP32", 4)))

    found = [(f.key, f.value, f.label, f.line) for f in read(tmp_path, log=log).findings]

    assert found == [("fp16.ms", 2, "size=2", 4), ("fp32.ms", 4, "size=2", 9)]


def test_training_and_evaluation_share_the_steps_and_a_best_keeps_its_line(tmp_path):
    log = "".join(
        f"Epoch [{epoch}/2], Step [5/10], Loss: 3\nEpoch [{epoch}/2], Step [10/10], Loss: 2\nval_loss: {epoch}\n"
        for epoch in (1, 2)
    )

    reported = read(tmp_path, log=log)

    assert [step for step, _ in reported.points("loss")] == [5, 10, 15, 20]
    assert reported.points("val_loss") == [(10, 1), (20, 2)]
    assert {f.key: f.line for f in reported.findings if "val" in f.key} == {"val_loss": 6, "val_loss.best": 3}


@pytest.mark.parametrize(
    ("log", "value"),
    [
        ("The model got 0.93 on the held-out set", 0.93),
        ("Testing small\nlatency: 3.5 ms\nTesting large\nlatency: 7.5 ms", 7.5),
        ("模型在测试集上的结果是 0.88", 0.88),
    ],
)
def test_an_ambiguous_line_stays_unread_and_the_offered_pattern_reads_it(tmp_path, log, value):
    reported = read(tmp_path, log=log)
    (offer,) = reported.results.unread
    name, _, pattern = offer.metric.partition("=")

    assert reported.values == {}
    assert read(tmp_path, log=log, patterns={name: pattern}).values == {name: value}


@pytest.mark.parametrize(
    "log",
    [
        "Package  Version\n-------  -------\nnumpy    1.26.4\nsix      1.16\n",
        "Layer (type)   Output Shape   Param #\n=======\nLinear-4   [-1, 50]   16,050\n",
        "   Dload  Upload   Total   Spent    Left  Speed\n100 1089k  100 1089k    0     0  5000k\n"
        "100 1089k  100 1089k    0     0  5000k      0 --:--:-- --:--:-- --:--:-- 5000k\n",
        "| NVIDIA-SMI 525.85.12  Driver Version: 525.85 |\n"
        "|              |                 |      MIG M. |\n"
        "|==============+=================+=============|\n"
        "|  0  A16  Off | 0MiB / 15356MiB |           0 |\n",
    ],
)
def test_the_tables_of_pip_curl_nvidia_smi_and_a_model_summary_are_no_results(tmp_path, log):
    reported = read(tmp_path, log=log)

    assert (reported.values, reported.results.tables) == ({}, [])


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        ([0, 5, "0.5", 5, "1.0", 10, "1.5", 15], [5, 10, 15]),  # The bar is drawn late.
        ([0, 5, "0.5", 5, 10, "1.0", 10, 15, "1.5", 15], [5, 10, 15]),
        ([0, 15, "1", 0, 15, "2", 0, 15, "3"], [15, 30, 45]),  # A bar for each epoch.
    ],
)
def test_a_dict_with_only_an_epoch_takes_its_step_from_the_bar(tmp_path, events, steps):
    bar, record = "\r 10%|#   | {}/15 [00:00<00:01, 44.52it/s]", "\n{{'loss': 0.5, 'epoch': {}}}\n"
    log = "".join((record if isinstance(event, str) else bar).format(event) for event in events)

    assert [step for step, _ in read(tmp_path, log=log + "\n").points("loss")] == steps


def test_ranks_that_lag_give_the_lowest_ranks_whole_curve(tmp_path):
    printing = [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3)]
    log = "".join(f"[rank{rank}]: step {step} loss {rank + step}\n" for rank, step in printing)

    reported = read(tmp_path, log=f"{log}[rank1]: Test accuracy: 0.9\n")

    assert reported.points("loss") == [(1, 1), (2, 2), (3, 3)]
    assert reported.values["test_accuracy"] == 0.9
    assert [skip.code for skip in reported.skipped] == ["other_ranks"]


def test_a_line_with_both_losses_counts_on_in_each_epoch(tmp_path):
    log = "".join(f"epoch {epoch} step {step}/2 train loss 1 val loss 2\n" for epoch in (1, 2) for step in (1, 2))

    assert [step for step, _ in read(tmp_path, log=log).points("val_loss")] == [1, 2, 3, 4]


def test_each_of_lm_evals_filters_keeps_its_score(tmp_path):
    log = """|Tasks|Filter|n-shot|Metric|Value|
|---|---|---|---|---|
|piqa|none|0|acc|0.7|
|gsm8k|flexible|5|exact_match|0.2|
|     |strict|5|exact_match|0.1|
"""
    expected = {"piqa.acc": 0.7, "gsm8k.flexible.exact_match": 0.2, "gsm8k.strict.exact_match": 0.1}

    assert read(tmp_path, log=log).values == expected


def test_a_second_number_of_one_name_on_a_line_is_offered(tmp_path):
    log = "Epoch 1 | loss 0.5 | acc 0.9 | loss 0.7\n"
    name, _, pattern = read(tmp_path, log=log).results.unread[0].metric.partition("=")

    assert read(tmp_path, log=log, patterns={name: pattern}).values[name] == 0.7


def test_of_a_huge_log_only_the_end_is_read_and_no_best_is_claimed(tmp_path, monkeypatch):
    monkeypatch.setattr(printed, "MAX_LINES", 1000)
    log = "".join(f"step {step} loss {step}.5\n" for step in range(10_000, 30_000))

    reported = read(tmp_path, log=log)

    assert [(f.key, f.value, f.line) for f in reported.findings] == [("loss", 29_999.5, 20_000)]
    assert len(reported.points("loss")) < 20
    assert [skip.code for skip in reported.skipped] == ["log_cut"]
    assert read(tmp_path, log=log, patterns={"loss": r"loss (\S+)"}).findings[-1].value == 10_000.5
