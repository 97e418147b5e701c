"""The table of runs: its filter, its order, and the columns that it chooses."""

import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError, Service
from agent.interfaces.tools import TOOLS, Caller
from agent.workflows.views import conditions
from agent.workflows.views.rows import columns_of
from support.stored import store_run


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("lab"))
    for name, hours_ago, settings, findings, more in [
        ("a", 50, {"lr": 0.1, "opt": "sgd"}, {"val_loss": 0.9, "val_acc": 0.5, "step_time": (1.5, "s")}, {}),
        ("b", 3, {"lr": 3e-4, "opt": "adam, fused"}, {"val_loss": 0.2, "val_acc": 0.9, "step_time": (900, "ms")}, {}),
        ("c", 2, {"lr": 0.01, "opt": "sgd"}, {"val_loss": 0.4, "val_acc": 0.7, "cost": 3}, {"why": "换用 SGD"}),
        ("d", 1, {"lr": 1, "opt": "sgd"}, {"val_loss": 0.01}, {"state": "invalid"}),
        ("e", 0, {"lr": 2, "opt": "=1+1"}, {"val_loss": 0.02}, {"retracted": True}),
    ]:
        fields = {"experiment": name, **more}
        store_run(service.workspace, "train", settings | {"batch": 32}, findings, hours_ago=hours_ago, **fields)
    return service


def names(table):
    return "".join(row.name for row in table.rows)


async def test_it_shows_the_settings_that_differ_and_the_headline_figures(lab):
    table = await lab.table()

    assert names(table) == "edcba"
    assert [column.key for column in table.columns][:6] == [
        "host",
        "device",
        "set.lr",
        "set.opt",
        "val_loss",
        "val_acc",
    ]
    assert table.lines[3].cells["set.lr"] == "0.0003"


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("val_loss<0.5", "cb"),  # An invalid or retracted run has no findings.
        ("val_loss ＜ ０.５", "cb"),
        ("val_loss≤0.4 AND opt=SGD", "c"),
        ("val_loss<0.5，lr==3e-4", "b"),
        ("set.lr>=1", "ed"),
        ("opt='adam, fused'", "b"),
        ("opt~“ada”", "b"),
        ("val_acc!=0.5", "cb"),
        ("step_time<1s", "b"),
        ("step_time>1000ms", "a"),
        ("age>2d", "a"),
        ("state=invalid", "d"),
        ("result.cost=3", "c"),
        ("duration>1min", ""),
    ],
)
async def test_a_filter_keeps_the_runs_that_meet_it(lab, where, expected):
    assert names(await lab.table(where=where)) == expected


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"where": "val_los<1"}, "Did you mean 'val_loss'"),
        ({"where": "val_loss"}, "not a condition"),
        ({"where": "val_loss<0.1 or lr=1"}, "not a condition"),
        ({"where": "val_loss<low"}, "not a number"),
        ({"where": "val_loss<0,5"}, "not a condition"),
        ({"where": "step_time<3GB"}, "not a number"),
        ({"sort": "accuracy"}, "No run has"),
        ({"columns": ["nothing"]}, "No run has"),
    ],
)
async def test_a_mistyped_query_is_an_error_and_not_an_empty_table(lab, query, said):
    with pytest.raises(LabError, match=said):
        await lab.table(**query)


@given(st.text("ab <>=!~,'\"[]and&1.e-≤\n", max_size=30))
def test_any_filter_is_read_or_refused(text):
    with suppress(LabError):
        assert all(one.column.kind == "fact" for one in conditions.parse([f"age{text}"], columns_of([])))


@pytest.mark.parametrize(
    ("sort", "expected"),
    [
        ("val_loss", "bcaed"),
        ("val_acc", "bcaed"),
        ("val_acc:min", "acbed"),
        ("-lr", "edacb"),
        ("step_time:min", "baedc"),
    ],
)
async def test_sorting_puts_the_best_first_and_runs_without_the_value_last(lab, sort, expected):
    assert names(await lab.table(sort=sort)) == expected


