"""What a script saves becomes settings, series, tables and findings."""

import json
import math
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.results import reading
from agent.results.cells import parse_cell
from agent.results.curves import thinned
from agent.results.failures import divergence
from agent.results.model import Figure, Results
from agent.results.numbers import parse_number
from agent.results.readers import log as metrics
from agent.results.readers import patterns
from agent.results.readers.base import Reader
from agent.results.reading import Reading
from agent.results.records import read_records
from support.reading import read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "step,loss\n10,2.5\n20,1.5\n"),
        ("a.CSV", '\ufeffstep, loss,note\r\n10, 2.5,"a,\r\nb"\r\nstep, loss,note\r\n20,1.5,c\r\n20,,\r\n30,0'),
        ("a.csv", "\n# made on Friday\nstep,loss\n10,2.5,\n20,15.e-1,\n"),
        ("a.csv", "# step,loss\n1.0e+01,2.5 %\n2.0e+01,1.5 %\n"),
        ("a.csv", "Report 3,,\n\nsep=,\n,Results\nstep,loss\n20,1.5\n,\n10,2.5\n"),
        ("a.csv", "```csv\nstep,loss\n10,2.5\n20,1.5\n```\n"),
        ("a.csv", "step,loss\n10,2.5\n20,1.5\n".encode("utf-16")),
        ("a.csv", "step,metric,value\n10,loss,2.5\n20,loss,1.5\n"),
        ("a.json", '{"step": 10, "loss": "2.5"}\n{"step": 20, "loss": "tensor(1.5)"}'),
        ("a.json", '{"history": [{"step": 10, "loss": 2.5}, {"step": 20, "loss": 1.5}]}'),
        ("a.jsonl", '[\n {"step": 10, "loss": 2.5},\n {"step": 20, "loss": 1.5}\n]'),
        ("a.json", '{"step": [10, 20], "loss": [2.5, 1.5]}'),
        ("a.csv", "step;loss\n10;2,5\n20;1,5"),
        ("a.tsv", "loss\tstep\t备注\n2.5\t10\t好\n1.5\t20\t好\n".encode("gbk")),
        ("a.jsonl", '{"step": 10, "loss": 2.5}\n\n{"step": 20, "ok": true}\n{"loss": 1.5}\n{"step": 30, "lo'),
    ],
)
def test_a_table_gives_its_last_values_and_a_curve(tmp_path, name, content):
    reported = read(tmp_path, {name: content})

    assert reported.values == {"loss": 1.5}
    assert reported.points("loss") == [(10, 2.5), (20, 1.5)]


def test_a_loss_that_ends_as_nan_is_no_finding_and_bad_tables_cost_only_themselves(tmp_path):
    reported = read(tmp_path, {"a.csv": "loss,gain\n1,3e-4\nnan,3e-4\n", "b.csv": "1,2\n3,4", "c.jsonl": "[" * 9999})

    assert reported.values == {"gain": 3e-4}
    assert [skip.name for skip in reported.skipped] == ["loss", "b.csv", "c.jsonl"]


def test_patterns_read_the_log_as_a_terminal_shows_it(tmp_path):
    log = b"epoch 1 loss=\x1b[1m2.5\x1b[0m, 1,200 tok/s\repoch 2 loss=1.5e-1.\n" + "准确率：93.5%\n".encode("gbk")
    asked = {
        "loss": r"loss=(\S+)",
        "epoch": r"epoch \d+",
        "rate": r"([\d,]+) tok/s",
        "acc": "准确率：(.*)",
        "no": "x(y)",
    }

    reported = read(tmp_path, log=log, patterns=asked)

    assert reported.values == {"loss": 0.15, "rate": 1200, "acc": 93.5}
    assert reported.points("loss") == [(1, 2.5), (2, 0.15)]
    assert [skip.name for skip in reported.skipped] == ["no"]


def test_a_pattern_with_an_anchor_or_a_unit_is_accepted():
    metrics.refuse_bare({"alone": r"^(\S+)$", "last": r"(\S+)$", "rate": r"(\d+) tok/s"})


