"""Sampling on the host, the file's size, and what a note makes of it."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.notes.plots import draw_telemetry
from agent.results.telemetry import read_telemetry
from agent.results.usage import summarise
from agent.worker.devices import sensors, smi
from agent.worker.devices.telemetry import BUDGET_BYTES, Tree
from support import CHECKOUT, eventually, need
from support.gpus import FakeGpus
from support.telemetry import write_telemetry

# Holds 200 MiB, and spins in a forked worker until the run's telemetry has enough rows.
HUNGRY = """
    import os, time
    held = bytearray(b"x") * (200 * 2**20)
    path = f"../.run/telemetry/{os.environ.get('SLURM_NODEID', 0)}.jsonl"
    if os.fork() == 0:
        while not os.path.exists(path) or open(path).read().count("\\n[") < 3:
            sum(range(10**5))
        os._exit(0)
    os.wait()
"""


def nvidia(uuid="GPU-1", index=0):
    return {"index": index, "uuid": uuid, "vendor": "nvidia"}


def first_readings(chosen):
    with contextlib.closing(sensors.follow(chosen)) as source:
        return eventually(lambda: all(readings := source.read()) and readings)


@pytest.mark.parametrize(
    "host",
    ["local", *(pytest.param(name, marks=pytest.mark.slow) for name in ("box", "container", "cluster"))],
    indirect=True,
)
def test_every_run_has_the_cpu_and_memory_of_its_processes(user, host):
    user.write("hungry.py", HUNGRY)

    run = user.json("run", "hungry.py")

    (node,), (seen,) = run["usage"], read_telemetry(user.root / run["dir"])
    assert 200 < node["peak_memory_mib"] < 500
    assert 0.02 < node["cpu_cores"] < 1.3
    assert seen.peak("workers") == 1
    assert len(seen.times) >= 3
    assert not run["advice"]
    assert not list(user.root.glob(f"{run['dir']}/files/*"))
    assert "telemetry.png" in user.read(run["note"])


@pytest.mark.slow
def test_each_node_of_a_job_is_sampled(user, cluster):
    user.write("hungry.py", HUNGRY)

    run = user.json("run", "hungry.py", "--host", "cluster", "--nodes", 2, "--torchrun", "--memory", "900M")

    assert [node["memory_total_mib"] for node in run["usage"]] == [900, 900]
    assert all(node["peak_memory_mib"] > 200 for node in run["usage"])


def test_throttling_is_named_and_marks_the_timings(user, gpus):
    user.write("hungry.py", HUNGRY.replace(r'count("\n[") < 3', 'count(",68]") < 2'))  # Until the mask is seen.
    gpus.show({"utilization.gpu": 80, "clocks_throttle_reasons.active": "0x0000000000000044", "power.draw": "[N/A]"})

    run = user.json("run", "hungry.py")

    (gpu,) = run["usage"][0]["gpus"]
    assert (gpu["utilization_pct"], gpu["peak_temperature_c"], gpu["peak_power_w"]) == (80, 30, None)
    assert run["disturbed"]
    assert "hardware thermal slowdown" in user.read(run["note"])
    assert "timings disturbed" in user.read("MEMORY.md")
    assert len((gpus.folder / "looks-loops").read_text()) == 3  # Two queries were refused, and the third stayed.


# A newer driver tells its reserve of 900 MiB from what is used, and gives a margin in place of the threshold.
@pytest.mark.parametrize(("driver", "used_mib", "slowdown_c"), [("OLD", 1024, 95), ("NEW", 124, 68)])
def test_nvml_is_read_through_its_c_interface(tmp_path, monkeypatch, driver, used_mib, slowdown_c):
    need(shutil.which("cc"), "a C compiler")
    source = CHECKOUT / "tests/support" / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-D{driver}", source, "-o", tmp_path / "libnvidia-ml.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    card, mig = first_readings([nvidia(), nvidia("MIG-1")])

    assert card == {
        "utilization_pct": 97,
        "memory_used_mib": used_mib,
        "memory_total_mib": 16384,
        "power_w": 61.5,
        "power_limit_w": 62.5,
        "temperature_c": 70,
        "slowdown_c": slowdown_c,
        "clock_mhz": 1000,
        "memory_clock_mhz": 2000,
        "throttle": 0x100000004,
        "ecc": True,
        "ecc_corrected": 5,
        "ecc_uncorrected": 2,
        "remap_pending": True,
        "remap_failed": False,
        "pcie_width": 8,
        "pcie_max_width": None,
    }
    assert mig == card | {"utilization_pct": None, "memory_total_mib": 5120}


def test_a_silent_driver_leaves_a_gap_and_is_asked_again(tmp_path, monkeypatch):
    fake = FakeGpus(tmp_path / "gpus")
    monkeypatch.setenv("PATH", str(fake.folder))
    monkeypatch.setattr(sensors, "FRESH_S", 0.7)
    with contextlib.closing(sensors.follow([nvidia()])) as source:
        eventually(lambda: source.read()[0])
        fake.show({}, hang=600)
        eventually(lambda: not source.read()[0])

        fake.show({"temperature.gpu": 55})
        monkeypatch.setattr(sensors, "SILENCE_S", 1.5)

        assert eventually(lambda: source.read()[0])["temperature_c"] == 55


def test_real_queries_give_their_sensors(corpus):
    read = 0
    for path in corpus.rglob("*.csv"):
        header, *rows = path.read_text(errors="replace").splitlines() or [""]
        names = [cell.partition("[")[0].strip() for cell in header.split(",")]
        fields = smi.SENSOR_QUERIES[1]
        # The header of a query has each field's long name.
        longer = {"clocks.sm": "clocks.current.sm", "clocks.mem": "clocks.current.memory"}
        if {longer.get(field, field) for field in fields} <= set(names):
            cells = dict(zip(names, rows[0].split(","), strict=False))
            reading = smi.parse_nvidia_sensors(",".join(cells[longer.get(field, field)] for field in fields), fields)
            assert reading["throttle"] is not None, path
            assert reading["clock_mhz"] > 0, path
            read += 1
    assert read


@pytest.mark.slow
def test_a_data_loaders_workers_are_counted():
    code = "import torch; next(it := iter(torch.utils.data.DataLoader(range(9), num_workers=2))); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as child:
        child.stdout.readline()
        reading = Tree([child.pid]).read()
        child.communicate(b"\n")

    assert reading["workers"] == 2


@pytest.mark.parametrize(("right", "wrong"), [('"workers"', '"io_wait"'), ('"cores":8', '"cores":"nan"')])
def test_a_malformed_start_is_no_telemetry(tmp_path, right, wrong):
    path = write_telemetry(tmp_path, 3)
    path.write_text(path.read_text().replace(right, wrong))

    assert read_telemetry(tmp_path) == []


def test_ps_stands_in_where_there_is_no_proc():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as child:
        reading = Tree([child.pid])._by_ps(1)
        child.kill()

    assert reading["cpu_cores"] == 0
    assert reading["memory_mib"] < 20


@pytest.mark.parametrize("scale", [pytest.param(1, marks=pytest.mark.slow), 200])
def test_72_hours_of_8_gpus_stay_under_the_limit_and_keep_their_extremes(tmp_path, scale):
    seconds = 72 * 3600 // scale

    def gpu(at):
        spike = {"temperature_c": 99, "throttle": 0x40} if at == seconds - 9 else {}
        return {"utilization_pct": 100 * (at % 2), "pcie_width": 8 << at // 5 % 2, **spike}

    path = write_telemetry(tmp_path, seconds, gpus=[gpu] * 8, budget=BUDGET_BYTES // scale)

    (node,) = read_telemetry(tmp_path)
    used = summarise(node)["gpus"][7]
    assert path.stat().st_size < 50e6 / scale
    assert sum(node.spans) == seconds
    assert node.spans[0] == 1
    assert (used["peak_temperature_c"], used["throttle_reasons"]) == (99, ["hardware thermal slowdown"])
    assert used["utilization_pct"] == pytest.approx(50, abs=0.1)
    assert draw_telemetry([node]).startswith(b"\x89PNG")


ANYTHING = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=14)


@settings(max_examples=30)
@given(st.lists(st.lists(ANYTHING, min_size=14, max_size=14) | ANYTHING, max_size=4), st.binary(max_size=20))
@pytest.mark.slow
def test_a_malformed_line_costs_only_itself(tmp_path_factory, lines, noise):
    folder = tmp_path_factory.mktemp("run")
    with write_telemetry(folder, 3).open("ab") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines).encode() + noise)

    (node,) = read_telemetry(folder)

    assert list(node.times[:3]) == [1, 2, 3]
    assert json.dumps(summarise(node), allow_nan=False)