async def test_a_limit_applies_after_the_sort_and_search_reads_purposes_and_settings(lab):
    assert names(await lab.table(sort="val_acc:min", limit=1, count=False)) == "a"
    assert names(await lab.table(search="换用")) == "c"
    assert names(await lab.table(search="OPT=adam")) == "b"


async def test_the_wide_csv_has_a_row_for_each_run_in_one_unit_and_no_formula(lab):
    rows = list(csv.DictReader(io.StringIO((await lab.table()).as_csv(lab.workspace).decode("utf-8-sig"))))

    assert [row["val_loss"] for row in rows] == ["", "", "0.4", "0.2", "0.9"]
    assert [float(row["step_time (ms)"]) for row in rows[3:]] == [900, 1500]
    assert (rows[0]["set.opt"], rows[0]["set.batch"]) == ("'=1+1", "32")


async def test_a_model_gets_the_same_table(lab):
    reply = await TOOLS["list_runs"].call(Caller(lab.for_model()), {"where": "val_loss<0.5", "sort": "val_acc"})

    assert [(run["settings"]["lr"], run["figures"]["val_acc"]) for run in reply["runs"]] == [
        ("0.0003", "0.9"),
        ("0.01", "0.7"),
    ]


async def test_an_optimisations_row_shows_neither_a_cheats_figure_nor_its_seeds(tmp_path):
    service = Service(tmp_path)
    (tmp_path / "notebook/optimizations/faster-1").mkdir(parents=True)
    for seed, step_ms in ((31, 100), (47, 1)):
        store_run(service.workspace, findings={"step_ms": step_ms}, seed=seed, part_of="faster-1")
    store_run(service.workspace, "pytest", part_of="faster-1")

    (row,) = (await service.table(fold=True)).as_json()["rows"]

    assert (row["name"], row["kind"], row["count"]) == ("train", "optimizations", 3)
    assert list(row["cells"] | row["other_figures"] | row["other_settings"]) == ["host", "device"]
    assert [one.label for one in (await service.table()).columns] == ["host", "device", "seed", "step_ms"]


async def test_any_study_folds_into_one_row_with_its_range(tmp_path):
    service = Service(tmp_path)
    for lr in (1, 2, 3):
        store_run(service.workspace, settings={"lr": lr}, findings={"loss": lr / 10}, part_of="tuning-1")
    store_run(service.workspace, settings={"lr": 9}, findings={"loss": 5}, hours_ago=1)
    (tmp_path / "notebook/tunings/tuning-1/copy").mkdir(parents=True)
    for name in ("note.md", "copy/README.md"):
        (tmp_path / "notebook/tunings/tuning-1" / name).write_text("# Tuning\n")

    study, alone = (await service.table(fold=True)).as_json()["rows"]

    assert (study["study"], study["count"], study["cells"]["loss"], alone["study"]) == (
        "tuning-1",
        3,
        "0.1 … 0.3",
        None,
    )
    assert [(it["kind"], it["count"]) for it in await service.studies()] == [("tunings", 3)]
    assert [note["path"] for note in await service.notes()] == [(await service.study("tuning-1"))["note"]]


@pytest.mark.parametrize("damage", ["{", "[]", '{"format": 2}', "\0" * 9, "renamed", "no zone"])
async def test_a_damaged_run_costs_only_its_row(tmp_path, damage):
    service = Service(tmp_path)
    good, bad = (store_run(service.workspace, findings={"loss": 1}, series={"loss": [2, 1]}) for _ in range(2))
    whole = (path := tmp_path / bad.dir / "run.json").read_text()
    assert len((await service.table(where="loss=1")).rows) == 2
    path.write_text(
        {"renamed": whole.replace(bad.id, good.id), "no zone": whole.replace('Z"', '"')}.get(damage, damage)
    )

    table, curves = await service.table(sort="loss"), await service.curves(runs=[bad.id, good.id])

    assert [(row.id, row.state) for row in table.rows] == [(good.id, "succeeded"), (bad.id, "damaged")]
    assert ([line["id"] for line in curves["charts"][0]["lines"]], curves["unread"]) == ([good.id], [bad.id])