@pytest.mark.parametrize(("pattern", "code"), [(r"(1|11)+$", "pattern_timeout"), (r"(1{9999}){9999}", "unreadable")])
def test_a_pattern_that_would_use_up_time_or_memory_is_given_up(tmp_path, monkeypatch, pattern, code):
    monkeypatch.setattr(patterns, "TIMEOUT_S", 0.1)

    assert [skip.code for skip in read(tmp_path, log=b"1" * 99 + b"x", patterns={"n": pattern}).skipped] == [code]


class ScoreReader(Reader):
    max_files = 1

    @classmethod
    def accepts(cls, name, path):
        return True

    def advance(self, final):
        self.score = float(self.source.path.read_text())

    def results(self):
        return Results(self.source.name, figures={"score": Figure(self.score)})


def test_a_listed_reader_gives_findings_up_to_its_limit_of_files(tmp_path, monkeypatch):
    monkeypatch.setitem(reading.READERS, f"{__name__}:ScoreReader", r"\.best$")

    reported = read(tmp_path, {"a.best": "1.5", "b.best": "1.5", "c.best": "1.5"})

    assert list(reported.values.values()) == [1.5]
    assert [skip.code for skip in reported.skipped] == ["too_many_files"]


def test_the_kits_skip_of_a_nan_gets_its_code(tmp_path):
    reasons = ("the value is not a finite number", "out of memory")
    lines = (json.dumps({"type": "skip", "name": "loss", "reason": reason}) for reason in reasons)
    (tmp_path / "records.jsonl").write_text("\n".join(lines))

    assert [skip.code for skip in read_records(tmp_path).skipped] == ["not_finite", None]


def test_a_kept_key_is_found_past_the_limit(tmp_path):
    reported = read(tmp_path, {"a.json": json.dumps({f"k{n}": n for n in range(900)})}, keep=["k899"])

    assert len(reported.values) == 501
    assert reported.values["k899"] == 899


@given(st.integers(-(10**15), 10**15) | st.floats(allow_nan=False))
def test_any_number_is_read_as_python_prints_it(number):
    assert parse_number(f" {number} ") == number
    assert parse_number(f"{number:,}") == number


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(8, 20))
def test_thinning_keeps_the_ends_the_extremes_and_a_nan(values, most):
    places = list(thinned(array("d", values), most))
    kept, finite = [values[at] for at in places], list(filter(math.isfinite, values))

    assert len(places) <= most
    assert (places[0], places[-1]) == (0, len(values) - 1)
    assert {min(finite), max(finite)} <= set(kept) if finite else kept
    assert all(map(math.isfinite, kept)) == all(map(math.isfinite, values))


@given(st.floats(-1e9, 1e9).map(lambda number: round(number, 2)))
def test_a_number_is_the_same_in_any_locale_and_wrapping(number):
    grouped = f"{number:,.2f}"
    german = grouped.translate(str.maketrans(",.", ".,"))

    for text in (grouped, german, german.replace(".", "\u00a0"), f"tensor({number}, device='cuda:0')"):
        assert parse_cell(text) == number
    assert parse_cell(f"{grouped} ms").value == number


WORDS = ["step", "loss", "acc", "mean", "1", "2.5", "nan", "OOM", ",", ";", " ", "  ", "|", '"', ":", "\n", "\n", "/"]
WORDS += ["{", "}", "[", "]", "\r", "\0", "---", "epoch", "e9", "第", "轮", "=", "%", "9" * 400]


@given(st.binary() | st.lists(st.sampled_from(WORDS), max_size=60).map(lambda words: "".join(words).encode()))
def test_any_bytes_in_any_file_give_finite_findings(tmp_path_factory, content):
    names = ("a.csv", "b.jsonl", "c.json", "config.yaml", "events.out.tfevents.1", "d.wandb")
    folder = tmp_path_factory.getbasetemp() / "fuzzed"

    assert all(map(math.isfinite, read(folder, dict.fromkeys(names, content), log=content).values.values()))


@given(st.lists(st.integers(0, 150), max_size=6))
def test_a_file_read_as_it_grows_gives_what_it_gives_whole(tmp_path_factory, cuts):
    folder = tmp_path_factory.mktemp("growing")
    whole = "step,loss\r\n" + "".join(f"{step},{1 / step:.4f}\r\n" for step in range(1, 13))
    following = Reading(folder)

    for cut in [*sorted(cuts), len(whole)]:
        (folder / "a.csv").write_bytes(whole[:cut].encode())
        so_far = following.read(final=False).series.get("loss")
        assert list(so_far.values if so_far else ()) == [round(1 / n, 4) for n in range(1, len(so_far or ()) + 1)]
    assert len(so_far) == 12


