"""What the vendors' tools print, and what the worker concludes from it."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.worker.devices import gpus, smi, telemetry
from agent.worker.devices.telemetry import strangers
from agent.worker.run import processes

COLUMNS = {key: key for key in ("memory_total_mib", "memory_used_mib", "utilization_pct", "temperature_c", "power_w")}
PARSERS = {
    "nvidia-smi/csv": lambda text: smi.gpus_of(smi.query_rows(text, smi.GPU_FIELDS), "nvidia"),
    "rocm-smi": lambda text: smi.gpus_of(smi.rocm_smi_rows(text), "amd"),
    "amd-smi": lambda text: smi.gpus_of(smi.amd_smi_rows(text), "amd"),
}


def test_parsers_agree_with_the_corpus(corpus):
    checked = 0
    for name, expected in json.loads((corpus / "expected.json").read_text())["files"].items():
        parse = PARSERS.get(os.path.dirname(name))
        if parse is None or name.endswith(".txt"):
            continue
        text, checked = (corpus / name).read_text(), checked + 1
        if "processes" in expected:
            found = [{key: row[key] for key in expected["processes"][0]} for row in smi.parse_nvidia_processes(text)]
            assert found == expected["processes"], name
            continue
        for key, field in (COLUMNS | {"names": "name"}).items():
            assert [gpu[field] for gpu in parse(text)] == expected[key], (name, key)
        assert parse(text)[0]["driver"] == expected["driver"], name
    assert checked >= 16


def test_a_header_of_any_fields_is_no_gpu_and_power_falls_back():
    assert [gpu["power_w"] for gpu in PARSERS["nvidia-smi/csv"]("power.draw.instant [W]\n9.5 W\n")] == [9.5]


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["card0", "gpu", "gpu_data", "asic", "value"]), inner)
    ),
)


@given(st.text() | st.text(",[] 1.N/A\nuuidname") | JSON.map(json.dumps))
def test_parsers_give_numbers_or_unknown_for_any_text(text):
    for gpu in (gpu for parse in PARSERS.values() for gpu in parse(text)):
        assert all(gpu[key] is None or type(gpu[key]) in (int, float) for key in COLUMNS)


@pytest.mark.parametrize(
    ("listed", "ours_on_gpu", "disturbed"),
    [([7], 1, False), ([7, 900], 3, True), ([900], 1, False), ([900, 901], 1, True), ([900], 0, True)],
)
def test_the_runs_own_process_is_no_stranger_even_under_another_pid(listed, ours_on_gpu, disturbed):
    assert bool(strangers([{"pid": pid} for pid in listed], {7, 8}, ours_on_gpu)) is disturbed


@pytest.mark.parametrize(("listed", "users"), [([7], {7}), ([900], {7, 8}), ([], set())])
def test_open_device_files_count_only_where_the_driver_lists_no_pid_of_the_run(monkeypatch, listed, users):
    gpu = {"index": 0, "uuid": "GPU-a", "vendor": "nvidia", "utilization_pct": 0, "memory_used_mib": 0}
    monkeypatch.setattr(processes, "family", lambda *_: [7, 8])
    monkeypatch.setattr(processes, "has_gpu_open", bool)
    watcher = telemetry.Watch("mark", [gpu])
    monkeypatch.setattr(telemetry, "FIRST_S", 0)
    now = gpu | {"processes": [{"pid": pid} for pid in listed]}
    monkeypatch.setattr(gpus, "read_gpus", lambda: watcher.done.set() or [now])

    watcher.run()

    assert watcher.users == users
