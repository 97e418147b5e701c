"""Numbers that were only printed, or written as rows, become findings and curves."""

import json
from contextlib import suppress
from types import NoneType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.results import curves, findings
from agent.results.curves import Series
from agent.results.findings import Reported
from agent.results.numbers import parse_number
from agent.results.readers import READERS
from agent.results.readers import log as metrics
from agent.results.readers.base import FileResults, last_lines
from agent.results.readers.documents import csv_rows, json_rows
from agent.results.records import read_records


def read(folder, files=(), log=None, patterns=None, keep=()):
    reported = Reported(set(), list(keep))
    for name, content in dict(files).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    if log is not None:
        (folder / "log.txt").write_bytes(log)
        reported.read_log(folder / "log.txt", patterns)
    reported.read_files(folder)
    reported.values = {finding.key: finding.value for finding in reported.findings}
    return reported


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "step,loss\n10,2.5\n20,1.5\n"),
        ("a.CSV", '\ufeffstep, loss,note\r\n10, 2.5,"a,\r\nb"\r\nstep, loss,note\r\n20,1.5,c\r\n20,,\r\n30,0'),
        ("a.csv", "\n# made on Friday\nstep,loss\n10,2.5,\n20,15.e-1,\n"),
        ("a.csv", "# step,loss\n1.0e+01,2.5 %\n2.0e+01,1.5 %\n"),
        ("a.csv", "step;loss\n10;2,5\n20;1,5"),
        ("a.tsv", "loss\tstep\t备注\n2.5\t10\t好\n1.5\t20\t好\n".encode("gbk")),
        ("a.jsonl", '{"step": 10, "loss": 2.5}\n\n{"step": 20, "ok": true}\n{"loss": 1.5}\n{"step": 30, "lo'),
    ],
)
def test_a_table_gives_its_last_values_and_a_curve(tmp_path, name, content):
    reported = read(tmp_path, {name: content})

    assert list(reported.values.items()) == [("loss", 1.5), ("step", 20)]
    assert [(curve.x, curve.points) for curve in reported.curves] == [("step", [(10, 2.5), (20, 1.5)])]


def test_a_loss_that_ends_as_nan_is_no_finding_and_bad_tables_cost_only_themselves(tmp_path):
    reported = read(tmp_path, {"a.csv": "loss,lr\n1,3e-4\nnan,3e-4\n", "b.csv": "1,2\n3,4", "c.jsonl": "[" * 9999})

    assert reported.values == {"lr": 3e-4}
    assert [skip.name for skip in reported.skipped] == ["loss", "b.csv"]


def test_patterns_read_the_log_as_a_terminal_shows_it(tmp_path):
    log = b"epoch 1 loss=\x1b[1m2.5\x1b[0m, 1,200 tok/s\repoch 2 loss=1.5e-1.\n" + "准确率：93.5%\n".encode("gbk")
    patterns = {
        "loss": r"loss=(\S+)",
        "epoch": r"epoch \d+",
        "rate": r"([\d,]+) tok/s",
        "acc": "准确率：(.*)",
        "no": "x(y)",
    }

    reported = read(tmp_path, log=log, patterns=patterns)

    assert reported.values == {"loss": 0.15, "rate": 1200, "acc": 93.5, "epoch": 2}
    assert reported.curves[0].points == [(1, 2.5), (2, 0.15)]
    assert [skip.name for skip in reported.skipped] == ["no"]


def test_a_pattern_with_an_anchor_or_a_unit_is_accepted():
    metrics.refuse_bare({"alone": r"^(\S+)$", "last": r"(\S+)$", "rate": r"(\d+) tok/s"})


@pytest.mark.parametrize(("pattern", "code"), [(r"(1|11)+$", "pattern_timeout"), (r"(1{9999}){9999}", "unreadable")])
def test_a_pattern_that_would_use_up_time_or_memory_is_given_up(tmp_path, monkeypatch, pattern, code):
    monkeypatch.setattr(metrics, "TIMEOUT_S", 0.1)

    assert [skip.code for skip in read(tmp_path, log=b"1" * 99 + b"x", patterns={"n": pattern}).skipped] == [code]


def test_a_listed_reader_gives_findings_up_to_its_limit_of_files(tmp_path, monkeypatch):
    class ScoreReader:
        max_files = 1

        def __init__(self, options):
            pass

        def accepts(self, path):
            return path.suffix == ".best"

        def read(self, path):
            return FileResults([(path.stem, float(path.read_text()))])

    monkeypatch.setattr(findings, "READERS", [*READERS, ScoreReader])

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


@given(st.integers(1, 200))
def test_a_series_stays_small_and_keeps_its_ends(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curves, "MAX_POINTS", 8)
        kept = Series()
        for value in range(count):
            kept.add(None, value)

    assert min(count, 4) <= len(kept.points) <= 8
    assert kept.points == sorted(set(kept.points))
    assert (kept.points[0], kept.points[-1]) == ((1, 0), (count, count - 1))


@given(st.binary() | st.text('ab,;"\n\r{}[]:1.e\0').map(str.encode), st.integers(1, 50))
def test_any_file_gives_whole_lines_and_rows_of_numbers(tmp_path_factory, content, limit):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(content)

    lines, every = list(last_lines(path, limit)), [line for line in content.splitlines() if line]
    assert lines == every[len(every) - len(lines) :]
    assert len(content) > limit or lines == every
    for reader in (csv_rows, json_rows):
        with suppress(ValueError):
            assert all(type(value) in (int, float, NoneType) for row in reader(path, limit) for value in row.values())


def test_a_table_in_utf_16_is_listed_as_skipped(tmp_path):
    reported = read(tmp_path, {"a.csv": "步数,loss\n1,2\n".encode("utf-16"), "b.jsonl": '{"a": 1}'.encode("utf-16-le")})

    assert [(skip.name, "UTF-16" in skip.reason) for skip in reported.skipped] == [("a.csv", True), ("b.jsonl", True)]


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("a.csv", "step,loss\n1,2\n2,0.5\n3,\n4,\n", {"step": 4}),
        ("a.csv", "step,loss\n1,2\n2,\n", {"step": 2}),
        ("a.csv", "step,loss,acc\n1,2,0.6\n2,1,\n", {"step": 2, "loss": 1, "acc": 0.6}),
        ("a.csv", "fold,n\n0,5\n1,5\nmean,5\n", {"fold": 1, "n": 5}),
        ("a.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "loss": null}', {"step": 2}),
        ("a.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "done": true}', {"step": 2, "loss": 2}),
        ("a.csv", "step,loss,acc\n1,2,\n2,1,\n3,,0.9\n", {"step": 3, "loss": 1, "acc": 0.9}),
        ("a.csv", "step,loss,acc\n1,4,0.1\n2,3,\n3,2,0.9\n4,1,\n", {"step": 4, "loss": 1, "acc": 0.9}),
        ("a.csv", "step,loss,acc\n1,4,\n2,3,0.9\n3,2,\n", {"step": 3, "loss": 2, "acc": 0.9}),
    ],
)
def test_a_column_that_ends_empty_is_nan_unless_it_always_had_gaps(tmp_path, name, content, values):
    reported = read(tmp_path, {name: content})

    assert reported.values == values
    assert [skip.not_finite for skip in reported.skipped] == [True] * (len(values) == 1)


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