def test_utf_16_with_no_byte_order_mark_is_listed_as_skipped(tmp_path):
    reported = read(tmp_path, {"a.csv": "a,loss\n1,2\n".encode("utf-16-le")})

    assert [(skip.name, "UTF-16" in skip.reason) for skip in reported.skipped] == [("a.csv", True)]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("metric,value\nf1,0.8\nlatency_ms,12\n", {"f1": 0.8, "latency_ms": 12}),
        ("accuracy,0.9\nf1,0.8\n", {"accuracy": 0.9, "f1": 0.8}),
        ("model,epochs,acc\nbig,3,0.9\nsmall,5,0.8\n", {"big.acc": 0.9, "small.acc": 0.8}),
        ("fold,acc\n0,0.7\n1,0.9\nmean,0.8\nstd,0.1\n", {"mean.acc": 0.8, "acc": 0.9, "std.acc": 0.1}),
        ("kernel,size,ms\na,1,2\nb,1,3\na,2,4\nb,2,OOM\n", {"a.ms": 4}),
        ("epoch,split,loss\n1,train,3\n1,val,4\n2,train,1\n2,val,2\n", {"val.loss": 2, "train.loss": 1}),
        (
            ",train,,val,\nepoch,loss,acc,loss,acc\n1,1,2,3,4\n",
            {"val.acc": 4, "val.loss": 3, "train.loss": 1, "train.acc": 2},
        ),
        ("size,latency\n,ms\n1,2.5\n2,3.5\n", {"latency": 3.5}),
        ("model,batch,ms\n-,-,(ms)\na,8,2\nb,8,3\n", {"a.ms": 2, "b.ms": 3}),
        ("step;n\n1;1.200\n2;1.300,5\n", {"n": 1300.5}),
        ("lr,seed,val_acc\n0.1,3,0.9\n", {"val_acc": 0.9}),
        ("metric,value\nmodel,resnet\nloss,focal\nacc,0.9\n", {"acc": 0.9}),
        ("model,acc\nbig,pending\nsmall,0.5\n", {"small.acc": 0.5}),
        ("Results,March\nepoch,loss\n1,0.5\n2,0.4\n", {"loss": 0.4}),
        ("model,time\na,1m 5s\nb,50 s\n", {"a.time": 65, "b.time": 50}),
        (
            "epoch,metrics/recall(B),metrics/mAP50(B),val/box_loss,lr/pg0\n1,0.5,0.6,2,0.1\n2,0.6,0.7,1,0.2\n",
            {"metrics/mAP50(B)": 0.7, "metrics/recall(B)": 0.6, "val/box_loss": 1},
        ),
    ],
)
def test_a_rows_values_stay_under_its_label(tmp_path, content, values):
    assert list(read(tmp_path, {"a.csv": content}).values.items()) == list(values.items())


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        ("step\tn\n1\t1,200\n2\t1,300\n", "either_mark", "1,200"),
        ("step,acc\n1,0,85\n2,0,91\n", "unreadable", "0,85"),
        ("batch,ms\n1,2.5\n2,OOM\n", "no_number", "OOM"),
        ("step,acc\n1,0.5\n2,N/A\n", "no_number", "N/A"),
    ],
)
def test_what_has_no_sure_value_is_listed_with_the_cause(tmp_path, content, code, cause):
    reported = read(tmp_path, {"a.csv": content})

    assert reported.values == {}
    assert [(skip.code, cause in skip.reason) for skip in reported.skipped] == [(code, True)]


def test_the_headline_is_held_out_quality_and_settings_are_no_findings(tmp_path):
    flat = {"n_params": 5, "latency_ms": 4, "tokens_per_s": 3, "loss": 2, "val_loss": 1, "val_f1": 0.5, "test_acc": 0.4}
    files = {"out.json": json.dumps(flat | {"lr": 0.1, "epoch": 3, "args": {"top": 1}}), "config.json": '{"acc": 1}'}

    reported = read(tmp_path, files)

    assert list(reported.values) == list(reversed(flat))
    assert reported.results.settings == {"top": 1, "acc": 1, "lr": 0.1}


