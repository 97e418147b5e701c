"""An AMD card's sysfs, stood in for by files that are laid out as the driver's source says."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.results.telemetry import POWER_CAP_BIT, THROTTLE_REASONS
from agent.worker.devices import sensors
from agent.worker.devices.sensors import Throttle

HOT = "software thermal slowdown"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Writes files of the second of two cards, and gives its next reading."""

    def write(number, files):
        for name, value in files.items():
            (path := tmp_path / f"card{number}/device" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())

    monkeypatch.setattr(sensors, "DRM", tmp_path)
    write(0, {"gpu_busy_percent": 0})
    write(1, {"unique_id": "ab", "gpu_busy_percent": 77, "hwmon/hwmon3/name": "amdgpu"})
    source = sensors.follow([{"index": 0, "uuid": "GPU-00000000000000ab", "vendor": "amd"}])
    return lambda files: write(1, files) or source.read()[0]


def reasons(reading):
    names = {POWER_CAP_BIT: "power cap"} | {bit: reason.en for bit, reason in THROTTLE_REASONS.items()}
    return None if reading["throttle"] is None else {name for bit, name in names.items() if reading["throttle"] & bit}


def counted(minor, *counts):
    """Ticks, then those under PROCHOT, the power cap, and the heat of socket, regulator and HBM."""
    if minor < 9:
        return struct.pack(f"<HBB6H{2 if minor == 6 else 3}Q6I", 0, 1, minor, *[7] * (8 + (minor > 6)), *counts)
    fields = [struct.pack("<QH", 2 << 24 | 2 << 20 | 1, 61), struct.pack("<Q8Q", 6 << 20 | 29 << 10 | 8, *range(8))]
    fields += [struct.pack("<QI", 4 << 20 | key << 10 | 1, count) for key, count in enumerate(counts, 9)]
    return struct.pack("<HBBI", 0, 1, 9, len(fields)) + b"".join(fields)


def test_a_card_is_found_by_its_id_and_what_it_lacks_is_unknown(card):
    files = {"mem_info_vram_used": 2**30, "ras/umc_err_count": "ue: 1\nce: 3"}

    reading = card(files | {"hwmon/hwmon3/power1_input": 550_000_000, "hwmon/hwmon3/temp2_input": 61_000})

    assert {key: value for key, value in reading.items() if value is not None} == {
        "utilization_pct": 77,
        "memory_used_mib": 1024,
        "power_w": 550,
        "temperature_c": 61,
        "ecc": True,
        "ecc_corrected": 3,
        "ecc_uncorrected": 1,
    }


@pytest.mark.parametrize(
    ("bits", "junction_c", "expected"),
    [
        ([], 60, set()),
        ([0, 16], 60, {"power cap"}),
        ([36], 37, set()),
        ([36], 108, {HOT}),
        ([34, 47], 60, {HOT, "hardware slowdown"}),
        (range(64), 60, None),
    ],
)
def test_flags_give_the_reasons_but_a_cool_junction_is_not_believed(card, bits, junction_c, expected):
    table = struct.pack("<HBB108xQ", 120, 1, 3, sum(1 << bit for bit in bits))
    heat = {"hwmon/hwmon3/temp2_input": 1000 * junction_c, "hwmon/hwmon3/temp2_crit": 110_000}

    assert reasons(card({"gpu_metrics": table, **heat})) == expected


@pytest.mark.parametrize("minor", [6, 7, 8, 9])
def test_counts_give_the_reasons_since_the_last_reading(card, minor):
    readings = [
        ((5000, 900, 900, 900, 900, 900), None),
        ((6000, 901, 900, 900, 900, 900), set()),
        ((7000, 901, 1700, 900, 900, 900), {"power cap"}),
        ((8000, 1000, 1700, 1000, 900, 1000), {"hardware slowdown", HOT}),
        ((10, 1000, 1700, 1000, 900, 1000), None),  # The ticks have wrapped.
        ((1010, *[2**32 - 1] * 5), None),
    ]

    assert [reasons(card({"gpu_metrics": counted(minor, *counts)})) for counts, _ in readings] == [
        expected for _, expected in readings
    ]


@given(st.lists(st.tuples(st.integers(0, 10), st.binary(max_size=130)), max_size=3))
def test_any_table_gives_known_bits_or_nothing(tables):
    throttle = Throttle()
    for minor, rest in tables:
        mask = throttle.read(bytes([0, 0, 1, minor]) + rest, junction_is_hot=True)
        assert mask is None or (minor in (3, 6, 7, 8, 9) and not mask & ~(POWER_CAP_BIT | sum(THROTTLE_REASONS)))