def test_checkpoints_are_one_series_with_a_best_and_two_sources_are_one_curve(tmp_path):
    losses = {500: 0.9, 1000: 0.2, 1500: 0.3}
    files = {f"checkpoint-{step}/eval.json": json.dumps({"eval_loss": loss}) for step, loss in losses.items()}
    log = "".join(f"step {step} eval_loss {loss}\n" for step, loss in (losses | {1600: 0.4}).items())

    reported = read(tmp_path, files, log=log)

    assert reported.points("eval_loss") == [*losses.items(), (1600, 0.4)]
    assert [(f.key, f.value, f.step) for f in reported.findings] == [
        ("eval_loss", 0.4, None),
        ("eval_loss.best", 0.2, 1000),
    ]


def test_files_that_are_alike_keep_apart_and_epochs_get_their_steps(tmp_path):
    files = {"a/r.json": '{"acc": 0.1}', "b/r.json": '{"acc": 0.2}', "val.csv": "epoch,val_loss\n0,3\n1,2\n"}
    files["train.csv"] = "epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n"

    reported = read(tmp_path, files)

    assert reported.values == {"val_loss": 2, "a.acc": 0.1, "b.acc": 0.2, "loss": 1}
    assert reported.points("val_loss") == [(1, 3), (3, 2)]


@pytest.mark.parametrize(
    ("name", "ranks", "keys"),
    [
        ("{}.json", 2, ["acc", "1.acc"]),
        ("out_rank{}.json", 2, ["acc", "out_rank1.acc"]),
        ("rank{}/r.json", 2, ["acc", "rank1.acc"]),
        ("{}.json", 1, ["0.acc", "1.acc"]),
        ("fold{}/r.json", 2, ["fold0.acc", "fold1.acc"]),
    ],
)
def test_only_a_first_ranks_file_keeps_its_plain_keys(tmp_path, name, ranks, keys):
    files = {name.format(0): '{"acc": 0.1}', name.format(1): '{"acc": 0.2}'}

    assert read(tmp_path, files, ranks=ranks).values == dict(zip(keys, [0.1, 0.2], strict=True))


def test_printed_repetitions_of_google_benchmark_give_their_median(tmp_path):
    times = [("", 371), ("", 343), ("", 286), ("_mean", 333), ("_median", 343), ("_stddev", 43)]
    rule = "-" * 45
    rows = "".join(f"{'copy' + kind:<15}{time:>9} ns{time - 20:>9} ns\n" for kind, time in times)

    reported = read(tmp_path, log=f"{rule}\nBenchmark              Time         CPU\n{rule}\n{rows}")

    assert reported.values == {"copy.Time": 343, "copy.CPU": 323}


def test_a_nan_that_the_trainer_logs_as_zero_is_no_best_loss(tmp_path):
    history = [{"loss": 2, "grad_norm": 1, "step": 1}, {"loss": 0.0, "grad_norm": math.nan, "step": 2}]

    reported = read(tmp_path, {"trainer_state.json": json.dumps({"log_history": history})})

    assert [(f.key, f.value) for f in reported.findings] == [("loss.best", 2)]


def test_vllms_result_has_its_throughput_first_and_its_traffic_as_settings(tmp_path):
    saved = {"date": "20250101-120000", "backend": "vllm", "num_prompts": 10, "request_rate": "inf", "burstiness": 1.0}
    saved |= {"completed": 10, "request_throughput": 2.5, "mean_ttft_ms": 41.256, "ttfts": [0.04, 0.05]}

    reported = read(tmp_path, {"vllm-infqps.json": json.dumps(saved)}, log="Mean TTFT (ms):      41.26\n")

    assert list(reported.values) == ["request_throughput", "mean_ttft_ms", "completed"]
    assert reported.results.settings["num_prompts"] == 10
    assert [skip.name for skip in reported.skipped] == ["ttfts"]


@pytest.mark.parametrize(
    ("printed", "pattern", "value"),
    [
        ("n 2.7e-05", r"n ([\d.]+)", 2.7e-05),
        ("1,204.5 tok/s", r"([\d.]+) tok/s", 1204.5),
        ("n: -0.5", r"n.*?([\d.]+)", -0.5),
        ("n 100,204.5", r"n \d+,([\d.]+)", 204.5),
        ("n 1.5\nn nan lr 0.1", r"n.*?([\d.]+)", None),
        ("n 1.5 ms\nn OOM ms", r"n (\d+\.\d+) ms", None),
    ],
)
def test_a_pattern_takes_the_whole_number_or_none(tmp_path, printed, pattern, value):
    assert read(tmp_path, log=printed, patterns={"own": pattern}).values.get("own") == value


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("a.csv", "step,loss\n1,2\n2,0.5\n3,\n4,\n", {}),
        ("a.csv", "step,loss\n1,2\n2,\n", {}),
        ("a.csv", "step,loss,acc\n1,2,0.6\n2,1,\n", {"loss": 1, "acc": 0.6}),
        ("a.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "loss": null}', {}),
        ("a.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "done": true}', {"loss": 2}),
        ("a.csv", "step,loss,acc\n1,2,\n2,1,\n3,,0.9\n", {"loss": 1, "acc": 0.9}),
        ("a.csv", "step,loss,acc\n1,4,0.1\n2,3,\n3,2,0.9\n4,1,\n", {"loss": 1, "acc": 0.9}),
        ("a.csv", "step,loss,acc\n1,4,\n2,3,0.9\n3,2,\n", {"loss": 2, "acc": 0.9}),
    ],
)
def test_a_column_that_ends_empty_is_nan_unless_it_always_had_gaps(tmp_path, name, content, values):
    reported = read(tmp_path, {name: content})

    assert reported.values == values
    assert [skip.not_finite for skip in reported.skipped] == [True] * (not values)


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        ("12.3k", 12300),
        ("7M,", 7e6),
        ("4096B", 4096),
        ("3_1500.pt", 3),
        ("1.5万", 15000),
        ("1_000_000", 10**6),
        ("−0.02", -0.02),
        ("3MB", 3),
        ("4ms", 4),
    ],
)
def test_a_metric_is_read_with_its_sign_and_magnitude(tmp_path, printed, value):
    assert read(tmp_path, log=f"n {printed}".encode(), patterns={"n": r"n (\S+)"}).values == {"n": value}


def test_another_files_number_does_not_stand_in_for_a_nan(tmp_path):
    assert read(tmp_path, {"results.json": '{"loss": NaN}', "log.csv": "loss\n3\n"}).values == {"log.loss": 3}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "password,acc\nhunter22,0.5\nswordfish,0.6\n"),
        ("a.csv", "model,acc,api_key\na,0.5,\nb,0.6,hunter22\n"),
        ("a.csv", "key,value\nacc,0.5\npassword,hunter22\n"),
        ("a.csv", "key,value\npassword,hunter22\nacc,0.5\n"),
        ("a.log", "name   password   acc\nann    hunter22   0.5\nbob    swordfish   0.7\n"),
        ("config.json", '{"wandb": {"key": "hunter22"}}'),
    ],
)
def test_a_table_or_a_setting_does_not_show_what_is_named_like_a_secret(tmp_path, name, content):
    assert "hunter22" not in repr(read(tmp_path, {name: content}))


def test_a_score_for_each_class_is_no_history_and_options_and_versions_are_no_results(tmp_path):
    reported = read(tmp_path, {"a.json": '{"top_k": 5, "top_p": 0.9, "f1": [0.9, 0.2], "top_1": 0.5, "torch": "2.1"}'})

    assert reported.values == {"top_1": 0.5, "f1.0": 0.9, "f1.1": 0.2}


@pytest.mark.parametrize(
    ("name", "content", "has_diverged"),
    [
        ("a.csv", "step,Loss/train\n1,2\n2,nan\n", True),
        ("a.log", "step 1 loss 0.9\nstep 2 loss +inf\n", True),
        ("a.log", "step 1 loss 0.9\nstep 2 loss 0.5\nval_loss: nan\n", True),
        ("a.log", "val_loss: nan\nstep 1 loss 0.9\nstep 2 loss 0.5\n", False),
        ("a.log", "lr=0.1 loss=0.3\nlr=10 loss=nan\n", False),
        ("a.csv", "lr,val_loss\n0.1,0.3\n10,nan\n", False),
    ],
)
def test_a_run_has_diverged_if_its_loss_ends_as_nan_and_not_if_one_trial_does(tmp_path, name, content, has_diverged):
    assert bool(divergence(read(tmp_path, {name: content}), [])) == has_diverged
